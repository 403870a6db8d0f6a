"""Under `offramp.auto`, `save_state` and `load_state` use the engines' own checkpoints.

Accelerate's would hold all state in RAM at once.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from offramp._gate.state_dict import with_frozen_unread
from offramp._patches.accelerate.accelerator import link_of
from offramp._patches.checked import around

if TYPE_CHECKING:
    from offramp._engine.engine import Engine

Theirs = Callable[..., Any]


def adjust(accelerator: type) -> None:
    around(accelerator, "save_state", _save, uses=["_save_model_state_pre_hook", "_optimizers"])
    around(accelerator, "load_state", _load, uses=["_load_model_state_pre_hook", "_optimizers"])


def _engines(accelerator: Any) -> dict[str, Engine]:
    """By their tags, which are those that they have under a config."""
    links = filter(None, map(link_of, accelerator._optimizers))
    own = () if accelerator.deepspeed_plugin is not None else links
    return {f"pytorch_model{f'_{at}' * bool(at)}": link.engine for at, link in enumerate(own)}


def _save(theirs: Theirs, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    if not (engines := _engines(accelerator)):
        return theirs(accelerator, *args, **kwargs)
    models, optimizers, owned = accelerator._models, accelerator._optimizers, _modules_of(engines)
    accelerator._optimizers = [one for one in optimizers if not link_of(one)]
    if accelerator._save_model_state_pre_hook:  # It may write the model in a form of its own.
        # Accelerate numbers the files, and the load leaves ours out.
        accelerator._models = sorted(models, key=owned.__contains__)
        # Such a hook mostly drops the weights that it is given, and saves an adapter.
        accelerator.get_state_dict = partial(_state_for_hooks, accelerator.get_state_dict)
    else:
        accelerator._models = [one for one in models if one not in owned]
    try:
        folder = theirs(accelerator, *args, **kwargs)
    finally:
        accelerator._models, accelerator._optimizers = models, optimizers
        vars(accelerator).pop("get_state_dict", None)
    for tag, engine in engines.items():
        engine.save_checkpoint(folder, tag)
    return folder


def _state_for_hooks(theirs: Theirs, *args: Any, **kwargs: Any) -> dict[str, Any]:
    return with_frozen_unread(partial(theirs, *args, **kwargs))


def _load(theirs: Theirs, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    if not (engines := _engines(accelerator)):
        return theirs(accelerator, *args, **kwargs)
    optimizers, folders = accelerator._optimizers, []
    owned = _modules_of(engines)

    def leave_ours_out(models: list[Any], folder: str) -> None:
        """Only now is the folder known. What a run without Offramp has saved loads as it is."""
        if all(os.path.isdir(os.path.join(folder, tag)) for tag in engines):
            folders.append(folder)
            models[:] = [one for one in models if one not in owned]
            accelerator._optimizers[:] = [one for one in optimizers if not link_of(one)]

    accelerator._optimizers = list(optimizers)
    try:
        with accelerator.register_load_state_pre_hook(leave_ours_out):
            result = theirs(accelerator, *args, **kwargs)
    finally:
        accelerator._optimizers = optimizers
    for tag, engine in engines.items() if folders else ():
        engine.load_checkpoint(folders[0], tag)
    return result


def _modules_of(engines: dict[str, Engine]) -> set[Any]:
    return {module for engine in engines.values() for module in engine.module.modules()}
