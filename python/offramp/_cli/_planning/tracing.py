"""Finds a model's activations and arithmetic by running it on PyTorch's fake tensors.

The batch is a prime that divides no size of the model. A tensor whose size it divides grows with
the batch, and any other does not, so one trace serves every batch size.
"""

import statistics
import weakref
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from offramp._base import torch_internals as internals
from offramp._base.tensors import DTYPES
from offramp._cli._planning.workload import Moment, Pass, Weight, Workload, passes_by_formula
from offramp._passes.outline import outline_of
from offramp._patches.transformers.trainer_turns import _tested_names

#: Small ones first, since some models cut a large batch into chunks.
_PRIMES = (5, 7, 11, 13, 17, 19, 23, 29, 31, 1009)
_TRACED_LAYERS, _SAVED_BY_A_LOSS = 3, 3
#: Without a mask of its own, so that it is as for a batch without padding.
_ATTENTION = "offramp_plan"
_aten = torch.ops.aten
_FLASH = _aten._scaled_dot_product_flash_attention_for_cpu
_FLASH_BACKWARD = _aten._scaled_dot_product_flash_attention_for_cpu_backward


def trace_model(name: str, dtype: str, tokens: int | None, lora_rank: int | None) -> Workload:
    """Reads only the model's config."""
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    text = config.get_text_config()
    if tokens and tokens > (most := getattr(text, "max_position_embeddings", None) or tokens):
        raise ValueError(f"--seq-len {tokens} is more than the {most} positions of {name}")
    model = _build(config, DTYPES[dtype], lora_rank)
    weights = [Weight(key, p.numel(), p.requires_grad) for key, p in model.named_parameters()]
    blocks = outline_of(model, 1 << 62).blocks
    block_bytes = max((sum(p.nbytes for p in one.parameters()) for one in blocks), default=0)
    workload = Workload(weights, dtype, block_bytes, sum(one.nbytes for one in model.buffers()))
    if tokens is None:
        return workload
    if _tested_names().isdisjoint(type(one).__name__ for one in model.modules()):
        untested = "turns are not tested with this model, so it needs offramp.turns set to true"
        workload = replace(workload, objection=untested)
    try:
        passes, origin = (
            _trace(model, _uniform_stack(model, blocks), tokens),
            "a trace of the model",
        )
    except Exception as failure:  # Its path may depend on its values, or it may take no tokens.
        passes = passes_by_formula(weights, dtype, tokens, getattr(text, "vocab_size", None))
        origin = f"formulas, since tracing it raised {type(failure).__name__}"
    return replace(workload, sequence_tokens=tokens, passes=passes, origin=origin)


def _build(config: Any, dtype: torch.dtype, lora_rank: int | None) -> Any:
    architecture = getattr(transformers, next(iter(config.architectures or ()), ""), None)
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    automatic: Any = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
    config.get_text_config().use_cache = False
    with torch.device("meta"):
        model = architecture(config) if architecture else automatic.from_config(config)
        if lora_rank is not None:
            import peft

            model = peft.get_peft_model(
                model, peft.LoraConfig(r=lora_rank, target_modules="all-linear")
            )
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model.train()


def _uniform_stack(model: nn.Module, blocks: list[nn.Module]) -> nn.ModuleList | None:
    """The list of the model's layers, if there is one, and they are many and all alike."""
    shapes = {tuple((p.shape, p.requires_grad) for p in block.parameters()) for block in blocks}
    lists = (one for one in model.modules() if isinstance(one, nn.ModuleList))
    is_uniform = len(shapes) == 1 and len(blocks) > _TRACED_LAYERS + 1
    return next((one for one in lists if is_uniform and list(one) == blocks), None)


