"""A plan as JSON's values, and those as text."""

import json
from pathlib import Path
from typing import Any

from offramp._cli._planning.choice import Plan
from offramp._cli._planning.machine import survey_drive
from offramp._cli._planning.places import Job, Place, Placement
from offramp._cli._planning.speed import Traffic, drive_traffic
from offramp._native import format_bytes

Report = dict[str, Any]

_LIMITS = {
    "compute": "its own arithmetic",
    "bus": "the bus",
    "drive": "the drive",
    "update": "the CPU's update",
    "python": "Python's time for each weight",
}
#: A label, a unit, and what one of that is.
RATE_UNITS = {
    "flops": ("compute", "TFLOPS", 1e12),
    "bus": ("bus", "GB/s", 1e9),
    "drive_read": ("drive reads", "GB/s", 1e9),
    "drive_write": ("drive writes", "GB/s", 1e9),
    "update": ("update", "billion parameters/s", 1e9),
}


def describe(plan: Plan, endurance_tb: int, is_this_machine: bool) -> Report:
    job, placement, machine = plan.job, plan.placement, plan.job.machine
    traffic = Traffic() if placement is None else drive_traffic(job, placement)
    folder_bytes = {} if placement is None else _folder_bytes(job, placement)
    problems = plan.problems + (_disk_problems(folder_bytes) if is_this_machine else [])
    drives = max(len(folder_bytes), 1)
    written_bytes = round(traffic.written_bytes)
    report = {
        "parameters": sum(one.elements for one in job.workload.weights),
        "trained_parameters": sum(one.elements for one in job.workload.weights if one.is_trained),
        "dtype": job.workload.dtype,
        "machine": {
            "gpu_bytes": machine.gpu_bytes,
            "ram_bytes": machine.ram_bytes,
            "gpus": machine.gpus,
        },
        "swap_folders": sorted({*job.folders("optimizer"), *job.folders("parameter")}),
        "folder_bytes": folder_bytes,
        "places": {name: one._asdict() for name, one in placement.places.items()}
        if placement
        else {},
        **(Place() if placement is None else placement.total)._asdict(),
        "journal_bytes": 0 if placement is None else placement.engine.journal_bytes,
        "disk_read_bytes_per_step": round(traffic.read_bytes),
        "disk_written_bytes_per_step": written_bytes,
        "endurance_tb": endurance_tb,
        "steps_to_wear_out": (written_bytes and drives * endurance_tb * 10**12 // written_bytes)
        or None,
        "problems": problems,
        "fits": not problems,
        "config": plan.chosen,
    }
    return report | ({} if job.batch is None else _describe_run(plan))


def _describe_run(plan: Plan) -> Report:
    job, batch, speed = plan.job, plan.job.batch, plan.speed
    assert batch is not None
    samples = batch.sequences // job.workload.sequences_a_sample
    arguments = ["--per_device_train_batch_size", str(samples)]
    arguments += ["--per_device_eval_batch_size", str(samples)]
    arguments += ["--gradient_accumulation_steps", str(batch.accumulation_steps)]
    # TRL's default is bf16, and its flag needs a value.
    arguments += ["--bf16", str(job.workload.dtype == "bf16").lower()]
    arguments += ["--fp16", "true"] if job.workload.dtype == "fp16" else []
    arguments += ["--gradient_checkpointing", str(batch.checkpoints).lower()]
    arguments += [] if job.machine.gpu_bytes else ["--use_cpu"]
    return {
        "seq_len": job.workload.sequence_tokens,
        "activations_from": job.workload.origin,
        "micro_batch_size": samples,
        "samples_are_pairs": job.workload.has_reference,
        "accumulation_steps": batch.accumulation_steps,
        "activation_checkpointing": batch.checkpoints,
        "cpu_checkpointing": job.offloads_activations,
        "tokens_per_step": plan.tokens_a_step,
        "training_arguments": arguments,
        "predicted": None
        if speed is None or plan.problems
        else {
            "seconds_per_step": speed.seconds,
            "tokens_per_second": plan.tokens_a_second,
            "gpu_busy_share": speed.busy_share,
            "limit": speed.limit,
        },
    }


def describe_advice(plan: Plan, advice: list[tuple[str, Plan]]) -> list[Report]:
    """A gain of None makes a job fit."""
    return [
        {
            "change": change,
            "tokens_per_second": other.tokens_a_second,
            "gain": other.tokens_a_second / plan.tokens_a_second - 1 if not plan.problems else None,
        }
        for change, other in advice
    ]


def _folder_bytes(job: Job, placement: Placement) -> dict[str, int]:
    for_state, for_weights = job.folders("optimizer"), job.folders("parameter")
    of_weights = ("weights", "reference model")
    sizes: dict[str, int] = {}
    for name, place in placement.places.items():
        folders = for_weights or for_state if name in of_weights else for_state or for_weights
        for folder in folders:
            sizes[folder] = sizes.get(folder, 0) + place.disk_bytes // len(folders)
    return sizes


def _disk_problems(folder_bytes: dict[str, int]) -> list[str]:
    """Folders on one file system share its room."""
    by_pool: dict[str, tuple[Path, dict[str, Any], int]] = {}
    for name, size_bytes in folder_bytes.items():
        drive = survey_drive(folder := Path(name).absolute())
        first, _, earlier_bytes = by_pool.get(drive["pool"], (folder, drive, 0))
        by_pool[drive["pool"]] = first, drive, earlier_bytes + size_bytes
    problems = []
    for folder, drive, needed_bytes in by_pool.values():
        if drive["refusal"]:
            problems.append(f"{folder} cannot keep swap: {drive['refusal']}")
        elif drive["free_bytes"] is not None and needed_bytes > drive["free_bytes"]:
            free = f"{format_bytes(drive['free_bytes'])} free{drive['remark']}"
            problems.append(f"{folder} has {free}, and needs {format_bytes(needed_bytes)}")
    return problems


def as_text(report: Report, written_to: Path | None) -> str:
    parts = [_heading(report), _table(report), _verdict(report), _speed(report), _wear(report)]
    parts += [_advice(report), _rates(report)]
    if report["fits"] and "training_arguments" in report:
        parts.append(["Training arguments:", "  " + " ".join(report["training_arguments"])])
    if report["fits"] and report["config"]:
        shown = json.dumps(report["config"], indent=2)
        parts.append([shown if written_to is None else f"The config is in {written_to}."])
    return "\n\n".join("\n".join(lines) for lines in parts if lines)


def _heading(report: Report) -> list[str]:
    heading = f"{report['parameters']:,} parameters in {report['dtype']}"
    if report["trained_parameters"] < report["parameters"]:
        heading += f", of which {report['trained_parameters']:,} train"
    if "seq_len" not in report:
        return [heading]
    return [
        f"{heading}, on sequences of {report['seq_len']:,} tokens",
        f"Activations are predicted from {report['activations_from']}."
        + " The GPU is shown at its peak." * bool(report["machine"]["gpu_bytes"]),
    ]


def _table(report: Report) -> list[str]:
    def row(label: str, sizes: Report) -> str:
        cells = (format_bytes(sizes[tier]) if sizes.get(tier) else "-" for tier in Place._fields)
        return f"{label:<17}" + "".join(f"{cell:>12}" for cell in cells)

    if not report["places"]:
        return []
    rows = report["places"] | {"total": report, "the machine": report["machine"]}
    columns = ("each GPU" if report["machine"]["gpus"] > 1 else "GPU", "RAM", "disk")
    return [" " * 17 + "".join(f"{name:>12}" for name in columns), *map(row, rows, rows.values())]


def _verdict(report: Report) -> list[str]:
    if not report["fits"]:
        return [f"It does not fit: {problem}." for problem in report["problems"]]
    if "seq_len" not in report:
        return ["It fits, without its activations. Give --seq-len to plan those, and its speed."]
    saving = "with" if report["activation_checkpointing"] else "without"
    offload = ["What it saves for backward leaves the GPU."] * report["cpu_checkpointing"]
    size = f"{report['micro_batch_size']}" + " (in pairs, as for DPO)" * report["samples_are_pairs"]
    return [
        f"It fits, with a micro-batch of {size} and an accumulation of "
        f"{report['accumulation_steps']}, {saving} activation checkpointing.",
        *offload,
    ]


def _speed(report: Report) -> list[str]:
    if not (predicted := report.get("predicted")):
        return []
    return [
        f"Predicted: {predicted['seconds_per_step']:,.1f} s for a step of "
        f"{report['tokens_per_step']:,} tokens, or {predicted['tokens_per_second']:,.0f} tokens a "
        "second.",
        f"The {'GPU' if report['machine']['gpu_bytes'] else 'CPU'} computes "
        f"{predicted['gpu_busy_share']:.0%} of the time, and the limit is "
        f"{_LIMITS[predicted['limit']]}.",
    ]


def _wear(report: Report) -> list[str]:
    if not (steps := report["steps_to_wear_out"]) or not report["fits"]:
        return []
    read, written = (report[f"disk_{way}_bytes_per_step"] / 1e9 for way in ("read", "written"))
    predicted = report.get("predicted")
    days = f", or {steps * predicted['seconds_per_step'] / 86400:,.0f} days" if predicted else ""
    lines = [
        f"A step reads {read:.1f} GB from the drive and writes {written:.1f} GB, which spends "
        f"{report['endurance_tb']} TBW in {steps:,} steps{days}."
    ]
    if report["journal_bytes"]:
        lines.append(
            f"That is with a journal of {format_bytes(report['journal_bytes'])} more on the drive. "
            "Without room for it, a step writes about twice as much."
        )
    return lines


def _advice(report: Report) -> list[str]:
    lines = [
        f"  {one['change']}: {one['tokens_per_second']:,.0f} tokens a second"
        + ("" if one["gain"] is None else f", {one['gain']:.0%} more")
        for one in report.get("advice", ())
    ]
    return lines and ["What would help most, as predicted:", *lines]


def _rates(report: Report) -> list[str]:
    lines = [
        f"  {RATE_UNITS[name][0]:<13}{rate['value'] / RATE_UNITS[name][2]:6.3g} "
        f"{RATE_UNITS[name][1]}, {rate['origin']}"
        for name, rate in report.get("rates", {}).items()
    ]
    return lines and ["Rates:", *lines]
