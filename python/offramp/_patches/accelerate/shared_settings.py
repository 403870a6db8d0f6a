"""The settings that both an Accelerate script and its config can give.

Where one is silent the other's applies, and where they differ that is an error. Accelerate itself
lets the config win, and fills its gaps with values of its own.
"""

import copy
import inspect
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from offramp._patches.checked import around, target

Theirs = Callable[..., Any]
ACCUMULATION, CLIPPING = "gradient_accumulation_steps", "gradient_clipping"
#: The arguments of each scheduler that a script has values for.
SCHEDULE_KEYS = {
    "warmuplr": ("warmup_max_lr", "warmup_num_steps"),
    "warmupdecaylr": ("warmup_max_lr", "warmup_num_steps", "total_num_steps"),
    "warmupcosinelr": ("warmup_num_steps", "total_num_steps"),
}
_PRECISIONS = ("fp16", "bf16")


def adjust(module: ModuleType) -> None:
    plugin = target(module, "DeepSpeedPlugin")
    reader = target(sys.modules["accelerate.utils.deepspeed"], "HfDeepSpeedConfig")
    around(reader, "__init__", _read_config, ["config_file_or_dict"], ["config"])
    around(plugin, "__post_init__", _make_plugin, uses=[ACCUMULATION, CLIPPING])
    around(plugin, "set_mixed_precision", _set_precision, ["mixed_precision"])


def contradiction(key: str, value: object, own: str) -> ValueError:
    return ValueError(
        f"the config's {key} is {value}, but the script {own}. Set the config's to \"auto\", or "
        "make them equal"
    )


@contextmanager
def agreed(
    accelerator: Any, optimizer: Any, scheduler: Any, loaders: list[Any]
) -> Iterator[float | None]:
    """A block in which the plugin's config is that of one engine. Gives its limit for clipping,
    or None if that is the script's affair."""
    config = accelerator.deepspeed_plugin.deepspeed_config
    steps, has_trainer = (
        accelerator.gradient_accumulation_steps,
        "offramp_has_trainer" in vars(accelerator),
    )
    if not has_trainer and steps != 1 and config[ACCUMULATION] not in ("auto", steps):
        raise contradiction(ACCUMULATION, config[ACCUMULATION], f"accumulates {steps} batches")
    kept = {key: config[key] for key in ("optimizer", "scheduler", CLIPPING) if key in config}
    config.update(copy.deepcopy(kept))
    try:
        if has_trainer:
            # Trainer has made its optimizer from these. It clips, and divides the loss, by itself.
            accelerator.gradient_accumulation_steps = config[ACCUMULATION]
            for key in kept:
                del config[key]
        elif optimizer is not None:
            _agree_on_batches(accelerator, config, loaders)
            _agree_on_optimizer(config, optimizer)
            _agree_on_scheduler(accelerator, config, scheduler)
        elif "optimizer" in config and accelerator._optimizers:
            del config["optimizer"]  # It was for the model that came with a `DummyOptim`.
            config.pop("scheduler", None)
        limit = config.get(CLIPPING, "auto")
        if limit == "auto" and (optimizer is not None or "optimizer" not in config):
            config[CLIPPING] = 0.0
        yield None if limit == "auto" else float(limit or 0)
    finally:
        config[CLIPPING] = "auto"
        config.update(kept)
        if has_trainer:
            accelerator.gradient_accumulation_steps = steps


def params_of(section: dict[str, Any]) -> dict[str, Any]:
    params: dict[str, Any] = section.get("params") or {}
    section["params"] = params
    return params


def _read_config(theirs: Theirs, reader: Any, *args: Any, **kwargs: Any) -> None:
    theirs(reader, *args, **kwargs)
    for key in (ACCUMULATION, CLIPPING):
        reader.config.setdefault(key, "auto")
    for section in map(reader.config.get, _PRECISIONS):
        if isinstance(section, dict):
            section.setdefault("enabled", "auto")
    # It is the default, and Accelerate refuses any "auto" that it cannot fill.
    if isinstance(own := reader.config.get("offramp"), dict) and own.get("turns") == "auto":
        del own["turns"]


def _make_plugin(theirs: Theirs, plugin: Any) -> None:
    asked = {key: getattr(plugin, key) for key in (ACCUMULATION, CLIPPING)}
    theirs(plugin)
    for key, value in asked.items():
        if value not in (None, "auto", plugin.deepspeed_config[key]):
            raise contradiction(key, plugin.deepspeed_config[key], f"gives the plugin {value}")


