"""What a job keeps on its device. The engine, its messages and the planner all ask here.

The weights on a GPU have two parts. The *firm* one is ordinary tensors, and is kept small. The rest
of the cache is *spare*: PyTorch takes it back whenever it has no other memory left.
"""

import sys
from dataclasses import dataclass
from typing import Any

from offramp._native import LIVE_PARAMETERS, format_bytes

#: On the CPU the cache is RAM too, which a job whose weights had to spill is short of.
_SPILLED_CPU_CACHE_BYTES = 256 << 20
_CPU_BLOCK_BYTES = 1 << 30
#: Saved activations of this part of a card stay on it, and as much may be on its way.
ACTIVATION_WINDOW_SHARE = 64
#: Enough for copies to run behind compute; the CPU has no queue of kernels to keep full.
_GPU_GRADIENT_BYTES, _CPU_GRADIENT_BYTES = 256 << 20, 32 << 20


@dataclass(frozen=True)
class ModelBytes:
    #: Of the weights that the engine manages.
    weights: int
    #: Of an element of the narrowest of them.
    element: int
    largest_weight: int
    largest_gradient: int
    #: Buffers, and parameters that the engine leaves alone.
    rest: int = 0


@dataclass(frozen=True)
class DevicePlan:
    model: ModelBytes
    #: The GPU's memory that nothing else holds; None on the CPU.
    room_bytes: int | None
    #: Whether the config lets weights leave the device.
    offloads: bool
    #: The bound of the cache; None if there is none, since the device simply keeps all weights.
    cache_bytes: int | None
    #: What engines whose configs set the same bound may hold together.
    shared_bytes: int
    firm_bytes: int
    gradient_bytes_in_flight: int

    @property
    def weight_bytes(self) -> int:
        """The most that the device holds of the weights. One operator's own always fit."""
        bound = self.model.weights if self.cache_bytes is None else self.cache_bytes
        return min(self.model.weights, max(bound, self.model.largest_weight))

    @property
    def gradient_bytes(self) -> int:
        largest = self.model.largest_gradient
        return largest and min(self.model.weights, largest + self.gradient_bytes_in_flight)

    @property
    def total_bytes(self) -> int:
        """All but the activations."""
        return self.model.rest + self.weight_bytes + self.gradient_bytes

    @property
    def least_bytes(self) -> int:
        """What the job needs when everything that can give way has."""
        if self.offloads:
            return self.model.rest + self.model.largest_weight
        return self.model.rest + self.model.weights + self.model.largest_gradient

    @property
    def fits(self) -> bool:
        return self.room_bytes is None or self.least_bytes <= self.room_bytes

    @property
    def parks_copies(self) -> bool:
        """Whether a copy of the model would take room on the GPU that is worth sparing."""
        is_large = self.room_bytes is not None and self.model.weights > self.room_bytes // 512
        return self.offloads and self.cache_bytes is not None and is_large

    @property
    def most_block_bytes(self) -> int | None:
        """Of the weights that a compiled block fetches at once; None if they all stay anyway."""
        if self.cache_bytes is None:
            return None
        return _CPU_BLOCK_BYTES if self.room_bytes is None else self.room_bytes // 4

    def refusal(self) -> str:
        model, room = self.model, format_bytes(self.room_bytes or 0)
        if self.offloads:
            return (
                f"the GPU is too small: it has {room} free, and even with offload_param the "
                f"largest weight and what cannot be offloaded need {format_bytes(self.least_bytes)}"
            )
        needed, gradient = map(format_bytes, (model.rest + model.weights, model.largest_gradient))
        return (
            f"the GPU is too small: it has {room} free, and the model needs {needed}, with "
            f"{gradient} more for its largest gradient. Set zero_optimization.stage to 3 and "
            'offload_param to {"device": "cpu"}, so that it holds only a part of the weights'
        )


def streams_weights(resolved: dict[str, Any], ranks: int) -> bool:
    offloads = resolved["parameter_offload"]["device"] != "none"
    partitions = resolved["stage"] == 3 and ranks > 1
    return bool(offloads or partitions or resolved["device_memory_bytes"] is not None)


def plan_device(
    resolved: dict[str, Any],
    model: ModelBytes,
    room_bytes: int | None,
    ranks: int = 1,
    spills_on_cpu: bool = False,
    resident_bytes: int = 0,
) -> DevicePlan:
    """`resident_bytes` are the weights that other engines with this bound keep on the device."""
    offloads = streams_weights(resolved, ranks)
    shared_bytes = firm_bytes = _bound_bytes(resolved, model, offloads, spills_on_cpu)
    resident_limit, in_flight = shared_bytes - resident_bytes, _CPU_GRADIENT_BYTES
    if room_bytes is not None:
        free_bytes = max(room_bytes - model.rest, 0)
        in_flight = min(_GPU_GRADIENT_BYTES, free_bytes // 16)
        if offloads:
            shared_bytes = min(shared_bytes, resident_bytes + free_bytes * 3 // 4)
            firm_bytes = free_bytes // 8
            # Weights that simply stay could not give way to activations.
            resident_limit = min(resident_limit, free_bytes // 4)
    stays = model.weights <= resident_limit and ranks == 1 and not spills_on_cpu
    cache_bytes = None if stays else max(shared_bytes - resident_bytes, 0)
    return DevicePlan(model, room_bytes, offloads, cache_bytes, shared_bytes, firm_bytes, in_flight)


def _bound_bytes(
    resolved: dict[str, Any], model: ModelBytes, offloads: bool, spills_on_cpu: bool
) -> int:
    if resolved["device_memory_bytes"] is not None:
        return int(resolved["device_memory_bytes"])
    if offloads and resolved["max_live_parameters"] is not None:
        return int(resolved["max_live_parameters"] * model.element)
    if spills_on_cpu:
        return _SPILLED_CPU_CACHE_BYTES
    return LIVE_PARAMETERS * model.element if offloads else sys.maxsize
