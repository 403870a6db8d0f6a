"""Tensors without memory, and the sources of their values that need no engine."""
