"""Makes a workload of a model's config: builds the model as its recipe says, and traces it."""

import importlib
import warnings
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode

from offramp._base.tensors import DTYPES
from offramp._cli._planning.recorder import Recorder, Trial
from offramp._cli._planning.source import Source
from offramp._cli._planning.stand_ins import Linear4bit
from offramp._cli._planning.workload import Pass, Recipe, Weight, Workload, passes_by_formula
from offramp._passes.outline import largest_block_bytes, outline_of

_TRACED_LAYERS = 3
#: Each takes a trace of its own, so more of them are quicker to trace whole.
_MOST_STACKS = 2


def trace_model(source: Source, recipe: Recipe) -> Workload:
    kind = "diffusion" if source.is_diffusion else "language"
    library = importlib.import_module(f"{__package__}.{kind}")
    try:
        model = library.build(source)
    except ImportError:
        raise
    except Exception as failure:  # A config's values reach the model's code unchecked.
        raise ValueError(f"no model can be built of {source.name}: {_told(failure)}") from None
    if recipe.lora_rank is not None:
        _add_adapters(model, recipe)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(DTYPES[recipe.dtype])
    workload = _weigh(model.train(), source, recipe)
    if (trial := library.trial_of(model, source, recipe)) is None:
        return workload
    objection = library.objection_to_turns(model)
    workload = replace(
        workload, sequence_tokens=trial.tokens, objection=objection, picture=trial.picture
    )
    workload = replace(workload, remarks=(*workload.remarks, *trial.remarks))
    try:
        return replace(workload, passes=_trace(model, trial), origin="a trace of the model")
    except Exception as failure:  # Its path may depend on its values, or it may take no tokens.
        if recipe.resolution:  # The formulas know no pictures.
            raise ValueError(f"{source.name} cannot be traced: {_told(failure)}") from None
        words = getattr(model.config.get_text_config(), "vocab_size", None)
        passes = passes_by_formula(workload.weights, workload.parameters, recipe, words)
        origin = f"formulas, since tracing it raised {type(failure).__name__}"
        return replace(workload, passes=passes, origin=origin)


def _told(failure: Exception) -> str:
    words = " ".join(str(failure).split())[:300]
    return words if type(failure) is ValueError else f"{type(failure).__name__}: {words}"


def _add_adapters(model: nn.Module, recipe: Recipe) -> None:
    import peft

    names = [name for name, _ in model.named_modules()]
    linear = {name: one for name, one in model.named_modules() if _is_linear(one)}
    unknown = [
        target
        for target in recipe.lora_targets
        if not any(f".{name}".endswith(f".{target}") for name in names)
    ]
    ends = (name.split(".") for name in linear)
    known = dict.fromkeys(".".join(parts[-1 - parts[-1].isdecimal() :]) for parts in ends)
    refusal = f"--lora-targets names {', '.join(unknown)}, but the model has {', '.join(known)}"
    targets = list(recipe.lora_targets) or "all-linear"
    try:
        with torch.device("meta"), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They are about settings that the user has not made.
            settings = peft.LoraConfig(r=recipe.lora_rank or 0, target_modules=targets)
            adapted = peft.get_peft_model(model, settings)
    except ValueError as failure:
        cause = f"PEFT cannot adapt those layers: {_told(failure)}"
        raise ValueError(refusal if unknown else cause) from None
    # PEFT turns the names of an expert's layers into those of stacked parameters.
    if unknown and not adapted.base_model.targeted_parameter_names:
        raise ValueError(refusal)


def _weigh(model: nn.Module, source: Source, recipe: Recipe) -> Workload:
    """It first packs the linear layers, if the recipe or the model's files do."""
    parameters = sum(p.numel() for p in model.parameters())
    stored = source.config.get("quantization_config")
    stored = stored if isinstance(stored, dict) else {}
    is_stored_packed = bool(stored.get("load_in_4bit"))
    if is_stored_packed and recipe.lora_rank is None:
        raise ValueError(f"{source.name} has 4-bit weights, which cannot train. Give --qlora")
    remarks = []
    if stored and not is_stored_packed:
        method = stored.get("quant_method")
        remarks.append(f"Its files are quantized with {method}, and the plan is for it unpacked.")
    packed = _pack(model, stored) if recipe.is_4bit or is_stored_packed else set()
    converted = set() if is_stored_packed else packed
    weights = [
        Weight(name, p.numel(), p.requires_grad, id(p) in converted)
        for name, p in model.named_parameters()
    ]
    block_bytes = largest_block_bytes(model, lambda weight: weight.nbytes)
    buffer_bytes = sum(one.nbytes for one in model.buffers())
    saved_as = source.config.get("dtype") or source.config.get("torch_dtype")
    is_narrow = source.is_diffusion or saved_as in ("bfloat16", "float16")
    stored_bytes = parameters * (2 if is_narrow else 4)
    if is_stored_packed:
        stored_bytes = sum(p.nbytes for p in model.parameters())
    sizes = parameters, stored_bytes, block_bytes, buffer_bytes
    return Workload(weights, recipe.dtype, *sizes, remarks=tuple(remarks))


