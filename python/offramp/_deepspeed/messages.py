"""DeepSpeed's helpers for logging."""

import logging
from collections.abc import Container

import torch.distributed as dist

from offramp._base.log import logger, notices
from offramp._deepspeed.accelerator import Accelerator
from offramp._native import format_bytes

_LEVELS = ("debug", "info", "warning", "error", "critical")


def set_log_level_from_string(
    log_level_str: str, custom_logger: logging.Logger | None = None
) -> None:
    if log_level_str.lower() not in _LEVELS:
        raise ValueError(f"the log level must be one of {_LEVELS}, not {log_level_str!r}")
    (custom_logger or notices).setLevel(log_level_str.upper())


def log_dist(
    message: object, ranks: Container[int] | None = None, level: int = logging.INFO
) -> None:
    """Logs on these ranks, where -1 stands for all. A process that is in no group always logs."""
    rank = dist.get_rank() if dist.is_initialized() else -1
    if rank == -1 or (ranks is not None and (rank in ranks or -1 in ranks)):
        notices.log(level, "[Rank %d] %s", rank, message)


def see_memory_usage(message: object, force: bool = False) -> None:
    """With `force`, the first rank logs its device's memory, and begins a new peak."""
    if not force or (dist.is_initialized() and dist.get_rank() != 0):
        return
    device = Accelerator()
    sizes = device.memory_allocated(), device.max_memory_allocated(), device.memory_reserved()
    logger.info("%s: %s in use, %s at the peak, %s reserved", message, *map(format_bytes, sizes))
    device.reset_peak_memory_stats()
