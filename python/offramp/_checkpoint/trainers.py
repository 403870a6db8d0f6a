"""Libraries that count steps themselves, and take that count only from a checkpoint."""

import traceback

_TRAINERS = {"transformers.trainer": "Trainer", "lightning.pytorch.trainer.trainer": "Lightning"}


def calling_trainer() -> str | None:
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return next((_TRAINERS[name] for name in modules if name in _TRAINERS), None)
