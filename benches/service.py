"""The service beside the embedded engine: the time of a step, and attaching beside loading."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

import offramp
import overlap
from offramp._cli._benchmarks import steps
from offramp._cli._benchmarks.models import Layers
from offramp._cli._benchmarks.timing import describe_machine, ratios, summary

WORKLOADS: dict[str, Callable[[], nn.Module]] = {
    "sleeping layers": overlap.Model,
    "layers with almost no arithmetic": partial(Layers, 48, 4_000_000),
}


def start(model: nn.Module, service: dict[str, str] | None) -> offramp.Engine:
    config: dict[str, Any] = {
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-5}},
        "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
        "offramp": {"service": service},
    }
    return offramp.initialize(model=model, config=config)[0]


def compare_steps(socket: str, rounds: int) -> None:
    for at, (name, make) in enumerate(WORKLOADS.items()):
        engines = [start(make(), None), start(make(), {"socket": socket, "job": f"step{at}"})]
        runs = [steps.timed(partial(steps.train, e), e.synchronize) for e in engines]
        embedded, served = zip(
            *[[run() for run in runs] for _ in range(1 + rounds)][1:], strict=True
        )
        print(f"{name}: embedded {summary(embedded)} s, served {summary(served)} s,")
        print(f"    {summary(ratios(served, embedded))} times as long")
        for engine in engines:
            engine.destroy()


def compare_restarts(socket: str, folder: str, rounds: int) -> None:
    make, service = partial(Layers, 50, 4_000_000), {"socket": socket, "job": "restart"}
    engine = start(make(), service)
    steps.train(engine)
    engine.save_checkpoint(folder)
    engine.destroy()
    attaching, loading = [], []
    for _ in range(rounds):
        model, began = make(), time.perf_counter()
        engine = start(model, service)
        attaching.append(time.perf_counter() - began)
        assert engine.global_steps == 1
        engine.destroy()
        engine = start(make(), None)
        began = time.perf_counter()
        engine.load_checkpoint(folder)
        loading.append(time.perf_counter() - began)
        engine.destroy()
    print(f"200M parameters: initialize attaches in {summary(attaching)} s;")
    print(f"    load_checkpoint alone takes {summary(loading)} s from the page cache;")
    print(f"    attaching takes {summary(ratios(attaching, loading))} of that")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--path", type=Path, default=Path(), help="a folder for the checkpoint")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    os.environ["DS_ACCELERATOR"] = "cpu"
    print(describe_machine())
    with (
        tempfile.TemporaryDirectory() as short,
        tempfile.TemporaryDirectory(dir=arguments.path) as folder,
    ):
        command = [
            sys.executable,
            "-m",
            "offramp",
            "serve",
            "--socket",
            socket := f"{short}/socket",
            "--checkpoint-dir",
            short,
        ]
        with subprocess.Popen(command) as service:
            try:
                while not os.path.exists(socket) and service.poll() is None:
                    time.sleep(0.05)
                compare_steps(socket, arguments.rounds)
                compare_restarts(socket, folder, arguments.rounds)
            finally:
                service.terminate()


if __name__ == "__main__":
    main()
