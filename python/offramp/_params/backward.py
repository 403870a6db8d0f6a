"""One engine's backward passes: their scale, their pace, and what must happen as each ends."""

import math
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress

import torch

from offramp._base import torch_internals as internals
from offramp._base.interrupts import handlers_deferred
from offramp._params import starts
from offramp._params.connection import Connection
from offramp._params.sharded import HostGradient
from offramp._ranks.reduction import Reducible, Reduction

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
        #: The gradients that hold counted micro-batches.
        self.counted: Sequence[Reducible] = []
        #: Whether there has been a backward since the last step, of a micro-batch or a window.
        self.has_uncounted = False
        self.parameters = weakref.WeakValueDictionary[int, torch.Tensor]()
        self.most_hidden_factor = math.inf
        self._watched_backward: int | None = None
        self._has_arrivals = False
        #: The latest arrivals, oldest first, with their bytes.
        self._recent: dict[HostGradient, int] = {}
        #: Hears of what a backward raises.
        self.on_error: Callable[[BaseException], None] = lambda _: None
        #: Has the engine take in parameters that have begun to train.
        self.admit_newcomers: Callable[[], None] = lambda: None

    @property
    def reduction(self) -> Reduction | None:
        return self.connection.reduction

    def receive_from(self, forwards: starts.Forwards) -> None:
        self.forwards = forwards
        starts.add_receiver(self)

    def run(self, loss: torch.Tensor, **options: bool) -> None:
        """Runs the backward of a loss that has its share of the window already."""
        self.conclude()
        with handlers_deferred():
            self.admit_newcomers()
            self._run(loss, options)

    def _run(self, loss: torch.Tensor, options: dict[str, bool]) -> None:
        if self.reduction is not None:
            self.reduction.begin()  # Also on a rank whose loss reaches none of the parameters.
        self.note_uncounted()
        try:
            scaled = self.scaled(loss)
            with starts.by_an_engine(self.loss_scale):
                scaled.backward(**options)
        except Exception as error:
            self.on_error(error)
            raise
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
        # The engine scales in fp32, where some of PyTorch's kernels round the factor first.
        if is_again and has_sum and factor <= torch.finfo(host.dtype).max:
            with suppress(torch.OutOfMemoryError):
                return host.add_on_device(dense, factor)
        return host.add(dense, factor)

    def scaled(self, loss: torch.Tensor) -> torch.Tensor:
        if self.loss_scale == 1:
            return loss
        if (scaled := loss.float() * self.loss_scale).grad_fn is not None:
            scaled.grad_fn.metadata[starts.SCALED_BY] = self.loss_scale  # type: ignore[index]
        return scaled

    def missing_factor(self) -> float:
        """What the running backward's gradients lack, to be as `engine.backward` makes them."""
        return starts.current().missing_factor(self)

    @property
    def plain_factor(self) -> float:
        """What the gradients that a plain `loss.backward()` gives other tensors lack."""
        return self.loss_scale / self.accumulation_steps

    def note_uncounted(self) -> None:
        """From here until the next step, `zero_grad()` clears the whole window."""
        # A module's has emptied `.grad` unseen, and that was before this backward.
        for gradient in () if self.has_uncounted else self.counted:
            gradient.reconcile()
        self.has_uncounted = True

    def count(self, gradients: Sequence[Reducible]) -> None:
        """Hears of a step, or a load, after which only `gradients` hold values."""
        self.counted, self.has_uncounted = gradients, False

    def pace(self) -> None:
        """Bounds the gradients that wait on the device, and lands them all as backward ends."""
        self._has_arrivals = True
        self.note_uncounted()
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
        if not (self._recent and starts.current().is_plain):  # Or a loss's next chunk may follow.
            self.conclude()
        self.admit_newcomers()
        self.connection.native.wait_gradients()
