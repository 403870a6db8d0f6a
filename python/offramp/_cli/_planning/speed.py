"""Predicts a step's traffic and its time, from a job's placement and its machine's rates.

A forward or a backward takes as long as the busiest part that it needs. The first forward of a step
also waits for the update, and the first backward for the gradients before it to be logged.
"""

from collections import Counter
from typing import NamedTuple

from offramp._cli._planning.places import Job, Placement

#: Python's time for each weight in a micro-batch; see "The host's time" in docs/performance.md.
_SECONDS_A_WEIGHT = 4e-4
#: Adding a gradient moves 6 bytes a parameter through RAM, where the update moves 26.
_LANDING_SHARE = 6 / 26
#: A journal has room for four gradients and one copy of the weights.
_JOURNAL_PARTS = 5
#: If other parts add less than this to the time of the arithmetic, that is the limit.
_NEGLIGIBLE_WAIT = 0.1


class Traffic(NamedTuple):
    read_bytes: float = 0
    written_bytes: float = 0

    def __add__(self, other: "Traffic") -> "Traffic":  # type: ignore[override]
        return Traffic(self[0] + other[0], self[1] + other[1])

    def times(self, count: float) -> "Traffic":
        return Traffic(self[0] * count, self[1] * count)


class Speed(NamedTuple):
    seconds: float
    busy_share: float
    #: "compute", "bus", "drive", "update" or "python".
    limit: str


class _Phase(NamedTuple):
    """Of one micro-batch. The bus's bytes are each GPU's, and the drive's those of all."""

    flops: float
    up_bytes: float
    down_bytes: float
    drive: Traffic
    cpu_seconds: float = 0


def drive_traffic(job: Job, placement: Placement) -> Traffic:
    """Of one step."""
    engine, window = placement.engine, _window(job)
    if job.batch is None:  # Streamed weights are read for each forward and each backward.
        fetches = 2 * (placement.device.cache_bytes is not None) * engine.weights.disk_bytes
        landing = engine.gradients.disk_bytes
        return _of_update(placement) + Traffic(fetches + landing, landing).times(window)
    forward, backward = _phases(job, placement)
    _, later = _journal_work(job, placement)
    return _of_update(placement) + later + (forward.drive + backward.drive).times(window)


def predict(job: Job, placement: Placement) -> Speed:
    window, (forward, backward) = _window(job), _phases(job, placement)
    logged, later = _journal_work(job, placement)
    updating = _of_update(placement) + logged.times(-1)
    if later.written_bytes:  # Its compactions wait, and more is replayed instead.
        updating = Traffic(updating.read_bytes * 1.1, placement.engine.weights.disk_bytes)
    trained = sum(one.elements for one in job.workload.weights if one.is_trained)
    first_forward = forward._replace(
        drive=forward.drive + updating,
        up_bytes=max(forward.up_bytes, job.workload.size_bytes(only_trained=True)),
        cpu_seconds=trained / job.machine.rates["update"],
    )
    first_backward = backward._replace(drive=backward.drive + logged)
    seconds, compute_seconds, waits = 0.0, 0.0, Counter[str]()
    phases = [
        (first_forward, 1),
        (first_backward, 1),
        (forward, window - 1),
        (backward, window - 1),
    ]
    for phase, count in phases:
        needs = _needs(job, phase)
        busiest = max(needs, key=needs.__getitem__)
        seconds += count * needs[busiest]
        compute_seconds += count * needs["compute"]
        waits[busiest] += count * (needs[busiest] - needs["compute"])  # type: ignore[assignment]
    if (drive_seconds := _on_drive(job, drive_traffic(job, placement))) > seconds:
        waits["drive"] += drive_seconds - seconds  # type: ignore[assignment]
        seconds = drive_seconds
    waits_much = seconds > (1 + _NEGLIGIBLE_WAIT) * compute_seconds
    limit = waits.most_common(1)[0][0] if waits_much else "compute"
    return Speed(seconds, compute_seconds / seconds, limit)


def _window(job: Job) -> int:
    steps: int = job.resolved["batch"]["accumulation_steps"]
    return steps if job.batch is None else job.batch.accumulation_steps


