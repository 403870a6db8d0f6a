"""Makes `import deepspeed` give Offramp, in one process and with nothing installed.

This file and `finder` run as every process of `offramp run` starts, so they leave PyTorch alone.
"""

import sys

from offramp._deepspeed.finder import Finder

#: Each decides, as it is imported, whether DeepSpeed exists.
_DECIDE_ON_IMPORT = (
    "deepspeed",
    "accelerate",
    "transformers.integrations.deepspeed",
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
