"""Makes `import deepspeed` give Offramp, in one process and with nothing installed.

This file and `finder` run as every process of `offramp run` or `offramp exec` starts, so they
leave PyTorch alone.
"""

import os
import sys

from offramp._deepspeed.finder import Finder

#: Each decides, as it is imported, whether DeepSpeed exists.
_DECIDE_ON_IMPORT = (
    "deepspeed",
    "accelerate",
    "transformers.integrations.deepspeed",
    "transformers.trainer_utils",
    "lightning",
    "pytorch_lightning",
)


def replace_deepspeed() -> None:
    """From now on `import deepspeed` gives Offramp in this process, as under `offramp run`.

    Call it before importing DeepSpeed, Transformers, Accelerate or Lightning.
    """
    if any(isinstance(finder, Finder) for finder in sys.meta_path):
        return
    for name in _DECIDE_ON_IMPORT:
        if name in sys.modules:
            raise RuntimeError(
                f"offramp.replace_deepspeed() must come before {name.partition('.')[0]} is "
                "imported. Move it to the top; in a notebook, restart the kernel too"
            )
    sys.meta_path.insert(0, Finder())


def variables_for_children() -> dict[str, str]:
    """With these in its environment, a process gets Offramp for DeepSpeed's package and command."""

    def put_first(variable: str, folder: str) -> str:
        own = os.path.join(os.path.dirname(__file__), folder)
        others = os.environ.get(variable, os.defpath if variable == "PATH" else "")
        return os.pathsep.join(filter(None, [own, others]))

    return {
        "PYTHONPATH": put_first("PYTHONPATH", "startup"),
        "PATH": put_first("PATH", "commands"),
        "OFFRAMP_PYTHON": sys.executable,
    }
