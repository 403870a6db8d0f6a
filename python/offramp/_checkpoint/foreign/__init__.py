"""Reads the checkpoints that DeepSpeed saves, without DeepSpeed and without running their code."""

from offramp._checkpoint.foreign.saved import SavedByDeepSpeed, fields_of, with_empty_groups

__all__ = ["SavedByDeepSpeed", "fields_of", "with_empty_groups"]
