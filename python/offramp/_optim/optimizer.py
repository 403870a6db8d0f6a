"""What the optimizers of `offramp.optim` share: the step, and state that stays in RAM."""

import os
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from offramp import _native
from offramp._base.optimizer_internals import load_with_hooks, save_with_hooks
from offramp._base.rules import Rule
from offramp._gate.model import check_trainable
from offramp._optim.saved_state import (
    loose_state,
    match_saved_state,
    pack_groups,
    restore_groups,
    restore_loose_state,
)
from offramp._optim.state import HostState


class HostOptimizer(Optimizer):
    rule: ClassVar[Rule]

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        for key in {"lr", "weight_decay", "initial_accumulator_value"} & defaults.keys():
            _native.check_hyperparameter(key, defaults[key])
        self._kernel: _native.InPlaceOptimizer | None = None
        self._hosts: dict[Tensor, HostState] = {}
        super().__init__(params, defaults)
        for group in self.param_groups:
            self.rule.read_group(group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient."""
        with torch.enable_grad():
            loss = closure() if closure else None
        groups = [self.rule.read_group(group) for group in self.param_groups]
        work = [
            (self._host(parameter), hyperparameters)
            for group, hyperparameters in zip(self.param_groups, groups, strict=True)
            for parameter in group["params"]
            if parameter.grad is not None
        ]
        self._kernel = self._kernel or _native.InPlaceOptimizer()
        with torch.no_grad():
            HostState.update_all(self._kernel, work)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """PyTorch's format, with a "master" beside the moments of 16-bit weights."""
        return save_with_hooks(self, self._pack)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Unlike PyTorch's, keeps the state in RAM and in fp32."""
        load_with_hooks(self, self._load, state_dict)

    def _pack(self) -> dict[str, Any]:
        parameters = (parameter for group in self.param_groups for parameter in group["params"])
        state = {key: self._saved(p) for key, p in enumerate(parameters) if p in self.state}
        return {
            "state": state | loose_state(self.state),
            "param_groups": pack_groups(self.param_groups),
        }

    def _saved(self, parameter: Tensor) -> dict[str, Any]:
        host, state = self._hosts.get(parameter), self.state[parameter]
        return dict(state) if host is None else state | host.for_saving(state)

    def _load(self, state_dict: dict[str, Any]) -> None:
        saved = match_saved_state(self.rule, self.param_groups, state_dict)
        restore_groups(self.param_groups, state_dict)
        for group in self.param_groups:
            for parameter in group["params"]:
                self._hosts.pop(parameter, None)
                self.state.pop(parameter, None)
                if state := saved.get(id(parameter)):
                    self.state[parameter].update(state)
                if state and "step" in state:
                    self._host(parameter)
        restore_loose_state(self.state, state_dict)

    def __getstate__(self) -> dict[str, Any]:
        saved = {
            parameter: self._saved(parameter)
            for parameter in list(self.state)
            if isinstance(parameter, Tensor)
        }
        saved |= loose_state(self.state)
        return super().__getstate__() | {
            "state": type(self.state)(dict, saved),
            "_kernel": None,
            "_hosts": {},
        }

    def _host(self, parameter: Tensor) -> HostState:
        host, state = self._hosts.get(parameter), self.state[parameter]
        if host is None or not host.is_current(state):
            check_trainable(f"of shape {tuple(parameter.shape)}", parameter, parameter.dtype)
            # A reset of the moments leaves the masters alone.
            if host is not None and "master" not in state and host.fits_parameter():
                state.update(host.read_master())
            host = self._hosts[parameter] = HostState(
                parameter, state, self.rule, self.rule.fresh_moment(self.defaults)
            )
            _WITH_STATE.add(self)
        return host


class _LeftInParent:
    """Stands for state whose memory a forked child lacks, so that it raises instead of crashing."""

    def _refuse(self, *_: object) -> NoReturn:
        raise RuntimeError(
            "a forked process cannot use its parent's offramp.optim optimizer. Give it a "
            "state_dict() taken before the fork"
        )

    __getattr__ = __getitem__ = __contains__ = __iter__ = __len__ = _refuse


def _hide_state_in_child() -> None:
    for optimizer in _WITH_STATE:
        vars(optimizer)["state"] = _LeftInParent()


_WITH_STATE: "weakref.WeakSet[HostOptimizer]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_hide_state_in_child)
