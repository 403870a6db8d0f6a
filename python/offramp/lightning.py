"""Trains a LightningModule on Offramp: `Trainer(strategy=OfframpStrategy(config))`."""

import copy
import io
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.fabric.utilities.device_dtype_mixin import _update_properties
from lightning.pytorch.core.optimizer import _MockOptimizer
from lightning.pytorch.plugins.precision import HalfPrecision, Precision
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import GradClipAlgorithmType
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch import Tensor
from torch.optim import Optimizer

from offramp import zero
from offramp._base.config import Config
from offramp._base.devices import on_device
from offramp._base.network import joining_ranks
from offramp._engine import sections
from offramp._engine.engine import Engine
from offramp._engine.floats import MixedPrecision
from offramp._engine.initialize import initialize

__all__ = ["OfframpStrategy"]

_SECTIONS = {
    "32-true": None,
    "bf16-mixed": "bf16",
    "bf16-true": "bf16",
    "16-mixed": "fp16",
    "16-true": "fp16",
}
_TAG = "checkpoint"


class OfframpStrategy(DDPStrategy):
    """`config` is a DeepSpeed config: a dict, or the path of a JSON file.

    Accumulation, clipping and precision come from the Trainer. Other keywords are `DDPStrategy`'s.
    """

    strategy_name = "offramp"

    def __init__(
        self,
        config: Mapping[str, Any] | str | os.PathLike[str] | None = None,
        *,
        exclude_frozen_parameters: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if self._ddp_kwargs:
            raise TypeError(f"OfframpStrategy does not take {', '.join(self._ddp_kwargs)}")
        if isinstance(config, str | os.PathLike):
            config = json.loads(Path(config).read_bytes())
        assert not isinstance(config, str | os.PathLike)
        self.config: dict[str, Any] = copy.deepcopy(dict(config or {}))
        #: It outlives `fit`, so that the Trainer can go on to test or to save.
        self.engine: Engine | None = None
        self._exclude_frozen_parameters = exclude_frozen_parameters
        #: The config's `gradient_clipping`; None if it leaves that to the Trainer.
        self._limit: float | None = None
        self._is_started = self._engine_has_loaded = False

    def setup_distributed(self) -> None:
        assert self.cluster_environment is not None
        self.set_world_ranks()
        cluster = self.cluster_environment
        os.environ.update(MASTER_ADDR=cluster.main_address, MASTER_PORT=str(cluster.main_port))
        with joining_ranks(self.world_size, rank=self.global_rank):
            super().setup_distributed()

    def setup_environment(self) -> None:
        super().setup_environment()
        self._is_started = self._engine_has_loaded = False
        if not isinstance(self.precision_plugin, _EnginePrecision):
            self.precision_plugin = _EnginePrecision(self, self.precision_plugin.precision)
        self._settings = self._merge_with_trainer()
        self._resolved = Config(self._settings, self.world_size)

    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        yield  # Lightning's own builds the model on the GPU, which it may not fit.

    @contextmanager
    def model_sharded_context(self) -> Iterator[None]:
        with zero.Init(config_dict_or_path=self._settings, enabled=self._resolved.stage == 3):
            yield

    def setup(self, trainer: pl.Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        self._start_engine()

    def teardown(self) -> None:
        # Lightning's own moves the model and the optimizer's state, which the engine holds.
        assert self.accelerator is not None
        self.accelerator.teardown()
        self.checkpoint_io.teardown()

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """Its entries read their weights only if they are used."""
        state = self._module.state_dict(keep_vars=True)
        return {name: v.detach() if isinstance(v, Tensor) else v for name, v in state.items()}

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Tensor]:
        return {}  # The engine writes it, without a copy in RAM.

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        """Writes an engine's checkpoint folder or, for weights only, Lightning's usual file."""
        if "optimizer_states" not in checkpoint or self.engine is None:
            return super().save_checkpoint(checkpoint, filepath, storage_options)
        if storage_options is not None or "://" in str(filepath):
            raise ValueError(f"Offramp saves to a local folder, without options: {filepath}")
        # Inside the engine's checkpoint, so that a crash cannot leave one without the other.
        torch.save(checkpoint | {"state_dict": {}}, rest := io.BytesIO())
        self.engine.save_checkpoint(
            self.broadcast(filepath),
            tag=_TAG,
            client_state={"lightning": self.broadcast(rest.getvalue())},
            exclude_frozen_parameters=self._exclude_frozen_parameters,
        )
        return None

    def load_checkpoint(
        self, checkpoint_path: Any, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Reads such a folder, or a file from any strategy."""
        if not os.path.isdir(checkpoint_path):
            return super().load_checkpoint(checkpoint_path, weights_only)
        _, client_state = self._start_engine().load_checkpoint(
            checkpoint_path,
            tag=_TAG,
            load_module_strict=self._module.strict_loading,
            load_module_only=not self._is_fitting,
        )
        if not client_state or "lightning" not in client_state:
            raise ValueError(f"{checkpoint_path} is not a checkpoint of OfframpStrategy")
        self._engine_has_loaded = True
        rest = io.BytesIO(client_state["lightning"])
        checkpoint: dict[str, Any] = torch.load(rest, "cpu", weights_only=weights_only)
        return checkpoint

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if not self._engine_has_loaded:
            super().load_model_state_dict(checkpoint, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if not self._engine_has_loaded:
            (state,) = checkpoint["optimizer_states"]
            self.optimizers[0].load_state_dict(state)

    @property
    def _module(self) -> pl.LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def _is_fitting(self) -> bool:
        return self._module.trainer.state.fn == TrainerFn.FITTING

    def _merge_with_trainer(self) -> dict[str, Any]:
        trainer, settings = self._module.trainer, copy.deepcopy(self.config)
        given = Config(settings, self.world_size)
        is_given = settings.get("gradient_accumulation_steps") not in (None, "auto")
        accumulates = is_given or given.accumulation_steps > 1
        differs = accumulates and given.accumulation_steps != trainer.accumulate_grad_batches
        if self._is_fitting and differs:
            raise ValueError(
                f"the config accumulates {given.accumulation_steps} batches, but the Trainer's "
                f"accumulate_grad_batches is {trainer.accumulate_grad_batches}"
            )
        # Lightning counts the batches and divides the loss.
        settings.pop("train_batch_size", None)
        settings["gradient_accumulation_steps"] = 1

        is_silent = settings.get("gradient_clipping", "auto") == "auto"
        self._limit = None if is_silent else given.gradient_clipping
        if clip := trainer.gradient_clip_val:
            self._check_limit(clip)
        by_value = trainer.gradient_clip_algorithm == GradClipAlgorithmType.VALUE
        by_hand = is_overridden("configure_gradient_clipping", self._module)
        if is_silent or (clip and not by_value and not by_hand):
            settings["gradient_clipping"] = 0.0

        precision = self.precision_plugin.precision
        if precision not in _SECTIONS:
            raise ValueError(f"Offramp cannot train with precision={precision!r}")
        if section := _SECTIONS[precision]:
            if given.precision not in (None, torch.half if section == "fp16" else torch.bfloat16):
                raise ValueError(
                    f"the config trains in {given.precision}, but the Trainer's precision is "
                    f"{precision!r}"
                )
            is_off = (settings.get(section) or {}).get("enabled") is False
            if is_off:
                raise ValueError(
                    f"the config's {section}.enabled is false, but the Trainer's precision is "
                    f"{precision!r}"
                )
            if given.precision is None:
                settings[section] = settings.get(section, {}) | {"enabled": True}
        return settings

    def _start_engine(self) -> Engine:
        """Once in each run of the Trainer. A run that only evaluates keeps the last engine."""
        module, earlier = self._module, self.engine
        if earlier and earlier.module is module and (self._is_started or not self._is_fitting):
            return earlier
        self._is_started, self.engine = True, None
        settings = dict(self._settings)
        self.optimizers, self.lr_scheduler_configs = [], []
        if not self._is_fitting:
            settings.pop("optimizer", None)
        elif self._layer_sync:
            self._layer_sync.apply(module)
        if self._is_fitting:
            self._make_optimizer(settings)
        with on_device(self.root_device):
            engine, optimizer, _, scheduler = initialize(
                model=module, optimizer=next(iter(self.optimizers), None), config=settings
            )
        self.optimizers = [optimizer] if optimizer else []
        if scheduler is not None:
            self.lr_scheduler_configs = [LRSchedulerConfig(scheduler, interval="step")]
        self.engine, engine.lr_scheduler = engine, None
        # The weights are there already. This tells Lightning, and moves the state of metrics.
        module.to(self.root_device)
        _update_properties(module, dtype=(dtype := self._resolved.precision))
        plugin = self.precision_plugin
        assert isinstance(plugin, _EnginePrecision)
        is_cast = dtype in (torch.bfloat16, torch.float16)
        plugin.mixed = (
            MixedPrecision(module, dtype, self.root_device) if dtype and is_cast else None
        )
        return engine

    def _make_optimizer(self, settings: dict[str, Any]) -> None:
        """The module's own, with what the config says of it. Without one, the config's is left."""
        module, wanted = self._module, self._resolved.optimizer
        self.setup_optimizers(module.trainer)
        if len(self.optimizers) > 1:
            raise ValueError(f"OfframpStrategy takes one optimizer, not {len(self.optimizers)}")
        if wanted is not None and isinstance(self.optimizers[0], _MockOptimizer):
            self.optimizers = []  # It has returned None.
            return
        if wanted is not None:
            given = sections.given_keys(self.config, "optimizer")
            sections.apply_to_optimizer(wanted, given, self.optimizers[0])
        if (schedule := self._resolved.scheduler) is None or not self.lr_scheduler_configs:
            return
        (own, *more), params = self.lr_scheduler_configs, schedule["params"]
        name = type(own.scheduler).__name__
        is_same = all(getattr(own.scheduler, key, value) == value for key, value in params.items())
        if more or not is_same or (name, own.interval) != (schedule["name"], "step"):
            raise sections.refuse_second_scheduler(schedule, f"its own {name}")
        del settings["scheduler"]

    def _check_limit(self, clip: float) -> None:
        if self._limit not in (None, clip):
            raise ValueError(
                f"the config's gradient_clipping is {self._limit}, but the Trainer's "
                f"gradient_clip_val is {clip}"
            )


class _EnginePrecision(Precision):
    """The model is cast, and the engine keeps fp32 masters and the loss scale."""

    def __init__(self, strategy: OfframpStrategy, precision: Any) -> None:
        self._strategy, self.precision = strategy, precision
        #: Set for a 16-bit model whose Trainer would leave its batches in fp32.
        self.mixed: MixedPrecision | None = None

    def convert_input(self, data: Any) -> Any:
        if self.precision in ("16-true", "bf16-true"):
            return HalfPrecision(self.precision).convert_input(data)
        if self.mixed is not None:
            self.mixed.receive(data)
        return data

    @contextmanager
    def forward_context(self) -> Iterator[None]:
        mixed = self.mixed.autocast() if self.mixed else nullcontext()
        with self._strategy._resolved.autocast(self._strategy.root_device), mixed:
            yield

    def backward(self, tensor: Tensor, *args: Any, **kwargs: Any) -> None:
        assert self._strategy.engine is not None
        super().backward(self._strategy.engine.scale(tensor), *args, **kwargs)

    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        assert self._strategy.engine is not None
        self._strategy._check_limit(clip_val)
        self._strategy.engine.clip_grad_norm_(clip_val)
