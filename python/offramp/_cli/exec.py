"""Run any command with Offramp in DeepSpeed's place.

In the command and in every process that it starts, `import deepspeed` and the `deepspeed` launcher
give Offramp. For example: offramp exec accelerate launch --config_file zero3.yaml train.py
"""

import argparse
import os
import signal
import sys

from offramp._cli._options import add_auto_flags, auto_variables
from offramp._cli._suspend import suspend_descendants_with_this_process
from offramp._deepspeed import variables_for_children

_CANNOT_RUN, _NOT_FOUND = 126, 127


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "offramp exec [--auto [--nvme-path DIR]] COMMAND [ARGS ...]"
    add_auto_flags(parser)
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND")


def run(arguments: argparse.Namespace) -> int:
    words = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    if not words:
        raise ValueError("name the command to run")
    return become(words, auto_variables(arguments))


def become(words: list[str], variables: dict[str, str]) -> int:
    """Returns only if the command cannot run."""
    suspend_descendants_with_this_process()
    # Python ignores these, and the command would inherit that.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    try:
        os.execvpe(words[0], words, os.environ | variables_for_children() | variables)
    except OSError as cause:
        print(f"offramp exec: cannot run {words[0]}: {cause.strerror}", file=sys.stderr)
        return _NOT_FOUND if isinstance(cause, FileNotFoundError) else _CANNOT_RUN
