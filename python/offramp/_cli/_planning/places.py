"""Where each byte of a job goes: the engine's own plan, and what the device adds to it."""

import json
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from offramp import _native
from offramp._base.device_plan import (
    ACTIVATION_WINDOW_SHARE,
    DevicePlan,
    ModelBytes,
    plan_device,
    streams_weights,
)
from offramp._cli._planning.machine import Machine
from offramp._cli._planning.workload import ELEMENT_BYTES, Pass, Workload
from offramp._native import format_bytes

#: What a save holds at a time: a run on its way to the file, and the mapped pages of its copy.
_SAVE_BYTES = 16 << 20
#: PyTorch's allocator loses about this much between tensors, and a few of its 20 MiB segments.
_WASTE_FACTOR, _WASTE_BYTES = 1.2, 30 << 20
#: What the cache leaves it for each byte of a pass's peak, while the GPU has room.
_RESERVED_FACTOR = 1.8
_PASSING_WINDOWS = 4


class Place(NamedTuple):
    gpu_bytes: int = 0
    ram_bytes: int = 0
    disk_bytes: int = 0


class Batch(NamedTuple):
    """Of one GPU."""

    sequences: int
    accumulation_steps: int
    checkpoints: bool


class EnginePlan(NamedTuple):
    """Of all ranks together."""

    host_bytes: int
    weights: Place
    gradients: Place
    state: Place
    journal_bytes: int
    state_read_bytes: int
    state_written_bytes: int


@dataclass(frozen=True)
class Job:
    workload: Workload
    machine: Machine
    config: _native.Config
    resolved: dict[str, Any]
    #: None if activations are left out of the plan.
    batch: Batch | None

    @property
    def one_pass(self) -> Pass:
        assert self.batch is not None
        return self.workload.passes[self.batch.checkpoints]

    @property
    def offloads_activations(self) -> bool:
        return bool(self.resolved["offloads_activations"] and self.machine.gpu_bytes)

    def folders(self, part: str) -> list[str]:
        first = self.resolved[f"{part}_offload"].get("path")
        return [first, *self.resolved[f"further_{part}_paths"]] if first else []


@dataclass(frozen=True)
class Placement:
    places: dict[str, Place]
    problems: list[str]
    engine: EnginePlan
    device: DevicePlan
    #: Of the weights on the GPU, those that are there from one pass to the next.
    retained_bytes: int
    #: The most that ordinary tensors hold of them.
    floor_bytes: int

    @property
    def total(self) -> Place:
        return Place(*map(sum, zip(*self.places.values(), strict=True)))


def place(job: Job) -> Placement:
    """Raises a ValueError if the engine would refuse the job's RAM."""
    workload, machine = job.workload, job.machine
    reference = _plan_engine(job, 0, is_reference=True) if workload.has_reference_weights else None
    held_bytes = reference.host_bytes if reference else 0
    engine = _plan_engine(job, held_bytes, is_reference=False)
    device = _plan_device(job, engine)
    on_gpu = _on_gpu(job, device)
    is_crowded = _saved_bytes(job) > max(_budget_bytes(job) - held_bytes - engine.host_bytes, 0)
    if is_crowded and device.fits and not on_gpu.problems:  # Or no step would ever come.
        engine = _plan_engine(job, held_bytes, is_reference=False, makes_room=True)
    tiers_bytes = engine.weights.ram_bytes + engine.gradients.ram_bytes + engine.state.ram_bytes
    places = {"weights": engine.weights, "gradients": engine.gradients}
    places["optimizer state"] = engine.state
    if reference is not None:
        places["reference model"] = Place(0, reference.host_bytes, reference.weights.disk_bytes)
    places["buffers"] = Place(0, engine.host_bytes - tiers_bytes)
    places["saving"] = Place(0, min(_SAVE_BYTES, workload.size_bytes()))
    problems = [] if device.fits else [device.refusal]
    if machine.gpu_bytes:
        places["weights"] = engine.weights._replace(gpu_bytes=on_gpu.weight_bytes)
        places["gradients"] = engine.gradients._replace(gpu_bytes=on_gpu.gradient_bytes)
        places["buffers"] = places["buffers"]._replace(gpu_bytes=workload.buffer_bytes)
        problems = problems or on_gpu.problems
    else:
        beside_bytes = device.model.rest + (device.cache_bytes is not None) * device.weight_bytes
        ram_bytes = engine.weights.ram_bytes + beside_bytes * machine.gpus
        places["weights"] = engine.weights._replace(ram_bytes=ram_bytes)
    if job.batch is not None:
        places["activations"] = _place_activations(job, on_gpu.activation_bytes, places)
    if sum(one.ram_bytes for one in places.values()) > machine.usable_ram_bytes:
        problems.append(
            "it leaves the system and PyTorch too little RAM; set offramp.host_memory to "
            f"{in_mebibytes(machine.usable_ram_bytes)}, with the optimizer on nvme"
        )
    if job.batch is not None and (saved := places["activations"]).disk_bytes:
        # On their way to the drive and back. That comes out of what is left to the system.
        passing_bytes = _PASSING_WINDOWS * _window_bytes(job) * machine.gpus
        places["activations"] = saved._replace(ram_bytes=saved.ram_bytes + passing_bytes)
    return Placement(places, problems, engine, device, on_gpu.retained_bytes, on_gpu.floor_bytes)


