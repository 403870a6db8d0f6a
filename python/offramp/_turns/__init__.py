"""Micro-batches that take turns at each block: their order, threads, random numbers and state."""
