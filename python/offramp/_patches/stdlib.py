"""The hook that Python's standard library lacks."""

import os
from collections.abc import Callable
from functools import cache, wraps
from typing import NoReturn


@cache
def before_bare_exits(hook: Callable[[], None]) -> None:
    """From now on, calls `hook` before a successful `os._exit`, which skips `atexit`. A rank that
    `multiprocessing` has forked ends that way."""
    bare_exit = os._exit

    @wraps(bare_exit)
    def exit_after_hook(status: int) -> NoReturn:
        try:
            if status == 0:
                hook()
        finally:
            bare_exit(status)

    os._exit = exit_after_hook