def in_mebibytes(size_bytes: int) -> str:
    mebibytes = max(1, size_bytes >> 20)
    return f"{mebibytes}MiB" if mebibytes % 1024 else f"{mebibytes >> 10}GiB"


def _plan_engine(
    job: Job, held_bytes: int, is_reference: bool, makes_room: bool = False
) -> EnginePlan:
    workload, ranks = job.workload, job.machine.gpus
    is_managed = streams_weights(job.resolved, ranks) or job.resolved["service"] is not None
    roles = ((one, one.is_trained and not is_reference) for one in workload.weights)
    shapes = tuple(
        (one.name, -(-one.elements // ranks), workload.dtype, "trained" if trains else "frozen")
        for one, trains in roles
        if trains or is_managed
    )
    around = bool(job.machine.gpu_bytes), job.machine.ram_bytes, ranks, held_bytes // ranks
    deciding = {key: value for key, value in job.resolved.items() if key not in _NOT_DECIDING}
    saved = 0, 1
    if makes_room and job.batch is not None:
        saved = _saved_bytes(job) // ranks, job.batch.accumulation_steps
    planned = _ask_engine(_Keyed(job.config, json.dumps(deciding)), shapes, around, saved)
    tiers = [Place(0, ram * ranks, disk * ranks) for ram, disk in planned["tiers"]]
    read, written = planned["state_traffic_bytes"]
    host_bytes, journal_bytes = planned["host_bytes"] * ranks, planned["journal_bytes"] * ranks
    return EnginePlan(
        host_bytes, tiers[0], tiers[1], tiers[2], journal_bytes, read * ranks, written * ranks
    )


#: The search tries many of these, and they make no difference to the engine's pages.
_NOT_DECIDING = ("batch", "device_memory_bytes", "notices", "stage")


class _Keyed(str):
    """A config, which compares as the text of the settings that matter."""

    config: _native.Config

    def __new__(cls, config: _native.Config, text: str) -> "_Keyed":
        keyed = super().__new__(cls, text)
        keyed.config = config
        return keyed


@lru_cache(maxsize=256)
def _ask_engine(
    keyed: _Keyed, shapes: Any, around: tuple[bool, int, int, int], saved: tuple[int, int]
) -> Any:
    return json.loads(_native.plan(keyed.config, shapes, around, saved))


def _plan_device(job: Job, engine: EnginePlan) -> DevicePlan:
    workload, machine = job.workload, job.machine
    streams = streams_weights(job.resolved, machine.gpus)
    managed = workload.sizes_bytes(only_trained=not streams)
    all_bytes = workload.size_bytes() * (1 + workload.has_reference_weights)
    managed_bytes = all_bytes if streams else sum(managed)
    model = ModelBytes(
        managed_bytes,
        ELEMENT_BYTES[workload.dtype],
        max(managed, default=0),
        max(workload.sizes_bytes(only_trained=True), default=0),
        all_bytes - managed_bytes + workload.buffer_bytes,
    )
    spills_on_cpu = engine.weights.disk_bytes > 0 and not machine.gpu_bytes
    room_bytes = machine.usable_gpu_bytes if job.batch else machine.gpu_bytes
    return plan_device(job.resolved, model, room_bytes or None, machine.gpus, spills_on_cpu)


class _OnGpu(NamedTuple):
    """At the peak. Without a GPU, only the activations count."""

    weight_bytes: int
    gradient_bytes: int
    activation_bytes: int
    retained_bytes: int
    floor_bytes: int
    problems: list[str]


def _on_gpu(job: Job, device: DevicePlan) -> _OnGpu:
    model, room_bytes = device.model, device.room_bytes or 0
    unmanaged_bytes = model.rest - job.workload.buffer_bytes
    if job.batch is None:
        weight_bytes = device.weight_bytes + unmanaged_bytes
        return _OnGpu(weight_bytes, device.gradient_bytes, 0, 0, device.floor_bytes, [])
    # One of a block's gradients leaves while the next is computed. A slow bus lets more pile up.
    in_flight_bytes = min(device.gradient_bytes_in_flight, job.workload.size_bytes(True))
    activation_bytes, gradient_bytes = _peak(
        job, min(in_flight_bytes, job.workload.block_bytes // 2)
    )
    needed_bytes = model.rest + sum(_peak(job, in_flight_bytes))
    if device.cache_bytes is None or not room_bytes:
        floor_bytes = retained_bytes = held_bytes = device.weight_bytes
    else:
        bound_bytes = min(device.cache_bytes, model.weights)
        floor_bytes = min(device.floor_bytes, bound_bytes, max(room_bytes - needed_bytes, 0) // 4)
        floor_bytes = max(floor_bytes, model.largest_weight) if device.offloads else bound_bytes
        peak_bytes = model.rest + activation_bytes + gradient_bytes
        unused_bytes = room_bytes * 15 // 16 - int(peak_bytes * _RESERVED_FACTOR) - floor_bytes
        grown_bytes = max(min(device.cache_bytes - device.floor_bytes, unused_bytes), 0)
        grown_bytes = 0 if floor_bytes >= model.weights else min(grown_bytes, model.weights)
        retained_bytes = model.weights if floor_bytes >= model.weights else grown_bytes
        held_bytes = floor_bytes + grown_bytes
    problems = []
    if room_bytes and (least_bytes := _with_waste(needed_bytes + floor_bytes)) > room_bytes:
        problems.append(
            f"the GPU is too small: it has {format_bytes(room_bytes)} for tensors, and with "
            f"{format_bytes(activation_bytes)} of activations and the allocator's gaps this needs "
            f"{format_bytes(least_bytes)}"
        )
    weight_bytes = held_bytes + unmanaged_bytes
    return _OnGpu(
        weight_bytes, gradient_bytes, activation_bytes, retained_bytes, floor_bytes, problems
    )


def _with_waste(size_bytes: int) -> int:
    return int(size_bytes * _WASTE_FACTOR) + _WASTE_BYTES


def _peak(job: Job, in_flight_bytes: int) -> tuple[int, int]:
    """The bytes of the activations and of the gradients, when together they are most."""
    assert job.batch is not None
    sequences, one_pass = job.batch.sequences, job.one_pass
    moving_bytes, peaks = _window_bytes(job), []
    for moment in one_pass.moments:
        activation_bytes = moment.kept_bytes * sequences
        if job.offloads_activations:
            activation_bytes = min(
                activation_bytes, moment.offloaded_bytes * sequences + moving_bytes
            )
        gradient_bytes = moment.fixed_bytes + moment.follows_gradients * in_flight_bytes
        peaks.append((activation_bytes, gradient_bytes))
    return max(peaks, key=sum)


def _window_bytes(job: Job) -> int:
    """The saved activations that move at a time."""
    assert job.batch is not None
    share_bytes = (job.machine.gpu_bytes or 0) // ACTIVATION_WINDOW_SHARE
    return max(share_bytes, job.one_pass.saved_piece_bytes * job.batch.sequences)


def _saved_bytes(job: Job) -> int:
    """The activations that leave all GPUs in one pass."""
    if job.batch is None or not job.offloads_activations:
        return 0
    return job.one_pass.leaving_bytes * job.batch.sequences * job.machine.gpus


def _budget_bytes(job: Job) -> int:
    return int(job.resolved["host_memory_bytes"] or job.machine.usable_ram_bytes)


def _place_activations(job: Job, on_device_bytes: int, others: dict[str, Place]) -> Place:
    assert job.batch is not None
    machine = job.machine
    if not machine.gpu_bytes:
        return Place(0, on_device_bytes * machine.gpus)
    saved_bytes = _saved_bytes(job)
    room_bytes = max(_budget_bytes(job) - sum(one.ram_bytes for one in others.values()), 0)
    return Place(on_device_bytes, min(saved_bytes, room_bytes), max(saved_bytes - room_bytes, 0))
