"""Leads Lightning's DeepSpeed strategy to Offramp's."""

from types import ModuleType
from typing import Any, NoReturn

from offramp._patches.checked import target

_LOSS_SCALE_KEYS = (
    "loss_scale",
    "initial_scale_power",
    "loss_scale_window",
    "hysteresis",
    "min_loss_scale",
)


def lead_to_our_strategy(strategies: ModuleType) -> None:
    """Lightning's strategy turns its arguments into a config, and ours runs with that."""
    theirs = target(strategies, "DeepSpeedStrategy")

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        from offramp.lightning import OfframpStrategy

        if cls is not theirs:
            raise TypeError(
                f"Offramp cannot run {cls.__name__}, a subclass of DeepSpeedStrategy. Derive it "
                "from offramp.lightning.OfframpStrategy"
            )
        kept = ["config", "_timeout", "exclude_frozen_parameters", *_LOSS_SCALE_KEYS]
        target(theirs, "__init__", uses=kept)
        asked: Any = object.__new__(theirs)
        asked.__init__(*args, **kwargs)
        loss_scale = {key: getattr(asked, key) for key in _LOSS_SCALE_KEYS}
        return OfframpStrategy(
            {"fp16": loss_scale} | asked.config,
            exclude_frozen_parameters=asked.exclude_frozen_parameters,
            accelerator=asked.accelerator,
            parallel_devices=asked.parallel_devices,
            cluster_environment=asked.cluster_environment,
            precision_plugin=asked._precision_plugin,
            process_group_backend=asked.process_group_backend,
            timeout=asked._timeout,
        )

    theirs.__new__ = staticmethod(new)


def refuse_their_strategy(strategies: ModuleType) -> None:
    def new(*_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            f"Offramp cannot run {strategies.__name__}.DeepSpeedStrategy. Use the Trainer from "
            "lightning.pytorch"
        )

    target(strategies, "DeepSpeedStrategy").__new__ = staticmethod(new)
