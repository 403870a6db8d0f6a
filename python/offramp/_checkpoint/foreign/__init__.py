"""Reads the checkpoints that DeepSpeed saves, without DeepSpeed and without running their code."""

from offramp._checkpoint.foreign.saved import SavedByDeepSpeed, with_empty_groups

__all__ = ["SavedByDeepSpeed", "with_empty_groups"]