def _set_precision(theirs: Theirs, plugin: Any, mixed_precision: str) -> None:
    config = plugin.deepspeed_config
    if mixed_precision in _PRECISIONS:
        # The section that Accelerate would add rounds every input to fp16.
        config.setdefault(mixed_precision, {"enabled": True})
    theirs(plugin, mixed_precision)
    is_off = mixed_precision in _PRECISIONS and not config[mixed_precision].get("enabled")
    if is_off and not (config.get("torch_autocast") or {}).get("enabled"):
        raise contradiction(f"{mixed_precision}.enabled", "false", f"asks for {mixed_precision}")


def _agree_on_batches(accelerator: Any, config: dict[str, Any], loaders: list[Any]) -> None:
    sizes = [loader.batch_size for loader in loaders]
    # A loader of single items may be giving whole batches.
    if not sizes or not all(size and size > 1 for size in sizes):
        return
    ranks, steps = accelerator.num_processes, accelerator.gradient_accumulation_steps
    sizes = [size // ranks if accelerator.split_batches else size for size in sizes]
    window = steps if config[ACCUMULATION] == "auto" else config[ACCUMULATION]
    for key, times in {
        "train_micro_batch_size_per_gpu": 1,
        "train_batch_size": window * ranks,
    }.items():
        own = [size * times for size in sizes]
        if isinstance(config.get(key), int) and config[key] not in own:
            raise contradiction(key, config[key], f"has batches of {own[0]}")


def _agree_on_optimizer(config: dict[str, Any], optimizer: Any) -> None:
    if not config.get("optimizer"):
        return
    if hasattr(optimizer, "param_groups"):  # Accelerate refuses a section beside a real one.
        _apply_section(config.pop("optimizer"), optimizer)
        return
    own = _chosen(optimizer, "lr", "weight_decay") | optimizer.kwargs
    params = params_of(config["optimizer"])
    _merge("optimizer", params, own)
    for key in ("betas", "eps"):  # Accelerate has no value for these.
        if params.get(key) == "auto":
            del params[key]


def _apply_section(section: dict[str, Any], optimizer: Any) -> None:
    from offramp._base.config import Config
    from offramp._engine import sections

    given, params = sections.given_keys({"optimizer": section}, "optimizer"), params_of(section)
    # The decay tells Adam from AdamW, so one that is left open is the script's.
    section["params"] = {"weight_decay": 0.0} | {key: params[key] for key in given}
    wanted = Config({"optimizer": section}, 1).optimizer
    assert wanted is not None
    sections.apply_to_optimizer(wanted, given, optimizer)


def _agree_on_scheduler(accelerator: Any, config: dict[str, Any], scheduler: Any) -> None:
    if not config.get("scheduler") or not hasattr(scheduler, "lr_scheduler_callable"):
        return
    from offramp._engine.sections import refuse_second_scheduler

    name, params = str(config["scheduler"].get("type")), params_of(config["scheduler"])
    keys = SCHEDULE_KEYS.get(name.lower(), ())
    own = _chosen(scheduler, "warmup_num_steps", "total_num_steps")
    if scheduler.lr_scheduler_callable is not None:
        raise refuse_second_scheduler({"name": name}, "its lr_scheduler_callable")
    if "warmup_num_steps" in own and not keys:
        raise refuse_second_scheduler({"name": name}, "a warm-up")
    total = own.get("total_num_steps")
    # Accelerate's scripts count the steps of all ranks.
    if total and not accelerator.split_batches and params.get("total_num_steps") != total:
        own["total_num_steps"] = math.ceil(total / accelerator.num_processes)
    _merge("scheduler", params, {key: own[key] for key in keys if key in own} | scheduler.kwargs)
    if "warmup_max_lr" not in keys:
        return
    optimizer, peak = scheduler.optimizer, params.get("warmup_max_lr", "auto")
    if peak == "auto":
        params["warmup_max_lr"] = None  # Each group's own rate.
    elif isinstance(peak, float):
        is_real = hasattr(optimizer, "defaults")
        rate = (optimizer.defaults if is_real else _chosen(optimizer, "lr")).get("lr", peak)
        if rate not in (peak, (config.get("optimizer") or {}).get("params", {}).get("lr")):
            raise contradiction("scheduler.params.warmup_max_lr", peak, f"has the rate {rate}")


def _chosen(dummy: Any, *names: str) -> dict[str, Any]:
    """Those of its arguments that are not at their defaults."""
    defaults = inspect.signature(type(dummy)).parameters
    values = {name: getattr(dummy, name, None) for name in names}
    return {k: v for k, v in values.items() if k in defaults and v != defaults[k].default}


def _merge(section: str, params: dict[str, Any], own: Mapping[str, Any]) -> None:
    for key, value in own.items():
        value = list(value) if isinstance(value, tuple) else value
        if params.get(key) in ("auto", None):
            params[key] = value
        elif (list(params[key]) if isinstance(params[key], tuple) else params[key]) != value:
            raise contradiction(f"{section}.params.{key}", params[key], f"gives {value}")
