"""Reads and writes a parameter's fp32 master, gradient and moments, with DeepSpeed's names.

Readers return a copy on the parameter's device, and None for a parameter that no engine trains.
With several ranks, all must call a writer: a `full` one with the same value, and a `local` one each
with its own part. A rank's part is an equal share of the flattened tensor, padded with zeros.
"""

from torch import Tensor
from torch.nn.functional import pad

from offramp._params.slot import TrainedSlot
from offramp._ranks.group import Request
from offramp._runtime.managed import ManagedModel, manager_of

__all__ = [
    "safe_get_full_fp32_param",
    "safe_get_full_grad",
    "safe_get_full_optimizer_state",
    "safe_get_local_fp32_param",
    "safe_get_local_grad",
    "safe_get_local_optimizer_state",
    "safe_set_full_fp32_param",
    "safe_set_full_grad",
    "safe_set_full_optimizer_state",
    "safe_set_local_fp32_param",
    "safe_set_local_grad",
    "safe_set_local_optimizer_state",
]


def safe_get_full_fp32_param(param: Tensor) -> Tensor | None:
    """The weights in full precision."""
    found = _find(param)
    return None if found is None else found[1].read_master().to(param.device)


def safe_get_full_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    """The moment "exp_avg" or "exp_avg_sq". Adagrad's "sum" also answers to the latter.

    Any other optimizer's state has its own names, and is None until the parameter has stepped.
    """
    if (found := _find(param)) is None:
        return None
    managed, slot = found
    managed.reconcile_state([slot])
    if slot.is_external:
        value = _external_state(managed, slot, optim_state_key)
        return None if value is None else value.to(param.device, copy=True)
    return slot.read_moment(_moment(managed, optim_state_key)).to(param.device)


def safe_get_full_grad(param: Tensor) -> Tensor | None:
    """The gradient so far in fp32, without the loss scale; None if there is none."""
    if (found := _find(param)) is None:
        return param.grad
    gradient = found[1].gradient
    found[0].backward.conclude()
    gradient.reconcile()
    return gradient.full_precision() if gradient.is_present else None


def safe_set_full_fp32_param(param: Tensor, value: Tensor) -> None:
    """Sets the weights in full precision."""
    managed, slot = _slot_for(param, value)
    managed.write_masters({slot: value})


def safe_set_full_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    """Sets a moment, named as for `safe_get_full_optimizer_state`."""
    managed, slot = _slot_for(param, value)
    managed.reconcile_state([slot])
    if not slot.is_external:
        slot.moments[_moment(managed, optim_state_key)].replace(value)
    elif (known := _external_state(managed, slot, optim_state_key)) is not None:
        known.copy_(value.detach())
    else:
        raise ValueError(f"'{slot.name}' has no optimizer state before its first step")


def safe_set_full_grad(param: Tensor, value: Tensor) -> None:
    """Sets the gradient; `value` is without the loss scale."""
    _slot_for(param, value)[1].gradient.replace(value.float())


def safe_get_local_fp32_param(param: Tensor) -> Tensor | None:
    return _own_part(param, safe_get_full_fp32_param(param))


def safe_get_local_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    return _own_part(param, safe_get_full_optimizer_state(param, optim_state_key))


def safe_get_local_grad(param: Tensor) -> Tensor | None:
    return _own_part(param, safe_get_full_grad(param))


def safe_set_local_fp32_param(param: Tensor, value: Tensor) -> None:
    safe_set_full_fp32_param(param, _joined(param, value))


def safe_set_local_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    safe_set_full_optimizer_state(param, _joined(param, value), optim_state_key)


def safe_set_local_grad(param: Tensor, value: Tensor) -> None:
    safe_set_full_grad(param, _joined(param, value))


def _own_part(param: Tensor, whole: Tensor | None) -> Tensor | None:
    if whole is None or (found := _find(param)) is None:
        return whole
    ranks = found[0].connection.ranks
    part = whole.reshape(-1)[ranks.shard(whole.numel())]
    return pad(part, (0, ranks.shard_elements(whole.numel()) - len(part)))


def _joined(param: Tensor, part: Tensor) -> Tensor:
    managed, slot = _slot_for(param, param)
    ranks = managed.connection.ranks
    managed.connection.meet(Request.WRITE, slot.index)

    def check() -> None:
        if part.numel() != (elements := ranks.shard_elements(param.numel())):
            raise ValueError(f"a part of '{slot.name}' has {elements} elements, not {part.numel()}")

    ranks.together(check)
    whole = ranks.gather(part.detach().reshape(-1).float().cpu(), param.numel())
    return whole.view(param.shape).to(param.device)


def _find(param: Tensor) -> tuple[ManagedModel, TrainedSlot] | None:
    managed = manager_of(param)
    slot = managed and managed.trained_slot(param)
    return (managed, slot) if managed and slot else None


def _external_state(managed: ManagedModel, slot: TrainedSlot, key: str) -> Tensor | None:
    entry = managed.shown_state.get(slot.parameter) or {}
    tensors = {name: value for name, value in entry.items() if isinstance(value, Tensor)}
    if tensors and key not in tensors:
        raise ValueError(
            f"unknown optimizer state {key!r}; {managed.rule.name} has {' and '.join(tensors)}"
        )
    return tensors.get(key)


def _moment(managed: ManagedModel, key: str) -> str:
    """Its name in `optimizer.state`."""
    moments = managed.rule.moments
    for name, field in moments.items():
        if key in (name, field):
            return name
    raise ValueError(
        f"unknown optimizer state {key!r}; {managed.rule.name} has {' and '.join(moments)}"
    )


def _slot_for(param: Tensor, value: Tensor) -> tuple[ManagedModel, TrainedSlot]:
    if (found := _find(param)) is None:
        raise ValueError(f"no engine trains this parameter of shape {tuple(param.shape)}")
    if value.shape != param.shape:
        raise ValueError(
            f"'{found[1].name}' has shape {tuple(param.shape)}, not {tuple(value.shape)}"
        )
    return found
