"""What the optimizers of `offramp.optim` share: the step, and state that stays in RAM."""

import os
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from offramp import _native
from offramp._base.rules import Rule
from offramp._gate.model import check_trainable
from offramp._optim.saved_state import match_saved_state, restore_groups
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
        packed = super().state_dict()
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        for key, state in packed["state"].items():
            if host := self._hosts.get(parameters[key]):
                packed["state"][key] = state | host.for_saving()
        return packed

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Unlike PyTorch's, keeps the state in RAM and in fp32."""
        saved = match_saved_state(self.rule, self.param_groups, state_dict)
        restore_groups(self.param_groups, state_dict)
        for group in self.param_groups:
            for parameter in group["params"]:
                self._hosts.pop(parameter, None)
                self.state.pop(parameter, None)
                if state := saved.get(id(parameter)):
                    self.state[parameter].update(state)
                    self._host(parameter)

    def __getstate__(self) -> dict[str, Any]:
        saved = {
            p: state | (self._hosts[p].for_saving() if p in self._hosts else {})
            for p, state in self.state.items()
        }
        return super().__getstate__() | {
            "state": type(self.state)(dict, saved),
            "_kernel": None,
            "_hosts": {},
        }

    def _host(self, parameter: Tensor) -> HostState:
        host, state = self._hosts.get(parameter), self.state[parameter]
        if host is None or not host.is_current(state):
            check_trainable(f"of shape {tuple(parameter.shape)}", parameter, parameter.dtype)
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
