"""The `offramp` command. Each module here is a subcommand, with `add_arguments` and `run`.

None imports PyTorch until it runs, and then only if it has to.
"""

import argparse
import importlib
import pkgutil
import sys
from collections.abc import Sequence

from offramp._native import __version__

_BAD_INPUT, _INTERRUPTED = 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="offramp", description="Train PyTorch models too large for the GPU."
    )
    parser.add_argument("--version", action="version", version=f"offramp {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for _, name, _ in pkgutil.iter_modules(__path__):
        if not name.startswith("_"):
            module = importlib.import_module(f"{__name__}.{name}")
            summary = (module.__doc__ or "").partition("\n")[0]
            command = commands.add_parser(name, help=summary, description=module.__doc__)
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except (OSError, RuntimeError, ValueError) as failure:
        print(f"offramp {arguments.command}: {failure}", file=sys.stderr)
        return _BAD_INPUT
    except KeyboardInterrupt:
        return _INTERRUPTED