def _trace(model: Any, stack: nn.ModuleList | None, tokens: int) -> dict[bool, Pass]:
    if model.config._attn_implementation == "sdpa":
        transformers.AttentionInterface.register(_ATTENTION, sdpa_attention_forward)
        model.set_attn_implementation(_ATTENTION)
    layers = [] if stack is None else list(stack)

    def record(depth: int) -> Pass:
        if stack is not None:
            del stack[:]
            stack.extend(layers[:depth])
        return _Recorder(model, tokens).record()

    passes = {}
    if stack is not None:
        del stack[_TRACED_LAYERS:]
    with FakeTensorMode(allow_non_fake_inputs=True):
        _make_fake(model)
        for checkpoints in (False, True) if model.supports_gradient_checkpointing else [False]:
            if checkpoints:  # Transformers is renaming this method.
                older = model.gradient_checkpointing_enable
                getattr(model, "activation_checkpointing_enable", older)({"use_reentrant": False})
            shorter = None if stack is None else record(_TRACED_LAYERS - 1)
            passes[checkpoints] = traced = record(_TRACED_LAYERS)
            if shorter is not None:
                passes[checkpoints] = _deepened(traced, shorter, len(layers) - _TRACED_LAYERS)
    return passes


def _deepened(traced: Pass, shorter: Pass, layers: int) -> Pass:
    """With more `layers`, each of which adds what `traced` has over the pass of one layer less."""

    def grown(name: str) -> Any:
        return getattr(traced, name) + layers * (getattr(traced, name) - getattr(shorter, name))

    layer_bytes = traced.saved_bytes - shorter.saved_bytes
    moments = [
        # Those with less saved are at the first layers, before the added ones.
        one._replace(kept_bytes=one.kept_bytes + layers * layer_bytes)
        if one.kept_bytes - one.offloaded_bytes > layer_bytes
        else one
        for one in traced.moments
    ]
    sums = [one.name for one in fields(Pass) if one.name not in ("moments", "saved_piece_bytes")]
    return replace(traced, moments=moments, **{name: grown(name) for name in sums})


def _make_fake(model: nn.Module) -> None:
    fakes: dict[int, tuple[Tensor, Tensor]] = {}
    for module in model.modules():
        own = [*module.named_parameters("", False, False), *module.named_buffers("", False, False)]
        for name, tensor in own:
            fake = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            if isinstance(tensor, nn.Parameter):
                fake = nn.Parameter(fake, tensor.requires_grad)
            setattr(module, name, fakes.setdefault(id(tensor), (tensor, fake))[1])


class _AsOnGpu(TorchFunctionMode):
    """The CPU would keep more for dropout, and a matrix of scores for attention with it."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        functional = nn.functional
        stand_ins = {functional.dropout: _dropout, functional.scaled_dot_product_attention: _attend}
        return stand_ins.get(function, function)(*args, **kwargs or {})  # type: ignore[operator]


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    return torch.native_dropout(input, p, True)[0] if training and p else input


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **_: object,
) -> Tensor:
    mask = None if attn_mask is None else attn_mask.detach().to(query.dtype)
    output: Tensor = _FLASH(query, key, value, 0.0, is_causal, attn_mask=mask)[0]
    return output


@dataclass
class _Memory:
    """One allocation. Code that refers to it is a *user*, and autograd's saved tensors are not."""

    size_bytes: int
    grows: bool
    users: int = 0
    saves: int = 0


class _Saved:
    def __init__(self, memory: _Memory, tensor: Tensor) -> None:
        self.memory, self.form = memory, internals.form_of(tensor)


