"""Has the first Ctrl-C or SIGTERM finish Trainer's step and save a checkpoint before it stops."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
from transformers.trainer_callback import TrainerCallback

from offramp._base.interrupts import PromptHandler
from offramp._base.log import logger

_DEFAULTS: dict[signal.Signals, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}
_NOTICE = b"offramp: this step will end and be saved. Send the signal again to stop at once\n"


class _Stop(PromptHandler, TrainerCallback):
    def __init__(self, trainer: Any) -> None:
        self._accelerator, self._process = trainer.accelerator, os.getpid()
        #: The signal that this rank has had, and the one that all have agreed to stop for.
        self._received = self._agreed = 0

    def __call__(self, number: int, _: object) -> None:
        if os.getpid() != self._process:  # Ctrl-C reaches a DataLoader's workers too.
            return
        if self._received:
            _stop(number)
        self._received = number
        os.write(2, _NOTICE)  # The signal may have come in the middle of a print.

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._agreed = self._received
        if (accelerator := self._accelerator).num_processes > 1:
            own = torch.tensor([self._received], device=accelerator.device)
            self._agreed = int(accelerator.gather(own).max())
        control.should_save |= bool(self._agreed)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """The rest of the script would take the model for trained."""
        if self._agreed:
            self._accelerator.wait_for_everyone()
            if args.should_save:
                step, folder = state.global_step, args.output_dir
                logger.info("step %d is saved in %s, for resume_from_checkpoint", step, folder)
            _stop(self._agreed)

    def end(self) -> None:
        """It may have come after the last step."""
        if self._received:
            _stop(self._received)


def _stop(number: int) -> NoReturn:
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


@contextmanager
def stopping_on_signals(trainer: Any) -> Iterator[None]:
    """A signal that the script handles or ignores stays its own."""
    stop = _Stop(trainer)
    with ExitStack() as block:
        trainer.add_callback(stop)
        block.callback(trainer.remove_callback, stop)
        is_main = threading.current_thread() is threading.main_thread()
        for number, default in _DEFAULTS.items() if is_main else ():
            if signal.getsignal(number) is default:
                signal.signal(number, stop)
                block.callback(_restore, number, stop)
        yield
    stop.end()


def _let_child_be_terminated() -> None:
    """Or a pool that the script closes would wait for its workers for ever."""
    if isinstance(stop := signal.getsignal(signal.SIGTERM), _Stop):
        _restore(signal.SIGTERM, stop)


os.register_at_fork(after_in_child=_let_child_be_terminated)


def _restore(number: signal.Signals, stop: _Stop) -> None:
    if signal.getsignal(number) is stop:
        signal.signal(number, _DEFAULTS[number])
