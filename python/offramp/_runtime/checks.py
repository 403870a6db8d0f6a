"""What makes a model unfit for an engine, found before anything changes."""

import gc
import hashlib
from collections.abc import Iterable, Set
from itertools import chain

import torch
from torch import Tensor, nn

from offramp._base import torch_internals as internals
from offramp._base.config import Config
from offramp._base.log import warn
from offramp._base.tensors import Layout
from offramp._gate.lazy import LazyTensor
from offramp._gate.model import CASTABLE, check_trainable, dtype_after_cast, values_of
from offramp._gate.packed import is_packed
from offramp._ranks.group import Ranks


def check_model(
    model: nn.Module, trained: dict[str, Tensor], unread: Set[str], config: Config, ranks: Ranks
) -> None:
    """Refuses, on every rank, a model that cannot be trained. The engine checks the values of the
    `unread` weights as it reads them."""
    named = dict(model.named_parameters()) | trained

    def check_here() -> str:
        # The other ranks' values are about to be replaced by these.
        read = ((name, p) for name, p in named.items() if name not in unread)
        check_values(read, config.precision, read_them=ranks.rank == 0)
        for name, parameter in trained.items():
            check_trainable(f"'{name}'", parameter, dtype_after_cast(parameter, config.precision))
        check_not_scripted(model)
        check_unshared(trained, model)
        is_all_taken = config.streams_weights or config.job
        check_swappable(named if is_all_taken else trained)
        outline = outline_of(model, trained, config) if ranks.size > 1 else None
        return hashlib.sha256(repr((outline, config.what_ranks_share())).encode()).hexdigest()

    outlines = ranks.together(check_here)
    for rank, outline in enumerate(outlines):
        if outline != outlines[0]:
            raise ValueError(
                f"rank {rank} has other parameters, buffers or training settings than rank 0"
            )


def outline_of(model: nn.Module, trained: dict[str, Tensor], config: Config) -> list[str]:
    """What makes two models the same one, in words for a message."""
    lines = []
    for name, p in (dict(model.named_parameters()) | trained).items():
        is_row_major = p.layout != torch.strided or p.is_contiguous()
        order = "" if is_row_major else f" and strides {Layout(p).strides}"
        role = "trained" if name in trained else "frozen"
        dtype = dtype_after_cast(p, config.precision)
        lines.append(f"the {role} '{name}' of shape {tuple(p.shape)}{order} in {dtype}")
    for name, buffer in model.named_buffers():
        lines.append(f"the buffer '{name}' of shape {tuple(buffer.shape)}")
    return lines + config.what_a_job_keeps()


def check_values(
    named: Iterable[tuple[str, Tensor]], precision: torch.dtype | None, read_them: bool
) -> None:
    """Reports non-finite weights now, not as a NaN loss hundreds of steps in."""
    with_nan, with_inf = [], []
    for name, parameter in named:
        if nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise ValueError(
                f"parameter '{name}' has no values yet: load it, or run one forward first"
            )
        if (
            read_them
            and parameter.numel()
            and parameter.dtype in CASTABLE
            and not is_packed(parameter)
            and parameter.layout == torch.strided
        ):
            extremes = torch.stack(values_of(parameter).aminmax()).to(
                dtype_after_cast(parameter, precision)
            )
            if extremes.isnan().any():
                with_nan.append(name)
            elif extremes.isinf().any():
                with_inf.append(name)
    if with_nan:
        raise ValueError(
            f"non-finite initial weights in {listed(with_nan + with_inf)}. "
            "If they came from a file, it is probably damaged"
        )
    if with_inf:  # Masks hold infinities on purpose.
        warn(f"non-finite initial weights (infinity) in {listed(with_inf)}")


def check_swappable(parameters: dict[str, Tensor]) -> None:
    """Refuses parameters that PyTorch will not put behind the gate just now."""
    if not all(map(internals.can_swap_contents, parameters.values())):
        gc.collect()
    if pinned := [name for name, p in parameters.items() if not internals.can_swap_contents(p)]:
        raise RuntimeError(
            f"Offramp cannot take over {listed(pinned)} while the results of a torch.profiler with "
            "record_shapes=True refer to them. Delete the profiler first, or profile later"
        )


def check_not_scripted(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if (
            isinstance(module, torch.jit.ScriptModule)
            and next(module.parameters(), None) is not None
        ):
            raise TypeError(
                f"module '{name}' is TorchScript, which keeps its own copy of its parameters, so "
                "Offramp cannot train it. Pass the module that it was made from"
            )


def check_unshared(trained: dict[str, Tensor], model: nn.Module) -> None:
    """Refuses distinct tensors over the same memory, which would silently come apart."""
    runs = {}
    for name, tensor in chain(model.named_buffers(), model.named_parameters(), trained.items()):
        if (
            type(tensor) in (Tensor, nn.Parameter)
            and tensor.layout == torch.strided
            and tensor.numel()
            and internals.is_dense(tensor)
        ):
            runs[id(tensor)] = (str(tensor.device), tensor.data_ptr(), tensor.nbytes, name)
        elif isinstance(tensor, LazyTensor) and tensor.numel() and internals.is_dense(tensor):
            start = int(tensor.storage_offset()) * tensor.itemsize
            runs[id(tensor)] = (str(id(tensor.offramp_link)), start, tensor.nbytes, name)
    last_device, last_end, last_name = "", 0, ""
    for device, start, len_bytes, name in sorted(runs.values()):
        overlaps = device == last_device and start < last_end
        if overlaps and (name in trained or last_name in trained):
            raise ValueError(
                f"'{last_name}' and '{name}' are separate tensors over the same memory. Tie them "
                "by using one Parameter in both places, or separate them with .clone()"
            )
        if not overlaps or start + len_bytes > last_end:
            last_device, last_end, last_name = device, start + len_bytes, name


def listed(names: list[str]) -> str:
    shown = ", ".join(f"'{name}'" for name in names[:8])
    return shown if len(names) <= 8 else f"{shown} and {len(names) - 8} more"
