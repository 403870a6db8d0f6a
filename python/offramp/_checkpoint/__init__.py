"""Checkpoints, as far as they concern PyTorch. The engine writes and reads the files."""

from offramp._checkpoint.loading import Wanted, load
from offramp._checkpoint.saving import save, save_weights

__all__ = ["Wanted", "load", "save", "save_weights"]