def _pack(model: Any, stored: dict[str, Any]) -> set[int]:
    """All frozen linear layers but the head, as the loaders do. Returns the new tensors' ids."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    spared = set() if head is None else set(head.modules())
    skipped = [f".{name}." for name in stored.get("llm_int8_skip_modules") or ()]
    packed = set()
    for name, module in list(model.named_modules()):
        is_spared = module in spared or any(one in f".{name}." for one in skipped)
        if _is_linear(module) and not module.weight.requires_grad and not is_spared:
            layer = Linear4bit(module, bool(stored.get("bnb_4bit_use_double_quant")))
            model.set_submodule(name, layer)
            packed |= {id(layer.weight), id(layer.scales)}
    return packed


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"


def _uniform_stacks(model: nn.Module) -> list[nn.ModuleList]:
    """The model's lists of layers that are many and all alike."""
    blocks = set(outline_of(model, 1 << 62).blocks)

    def is_uniform(stack: nn.ModuleList) -> bool:
        shapes = {tuple((p.shape, p.requires_grad) for p in one.parameters()) for one in stack}
        return len(shapes) == 1 and len(stack) > _TRACED_LAYERS + 1 and blocks.issuperset(stack)

    stacks = [one for one in model.modules() if isinstance(one, nn.ModuleList) and is_uniform(one)]
    return stacks if len(stacks) <= _MOST_STACKS else []


def _trace(model: nn.Module, trial: Trial) -> dict[bool, Pass]:
    stacks = _uniform_stacks(trial.repeating or model)
    untraced = [len(stack) - _TRACED_LAYERS for stack in stacks]
    for stack in stacks:
        del stack[_TRACED_LAYERS:]

    def record_without_a_layer(stack: nn.ModuleList) -> Pass:
        last = stack.pop(-1)
        traced = Recorder(model, trial).record()
        stack.append(last)
        return traced

    passes = {}
    with FakeTensorMode(allow_non_fake_inputs=True):
        _make_fake(model)
        for checkpoints in (False, True) if trial.checkpoint else [False]:
            if checkpoints and trial.checkpoint:
                trial.checkpoint()
            shorter = list(map(record_without_a_layer, stacks))
            passes[checkpoints] = _deepened(Recorder(model, trial).record(), shorter, untraced)
    return passes


def _deepened(traced: Pass, shorter: list[Pass], layers: list[int]) -> Pass:
    """With more `layers` in each stack. One adds what `traced` has over that stack's `shorter`."""

    def grown(name: str) -> Any:
        gains = (getattr(traced, name) - getattr(one, name) for one in shorter)
        return getattr(traced, name) + sum(map(lambda a, b: a * b, layers, gains))

    def added_bytes(saved_bytes: int) -> int:
        """A moment with less saved is before a stack, or at its first layer."""
        total_bytes = 0
        for count, one in zip(layers, shorter, strict=True):
            layer_bytes = traced.saved_bytes - one.saved_bytes
            total_bytes += count * layer_bytes * (saved_bytes > layer_bytes)
            saved_bytes -= _TRACED_LAYERS * layer_bytes
        return total_bytes

    moments = [
        one._replace(kept_bytes=one.kept_bytes + added_bytes(one.kept_bytes - one.offloaded_bytes))
        for one in traced.moments
    ]
    sums = [one.name for one in fields(Pass) if one.name not in ("moments", "saved_piece_bytes")]
    return replace(traced, moments=moments, **{name: grown(name) for name in sums})


def _make_fake(model: nn.Module) -> None:
    fakes: dict[int, tuple[Tensor, Tensor]] = {}
    for module in model.modules():
        own = [*module.named_parameters("", False, False), *module.named_buffers("", False, False)]
        own += [(name, one) for name, one in vars(module).items() if isinstance(one, Tensor)]
        for name, tensor in own:
            fake = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            if isinstance(tensor, nn.Parameter):
                fake = nn.Parameter(fake, tensor.requires_grad)
            setattr(module, name, fakes.setdefault(id(tensor), (tensor, fake))[1])
