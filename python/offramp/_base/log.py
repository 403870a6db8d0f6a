"""The `offramp` logger, and warnings that point at the user's own line."""

import logging
import os
import sys
import warnings

import torch

import offramp

_LIBRARY_FOLDERS = tuple(
    os.path.dirname(path) + os.sep for path in (offramp.__file__, torch.__file__)
)


class _UnlessConfigured(logging.Handler):
    """Prints notices until the program sets up logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            print(f"offramp: {record.getMessage()}", file=sys.stderr)


logger = logging.getLogger("offramp")
logger.addHandler(_UnlessConfigured())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
#: Remarks on a config, which is what `deepspeed.logger` controls. Trainer turns that down, and must
#: not take the start-up line and the timings that the config asks for with it.
notices = logger.getChild("notices")


def warn(message: str) -> None:
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
