"""What `run.sh` runs: the tests that need a GPU, side by side, and then the race alone."""

from pathlib import Path

#: The unpacked bundle.
ROOT = Path(__file__).parent.parent
