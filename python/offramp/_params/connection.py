"""A model's way to its engine, which runs in this process or in the service."""

import os
import weakref

import torch

from offramp import _native
from offramp._base.tensors import Layout
from offramp._gate.lazy import Link, Source
from offramp._ranks.group import Ranks, Request
from offramp._ranks.reduction import Reduction


class Connection:
    def __init__(self, native: _native.Engine, device: torch.device, ranks: Ranks) -> None:
        self._native: _native.Engine | None = native
        self.device, self.ranks = device, ranks
        #: Set while there are several ranks.
        self.reduction: Reduction | None = None
        #: Whether the engine is a job of the service that had its weights already.
        self.is_resumed = native.resumed() is not None
        #: Changes whenever an update may have started. A weight is waited for once in each.
        self.epoch = 0
        ranks.serve_from(native)
        _LIVE.add(self)

    @property
    def native(self) -> _native.Engine:
        if self._native is None:
            raise RuntimeError(
                "this engine was destroyed, or its parameters were given to a newer one"
            )
        return self._native

    @property
    def is_closed(self) -> bool:
        return self._native is None

    def meet(self, request: Request, index: int = 0) -> None:
        """Returns when every rank is ready for the collectives of `request`."""
        if self.reduction is not None:
            self.reduction.meet(request, index)

    def move_to(self, native: _native.Engine) -> None:
        """Goes on with an engine that has taken over from this one."""
        self._native = native
        self.epoch += 1
        self.ranks.serve_from(native)

    def close(self, is_job: bool) -> None:
        native, self._native, self.reduction = self.native, None, None
        self.ranks.close(waits_for_readers=is_job)  # Nothing reaches a job that is detached.
        native.detach()


class ParameterSource(Source):
    """The weights or the gradient of the engine's parameter number `index`."""

    def __init__(
        self,
        connection: Connection,
        index: int,
        parameter: torch.Tensor,
        layout: Layout,
        dtype: torch.dtype,
    ) -> None:
        self._connection, self._index, self._layout, self.dtype = connection, index, layout, dtype
        # A tensor holds its hooks where the collector cannot see them, so a strong reference back
        # from one would keep the model and the engine alive for ever.
        self._parameter_ref = weakref.ref(parameter)

    @property
    def connection(self) -> Connection:
        return self._connection

    @property
    def is_orphan(self) -> bool:
        return self._parameter_ref() is None

    @property
    def is_converted(self) -> bool:
        """Whether the script has given the parameter another type or device than the engine's."""
        parameter = self.parameter
        return parameter.dtype is not self.dtype or parameter.device != self._connection.device

    @property
    def parameter(self) -> torch.Tensor:
        parameter = self._parameter_ref()
        if parameter is None:
            raise RuntimeError("the parameter that this tensor belongs to no longer exists")
        return parameter

    def _new_link(self) -> Link:
        return Link(self, self.dtype, self._connection.device, self._layout.elements)


_LIVE: "weakref.WeakSet[Connection]" = weakref.WeakSet()


def _close_gates_in_child() -> None:
    # The next use of a weight now asks the engine, which refuses in a forked process.
    for connection in _LIVE:
        connection.epoch += 1


os.register_at_fork(after_in_child=_close_gates_in_child)
