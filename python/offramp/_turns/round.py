"""A *round*: micro-batches that pass each block together, one at a time.

Each runs on a thread of its own, and waits as it reaches a block. That is a *stop*. Those that
wait at the same stop then run, in their order, up to their next one, which is a *stretch*. Between
two stretches none runs, and the caller's thread is in charge.

Design note on order. Each gradient must add up as in the usual order, whichever paths the
micro-batches take. So one enters a block's backward only when no earlier one has that still before
it. For a weight outside the blocks, it waits until each earlier one has given its part or ended.
The first unfinished micro-batch thus never waits for another, and no round can stand still.
"""

import threading
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from operator import attrgetter
from typing import Any, NamedTuple

from offramp._turns.baton import Baton, current_core
from offramp._turns.crew import Crew

#: After Ctrl-C, the time that a micro-batch gets to reach a stop, before it is raised in.
_GRACE_SECONDS = 1.0


class Stop(NamedTuple):
    """They sort in the order in which a pass reaches them."""

    is_backward: bool
    #: The block's; negated in backward.
    place: int


START = Stop(False, -1)


class Unwound(BaseException):
    """Ends a micro-batch whose round has failed."""


class _Here(threading.local):
    turn: "Turn | None" = None


#: Has the `turn` that this thread is running, if any.
HERE = _Here()


class Turn:
    """One micro-batch. Only its own thread calls its methods."""

    def __init__(self, round: "Round", index: int, work: Callable[[], Any]) -> None:
        self.round, self.index, self._work = round, index, work
        self.stop, self.has_begun, self.is_done = START, False, False
        self.result: Any = None
        #: The places of the blocks whose backward is running or still to come.
        self.trail: list[int] = []
        #: The gradient that it waits to give, and those of its kind that it has given.
        self.awaited: Hashable | None = None
        self.given: set[Hashable] = set()
        #: The last that it has called in a forward.
        self.last_site: Any = None
        self.baton = Baton()

    def reach(self, place: int, has_backward: bool) -> int:
        """In forward. Returns what `return_to` takes for this visit."""
        if (stop := Stop(False, place)) != self.stop:
            # What it has changed for this pass, the next micro-batch may change back.
            self.round.is_disturbed |= self.stop == START or stop < self.stop
            self.stop = stop
            self._wait()
        if has_backward:
            self.trail.append(place)
        return len(self.trail) - 1

    def return_to(self, visit: int, may_go_on: bool = False) -> None:
        """In backward. If it `may_go_on`, it waits only if its gradients would come too early."""
        if visit < len(self.trail) - self.stop.is_backward:
            del self.trail[visit + 1 :]
            self.stop = Stop(True, -self.trail[visit])
            if not (may_go_on and self.round.is_due(self)):
                self._wait()

    def recompute(self, place: int) -> None:
        """A checkpoint may run several blocks again, and so waits before the first."""
        if place in self.trail:
            self.return_to(len(self.trail) - 1 - self.trail[::-1].index(place))

    def give(self, gradient: Hashable) -> None:
        """Returns when it may add to a gradient that belongs to no block."""
        self.awaited = gradient
        if not self.round.is_due(self):
            self._wait()
        self.awaited = None
        self.given.add(gradient)

    def run(self) -> None:
        HERE.turn = self
        try:
            self.result = self._work()
        except BaseException as error:
            self.round.fail(error)
        finally:
            HERE.turn, self.is_done = None, True
            self.round.pass_on()

    def hand_over(self) -> None:
        """Returns when it is this one's turn again."""
        self.baton.wait(self.round.pass_on)

    def _wait(self) -> None:
        if self.round.error is None and not self.round.is_void:
            self.round.wait(self)
        if self.round.error is not None:
            raise Unwound


