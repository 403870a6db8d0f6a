"""What scripts and libraries ask of a DeepSpeed engine, beyond training with it."""

import operator
from collections.abc import Container
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn

from offramp._base.compiler_internals import without_cuda_graphs
from offramp._base.config import Config
from offramp._engine.optimizer import EngineOptimizer
from offramp._engine.reports import ThroughputTimer
from offramp._gate.packed import key_of_codes
from offramp._gate.state_dict import copy_for_saving
from offramp._runtime import vacate
from offramp._runtime.managed import ManagedModel
from offramp._runtime.state import TrainingState
from offramp._runtime.turns import Turns


class Accessors(nn.Module):
    """A base of `Engine`, which sets these attributes."""

    module: nn.Module
    optimizer: EngineOptimizer | None
    lr_scheduler: Any
    global_rank: int
    world_size: int
    #: The path or dict that `initialize` was given. The model's own is `engine.module.config`.
    config: Any
    tput_timer: ThroughputTimer
    is_compiled = False
    _config: Config
    _managed: ManagedModel
    _training: TrainingState
    _turns: Turns

    @property
    def global_steps(self) -> int:
        """The optimizer steps so far, skipped ones included."""
        return self._training.global_steps

    @global_steps.setter
    def global_steps(self, steps: int) -> None:
        self._training.global_steps = steps

    @property
    def skipped_steps(self) -> int:
        """The steps that were skipped for a non-finite gradient."""
        return self._training.skipped_steps

    @skipped_steps.setter
    def skipped_steps(self, steps: int) -> None:
        self._training.skipped_steps = steps

    @property
    def micro_steps(self) -> int:
        """The calls of `step()`, whether or not they ended a window."""
        return self._training.micro_steps + self._turns.running.uncounted

    @micro_steps.setter
    def micro_steps(self, steps: int) -> None:
        self._training.micro_steps = steps

    @property
    def global_samples(self) -> int | None:
        """Those of all steps so far; None if the config gives no batch size."""
        size = self._config.train_batch_size
        return None if size is None else self._training.samples(size)

    @property
    def dp_world_size(self) -> int:
        return self.world_size

    def get_data_parallel_rank(self) -> int:
        return self.global_rank

    def get_batch_info(self) -> tuple[int | None, int | None, int]:
        """The batch size, the micro-batch size and the accumulation steps."""
        config = self._config
        return config.train_batch_size, config.micro_batch_size, config.accumulation_steps

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """Changes the accumulation steps, between two windows. The micro-batch keeps its size."""
        config, training = self._config, self._training
        if config.micro_batch_size is None:
            raise ValueError("set_train_batch_size needs train_micro_batch_size_per_gpu")
        samples = config.micro_batch_size * self.world_size
        steps, rest = divmod(operator.index(train_batch_size), samples)
        if steps < 1 or rest:
            raise ValueError(
                f"the batch size {train_batch_size} is no positive multiple of {samples}, the "
                "micro-batch size times the ranks"
            )
        if steps == config.accumulation_steps:
            return
        if training.window.position(self.micro_steps) or self._managed.has_gradients():
            raise RuntimeError(
                "set_train_batch_size came inside an accumulation window, whose gradients are "
                "divided by the old length. Call it after the step that ends one"
            )
        training.batch_growth += (steps - config.accumulation_steps) * samples
        config.train_batch_size = self.tput_timer.batch_size = steps * samples
        config.accumulation_steps = self._managed.backward.accumulation_steps = steps
        training.window.length = steps if config.managed_accumulation else 1
        training.window.resume(self.micro_steps, 0)

    def get_mom(self) -> list[Any]:
        """Each group's betas; None for an optimizer that has none."""
        groups = self.optimizer.param_groups if self.optimizer else []
        return [group.get("betas") for group in groups]

    def steps_per_print(self) -> int | None:
        return self._config.steps_per_print

    def zero_optimization(self) -> bool:
        return self._config.stage > 0

    def zero_optimization_partition_gradients(self) -> bool:
        return self._config.stage >= 2

    def zero_optimization_partition_weights(self) -> bool:
        return self._config.stage == 3

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        """True whatever the config says, since any rank can read every weight."""
        return True

    def no_sync(self) -> AbstractContextManager[None]:
        """Changes nothing: a rank keeps only its shard of a gradient, so each backward reduces."""
        return nullcontext()

    def allreduce_gradients(self, bucket_size: int | None = None) -> None:
        """Waits for the reduction, which every backward starts by itself."""
        self._managed.backward.conclude()

    def empty_partition_cache(self) -> None:
        """Gives the memory of the streamed weights that are on the GPU back to the driver."""
        vacate.empty_cache(self._managed)

    def offload_states(
        self,
        include: Container[str] | None = None,
        device: str = "cpu",
        pin_memory: bool = True,
        non_blocking: bool = False,
    ) -> None:
        """Takes all weights off the GPU, if `include` has "lp_params". No other state is there.

        A weight that is used before `reload_states` is fetched again.
        """
        if device not in ("cpu", "none"):
            raise ValueError(f'offload_states moves weights to "cpu", not to {device}')
        if device == "cpu" and (include is None or "lp_params" in include):
            vacate.vacate(self._managed)

    def reload_states(self, non_blocking: bool = False) -> None:
        """Brings back the weights that normally stay on the GPU."""
        vacate.move_back(self._managed)

    def compile(self, backend: Any = "inductor", compile_kwargs: Any = None) -> None:
        """From now on, each of the module's repeated blocks runs under `torch.compile`."""
        options, passes = {**(compile_kwargs or {}), "backend": backend}, self._managed.passes
        passes.compile(options)
        if not passes.repeats:  # Its parts are compiled, and this adds what lies between them.
            self.module.compile(**without_cuda_graphs(options) | {"fullgraph": False})
        self.is_compiled = True

    @property
    def _is_destroyed(self) -> bool:
        return self._managed.connection.is_closed

    def _leave_plain_backwards_whole(self) -> None:
        """For a trainer under which a script divides the loss of its own `loss.backward()`."""
        self._managed.backward.accumulation_steps = 1

    def _zero3_consolidated_16bit_state_dict(
        self, exclude_frozen_parameters: bool = False
    ) -> dict[str, Any] | None:
        """A copy of the weights on the CPU, on rank 0. Trainer and Accelerate save through this."""
        if self.global_rank != 0:
            return None
        state: dict[str, Any] = {}
        copies: dict[int, Tensor] = {}  # Tied weights stay one tensor.
        for name, entry in (entries := self.module.state_dict(keep_vars=True)).items():
            weight = entries.get(key_of_codes(name), entry)
            is_frozen = isinstance(weight, nn.Parameter) and not weight.requires_grad
            if not isinstance(entry, Tensor):
                state[name] = entry
            elif not (is_frozen and exclude_frozen_parameters):
                if id(entry) not in copies:
                    copies[id(entry)] = copy_for_saving(entry, self._managed.weights.memory)
                state[name] = copies[id(entry)]
        return state

    _consolidated_16bit_state_dict = _zero3_consolidated_16bit_state_dict
