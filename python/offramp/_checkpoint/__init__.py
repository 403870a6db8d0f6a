"""Checkpoints, as far as they concern PyTorch. The engine writes and reads the files."""

from offramp._checkpoint.loading import Wanted, load, open_saved
from offramp._checkpoint.saving import save, save_safetensors, save_weights

__all__ = ["Wanted", "load", "open_saved", "save", "save_safetensors", "save_weights"]
