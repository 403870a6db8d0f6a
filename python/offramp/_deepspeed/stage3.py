"""The attributes that stage 3 gives parameters, modules and its optimizer, as TRL reads them.

A weight is whole wherever it is used here, so all of them are inert. There is no `ds_id`, which is
how most scripts ask whether a parameter has to be gathered.
"""

import enum
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from offramp._engine.engine import Engine
from offramp._gate.lazy import LazyTensor
from offramp._params.weights import Weights

ZeroParamStatus = enum.Enum("ZeroParamStatus", ["AVAILABLE", "NOT_AVAILABLE", "INFLIGHT"])
#: `zero.Init` leaves the first on a parameter, and `imitate` the second.
_MARKS = ("offramp_serial", "offramp_stage_3")


class _IfStage3:
    """On the class, since an attribute of the object would be pickled and copied with it."""

    def __init__(self, name: str, read: Callable[[Any], object]) -> None:
        self._name, self._read = name, read

    def __get__(self, owner: Tensor | None, _: type) -> object:
        if owner is None:
            return self
        # Under hooks, a function's backward gets another tensor for the weight that it saved.
        source = owner.offramp_link.source if isinstance(owner, LazyTensor) else None
        marked = source.parameter if isinstance(source, Weights) and not source.is_orphan else owner
        if not any(mark in vars(marked) for mark in _MARKS):
            raise AttributeError(f"{self._name} exists only under stage 3")
        return self._read(owner)


def add_attributes() -> None:
    of_parameters: dict[str, Callable[[Tensor], object]] = {
        "ds_status": lambda _: ZeroParamStatus.AVAILABLE,
        "ds_shape": lambda parameter: parameter.shape,
        "ds_numel": Tensor.numel,
        "ds_active_sub_modules": lambda _: set(),
    }
    for name, read in of_parameters.items():
        for kind in (nn.Parameter, LazyTensor):
            setattr(kind, name, _IfStage3(name, read))
    # On every module, since Dynamo reads all that `dir` lists.
    nn.Module.ds_external_parameters = staticmethod(tuple)  # type: ignore[attr-defined]


def imitate(engine: Engine) -> None:
    for parameter in engine.module.parameters():
        vars(parameter)["offramp_stage_3"] = True
    if engine.optimizer is not None:
        vars(engine.optimizer).update(
            module=engine.module,
            forward_hooks=[],
            backward_hooks=[],
            _register_deepspeed_module=lambda *_: None,
        )
