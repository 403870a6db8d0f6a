"""A plan as JSON's values, and those as text."""

import json
from pathlib import Path
from typing import Any

from offramp._cli._planning.choice import Answer
from offramp._cli._planning.machine import Machine, survey_drive
from offramp._cli._planning.workload import Workload
from offramp._native import format_bytes

Report = dict[str, Any]

_TIERS = ("gpu_bytes", "ram_bytes", "disk_bytes")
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


def describe(
    workload: Workload, machine: Machine, answer: Answer, endurance_tb: int, is_this_machine: bool
) -> Report:
    placement = answer["placement"] or {"places": [], "journal_bytes": 0}
    places = {
        name: {tier: round(one[tier]) for tier in _TIERS} for name, one in placement["places"]
    }
    folder_bytes = _folder_bytes(places, *answer["folders"])
    problems = answer["problems"] + (_disk_problems(folder_bytes) if is_this_machine else [])
    drives = max(len(folder_bytes), 1)
    written_bytes = round(answer["traffic"]["written"])
    report = {
        "parameters": sum(one.elements for one in workload.weights),
        "trained_parameters": sum(one.elements for one in workload.weights if one.is_trained),
        "dtype": workload.dtype,
        "machine": {
            "gpu_bytes": machine.gpu_bytes,
            "ram_bytes": machine.ram_bytes,
            "gpus": machine.gpus,
        },
        "swap_folders": sorted({folder for part in answer["folders"] for folder in part}),
        "folder_bytes": folder_bytes,
        "places": places,
        **{tier: sum(one[tier] for one in places.values()) for tier in _TIERS},
        "journal_bytes": round(placement["journal_bytes"]),
        "disk_read_bytes_per_step": round(answer["traffic"]["read"]),
        "disk_written_bytes_per_step": written_bytes,
        "endurance_tb": endurance_tb,
        "steps_to_wear_out": (written_bytes and drives * endurance_tb * 10**12 // written_bytes)
        or None,
        "problems": problems,
        "fits": not problems,
        "config": answer["chosen"] and json.loads(answer["chosen"]),
    }
    return report | ({} if answer["batch"] is None else _describe_run(workload, machine, answer))


def _describe_run(workload: Workload, machine: Machine, answer: Answer) -> Report:
    batch, speed, placement = answer["batch"], answer["speed"], answer["placement"] or {}
    arguments = ["--per_device_train_batch_size", str(batch["samples"])]
    arguments += ["--per_device_eval_batch_size", str(batch["samples"])]
    arguments += ["--gradient_accumulation_steps", str(batch["accumulation_steps"])]
    # TRL's default is bf16, and its flag needs a value.
    arguments += ["--bf16", str(workload.dtype == "bf16").lower()]
    arguments += ["--fp16", "true"] if workload.dtype == "fp16" else []
    arguments += ["--gradient_checkpointing", str(batch["checkpoints"]).lower()]
    arguments += [] if machine.gpu_bytes else ["--use_cpu"]
    return {
        "seq_len": workload.sequence_tokens,
        "activations_from": workload.origin,
        "micro_batch_size": batch["samples"],
        "samples_are_pairs": workload.has_reference,
        "accumulation_steps": batch["accumulation_steps"],
        "round_size": placement.get("round_size", 1),
        "why_no_turns": placement.get("objection"),
        "activation_checkpointing": batch["checkpoints"],
        "cpu_checkpointing": answer["offloads_activations"],
        "tokens_per_step": round(answer["tokens_a_step"]),
        "training_arguments": arguments,
        "predicted": None
        if answer["problems"]
        else {
            "seconds_per_step": speed["seconds"],
            "tokens_per_second": answer["tokens_a_second"],
            "gpu_busy_share": speed["compute_seconds"] / speed["seconds"],
            "limit": speed["limit"],
        },
    }


def describe_advice(answer: Answer) -> list[Report]:
    """A gain of None makes a job fit."""
    before = answer["tokens_a_second"]
    return [
        {
            "change": change,
            "tokens_per_second": after,
            "gain": after / before - 1 if before else None,
        }
        for change, after in answer["advice"]
    ]


def _folder_bytes(places: Report, for_state: list[str], for_weights: list[str]) -> dict[str, int]:
    of_weights = ("weights", "reference model")
    sizes: dict[str, int] = {}
    for name, place in places.items():
        folders = for_weights or for_state if name in of_weights else for_state or for_weights
        for folder in folders:
            sizes[folder] = sizes.get(folder, 0) + place["disk_bytes"] // len(folders)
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
        cells = (format_bytes(sizes[tier]) if sizes.get(tier) else "-" for tier in _TIERS)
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
        *_order(report),
    ]


def _order(report: Report) -> list[str]:
    if report["round_size"] > 1:
        return [f"The micro-batches take turns at each block, {report['round_size']} to a round."]
    usual = f"The micro-batches run in the usual order: {report['why_no_turns']}."
    return [usual] * (report["accumulation_steps"] > 1)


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
