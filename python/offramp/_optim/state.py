"""One parameter's state under `offramp.optim`, in tensors that the kernel updates in place."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from offramp import _native
from offramp._base import pinned
from offramp._base.interrupts import uninterrupted
from offramp._base.rules import Rule
from offramp._base.tensors import DTYPE_NAMES, Layout, refuse_capture, span, tensor_at
from offramp._gate.aliases import Alias

_HUGE_PAGE_BYTES = 2 << 20
_MAX_PINNED_BYTES = 128 << 20
_MASTER_EXTRA = {torch.bfloat16: torch.int16, torch.float16: torch.float32}


class _Update(NamedTuple):
    group: _native.Group
    step: int
    dtype: str
    gradient_dtype: str
    gradient: Any
    weights: Any
    master_extra: Any
    exp_avg: Any
    exp_avg_sq: Any
    shadow: Any


class HostState:
    """Moves whatever `state` holds into its own memory, and puts its tensors there instead."""

    def __init__(
        self, parameter: Tensor, state: dict[str, Any], rule: Rule, fresh_moment: float
    ) -> None:
        self._parameter, self._state = parameter, state
        self._layout, self._dtype = Layout(parameter), parameter.dtype
        self._arenas: list[_native.Arena] = []
        self._is_inherited = False
        self._moments = {
            name: self._layout.shaped(self._zeros(torch.float32)) for name in rule.moments
        }
        self._fields = rule.moments
        self._aliases = {name: Alias(moment) for name, moment in self._moments.items()}
        extra_dtype = _MASTER_EXTRA.get(parameter.dtype)
        self._extra = None if extra_dtype is None else self._zeros(extra_dtype)
        #: The bf16 weights as the last step left them. Nothing else shows a write through `.data`.
        self._shadow = self._zeros(torch.bfloat16) if self._dtype == torch.bfloat16 else None

        for name, moment in self._moments.items():
            if name in state:
                moment.copy_(state[name])
            elif fresh_moment:
                moment.fill_(fresh_moment)
        if (master := state.pop("master", None)) is not None and self._extra is not None:
            self._restore(self._layout.copy(master, "cpu", torch.float32), self._extra)
        state.update(
            self._moments,
            step=torch.tensor(float(state.get("step", 0)), dtype=torch.float32, device="cpu"),
        )

    def is_current(self, state: dict[str, Any]) -> bool:
        """False once the user has reset or replaced the state, or cast the parameter."""
        return (
            state is self._state
            and "step" in state
            and all(state.get(name) is moment for name, moment in self._moments.items())
            and self.fits_parameter()
        )

    def fits_parameter(self) -> bool:
        return (self._parameter.dtype, self._parameter.shape) == (self._dtype, self._layout.shape)

    def for_saving(self, state: dict[str, Any]) -> dict[str, Tensor]:
        """The moments that `state` still has, and the masters of 16-bit weights."""
        self._set_inherited(True)  # A forked process may be the one that saves.
        kept = [name for name, moment in self._moments.items() if state.get(name) is moment]
        saved = {name: self._aliases[name].hand_out().detach() for name in kept}
        return saved | (self.read_master() if "step" in state and self.fits_parameter() else {})

    def read_master(self) -> dict[str, Tensor]:
        """As an entry of the state, which weights in fp32 have no need of."""
        if self._extra is None:
            return {}
        weights = self._layout.copy(self._parameter, "cpu", self._dtype)
        extra = self._extra
        if self._shadow is not None:
            extra = extra * (self._shadow.view(torch.int16) == weights.view(torch.int16))
        master = torch.empty(self._layout.elements, dtype=torch.float32, device="cpu")
        _native.read_masters(DTYPE_NAMES[self._dtype], span(weights), span(extra), span(master))
        return {"master": self._layout.shaped(master)}

    @staticmethod
    def update_all(
        kernel: _native.InPlaceOptimizer, work: Iterable[tuple["HostState", _native.Group]]
    ) -> None:
        """Updates CPU parameters in one call. Others go one at a time, through a copy."""
        direct: list[tuple[HostState, _Update]] = []
        with uninterrupted():
            for host, group in work:
                weights, gradient = host._parameter.detach(), host._parameter.grad
                assert gradient is not None
                gradient = host._layout.dense(gradient)
                if (
                    type(weights) is Tensor
                    and weights.is_cpu
                    and weights.stride() == host._layout.strides
                ):
                    direct.append((host, host._update(group, weights, gradient)))
                    continue
                staged = _to_host(host._layout.dense(weights))
                kernel.step([host._update(group, staged, _to_host(gradient))])
                weights.copy_(
                    staged if staged.shape == weights.shape else host._layout.shaped(staged)
                )
                host._finish()
            kernel.step([update for _, update in direct])
            for host, _ in direct:
                host._finish()

    def _update(self, group: _native.Group, weights: Tensor, gradient: Tensor) -> _Update:
        self._set_inherited(any(alias.is_held() for alias in self._aliases.values()))
        spans = {self._fields[name]: span(moment) for name, moment in self._moments.items()}
        return _Update(
            group,
            int(self._state["step"]) + 1,
            DTYPE_NAMES[self._dtype],
            DTYPE_NAMES[gradient.dtype],
            span(gradient),
            span(weights),
            None if self._extra is None else span(self._extra),
            spans.get("exp_avg"),
            spans.get("exp_avg_sq"),
            None if self._shadow is None else span(self._shadow),
        )

    def _finish(self) -> None:
        self._state["step"] += 1
        torch.autograd.graph.increment_version(self._parameter)

    def _restore(self, master: Tensor, extra: Tensor) -> None:
        # The weights may be loaded before or after the optimizer. Wherever they turn out to be
        # these, they get their master back.
        weights = self._shadow
        if weights is None:
            weights = torch.empty(self._layout.elements, dtype=self._dtype, device="cpu")
        _native.write_masters(DTYPE_NAMES[self._dtype], span(master), span(weights), span(extra))

    def _zeros(self, dtype: torch.dtype) -> Tensor:
        elements = self._layout.elements
        if elements * dtype.itemsize < _HUGE_PAGE_BYTES:
            return torch.zeros(elements, dtype=dtype, device="cpu")
        self._arenas.append(arena := _native.Arena(elements * dtype.itemsize))
        return tensor_at(arena.address(), elements, dtype, arena)

    def _set_inherited(self, inherited: bool) -> None:
        if inherited != self._is_inherited:
            self._is_inherited = inherited
            for arena in self._arenas:
                arena.set_inherited(inherited)


def _to_host(dense: Tensor) -> Tensor:
    if dense.is_cuda:
        refuse_capture()
    if dense.is_cuda and 0 < dense.nbytes <= _MAX_PINNED_BYTES:
        flat = pinned.empty(dense.nbytes, dense.device)
        if flat is not None:
            return flat.view(dense.dtype).as_strided(dense.shape, dense.stride()).copy_(dense)
    return dense.cpu()
