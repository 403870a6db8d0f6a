"""Tries the configs and batches that a job could have, and takes the fastest that fits."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from offramp import _native
from offramp._cli._planning import speed
from offramp._cli._planning.machine import Machine
from offramp._cli._planning.places import Batch, Job, Placement, in_mebibytes, place
from offramp._cli._planning.speed import Speed
from offramp._cli._planning.workload import Workload
from offramp._native import format_bytes

#: A simpler plan wins if it is this close to the fastest. Less than the second is no advice.
_AS_FAST, _WORTH_ADVISING = 0.99, 1.02
_TOKENS_A_STEP, _MOST_SAMPLES = 32768, 1024


@dataclass(frozen=True)
class Request:
    workload: Workload
    machine: Machine
    tokens_a_step: int | None
    folders: list[str]
    #: The path of the user's own config; None has one chosen.
    config_path: str | None = None
    moments: str = "fp32"


@dataclass(frozen=True)
class Plan:
    job: Job
    #: None if it is the user's own.
    chosen: dict[str, Any] | None
    #: None if the engine refuses the job.
    placement: Placement | None
    problems: list[str]
    speed: Speed | None = None

    @property
    def tokens_a_step(self) -> int:
        batch, tokens = self.job.batch, self.job.workload.sequence_tokens
        assert batch is not None
        assert tokens is not None
        return batch.sequences * batch.accumulation_steps * tokens * self.job.machine.gpus

    @property
    def tokens_a_second(self) -> float:
        return 0 if self.problems or not self.speed else self.tokens_a_step / self.speed.seconds


def choose(request: Request) -> Plan:
    """If none fits, the one that comes nearest."""
    plans = list(_plans(request))
    if not (fitting := [plan for plan in plans if not plan.problems]):
        return min(plans, key=_distance_from_fitting)
    most = max(plan.tokens_a_second for plan in fitting)
    return next(plan for plan in fitting if plan.tokens_a_second >= _AS_FAST * most)


def advise(request: Request, plan: Plan) -> list[tuple[str, Plan]]:
    """The one or two changes that would help most, each with the plan that it allows."""
    machine, more_tokens = request.machine, 2 * plan.tokens_a_step
    changes = {
        f"{format_bytes(2 * machine.ram_bytes)} of RAM": replace(
            request, machine=replace(machine, ram_bytes=2 * machine.ram_bytes)
        ),
        "one more drive": replace(request, folders=[*request.folders, "another"]),
        "int8 moments (--moments int8)": replace(request, moments="int8"),
        f"{more_tokens:,} tokens a step": replace(request, tokens_a_step=more_tokens),
    }
    if machine.gpu_bytes and plan.problems:
        larger = replace(machine, gpu_bytes=2 * machine.gpu_bytes, free_gpu_bytes=None)
        changes[f"a GPU of {format_bytes(2 * machine.gpu_bytes)}"] = replace(
            request, machine=larger
        )
    if request.config_path is not None:
        own = replace(request, config_path=None, tokens_a_step=plan.tokens_a_step)
        changes = {"the config that is chosen without --config": own}
    better = [(change, choose(changed)) for change, changed in changes.items()]
    least = _WORTH_ADVISING * plan.tokens_a_second
    better = [(change, other) for change, other in better if other.tokens_a_second > least]
    return sorted(better, key=lambda pair: -pair[1].tokens_a_second)[:2]


def _distance_from_fitting(plan: Plan) -> tuple[bool, int, bool, int]:
    total = plan.placement.total if plan.placement else None
    saves_all = plan.job.batch is not None and not plan.job.batch.checkpoints
    return total is None, len(plan.problems), saves_all, total.gpu_bytes if total else 0


def _plans(request: Request) -> Iterator[Plan]:
    """The simplest first."""
    if request.config_path is not None:
        config = _native.Config.from_path(request.config_path, request.machine.gpus)
        given = json.loads(config.to_json())["batch"]
        if given["micro_batch_size"] and request.tokens_a_step:
            raise ValueError("the config fixes the batch, so --tokens-per-step cannot change it")
        for batch in _batches(request, given["micro_batch_size"], given["accumulation_steps"]):
            yield _plan(request, config, None, batch)
        return
    offloading = [False, True] if request.machine.gpu_bytes and request.workload.passes else [False]
    for offloads, is_on_drive, cache_bytes in itertools.product(
        offloading, (False, True), _caches(request)
    ):
        for batch in _batches(request, None, 1):
            plan = _with_settings(request, batch, offloads, is_on_drive, cache_bytes)
            yield plan
            if plan.problems and batch is not None and batch.checkpoints:
                break  # A larger batch would not fit either.


def _caches(request: Request) -> list[int | None]:
    """None keeps all weights on the device."""
    gpu_bytes = request.machine.gpu_bytes
    if not gpu_bytes:
        return [None]
    if request.workload.passes:
        return [None, *(gpu_bytes * eighths // 8 for eighths in (1, 2, 4, 6))]
    # Activations need the other half.
    return [None if request.workload.size_bytes() <= gpu_bytes // 2 else gpu_bytes // 3]


def _batches(request: Request, samples: int | None, steps: int) -> list[Batch | None]:
    """`samples` and `steps` are those that a config fixes. Larger ones come later."""
    workload = request.workload
    if workload.sequence_tokens is None:
        return [None]
    in_step = _samples_a_step(request)
    if samples is not None or steps > 1:
        splits = [(samples or max(in_step // steps, 1), steps)]
    else:
        sizes = range(1, min(in_step, _MOST_SAMPLES) + 1)
        splits = [(size, in_step // size) for size in sizes if in_step % size == 0]
    return [
        Batch(size * workload.sequences_a_sample, count, checkpoints)
        for size, count in splits
        for checkpoints in sorted(workload.passes)
    ]


def _samples_a_step(request: Request) -> int:
    """Of each GPU. Unless the user has asked for a number, it is one with many divisors."""
    workload = request.workload
    tokens = (workload.sequence_tokens or 1) * workload.sequences_a_sample * request.machine.gpus
    if request.tokens_a_step is not None:
        return max(round(request.tokens_a_step / tokens), 1)
    counts = (factor << shift for factor in (1, 3) for shift in range(16))
    return min(counts, key=lambda count: abs(count * tokens - _TOKENS_A_STEP))


def _with_settings(
    request: Request,
    batch: Batch | None,
    offloads: bool,
    is_on_drive: bool,
    cache_bytes: int | None,
) -> Plan:
    def plan_with(cap_bytes: int | None) -> Plan:
        chosen = _settings(request, batch, offloads, cap_bytes, cache_bytes)
        config = _native.Config.from_json(json.dumps(chosen), request.machine.gpus)
        return _plan(request, config, chosen, batch)

    usable_bytes = request.machine.usable_ram_bytes
    plan = plan_with(usable_bytes if is_on_drive else None)
    # Without a GPU, activations and the cache take RAM beside the cap.
    excess_bytes = plan.placement.total.ram_bytes - usable_bytes if plan.placement else 0
    if is_on_drive and 0 < excess_bytes < usable_bytes * 3 // 4:
        step_bytes = max(usable_bytes // 256, 1)  # So that few different caps are planned.
        return plan_with(usable_bytes - (excess_bytes // step_bytes + 2) * step_bytes)
    return plan


def _settings(
    request: Request,
    batch: Batch | None,
    offloads: bool,
    cap_bytes: int | None,
    cache_bytes: int | None,
) -> dict[str, Any]:
    """All that Trainer has arguments for is "auto". Elsewhere `offramp.auto` fills that in."""
    dtype, folders = request.workload.dtype, request.folders
    samples = batch.sequences // request.workload.sequences_a_sample if batch else 1
    planned: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": samples,
        "gradient_accumulation_steps": batch.accumulation_steps if batch else 1,
        "bf16.enabled": dtype == "bf16",
        "fp16.enabled": dtype == "fp16",
        "optimizer.params.lr": 1e-5,
        "optimizer.params.weight_decay": 0.01,
    }
    zero: dict[str, Any] = {"stage": 2, "offload_optimizer": {"device": "cpu"}}
    section: dict[str, Any] = {} if request.moments == "fp32" else {"moments": request.moments}
    if cap_bytes is not None:
        path = folders if folders[1:] else folders[0]
        zero["offload_optimizer"] = {"device": "nvme", "nvme_path": path}
        section["host_memory"] = in_mebibytes(cap_bytes)
    if cache_bytes is not None:
        zero |= {"stage": 3, "offload_param": {"device": "cpu"}}
        section["device_memory"] = in_mebibytes(cache_bytes)
    return {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "bf16": {"enabled": "auto"},
        "fp16": {"enabled": "auto"},
        "optimizer": {
            "type": "AdamW",
            "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto"),
        },
        "zero_optimization": zero,
        **({"activation_checkpointing": {"cpu_checkpointing": True}} if offloads else {}),
        "offramp": section | {"auto": planned},
    }


def _plan(
    request: Request, config: _native.Config, chosen: dict[str, Any] | None, batch: Batch | None
) -> Plan:
    job = Job(request.workload, request.machine, config, json.loads(config.to_json()), batch)
    try:
        placement = place(job)
    except ValueError as refusal:
        return Plan(job, chosen, None, [str(refusal)])
    predicted = None if batch is None else speed.predict(job, placement)
    return Plan(job, chosen, placement, placement.problems, predicted)
