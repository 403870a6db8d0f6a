"""The optimizers of `offramp.optim`, which need no engine."""
