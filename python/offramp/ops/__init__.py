"""DeepSpeed's optimizer classes."""

from offramp.ops import adam

__all__ = ["adam"]