class _Recorder(TorchDispatchMode):
    def __init__(self, model: Any, tokens: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._model, self._tokens = model, tokens
        sizes = {tokens, *(one.numel() for one in (*model.parameters(), *model.buffers()))} - {0}
        self._sequences = next(one for one in _PRIMES if all(size % one for size in sizes))
        self._weights = {internals.storage_id(p): p.nbytes for p in model.parameters()}
        self._memories: weakref.WeakKeyDictionary[object, _Memory] = weakref.WeakKeyDictionary()
        self._kept = self._offloaded = self._fixed = self._most_saved = 0
        self._saved_sizes: list[int] = []
        self._moments: set[Moment] = set()
        self._follows_gradients = self._is_unpacking = False
        self._flops = 0.0
        self._used: dict[int, int] = {}

    def record(self) -> Pass:
        trained = [p for p in self._model.parameters() if p.requires_grad]
        hooks = [p.register_post_accumulate_grad_hook(self._hand_over) for p in trained]
        batch = torch.zeros(self._sequences, self._tokens, dtype=torch.int64, device="cpu")
        with self, _AsOnGpu():
            with torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack):
                loss = self._model(input_ids=batch, labels=batch).loss
            forward_flops, forward_bytes = self._flops, sum(self._used.values())
            leaving_bytes = self._most_saved - max(self._saved_sizes[-_SAVED_BY_A_LOSS:])
            self._used.clear()
            internals.run_backward_under_modes(loss)
        for hook in hooks:
            hook.remove()
        least_bytes = statistics.median_high(self._saved_sizes)
        return Pass(
            _highest(self._moments),
            self._most_saved,
            statistics.mode(size for size in self._saved_sizes if size >= least_bytes),
            leaving_bytes,
            forward_flops / self._sequences,
            (self._flops - forward_flops) / self._sequences,
            forward_bytes,
            sum(self._used.values()),
        )

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = operator(*args, **kwargs or {})
        if operator.is_view or self._is_unpacking or operator.namespace == "prim":
            return result
        self._flops += _flops_of(operator.overloadpacket, args, kwargs or {}, result)
        for tensor in (one for one in args if isinstance(one, Tensor)):
            if (key := internals.storage_id(tensor)) in self._weights:
                self._used[key] = self._weights[key]
        for tensor in (one for one in internals.leaves_of(result) if isinstance(one, Tensor)):
            storage = tensor.untyped_storage()
            if storage not in self._memories and internals.storage_id(tensor) not in self._weights:
                sequences, rest = divmod(storage.nbytes(), self._sequences)
                self._use(_Memory(storage.nbytes() if rest else sequences, not rest), storage)
        self._moments.add(Moment(self._kept, self._offloaded, self._fixed, self._follows_gradients))
        return result

    def _hand_over(self, parameter: Tensor) -> None:
        parameter.grad, self._follows_gradients = None, True

    def _pack(self, tensor: Tensor) -> Tensor | _Saved:
        memory = self._memories.get(tensor.untyped_storage())
        if memory is None or not memory.grows:
            return tensor.detach()
        self._saved_sizes.append(memory.size_bytes)
        self._change(memory, saves=1)
        weakref.finalize(saved := _Saved(memory, tensor), self._change, memory, saves=-1)
        return saved

    def _unpack(self, saved: Tensor | _Saved) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        dtype, shape, strides, _ = saved.form
        self._is_unpacking = True
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
        self._is_unpacking = False
        self._use(saved.memory, tensor.untyped_storage())
        return tensor

    def _use(self, memory: _Memory, storage: torch.UntypedStorage) -> None:
        self._memories[storage] = memory
        self._change(memory, users=1)
        weakref.finalize(storage, self._change, memory, users=-1)

    def _change(self, memory: _Memory, users: int = 0, saves: int = 0) -> None:
        def growth(holds: Callable[[int, int], int]) -> int:
            after = holds(memory.users + users, memory.saves + saves)
            return memory.size_bytes * (bool(after) - bool(holds(memory.users, memory.saves)))

        if memory.grows:
            self._kept += growth(lambda users, saves: users + saves)
            self._offloaded += growth(lambda users, _: users)
            self._most_saved = max(self._most_saved, self._kept - self._offloaded)
        else:
            self._fixed += growth(lambda users, _: users)
        memory.users += users
        memory.saves += saves


def _flops_of(operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> float:
    """PyTorch's counter would count causal attention in full, and lacks grouped products."""
    if operator in (_FLASH, _FLASH_BACKWARD):
        is_backward = operator is _FLASH_BACKWARD
        query, key = args[is_backward:][:2]
        is_causal = any(one is True for one in (*args, kwargs.get("is_causal")))
        products = (5 if is_backward else 2) * (0.5 if is_causal else 1)
        return float(2 * products * query.numel() * key.size(-2))
    if operator is _aten._grouped_mm:  # Each row goes through one expert.
        return float(2 * args[0].numel() * args[1].size(-1))
    count = flop_registry.get(operator)
    return 0.0 if count is None else float(count(*args, **kwargs, out_val=result))


def _highest(moments: set[Moment]) -> list[Moment]:
    """Without those that another exceeds in every way."""
    highest: list[Moment] = []
    for moment in sorted(moments, reverse=True):
        if not any(all(map(int.__ge__, other, moment)) for other in highest):
            highest.append(moment)
    return highest
