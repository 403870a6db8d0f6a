"""Plans a job without running it: the engine's own plan, and what the device adds to it."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from offramp import _native
from offramp._base.device_plan import ModelBytes, plan_device

Sizes = list[tuple[str, int]]

_ELEMENT_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2}
#: What a save holds at a time: a run on its way to the file, and the mapped pages of its copy.
_SAVE_BYTES = 16 << 20
_TYPICAL_TENSOR_ELEMENTS = 50_000_000


@dataclass(frozen=True)
class Machine:
    gpu_bytes: int | None
    ram_bytes: int

    @property
    def usable_ram_bytes(self) -> int:
        return _native.usable_ram_bytes(self.ram_bytes)


def sizes_of_count(parameters: int) -> Sizes:
    starts = range(0, parameters, _TYPICAL_TENSOR_ELEMENTS)
    return [("", min(_TYPICAL_TENSOR_ELEMENTS, parameters - start)) for start in starts]


def sizes_of_model(name: str) -> Sizes:
    """Builds the model without memory, which gives its ties and its order exactly."""
    try:
        import torch
        import transformers
    except ImportError:
        raise RuntimeError("reading a model needs transformers; or give --params") from None
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    architecture = getattr(transformers, next(iter(config.architectures or ()), ""), None)
    with torch.device("meta"):
        model = architecture(config) if architecture else transformers.AutoModel.from_config(config)
    return [(name, parameter.numel()) for name, parameter in model.named_parameters()]


def choose_config(sizes: Sizes, machine: Machine, nvme_path: str) -> dict[str, Any]:
    """bf16 AdamW, on the fastest tiers that fit."""
    zero: dict[str, Any] = {"stage": 2, "offload_optimizer": {"device": "cpu"}}
    section: dict[str, str] = {}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-5, "weight_decay": 0.01}},
        "zero_optimization": zero,
        "offramp": section,
    }

    def excess_ram_bytes() -> int:
        plan = plan_job(sizes, machine, _native.Config.from_json(json.dumps(config), 1))
        return int(plan["ram_bytes"] - machine.usable_ram_bytes)

    # Activations need the other half.
    if machine.gpu_bytes and 2 * sum(elements for _, elements in sizes) > machine.gpu_bytes // 2:
        zero |= {"stage": 3, "offload_param": {"device": "cpu"}}
        section["device_memory"] = _in_mebibytes(machine.gpu_bytes // 3)
    if excess_ram_bytes() > 0:
        zero["offload_optimizer"] = {"device": "nvme", "nvme_path": nvme_path}
        section["host_memory"] = _in_mebibytes(machine.usable_ram_bytes)
        if 0 < (cache_bytes := excess_ram_bytes()) < machine.usable_ram_bytes // 2:
            section["host_memory"] = _in_mebibytes(
                machine.usable_ram_bytes - cache_bytes - (8 << 20)
            )
    return config


def plan_job(sizes: Sizes, machine: Machine, config: _native.Config) -> dict[str, Any]:
    """For one rank that trains every parameter. A config without a precision counts as fp32."""
    resolved = json.loads(config.to_json())
    dtype = resolved["precision"] or "fp32"
    for_state, for_weights = (_folders(resolved, part) for part in ("optimizer", "parameter"))
    report: dict[str, Any] = {
        "parameters": sum(elements for _, elements in sizes),
        "dtype": dtype,
        "machine": asdict(machine),
        "swap_folders": sorted({*for_state, *for_weights}),
        "folder_bytes": {},
        "problems": [],
    }
    shapes = [(name, elements, dtype, "trained") for name, elements in sizes]
    try:
        planned = _native.plan(config, shapes, bool(machine.gpu_bytes), machine.ram_bytes)
    except ValueError as refusal:
        totals = ("gpu_bytes", "ram_bytes", "disk_bytes", "journal_bytes")
        traffic = ("disk_read_bytes_per_step", "disk_written_bytes_per_step")
        refused = {"places": {}, "problems": [str(refusal)]}
        return report | dict.fromkeys((*totals, *traffic), 0) | refused

    engine = json.loads(planned)
    tiers, report["journal_bytes"] = engine["tiers"], engine["journal_bytes"]
    places = {
        name: {"gpu_bytes": 0, "ram_bytes": ram_bytes, "disk_bytes": disk_bytes}
        for name, (ram_bytes, disk_bytes) in zip(
            ("weights", "gradients", "optimizer state"), tiers, strict=True
        )
    }
    other_bytes = engine["host_bytes"] - sum(ram_bytes for ram_bytes, _ in tiers)
    places["buffers"] = {"gpu_bytes": 0, "ram_bytes": other_bytes, "disk_bytes": 0}
    (_, weights_disk), (_, gradients_disk), (_, state_disk) = tiers
    for folders, size_bytes in (
        (for_state or for_weights, state_disk + gradients_disk),
        (for_weights or for_state, weights_disk),
    ):
        for folder in folders:
            earlier_bytes = report["folder_bytes"].get(folder, 0)
            report["folder_bytes"][folder] = earlier_bytes + size_bytes // len(folders)
    element_bytes = _ELEMENT_BYTES[dtype]
    weight_bytes = report["parameters"] * element_bytes
    places["saving"] = {
        "gpu_bytes": 0,
        "ram_bytes": min(_SAVE_BYTES, weight_bytes),
        "disk_bytes": 0,
    }
    largest_bytes = max((elements for _, elements in sizes), default=0) * element_bytes
    spills_on_cpu = weights_disk > 0 and not machine.gpu_bytes
    model = ModelBytes(weight_bytes, element_bytes, largest_bytes, largest_bytes)
    device = plan_device(resolved, model, machine.gpu_bytes or None, spills_on_cpu=spills_on_cpu)
    if machine.gpu_bytes:
        places["weights"]["gpu_bytes"] = device.weight_bytes
        places["gradients"]["gpu_bytes"] = device.gradient_bytes
    elif device.cache_bytes is not None:
        places["weights"]["ram_bytes"] += device.weight_bytes
    report["places"] = places
    report |= {tier: sum(place[tier] for place in places.values()) for tier in places["buffers"]}

    # Streamed weights are read for each forward and each backward, and once more to be updated.
    window = resolved["batch"]["accumulation_steps"]
    fetches = 0 if device.cache_bytes is None else 2 * window
    both_ways = weights_disk + gradients_disk * window
    state_read, state_written = engine["state_traffic_bytes"]
    report["disk_read_bytes_per_step"] = state_read + both_ways + weights_disk * fetches
    report["disk_written_bytes_per_step"] = state_written + both_ways
    if not device.fits:
        report["problems"].append(device.refusal())
    if report["ram_bytes"] > machine.usable_ram_bytes:
        report["problems"].append(
            f"it leaves the system and PyTorch too little RAM; set offramp.host_memory to "
            f"{_in_mebibytes(machine.usable_ram_bytes)}, with the optimizer on nvme"
        )
    return report


def _folders(resolved: dict[str, Any], part: str) -> list[str]:
    first = resolved[f"{part}_offload"].get("path")
    return [first, *resolved[f"further_{part}_paths"]] if first else []


def _in_mebibytes(size_bytes: int) -> str:
    mebibytes = max(1, size_bytes >> 20)
    return f"{mebibytes}MiB" if mebibytes % 1024 else f"{mebibytes >> 10}GiB"