class Round:
    def __init__(self, crew: Crew, wait: Callable[[Turn], None]) -> None:
        """`wait` has a micro-batch hand over."""
        self._crew, self.wait = crew, wait
        self.turns: list[Turn] = []
        self.stop = START
        self.error: BaseException | None = None
        #: What ends with the stretch, and the bytes of each block that it keeps on the device.
        self.stretch, self.kept_bytes = ExitStack(), list[int]()
        #: The largest batch's size over the first one's, which shows a block its input.
        self.largest_ratio = 1.0
        #: The engines whose modules have been called.
        self.engines: set[object] = set()
        #: Ends the stretch early, for a look at the modules.
        self.is_disturbed = False
        #: If its results will be thrown away, each micro-batch just runs to its end.
        self.is_void = False
        self._running: Turn | None = None
        self._latest: Turn | None = None
        self._rests = threading.Event()
        #: Where a micro-batch last ran.
        self._core = current_core()

    def admit(self, work: Callable[[], Any]) -> None:
        self.turns.append(Turn(self, len(self.turns), work))

    def is_alone(self) -> bool:
        return not any(turn.has_begun for turn in self.turns[1:])

    def is_in_forward(self) -> bool:
        return not all(turn.is_done or turn.stop.is_backward for turn in self.turns)

    def is_over(self) -> bool:
        return all(turn.is_done for turn in self.turns)

    def is_due(self, turn: Turn) -> bool:
        """Whether no earlier micro-batch may still give a gradient that this one is about to."""
        if turn.awaited is None and not turn.stop.is_backward:
            return True
        earlier, place = self.turns[: turn.index], -turn.stop.place
        if turn.awaited is not None:
            return all(one.is_done or turn.awaited in one.given for one in earlier)
        for one in earlier:
            if not one.is_done and (not one.stop.is_backward or place in one.trail):
                return False
        return True

    def next_stop(self) -> Stop | None:
        return None if (turn := self._choose()) is None else turn.stop

    def run_stretch(self) -> None:
        """Raises what a micro-batch has raised, once all have unwound."""
        if self.error is None and (turn := self._choose()) is not None:
            self.stop, self.is_disturbed = turn.stop, False
            self._run_from(turn)
        if self.error is not None:
            self.unwind()
            raise self.error

    def end_stretch(self) -> None:
        self.kept_bytes.clear()
        self.stretch.close()

    def fail(self, error: BaseException) -> None:
        """The first error counts. It may come from a signal's handler."""
        self.error = self.error or error

    def unwind(self) -> None:
        self.fail(Unwound())
        stuck = self._running  # Only after a second Ctrl-C.
        if stuck is not None and not self._rests.wait(_GRACE_SECONDS):
            self._crew.raise_in(stuck.index, Unwound)
            self._rests.wait(_GRACE_SECONDS)
        stuck = self._running
        for turn in self.turns:
            if turn.has_begun and not turn.is_done and turn is not stuck:
                self._run_from(turn)

    def close(self) -> list[Turn]:
        """Returns its turns. Circles through them and the error's traceback would keep the
        batches and a failed pass's activations until Python next collects garbage."""
        self.unwind()
        self.end_stretch()
        turns, self.turns, self.error = self.turns, [], Unwound()
        self._running = self._latest = None
        return turns

    def pass_on(self) -> None:
        """On the thread that has just come to a stop or to its end."""
        self._core = current_core()
        turn = None if self.error is not None or self.is_disturbed else self._choose()
        if turn is not None and turn.stop == self.stop:
            self._wake(turn)
        else:
            self._running = None
            self._rests.set()

    def _run_from(self, turn: Turn) -> None:
        self._rests.clear()
        self._wake(turn)
        is_late = False
        while not self._rests.wait(_GRACE_SECONDS):
            if is_late and (running := self._running) is not None:
                self._crew.raise_in(running.index, Unwound)
            is_late = isinstance(self.error, KeyboardInterrupt)

    def _wake(self, turn: Turn) -> None:
        self._running = self._latest = turn
        if turn.has_begun:
            turn.baton.hand_over(self._core)
        else:
            turn.has_begun = True
            self._crew.start(turn.index, turn.run)

    def _choose(self) -> Turn | None:
        waiting = [turn for turn in self.turns if not turn.is_done]
        if self.is_void:  # The one that has changed the modules may change them back.
            return self._latest if self._latest in waiting else next(iter(waiting), None)
        # One that waits with a gradient may hold logits too, so no later one must join it.
        for turn in waiting:
            if turn.awaited is not None:
                if self.is_due(turn):
                    return turn
                waiting = waiting[: waiting.index(turn)]
                break
        for turn in waiting:
            if turn.stop == self.stop and self.is_due(turn):
                return turn
        return next(filter(self.is_due, sorted(waiting, key=attrgetter("stop"))), None)
