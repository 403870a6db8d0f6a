"""What several commands share: sizes, and the choice between text and JSON."""

import argparse
import json
import re

from offramp import _native
from offramp._auto import VARIABLE, checked_folder

_LEAST_BARE_BYTES = 4096


def size(text: str) -> int:
    """Bytes, written as in a config. A bare number too small to mean bytes means GiB."""
    is_bare = re.fullmatch(r"\d+(\.\d*)?", text.strip())
    written = f"{text.strip()}GiB" if is_bare and float(text) < _LEAST_BARE_BYTES else text
    try:
        config = _native.Config.from_json(json.dumps({"offramp": {"host_memory": written}}), 1)
        return int(json.loads(config.to_json())["host_memory_bytes"])
    except (TypeError, ValueError):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 8GiB or 500MB") from None


def count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) <= 1_000_000:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to a million")
    return int(text)


def add_auto_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--auto", action="store_true", help="offload a script that has no DeepSpeed config")
    add("--nvme-path", "--nvme_path", metavar="DIR", help="with --auto: where RAM overflows to")


def auto_variables(arguments: argparse.Namespace) -> dict[str, str]:
    if (path := arguments.nvme_path) is not None and not arguments.auto:
        raise ValueError("--nvme-path needs --auto. A config names its own nvme_path")
    return {VARIABLE: "" if path is None else checked_folder(path)} if arguments.auto else {}


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