def _needs(job: Job, phase: _Phase) -> dict[str, float]:
    """The seconds that each part is busy."""
    rates, compute_seconds = job.machine.rates, phase.flops / job.machine.rates["flops"]
    needs = {"compute": compute_seconds, "drive": _on_drive(job, phase.drive)}
    if not job.machine.gpu_bytes:  # The same cores do everything.
        return needs | {"update": compute_seconds + phase.cpu_seconds}
    return needs | {
        "bus": max(phase.up_bytes, phase.down_bytes) / rates["bus"],
        "update": phase.cpu_seconds,
        "python": len(job.workload.weights) * _SECONDS_A_WEIGHT / 2,
    }


def _on_drive(job: Job, traffic: Traffic) -> float:
    rates, drives = job.machine.rates, len(job.folders("optimizer") or job.folders("parameter"))
    seconds = (
        traffic.read_bytes / rates["drive_read"] + traffic.written_bytes / rates["drive_write"]
    )
    return seconds / max(drives, 1)


def _of_update(placement: Placement) -> Traffic:
    """With no idle time, in which the journal could put off its work."""
    engine = placement.engine
    weight_bytes = engine.weights.disk_bytes * bool(engine.gradients.ram_bytes)
    return Traffic(
        engine.state_read_bytes + weight_bytes, engine.state_written_bytes + weight_bytes
    )


def _journal_work(job: Job, placement: Placement) -> tuple[Traffic, Traffic]:
    """The logging of a step's gradients, and what compacting in the drive's idle time adds."""
    gradient_bytes, engine = placement.engine.journal_bytes / _JOURNAL_PARTS, placement.engine
    forward, backward = _phases(job, placement)
    rest_seconds = _window(job) * sum(max(_needs(job, one).values()) for one in (forward, backward))
    later = Traffic(engine.state_read_bytes / 3, gradient_bytes / 4)
    if not gradient_bytes or rest_seconds < _on_drive(job, _of_update(placement) + later):
        return Traffic(0, gradient_bytes * 3 / 4), Traffic()
    return Traffic(0, gradient_bytes), later


def _phases(job: Job, placement: Placement) -> tuple[_Phase, _Phase]:
    assert job.batch is not None
    workload, one_pass, ranks = job.workload, job.one_pass, job.machine.gpus
    sequences, engine, device = job.batch.sequences, placement.engine, placement.device
    missed_share = max(1 - placement.retained_bytes / max(device.model.weights, 1), 0)
    forward_bytes = missed_share * one_pass.forward_weight_bytes * (1 + workload.has_reference)
    # Backward begins with what the forward has left in the cache.
    backward_bytes = missed_share * max(
        one_pass.backward_weight_bytes - placement.floor_bytes / 2, 0
    )
    # A layer that is cut at its children passes the cache twice in its backward.
    is_cut = workload.block_bytes > max(device.most_module_bytes or 0, placement.floor_bytes)
    if job.batch.checkpoints and is_cut:
        backward_bytes *= 2 - placement.floor_bytes / workload.block_bytes
    # Weights that are on disk have first claim on what the GPU retains.
    fetched_bytes = ranks * max(engine.weights.disk_bytes - placement.retained_bytes, 0)
    reference = placement.places.get("reference model")
    reference_bytes = ranks * reference.disk_bytes if reference else 0
    saved_bytes = job.offloads_activations * one_pass.leaving_bytes * sequences
    spilled_bytes = placement.places["activations"].disk_bytes
    gradient_bytes = workload.size_bytes(only_trained=True)
    reduced_bytes = gradient_bytes * (ranks - 1) / ranks
    trained = sum(one.elements for one in workload.weights if one.is_trained)
    forward = _Phase(
        one_pass.forward_flops * sequences * (1 + workload.has_reference),
        forward_bytes,
        saved_bytes,
        Traffic(fetched_bytes + reference_bytes, spilled_bytes),
    )
    landing = Traffic(engine.gradients.disk_bytes, engine.gradients.disk_bytes)
    backward = _Phase(
        one_pass.backward_flops * sequences,
        backward_bytes + saved_bytes + reduced_bytes,
        gradient_bytes,
        Traffic(fetched_bytes + spilled_bytes) + landing,
        _LANDING_SHARE * trained / job.machine.rates["update"],
    )
    return forward, backward
