"""What several commands share: sizes, and the choice between text and JSON."""

import argparse
import json

from offramp import _native


def size(text: str) -> int:
    """Bytes, written as in a config."""
    try:
        config = _native.Config.from_json(json.dumps({"offramp": {"host_memory": text}}), 1)
        return int(json.loads(config.to_json())["host_memory_bytes"])
    except (TypeError, ValueError):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 8GiB or 500MB") from None


def count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) <= 1_000_000:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to a million")
    return int(text)


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
