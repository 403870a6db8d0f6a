"""A whole model in the engine: its takeover, its budget, its step and its counters."""
