"""Tells which modules are known to treat each token alone, and so may run in chunks."""

from torch import Tensor, nn

from offramp._base import hook_internals

#: Their `weight` multiplies their input. Transformers' Conv1D keeps it transposed.
_LINEAR, _TRANSPOSED = "torch.nn.modules.linear.Linear", "transformers.pytorch_utils.Conv1D"
#: Not 8-bit layers, which look for outliers among all tokens.
_WITHOUT_OWN_GRADIENTS = {
    "bitsandbytes.nn.modules.Linear4bit",
    "peft.tuners.lora.layer.Linear",
    "peft.tuners.lora.bnb.Linear4bit",
    "peft.utils.other.ModulesToSaveWrapper",
}
_PLAIN = {
    *(nn.Sequential, nn.ModuleDict, nn.ParameterDict, nn.Identity, nn.Dropout),
    *(nn.GELU, nn.SiLU, nn.ReLU, nn.LeakyReLU, nn.Mish, nn.Tanh, nn.Sigmoid),
}
#: All that the code of a norm over the last dimension mentions.
_NORM_NAMES = {
    *("torch", "dtype", "float32", "to", "float", "type_as", "pow", "mean", "rsqrt"),
    *("weight", "variance_epsilon", "eps", "_norm", "with_scale"),
}


def class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def is_of_transformers(module: nn.Module) -> bool:
    return type(module).__module__.startswith("transformers.models.")


def is_linear(module: nn.Module) -> bool:
    return class_name(type(module)) in (_LINEAR, _TRANSPOSED)


def is_transposed(module: nn.Module) -> bool:
    return class_name(type(module)) == _TRANSPOSED


def width_of(module: nn.Module) -> int:
    """Of its output, if it is a linear layer of any kind; else 0."""
    return size_in(module, "nf" if is_transposed(module) else "out_features")


def size_in(owner: object, name: str) -> int:
    """0 unless that attribute is a number. Vision models have lists under the usual names."""
    size = getattr(owner, name, None)
    return size if isinstance(size, int) else 0


def is_mlp(module: nn.Module) -> bool:
    """Its code only calls its parts, and may cut a product into a gate and its values."""
    names = {name for name, _ in module.named_children()} | {"chunk"}
    return type(module).__name__.endswith("MLP") and _mentions_only(module, names)


def is_norm(module: nn.Module) -> bool:
    """PyTorch's own are one kernel, which saves only its input."""
    is_named = type(module).__name__.endswith(("RMSNorm", "LayerNorm"))
    has_vectors = is_named and all(p.dim() == 1 for p in module.parameters())
    return has_vectors and _mentions_only(module, _NORM_NAMES)


def is_tokenwise(module: nn.Module) -> bool:
    """As it is now. A script's hook, or a forward that it has replaced, may expect all tokens."""
    return all(
        # A norm's backward runs in fp32, which the parts after it could not take.
        (_is_known(one) or (one is module and is_norm(one)))
        and "forward" not in vars(one)
        and not _has_loose_gradients(one)
        and not hook_internals.has_hooks(one, ("offramp.",))
        for one in module.modules()
    )


def _has_loose_gradients(module: nn.Module) -> bool:
    """Chunks give gradients only to parameters, and a script may have computed a weight."""
    values = *vars(module).values(), *module.buffers(recurse=False)
    return any(isinstance(one, Tensor) and one.requires_grad for one in values)


def _is_known(module: nn.Module) -> bool:
    kind = type(module)
    if is_linear(module):
        return True
    is_plain = kind in _PLAIN or kind.__module__ == "transformers.activations"
    is_wrapper = class_name(kind) in _WITHOUT_OWN_GRADIENTS and not vars(module).get("lora_variant")
    has_gradients = any(p.requires_grad for p in module.parameters(recurse=False))
    return (is_plain or is_wrapper or is_mlp(module)) and not has_gradients


def _mentions_only(module: nn.Module, names: set[str]) -> bool:
    code = getattr(type(module).forward, "__code__", None)
    if code is None or not is_of_transformers(module):
        return False
    return bool(code.co_argcount == 2 and names.issuperset(code.co_names))
