"""Whole steps, with clipping. Each run ends only when its last update has."""

import os
import socket
import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

import offramp
from offramp._cli._benchmarks.updates import with_casts

#: Steps in one run, so that an engine can overlap an update with the next forward.
STEPS = 3

#: Returns the seconds of one step.
Timed = Callable[[], float]


def build(name: str, model: nn.Module, folder: str | list[str]) -> Timed:
    is_bf16 = next(model.parameters()).dtype == torch.bfloat16
    offload: dict[str, Any] = {"device": "cpu"}
    if "NVMe" in name:
        offload = {"device": "nvme", "nvme_path": folder}
    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": is_bf16},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-5, "weight_decay": 0.01}},
        "zero_optimization": {"stage": 2, "offload_optimizer": offload},
    }
    if name.startswith("Offramp"):
        moments = next((word for word in ("bf16", "int8") if f"{word} moments" in name), "fp32")
        config["offramp"] = {"moments": moments}
        engine = offramp.initialize(model=model, config=config)[0]
        if "update alone" in name:
            return _update_alone(engine)
        return timed(lambda: train(engine), engine.synchronize)
    if name.startswith("DeepSpeed"):
        peer = _deepspeed(model, config, 2 if "stage 2" in name else 3, "Reflow" in name)
        # Reflow's threads are still writing the state as its step returns. This waits for them.
        finish = peer.optimizer.checkpoint_event_prologue if "Reflow" in name else lambda: None
        return timed(lambda: train(peer), finish)
    update = _fused_update(model, is_bf16) if name.startswith("PyTorch") else lambda: None

    def step() -> None:
        model().backward()
        update()
        model.zero_grad()

    return timed(step)


def train(engine: Any) -> None:
    engine.backward(engine())
    engine.step()


def timed(step: Callable[[], object], finish: Callable[[], object] = lambda: None) -> Timed:
    def run() -> float:
        start = time.perf_counter()
        for _ in range(STEPS):
            step()
        finish()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / STEPS

    return run


def _update_alone(engine: offramp.Engine) -> Timed:
    def run() -> float:
        seconds = 0.0
        for _ in range(STEPS):
            engine.backward(engine())
            start = time.perf_counter()
            engine.step()
            engine.synchronize()
            seconds += time.perf_counter() - start
        return seconds / STEPS

    return run


def _fused_update(model: nn.Module, is_bf16: bool) -> Callable[[], object]:
    weights: list[Tensor] = list(model.parameters())
    masters = [weight.detach().float() for weight in weights] if is_bf16 else weights
    optimizer = torch.optim.AdamW(masters, lr=1e-5, fused=True)

    def update() -> None:
        nn.utils.clip_grad_norm_(masters, 1.0, foreach=True)
        optimizer.step()

    return with_casts(weights, masters, update, keeps_buffers=True) if is_bf16 else update


def _deepspeed(model: nn.Module, config: dict[str, Any], stage: int, has_reflow: bool) -> Any:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, GLOO_SOCKET_IFNAME="lo")
    os.environ.update(NCCL_SOCKET_IFNAME="lo")
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_SIZE="1")
    import deepspeed

    zero = config["zero_optimization"]
    zero |= {"stage": stage, "sub_group_size": 20_000_000}
    if has_reflow:
        if not find_spec("deepspeed.runtime.reflow"):
            raise ImportError(f"DeepSpeed {deepspeed.__version__} has no Reflow")
        zero |= {"reflow": {}, "overlap_comm": True}
    if next(model.parameters()).is_cuda:
        zero["offload_optimizer"]["pin_memory"] = True
    if zero["offload_optimizer"]["device"] == "nvme":
        zero["offload_optimizer"] |= {
            "pipeline_read": True,
            "pipeline_write": True,
            "buffer_count": 12,
        }
    return deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
