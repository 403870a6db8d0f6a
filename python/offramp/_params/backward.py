"""One engine's backward passes: their scale, their pace, and what must happen as each ends."""

import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress

import torch

from offramp._base import torch_internals as internals
from offramp._base.interrupts import handlers_deferred
from offramp._base.log import warn
from offramp._params.connection import Connection
from offramp._params.sharded import HostGradient
from offramp._ranks.reduction import Reducible, Reduction

#: For each thread that is inside `engine.backward`, that engine's.
_RUNNING: dict[int, "Backward"] = {}
#: The weights and biases of a gated MLP.
_MOST_RECENT = 6


class Backward:
    def __init__(
        self, connection: Connection, accumulation_steps: int, bytes_in_flight: int
    ) -> None:
        self.connection, self.accumulation_steps = connection, accumulation_steps
        self._bytes_in_flight = bytes_in_flight
        #: The engine decides it, and tells it with each step's outcome.
        self.loss_scale = connection.native.loss_scale()
        #: Set if there are several ranks.
        self.reduction: Reduction | None = None
        #: The gradients that hold counted micro-batches.
        self.counted: Sequence[Reducible] = []
        self._warned_of_partial_window = self._warned_of_unscaled_loss = False
        #: Lives as long as the backward of a loss that came from `engine.scale`, however it ends.
        self._scaled_backward: Callable[[], object] = lambda: None
        self._watched_backward: int | None = None
        self._has_arrivals = False
        #: The last backward that was looked at, and whether a forward had started it.
        self._origin = (-1, False)
        #: The latest arrivals, oldest first, with their bytes.
        self._recent: dict[HostGradient, int] = {}
        #: Hears of what a backward raises.
        self.on_error: Callable[[BaseException], None] = lambda _: None
        #: Has the engine take in parameters that have begun to train.
        self.admit_newcomers: Callable[[], None] = lambda: None

    def run(self, loss: torch.Tensor, **options: bool) -> None:
        """Runs the backward of a loss that has its share of the window already."""
        self.conclude()
        with handlers_deferred():
            self.admit_newcomers()
            self._run(loss, options)

    def _run(self, loss: torch.Tensor, options: dict[str, bool]) -> None:
        if self.reduction is not None:
            self.reduction.begin()  # Also on a rank whose loss reaches none of the parameters.
        thread = threading.get_ident()
        outer, _RUNNING[thread] = _RUNNING.get(thread), self
        try:
            self.scaled(loss).backward(**options)
        except Exception as error:
            self.on_error(error)
            raise
        finally:
            del _RUNNING[thread]
            if outer is not None:
                _RUNNING[thread] = outer
        self.conclude()

    def conclude(self) -> None:
        """Raises a latched failure, and ends the reduction of the last pass, even if it raised."""
        self.connection.native.check()
        while self._recent:
            self._recent.popitem()[0].send_back()
        if self.reduction is not None:
            self.reduction.finish()

    def add(self, host: HostGradient, dense: torch.Tensor, factor: float, has_sum: bool) -> None:
        """On one rank. A loss that runs a backward for each of its chunks gives the same few
        gradients over and over, and those add up on the GPU until something else comes."""
        if not dense.is_cuda:
            return host.add(dense, factor)
        is_again, recent = self._recent.pop(host, None) is not None, self._recent
        recent[host] = dense.nbytes
        while len(recent) > _MOST_RECENT or (
            sum(recent.values()) - max(recent.values()) > self._bytes_in_flight
        ):
            del recent[oldest := next(iter(recent))]
            oldest.send_back()
        if is_again and has_sum:
            with suppress(torch.OutOfMemoryError):
                return host.add_on_device(dense, factor)
        return host.add(dense, factor)

    def scaled(self, loss: torch.Tensor) -> torch.Tensor:
        return loss if self.loss_scale == 1 else loss.float() * self.loss_scale

    def missing_factor(self) -> float:
        """What the running backward's gradients lack, to be as `engine.backward` makes them."""
        starter = _RUNNING.get(threading.get_ident())
        if starter is None and self.connection.device.type == "cuda":
            running = list(_RUNNING.values())  # Hooks run on the device's thread.
            starter = self if self in running else next(iter(running), None)
        if starter is not None:
            # It may be another engine's, as when a generator's loss flows through its critic.
            return self.loss_scale / starter.loss_scale
        is_scaled = self.loss_scale == 1 or self._scaled_backward() is not None
        if is_scaled and self.accumulation_steps == 1:
            return 1.0
        if self._is_inside_forward():  # A tiled loss divides by whatever it needs to.
            return 1.0 if is_scaled else self.loss_scale
        if is_scaled:
            return 1 / self.accumulation_steps
        if not self._warned_of_unscaled_loss:
            self._warned_of_unscaled_loss = True
            warn(
                "a plain loss.backward() runs without the fp16 loss scale, so small gradients "
                "become zero. Use engine.backward(loss) or engine.scale(loss).backward()"
            )
        return self.plain_factor

    @property
    def plain_factor(self) -> float:
        """What the gradients of a plain `loss.backward()` lack."""
        return self.loss_scale / self.accumulation_steps

    def _is_inside_forward(self) -> bool:
        if self._origin[0] != (running := internals.backward_id()):
            self._origin = running, internals.backward_is_inside_forward()
        return self._origin[1]

    def note_scaled(self, _: torch.Tensor) -> None:
        def marker() -> None:
            self._scaled_backward = lambda: None

        internals.after_backward(marker)
        self._scaled_backward = weakref.ref(marker)

    def warn_of_partial_window(self) -> None:
        if not self._warned_of_partial_window:
            self._warned_of_partial_window = True
            warn(
                "zero_grad() came between a backward and its engine.step(), inside an accumulation "
                "window. That backward is already added to the counted micro-batches, so all of "
                "them are kept. Call zero_grad() before backward, or not at all"
            )

    def pace(self) -> None:
        """Bounds the gradients that wait on the device, and lands them all as backward ends."""
        self._has_arrivals = True
        if self._watched_backward != (running := internals.backward_id()):
            self._watched_backward = running
            internals.after_backward(self._land_all)
        self.connection.native.wait_gradients_below(self._bytes_in_flight)

    @internals.left_uncompiled
    def _land_all(self) -> None:
        # Each backward that was nested in this one calls too.
        if not self._has_arrivals:
            return
        self._has_arrivals = False
        if not (self._recent and self._is_inside_forward()):  # Or its next chunk may follow.
            self.conclude()
        self.admit_newcomers()
        # A module's zero_grad() emptied `.grad`, and this backward may not have reached them all.
        for gradient in self.counted:
            gradient.reconcile()
        self.connection.native.wait_gradients()
