"""`deepspeed.checkpointing`, over PyTorch's own activation checkpointing."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from offramp._base import hook_internals
from offramp._base.config import Config
from offramp._base.host_memory import HostMemory
from offramp._deepspeed.accelerator import Accelerator
from offramp._passes.activations import Activations
from offramp._ranks.group import world_size

__all__ = [
    "CudaRNGStatesTracker",
    "checkpoint",
    "configure",
    "get_cuda_rng_tracker",
    "is_configured",
    "model_parallel_cuda_manual_seed",
    "non_reentrant_checkpoint",
    "partition_activations_in_checkpoint",
    "reset",
    "set_num_layers",
]

_DEFAULT_STATE = "model-parallel-rng"
#: What DeepSpeed adds to the seed of that state.
_SEED_OFFSET = 2718


@dataclass
class _Settings:
    is_configured: bool = False
    offloads: bool = False
    #: With the memory of the engine whose budget they count in.
    activations: dict[torch.device, tuple[object, Activations]] = field(default_factory=dict)


_SETTINGS = _Settings()


def configure(
    mpu_: Any,
    deepspeed_config: Any = None,
    partition_activations: bool | None = None,
    contiguous_checkpointing: bool | None = None,
    num_checkpoints: int | None = None,
    checkpoint_in_cpu: bool | None = None,
    synchronize: bool | None = None,
    profile: bool | None = None,
) -> None:
    """Only `checkpoint_in_cpu`, or the config's `cpu_checkpointing`, has an effect."""
    offloads = checkpoint_in_cpu
    if offloads is None and deepspeed_config is not None:
        offloads = Config(deepspeed_config, world_size()).offloads_activations
    _SETTINGS.is_configured, _SETTINGS.offloads = True, bool(offloads)


def is_configured() -> bool:
    return _SETTINGS.is_configured


def checkpoint(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `function`, and calls it again in backward instead of keeping what it has saved."""
    states, count, names = _TRACKER.get_states(), len(args), list(kwargs)

    def call(*values: Any) -> Any:
        """It lives until backward, so it must not refer to the tensors."""
        return function(*values[:count], **dict(zip(names, values[count:], strict=True)))

    values = (*args, *kwargs.values())
    with _offloading(values):
        return torch.utils.checkpoint.checkpoint(
            call, *values, use_reentrant=False, context_fn=lambda: (nullcontext(), _Replay(states))
        )


non_reentrant_checkpoint = checkpoint


def _offloading(values: tuple[Any, ...]) -> AbstractContextManager[object]:
    device = next((one.device for one in values if isinstance(one, Tensor) and one.is_cuda), None)
    if device is None or not _SETTINGS.offloads or not hook_internals.can_hook_saved_tensors():
        return nullcontext()
    latest = HostMemory.latest()
    if device not in _SETTINGS.activations or _SETTINGS.activations[device][0] is not latest:
        _SETTINGS.activations[device] = latest, Activations(device, latest or HostMemory())
    return _SETTINGS.activations[device][1].hooks()


def reset() -> None:
    """Needless here: a saved tensor goes with its graph."""


def set_num_layers(nlayers: int) -> None:
    """Needless here: no buffer is set aside for them."""


def partition_activations_in_checkpoint(partition_activation: bool) -> None:
    """Without model parallelism, a rank has nobody to share its activations with."""


class CudaRNGStatesTracker:
    """Named states of the device's random numbers, which a checkpoint replays too."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.states_: dict[str, Tensor] = {}
        self.seeds_: set[int] = set()

    def get_states(self) -> dict[str, Tensor]:
        return dict(self.states_)

    def set_states(self, states: dict[str, Tensor]) -> None:
        self.states_ = dict(states)

    def add(self, name: str, seed: int) -> None:
        if seed in self.seeds_ or name in self.states_:
            raise ValueError(f"the seed {seed} or the name {name!r} is taken")
        self.seeds_.add(seed)
        self.states_[name] = torch.Generator(_generator().device).manual_seed(seed).get_state()

    @contextmanager
    def fork(self, name: str = _DEFAULT_STATE) -> Iterator[None]:
        """Inside, random numbers come from that state."""
        if name not in self.states_:
            raise ValueError(f"no state of random numbers was added as {name!r}")
        outer = (generator := _generator()).get_state()
        generator.set_state(self.states_[name])
        try:
            yield
        finally:
            self.states_[name] = generator.get_state()
            generator.set_state(outer)


_TRACKER = CudaRNGStatesTracker()


class _Replay(AbstractContextManager[None]):
    """Not a generator, since a retained graph enters it again."""

    def __init__(self, states: dict[str, Tensor]) -> None:
        self._states = states

    def __enter__(self) -> None:
        self._outer = _TRACKER.get_states()
        _TRACKER.set_states(self._states)

    def __exit__(self, *_: object) -> None:
        _TRACKER.set_states(self._outer)


def get_cuda_rng_tracker() -> CudaRNGStatesTracker:
    return _TRACKER


def model_parallel_cuda_manual_seed(seed: int) -> None:
    """Seeds the device, and the tracker's default state with another seed."""
    _TRACKER.reset()
    _generator().manual_seed(seed)
    _TRACKER.add(_DEFAULT_STATE, seed + _SEED_OFFSET)


def _generator() -> torch.Generator:
    if not Accelerator().device_name().startswith("cuda"):
        return torch.default_generator
    index = torch.cuda.current_device()  # This starts CUDA, which makes the generators.
    return torch.cuda.default_generators[index]
