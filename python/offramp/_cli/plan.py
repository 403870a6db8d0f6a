"""Say whether a job fits, with which batch, how long it takes, and what it costs the drive.

Memory comes from the engine's own plan, and with --seq-len from a trace of the model without its
weights. Without --config it chooses the fastest config, which --write saves. It exits with 1 if the
job does not fit.
"""

import argparse
import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from offramp import _native
from offramp._base.unconfigured import ENDURANCE_TB
from offramp._cli._options import add_json_flag, count, size
from offramp._cli._planning import machine as this_machine
from offramp._cli._planning import report as reports
from offramp._cli._planning.choice import Request, choose
from offramp._cli._planning.machine import ASSUMED_RATES, Machine
from offramp._cli._planning.workload import ELEMENT_BYTES, Workload, by_count

_RATE_FLAGS = {
    "flops": ("--tflops", "what the GPU reaches on matrix products"),
    "bus": ("--bus", "GB/s between the GPU and RAM, each way"),
    "drive_read": ("--drive-read", "GB/s"),
    "drive_write": ("--drive-write", "GB/s, once the drive's cache is spent"),
    "update": ("--update-rate", "billions of parameters that the CPU updates in a second"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    job = parser.add_argument_group("the job")
    model = job.add_mutually_exclusive_group(required=True)
    model.add_argument("model", nargs="?", help="a Hub name or a folder; no weights are read")
    model.add_argument("--params", type=_parameter_count, help="a count such as 7e9, or 7B")
    job.add_argument(
        "--seq-len", type=count, help="tokens in a sequence; plans activations and time"
    )
    job.add_argument("--tokens-per-step", type=_tokens, help="default: about 32768")
    job.add_argument("--dtype", choices=ELEMENT_BYTES, help="default: the config's, or bf16")
    job.add_argument(
        "--lora", type=count, nargs="?", const=16, metavar="RANK", help="on all linear layers"
    )
    job.add_argument(
        "--reference", action="store_true", help="with a frozen copy and pairs, as DPO"
    )
    job.add_argument("--moments", choices=("fp32", "bf16", "int8"), help="for a chosen config")
    job.add_argument("--config", help="plan this config instead of choosing one")

    machine = parser.add_argument_group(
        "the machine",
        "By default it is this one, and its rates are measured. With --gpu-memory or "
        "--host-memory, a rate that is not given is that of an RTX 3060 with a PCIe 4 drive.",
    )
    machine.add_argument("--gpu-memory", "--gpu", type=size, help="of each GPU")
    machine.add_argument("--host-memory", type=size, help="all of the RAM")
    machine.add_argument("--gpus", type=count, default=1, help="default: 1")
    machine.add_argument(
        "--nvme-path", action="append", help="for a chosen config; repeat it for each drive"
    )
    machine.add_argument(
        "--tbw", type=count, default=ENDURANCE_TB, help="a drive's endurance in TB"
    )
    for name, (flag, meaning) in _RATE_FLAGS.items():
        machine.add_argument(flag, dest=name, type=_rate, metavar="RATE", help=meaning)

    parser.add_argument(
        "--write",
        type=Path,
        metavar="FILE",
        help="save the chosen config, and Trainer's arguments beside it with the suffix .args",
    )
    add_json_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    _check(arguments)
    folders = arguments.nvme_path or ["offramp_swap"]
    dtype, folders = _read_config(arguments, folders)
    workload = _workload(arguments, dtype)
    is_this_one = not arguments.gpu_memory and not arguments.host_memory
    machine, rates = _machine(arguments, is_this_one, dtype, Path(folders[0]))
    moments = arguments.moments or "fp32"
    request = Request(machine, arguments.tokens_per_step, folders, moments)
    answer = choose(workload, request, arguments.config)
    report = reports.describe(workload, machine, answer, arguments.tbw, is_this_one)
    if arguments.seq_len:
        report |= {"advice": reports.describe_advice(answer), "rates": rates}
    if arguments.write and report["fits"]:
        arguments.write.write_text(json.dumps(report["config"], indent=2) + "\n")
        if arguments.seq_len:
            words = " ".join(report["training_arguments"])
            arguments.write.with_suffix(".args").write_text(words + "\n")
    print(
        json.dumps(report, indent=2) if arguments.json else reports.as_text(report, arguments.write)
    )
    return 0 if report["fits"] else 1


def _check(arguments: argparse.Namespace) -> None:
    if (path := arguments.write) and (arguments.config or path.exists() or path.suffix == ".args"):
        raise ValueError("--write needs a new file, and no --config")
    if path and not path.parent.is_dir():
        raise ValueError(f"--write needs the folder {path.parent}, which does not exist")
    if path and arguments.seq_len and (beside := path.with_suffix(".args")).exists():
        raise ValueError(f"--write would overwrite {beside}")
    if not all(one.isprintable() for one in arguments.nvme_path or ()):
        raise ValueError("--nvme-path has characters that a config cannot hold")
    if arguments.config and arguments.moments:
        raise ValueError("with --config, offramp.moments there takes the place of --moments")


def _read_config(arguments: argparse.Namespace, folders: list[str]) -> tuple[str, list[str]]:
    """The type of the weights, and the folders. A config without a precision counts as fp32."""
    if not arguments.config:
        return arguments.dtype or "bf16", folders
    resolved = json.loads(_native.Config.from_path(arguments.config, arguments.gpus).to_json())
    if (precision := resolved["precision"]) and arguments.dtype not in (None, precision):
        raise ValueError(f"--dtype {arguments.dtype} contradicts the config's {precision}")
    default = "bf16" if resolved["bf16_is_automatic"] else "fp32"
    own = (resolved[f"{part}_offload"].get("path") for part in ("optimizer", "parameter"))
    first = next(filter(None, own), None)
    drives = [first, *resolved["further_optimizer_paths"]] if first else folders
    return precision or arguments.dtype or default, drives


def _workload(arguments: argparse.Namespace, dtype: str) -> Workload:
    job = dtype, arguments.seq_len, arguments.lora
    try:
        if arguments.params:
            workload = by_count(arguments.params, *job)
        else:
            from offramp._cli._planning.tracing import trace_model

            workload = trace_model(arguments.model, *job)
    except ModuleNotFoundError as missing:
        raise RuntimeError(f"reading this model needs {missing.name}; or give --params") from None
    return replace(workload, has_reference=arguments.reference)


def _machine(
    arguments: argparse.Namespace, is_this_one: bool, dtype: str, folder: Path
) -> tuple[Machine, dict[str, Any]]:
    """Also each rate, with where it comes from."""
    gpu = None if arguments.gpu_memory else this_machine.first_gpu()
    gpu_bytes = arguments.gpu_memory or (gpu and gpu[1])
    ram_bytes = arguments.host_memory or json.loads(_native.survey("."))["memory_bytes"]
    if not arguments.seq_len:
        return Machine(gpu_bytes, ram_bytes, arguments.gpus), {}
    flags = {name: getattr(arguments, name) for name in _RATE_FLAGS}
    given = {name: rate * reports.RATE_UNITS[name][2] for name, rate in flags.items() if rate}
    measured: dict[str, Any] = {}
    if (is_this_one or not gpu_bytes) and not {"flops", "bus"} <= given.keys():
        measured |= this_machine.time_device(dtype)
        gpu_bytes = gpu_bytes or measured.get("gpu_bytes")
    if is_this_one and not {"drive_read", "drive_write"} <= given.keys():
        measured |= this_machine.time_drive(folder) or {}
    if is_this_one and "update" not in given:
        measured["update"] = _native.time_update()
    origins = {"given": given, "measured": measured, "assumed": ASSUMED_RATES}
    rates = {
        name: next(
            {"value": own[name], "origin": key} for key, own in origins.items() if name in own
        )
        for name in ASSUMED_RATES
        if gpu_bytes or name != "bus"
    }
    values = {name: rate["value"] for name, rate in rates.items()}
    free_bytes = measured.get("free_gpu_bytes")
    return Machine(gpu_bytes, ram_bytes, arguments.gpus, values, free_bytes), rates


def _number(text: str, least: float, most: float, what: str) -> float:
    try:
        number = float(text.lower().replace("b", "e9").replace("m", "e6").replace("k", "e3"))
    except ValueError:
        number = math.nan
    if not least <= number <= most:
        raise argparse.ArgumentTypeError(f"{text!r} is not {what}")
    return number


def _parameter_count(text: str) -> int:
    return round(_number(text, 1, 1e12, "a count from 1 to 1e12"))


def _tokens(text: str) -> int:
    return round(_number(text, 1, 1e8, "a count from 1 to 1e8"))


def _rate(text: str) -> float:
    return _number(text, 1e-9, 1e6, "a rate above zero")
