"""Keeps a signal's handler, which may save or raise, from seeing half of a step."""

import ctypes
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import FrameType
from typing import Any

_NUMBERS = sorted(map(int, signal.valid_signals()))
_is_deferring = False
_sigaction = ctypes.CDLL(None).sigaction
#: More than a `struct sigaction` has.
_ACTION_BYTES = 256


class PromptHandler:
    """A handler that takes note or raises, and so is deferred no more than a plain Ctrl-C."""


def handlers_deferred() -> AbstractContextManager[None]:
    """Runs the script's handlers after the block. A plain Ctrl-C still ends it, like any error."""
    return _deferred(_NUMBERS, but=signal.default_int_handler)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Defers Ctrl-C too, so the block must not wait for long."""
    with handlers_deferred(), _deferred([signal.SIGINT, signal.SIGTERM]):
        yield


@contextmanager
def on_ctrl_c(action: Callable[[], None]) -> Iterator[None]:
    """In the block, a first plain Ctrl-C calls `action`, and only a second one raises."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return

    def handler(*_: object) -> None:
        _set_handler(signal.SIGINT, signal.default_int_handler)
        action()

    _set_handler(signal.SIGINT, handler)
    try:
        yield
    finally:
        _set_handler(signal.SIGINT, signal.default_int_handler)


def _set_handler(number: int, handler: Callable[[int, FrameType | None], Any]) -> None:
    """Only Python's, and not one that C code, such as `faulthandler`, has put in front of it."""
    _sigaction(number, None, action := ctypes.create_string_buffer(_ACTION_BYTES))
    signal.signal(number, handler)
    _sigaction(number, action, None)


class _Deferral:
    def __init__(self, number: int, handler: Callable[[int, FrameType | None], Any]) -> None:
        self._number, self._handler = number, handler
        self._is_over = self._has_come = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._is_over:  # Code in the block has kept this, as the handler before its own.
            self._handler(number, frame)
        else:
            self._has_come = True

    def end(self) -> None:
        self._is_over = True
        if id(signal.getsignal(self._number)) == id(self):
            _set_handler(self._number, self._handler)
        if self._has_come:
            self._handler(self._number, sys._getframe())


@contextmanager
def _deferred(numbers: list[int], but: object = None) -> Iterator[None]:
    global _is_deferring
    is_outermost = not _is_deferring
    if threading.current_thread() is not threading.main_thread() or (but and not is_outermost):
        yield
        return
    with ExitStack() as endings:
        for number in numbers:
            handler = signal.getsignal(number)
            if callable(handler) and not (
                but and (handler is but or isinstance(handler, PromptHandler))
            ):
                endings.callback((deferral := _Deferral(number, handler)).end)
                _set_handler(number, deferral)
        try:
            _is_deferring = True
            yield
        finally:
            _is_deferring = not is_outermost
