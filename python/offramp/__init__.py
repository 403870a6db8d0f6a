"""Train PyTorch models too large for the GPU, with the optimizer in RAM or on NVMe."""

from offramp import optim, utils, zero
from offramp._engine import Engine
from offramp._initialize import initialize
from offramp._native import __version__

__all__ = ["Engine", "__version__", "initialize", "optim", "utils", "zero"]
