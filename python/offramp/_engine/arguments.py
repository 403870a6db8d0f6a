"""DeepSpeed's flags, for a script's own parser."""

from argparse import ArgumentParser


def add_config_arguments(parser: ArgumentParser) -> ArgumentParser:
    """Adds `--deepspeed` and `--deepspeed_config`, which `initialize(args=...)` reads."""
    group = parser.add_argument_group("Offramp")
    group.add_argument("--deepspeed", action="store_true", help="for the script's own use")
    group.add_argument("--deepspeed_config", help="the path of a DeepSpeed config")
    return parser
