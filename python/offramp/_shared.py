"""What the slots of one engine share."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from offramp import _native
from offramp import _torch_internals as internals
from offramp._device_plan import DevicePlan
from offramp._gate import Link, Source
from offramp._host_memory import HostMemory
from offramp._log import warn
from offramp._pool import Pool
from offramp._ranks import Ranks
from offramp._reduction import Reduction
from offramp._tensors import Layout

if TYPE_CHECKING:
    from offramp._gradients import GradientSlot
    from offramp._weights import WeightSlot


#: For each thread that is inside `engine.backward`, that engine.
_IN_BACKWARD: dict[int, "Shared"] = {}


class Shared:
    def __init__(
        self,
        native: _native.Engine,
        device: torch.device,
        ranks: Ranks,
        accumulation_steps: int,
        plan: DevicePlan,
        pool: Pool,
        memory: HostMemory,
    ) -> None:
        self._native: _native.Engine | None = native
        self.device, self.ranks = device, ranks
        #: Its part in the job's budget, on the device and in RAM.
        self.plan, self.pool, self.memory = plan, pool, memory
        #: Whether the engine is a job of the service that had its weights already.
        self.is_resumed = native.resumed() is not None
        ranks.on_failure = native.fail
        #: Set if there are several ranks.
        self.reduction: Reduction | None = None
        self.accumulation_steps = accumulation_steps
        self.loss_scale = native.loss_scale()
        #: Changes whenever an update may have started. A weight is waited for once in each.
        self.epoch = 0
        #: The one weight whose write the engine has not been told of, so that a loop over its rows
        #: costs one comparison.
        self.last_written: WeightSlot | None = None
        self.warned_of_partial_window = False
        self._warned_of_unscaled_loss = False
        #: The gradients that hold counted micro-batches.
        self.counted: list[GradientSlot] = []
        #: Lives as long as the backward of a loss that came from `engine.scale`, however it ends.
        self._scaled_backward: Callable[[], object] = lambda: None
        self._watched_backward: int | None = None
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

    def close(self) -> None:
        self.native.detach()
        self._native = None
        self.pool.leave(self)
        self.memory.release(self)
        self.ranks.close()

    def settle(self) -> None:
        """Raises a latched failure, and ends the reduction of a backward that raised."""
        self.native.check()
        if self.reduction is not None:
            self.reduction.finish()

    def backward(self, loss: torch.Tensor, **options: bool) -> None:
        """Runs the backward of a loss that has its share of the window already."""
        self.settle()
        if self.reduction is not None:
            self.reduction.begin()  # Also on a rank whose loss reaches none of the parameters.
        _IN_BACKWARD[threading.get_ident()] = self
        try:
            self.scaled(loss).backward(**options)
        finally:
            _IN_BACKWARD.pop(threading.get_ident(), None)
        self.settle()

    def scaled(self, loss: torch.Tensor) -> torch.Tensor:
        return loss if self.loss_scale == 1 else loss.float() * self.loss_scale

    def missing_factor(self) -> float:
        """What the running backward's gradients lack, to be as `engine.backward` makes them."""
        starter = _IN_BACKWARD.get(threading.get_ident())
        if starter is None and self.device.type == "cuda":  # Hooks run on the device's thread.
            running = list(_IN_BACKWARD.values())
            starter = self if self in running else next(iter(running), None)
        if starter is not None:
            # It may be another engine's, as when a generator's loss flows through its critic.
            return self.loss_scale / starter.loss_scale
        if self.loss_scale == 1 or self._scaled_backward() is not None:
            return 1 / self.accumulation_steps
        if not self._warned_of_unscaled_loss:
            self._warned_of_unscaled_loss = True
            warn(
                "a plain loss.backward() runs without the fp16 loss scale, so small gradients "
                "become zero. Use engine.backward(loss) or engine.scale(loss).backward()"
            )
        return self.loss_scale / self.accumulation_steps

    def note_scaled_backward(self, _: torch.Tensor) -> None:
        def marker() -> None:
            self._scaled_backward = lambda: None

        internals.after_backward(marker)
        self._scaled_backward = weakref.ref(marker)

    def pace_backward(self) -> None:
        """Bounds the gradients that wait on the device, and lands them all as backward ends."""
        if self._watched_backward != (running := internals.backward_id()):
            self._watched_backward = running
            internals.after_backward(self._end_backward)
        self.native.wait_gradients_below(self.plan.gradient_bytes_in_flight)

    def _end_backward(self) -> None:
        self.settle()
        # A module's zero_grad() emptied `.grad`, and this backward may not have reached them all.
        for gradient in self.counted:
            gradient.reconcile()
        self.native.wait_gradients()


class ParameterSource(Source):
    """The weights or the gradient of the engine's parameter number `index`."""

    def __init__(
        self,
        shared: Shared,
        index: int,
        parameter: torch.Tensor,
        layout: Layout,
        dtype: torch.dtype,
    ) -> None:
        self._shared, self._index, self._layout, self._dtype = shared, index, layout, dtype
        # A tensor holds its hooks and `.grad` where the collector cannot see them, so a strong
        # reference back from either would keep the model and the engine alive for ever.
        self._parameter_ref = weakref.ref(parameter)

    @property
    def _parameter(self) -> torch.Tensor:
        parameter = self._parameter_ref()
        if parameter is None:
            raise RuntimeError("the parameter that this tensor belongs to no longer exists")
        return parameter

    def _new_link(self) -> Link:
        return Link(self, self._dtype, self._shared.device, self._layout.elements)


_LIVE: "weakref.WeakSet[Shared]" = weakref.WeakSet()


def _close_gates_in_child() -> None:
    # The next use of a weight now asks the engine, which refuses in a forked process.
    for shared in _LIVE:
        shared.epoch += 1


os.register_at_fork(after_in_child=_close_gates_in_child)
