"""The engine that `initialize` returns, with DeepSpeed's names."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from offramp import _checkpoint
from offramp._base import compiler_internals as dynamo
from offramp._base import torch_internals as internals
from offramp._base.config import Config
from offramp._base.interrupts import handlers_deferred
from offramp._checkpoint.job import JobClient
from offramp._engine.accessors import Accessors
from offramp._engine.optimizer import EngineOptimizer
from offramp._engine.reports import StepReports, ThroughputTimer
from offramp._params.stash import Stash
from offramp._runtime.backwards import run_backward, scaled
from offramp._runtime.clipping import clip_gradients
from offramp._runtime.growth import train_newcomers, train_newcomers_early
from offramp._runtime.managed import ManagedModel
from offramp._runtime.state import TrainingState, WindowEnd
from offramp._runtime.turns import Turns
from offramp._turns.round import HERE

#: Attributes that a script may replace, and the fields that must then follow.
_IN_TRAINING_STATE = {"module": "module", "lr_scheduler": "scheduler"}


def _folder(path: str | os.PathLike[str]) -> str | os.PathLike[str]:
    """With `~` as the home folder, unless something was saved in a folder of that very name."""
    return os.path.expanduser(path) if path and not os.path.lexists(path) else path


class Engine(Accessors):
    """A model with its optimizer. Make one with `offramp.initialize`.

    Attributes that the engine lacks are looked up on `module`.
    """

    def __init__(
        self,
        config: Config,
        managed: ManagedModel,
        training: TrainingState,
        job: JobClient | None,
        optimizer: EngineOptimizer | None,
    ) -> None:
        super().__init__()
        self._config, self._managed, self._training, self._job = config, managed, training, job
        self.module, self.lr_scheduler = training.module, training.scheduler
        self.optimizer = optimizer
        self.device = managed.connection.device
        ranks = managed.connection.ranks
        self.global_rank, self.world_size = ranks.rank, ranks.size
        self.local_rank = int(os.environ.get("LOCAL_RANK", ranks.mates.index(ranks.rank)))
        self._timing, self._turns = managed.timing, Turns(managed, training)
        self._reports = StepReports(managed, training, self._timing)
        self.tput_timer = ThroughputTimer(config.train_batch_size or 1)
        if job is not None:
            job.start()

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or not hasattr(self.module, name):
                raise
            return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in _IN_TRAINING_STATE:
            setattr(self._training, _IN_TRAINING_STATE[name], value)

    def __getstate__(self) -> NoReturn:
        raise TypeError("an engine cannot be copied or pickled; do that to engine.module")

    @dynamo.ends_graph
    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        """Calls the module."""
        inputs = self._before_forward(inputs)
        with self._phase("forward"), self._config.autocast(self.device):
            return self.module(*inputs, **kwargs)

    @internals.left_uncompiled
    def _before_forward(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        self._managed.connection.native.check()
        self._timing.pauses.end()
        # Other ranks might not be running a forward, and another thread must not start this.
        is_alone = self.world_size == 1 and threading.current_thread() is threading.main_thread()
        if is_alone and torch.is_grad_enabled() and internals.backward_id() == -1:
            train_newcomers_early(self._managed)
        if self._config.auto_cast_inputs:
            inputs = internals.map_tensors(
                lambda t: t.half() if t.is_floating_point() else t, inputs
            )
        if torch.is_grad_enabled():
            self.tput_timer.start()
        return inputs

    @dynamo.stays_eager
    def backward(
        self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> Tensor:
        """Adds the gradients of `loss`, divided by the accumulation steps, and returns that."""
        self._require_optimizer("backward")
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = (
                f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            )
            raise ValueError(f"backward needs the loss as a tensor of one element, not {found}")
        if scale_wrt_gas and self._config.accumulation_steps > 1:
            loss = loss / self._config.accumulation_steps
        self._timing.pauses.end()
        with self._phase("backward"):
            run_backward(self._managed, loss, retain_graph=retain_graph)
        self._reports.add_loss(loss)
        if HERE.turn is None:
            self._timing.pauses.begin()
        return loss

    def _phase(self, name: str) -> AbstractContextManager[None]:
        """A round times its own, since a micro-batch's would include the others'."""
        return self._timing.phase(name) if HERE.turn is None else nullcontext()

    @dynamo.stays_eager
    def run_window(self, loss_of: Callable[[Any], Tensor], batches: Iterable[Any]) -> list[Tensor]:
        """Does `engine.backward(loss_of(batch))` and `engine.step()` for each of a window's
        batches, which may take turns at each block, and returns the detached losses.

        Fewer batches are a short window, which ends in a step too. An error empties the window.
        """
        self._require_optimizer("run_window")
        self._refuse_in_a_round("run_window")
        training, window = self._training, self._training.window
        room = self._config.accumulation_steps - window.position(training.micro_steps)
        if not 0 < len(batches := list(islice(batches, room + 1))) <= room:
            raise ValueError(
                f"run_window needs 1 to {room} batches, which is what gradient_accumulation_steps "
                f"leaves of this window, but got {'more' if batches else 'none'}"
            )

        def micro_batch(batch: Any) -> Tensor:
            self.backward(loss := loss_of(batch))
            return loss.detach()

        by_hand, losses = window.ends_by_hand, []
        try:
            if len(batches) > 1 and self._turns.are_on():
                losses = self._turns.run(micro_batch, batches, self._reports.forget_loss)
                training.micro_steps += len(batches) - 1
            for batch in batches[len(losses) :]:
                losses.append(micro_batch(batch))
                if len(losses) < len(batches):
                    window.end_by_hand(False)
                    self.step()
            window.end_by_hand(True)
            self.step()
        except BaseException:
            self._turns.discard_window()
            self._reports.forget_loss()
            raise
        finally:
            window.end_by_hand(by_hand)
            window.resume(training.micro_steps, 0)
        return losses

    def _refuse_in_a_round(self, method: str) -> None:
        if HERE.turn is not None and self._managed.backward.round is not None:
            raise RuntimeError(f"{method}() cannot be called by a micro-batch that takes turns")

    def scale(self, loss: Tensor) -> Tensor:
        """The loss times the fp16 loss scale, for `engine.scale(loss).backward()`."""
        return scaled(self._managed, loss)

    @dynamo.stays_eager
    def clip_grad_norm_(self, max_norm: float) -> float:
        """As PyTorch's function does to all trained gradients. It returns their norm before that,
        which `get_global_grad_norm` then gives too. All ranks must call it."""
        self._require_optimizer("clip_grad_norm_")
        with handlers_deferred():
            self._training.norm = clip_gradients(self._managed, float(max_norm))
        return self._training.norm

    @dynamo.stays_eager
    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """Counts a micro-batch. At the end of a window, starts the update and steps the scheduler.

        It returns once the gradient norm is known. Each weight is waited for when it is next used.
        """
        # This one needs a metric, so without `lr_kwargs` the script steps it itself.
        waits = isinstance(self.lr_scheduler, ReduceLROnPlateau) and not lr_kwargs
        self._step(None if waits or self.lr_scheduler is None else lr_kwargs or {})

    @dynamo.stays_eager
    def _step(self, scheduler_arguments: dict[str, Any] | None) -> None:
        """None leaves the scheduler to the script."""
        optimizer = self._require_optimizer("step")
        self._refuse_in_a_round("step")
        with handlers_deferred():
            self._timing.pauses.end()
            self._count_or_update(optimizer, scheduler_arguments)
            self._timing.pauses.begin()

    def _count_or_update(
        self, optimizer: EngineOptimizer, scheduler_arguments: dict[str, Any] | None
    ) -> None:
        training = self._training
        training.step_applied, counted = False, training.micro_steps + 1
        if not self.is_gradient_accumulation_boundary():
            self._managed.backward.conclude()
            train_newcomers(self._managed)
            self._managed.count_micro_batch()
            training.micro_steps = counted
            self.tput_timer.stop()
            return
        training.window_end = WindowEnd(counted, scheduler_arguments)
        try:
            with self._timing.phase("step"):
                optimizer.step()  # With the user's hooks.
        finally:
            training.window_end = None
        self.tput_timer.stop(global_step=True)
        if training.micro_steps == counted:
            self._reports.report()
        training.micro_steps = counted
        self._timing.flush(steps=1)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears the gradients. Right after `step()`, it keeps those of an open window."""
        trained = (slot.parameter for slot in self._managed.trained)
        self._managed.zero_grad({*self.module.parameters(), *trained}, set_to_none)

    def synchronize(self) -> None:
        """Waits until the last step's update is finished, on the disk and the device too."""
        self._managed.connection.native.synchronize()
        for slot in self._managed.slots:
            slot.weights.refresh()
        self._timing.flush()

    def save_checkpoint(
        self,
        save_dir: str | os.PathLike[str],
        tag: object = None,
        client_state: Mapping[Any, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Saves all training state under `save_dir/tag`, atomically. All ranks must call it.

        The default tag is `global_step<N>`. `client_state` may hold plain data, tensors and arrays.
        """
        name = f"global_step{self.global_steps}" if tag is None else str(tag)
        with handlers_deferred(), self._timing.pauses.saving():
            self._managed.passes.close_sites()  # A hook or a signal's handler may be saving.
            _checkpoint.save(
                self._managed,
                self._training,
                _folder(save_dir),
                name,
                client_state,
                save_latest,
                exclude_frozen_parameters,
            )
            if self._job is not None:
                self._job.after_save(_folder(save_dir), name)
        return True

    def load_checkpoint(
        self,
        load_dir: str | os.PathLike[str],
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: Callable[..., object] | None = None,
    ) -> tuple[str, dict[Any, Any]] | tuple[None, None]:
        """Verifies a checkpoint, then loads it. All ranks must call it.

        Returns its folder and its `client_state`, or two Nones if no tag is given and nothing was
        ever saved in `load_dir`. DeepSpeed's checkpoints load too. `custom_load_fn(src=state_dict,
        dst=module)` takes the place of loading the weights.
        """
        wanted = _checkpoint.Wanted(
            load_module_strict and custom_load_fn is None,
            load_optimizer_states,
            load_lr_scheduler_states,
            load_module_only,
            custom_load_fn,
        )
        name = None if tag is None else str(tag)
        with handlers_deferred():
            self._managed.passes.close_sites()
            loaded = _checkpoint.load(
                self._managed, self._training, _folder(load_dir), name, wanted
            )
            if self._job is not None and loaded[0] is not None:
                self._job.after_load()
        return loaded

    def save_16bit_model(
        self,
        save_dir: str | os.PathLike[str],
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Saves the model's `state_dict()` with `torch.save`, or in the format of a name that
        ends in `.safetensors`. Only the first rank writes."""
        self._managed.passes.close_sites()
        if self.global_rank == 0:
            path = os.path.join(_folder(save_dir), save_filename)
            with self._timing.pauses.saving():
                _checkpoint.save_weights(
                    self._managed, self.module, path, exclude_frozen_parameters
                )
        return True

    def destroy(self) -> None:
        """Frees the optimizer state and the swap file, and leaves an ordinary PyTorch model.

        In the service it only detaches, and the job lives on.
        """
        if self._job is not None:
            self._job.leave()
        self._turns.dismiss()
        self._managed.destroy()

    def stats(self) -> dict[str, Any]:
        """What this rank holds, the bytes that it has moved, and where its time has gone."""
        native, tenant = self._managed.connection.native, self._managed.weights.tenant
        stats = self._timing.engine_stats()
        del stats["usage"], stats["keeps_weights_resident"]
        stashes = (one.stored for slot in self._managed.trained for one in slot.stashes)
        stats["host_bytes"] += sum(one.ram_bytes for one in stashes if isinstance(one, Stash))
        activations = self._managed.passes.activations
        return {
            **stats,
            "activation_bytes": activations.sent_bytes if activations else 0,
            "device_bytes": self._managed.weights.plan.total_bytes,
            "pinned_bytes": native.pinned_bytes(),
            "cache_peak_bytes": tenant.peak_bytes,
            "round_size": self._turns.round_size,
            "cache_misses": tenant.misses,
            "cache_prefetches": tenant.prefetches,
            **self._timing.totals(),
        }

    def get_global_grad_norm(self) -> float | None:
        """The norm that the last step or `clip_grad_norm_` found; None before the first."""
        return self._training.norm

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the next `step()` updates."""
        if self._training.window.ends_by_hand is not None:
            return self._training.window.ends_by_hand
        return self._training.window.position(self.micro_steps + 1) == 0

    def set_gradient_accumulation_boundary(self, is_boundary: bool | None) -> None:
        """Decides that by hand from now on; None returns to counting."""
        self._training.window.end_by_hand(is_boundary)

    def was_step_applied(self) -> bool:
        return self._training.step_applied

    def get_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups] if self.optimizer else []

    def gradient_accumulation_steps(self) -> int:
        return self._config.accumulation_steps

    def train_micro_batch_size_per_gpu(self) -> int | None:
        return self._config.micro_batch_size

    def train_batch_size(self) -> int | None:
        return self._config.train_batch_size

    def gradient_clipping(self) -> float:
        return self._config.gradient_clipping

    def zero_optimization_stage(self) -> int:
        return self._config.stage

    def fp16_enabled(self) -> bool:
        return self._config.precision == torch.float16

    def bfloat16_enabled(self) -> bool:
        return self._config.precision == torch.bfloat16

    def _require_optimizer(self, method: str) -> EngineOptimizer:
        if self.optimizer is None:
            raise RuntimeError(
                f"{method}() needs an optimizer: pass one to offramp.initialize, or add an "
                '"optimizer" section to the config'
            )
        return self.optimizer
