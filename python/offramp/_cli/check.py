"""Read a config as the engine would, and print what it comes to.

It exits with 2, and the cause, if the config would be refused.
"""

import argparse
import json
from typing import Any

from offramp import _native
from offramp._cli._options import add_json_flag, count
from offramp._native import format_bytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", help="a DeepSpeed config, or Accelerate's launcher file")
    parser.add_argument("--ranks", type=count, help="default: the launcher file's, or 1")
    add_json_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    config = _native.Config.from_any_path(arguments.config, arguments.ranks)
    resolved = json.loads(config.to_json())
    if arguments.json:
        print(json.dumps(resolved, indent=2))
        return 0
    notices = resolved.pop("notices")
    settings = resolved.pop("batch") | resolved
    width = max(map(len, settings))
    for name, value in settings.items():
        if value is not None and name.endswith("_bytes"):
            print(f"{name.removesuffix('_bytes'):<{width}}  {format_bytes(value)}")
        elif value not in (None, []) or name in ("gradient_clipping", "optimizer", "scheduler"):
            print(f"{name:<{width}}  {_as_text(value)}")
    for notice in notices:
        print(f"{notice['level']}: {notice['message']}")
    return 0


def _as_text(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}: {_as_text(item)}" for key, item in value.items())
    return value if isinstance(value, str) else "none" if value is None else json.dumps(value)
