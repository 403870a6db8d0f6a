"""The timed part: one Trainer script under plain PyTorch, Offramp and DeepSpeed, one at a time."""

import json
import math
import os
import re
import sys
import tempfile
import time
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from bundle import processes
from bundle.machine import Mode, version_of
from bundle.results import Case, Outcome, Result

NAME = "race"
PLAIN, OFFRAMP, USUAL = "plain", "offramp", "offramp-usual-order"
REFLOW, DEEPSPEED = "deepspeed-reflow", "deepspeed"
_PACKAGES = {USUAL: OFFRAMP, REFLOW: DEEPSPEED}
#: What a card of 12 GB leaves to PyTorch.
_VRAM_GIB = 11.3
_TOKENS, _MINIATURE_TOKENS = 2048, 16
_LAUNCHERS = {
    OFFRAMP: ["offramp", "run", "--no_local_rank", "--num_gpus=1", "--module"],
    DEEPSPEED: ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--module"],
}


def _llama(hidden: int, intermediate: int, layers: int, heads: int, words: int) -> dict[str, Any]:
    return {
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "vocab_size": words,
    }


_MINIATURE, _LLAMA_8B = _llama(64, 128, 2, 8, 100), _llama(4096, 14336, 32, 32, 128_256)


@dataclass(frozen=True)
class Job:
    name: str
    shape: dict[str, Any]
    is_lora: bool
    engines: tuple[str, ...]


JOBS = [
    Job(
        "3b-full",
        _llama(3072, 8192, 28, 24, 128_256) | {"tie_word_embeddings": True},
        is_lora=False,
        engines=(PLAIN, OFFRAMP, USUAL, REFLOW, DEEPSPEED),
    ),
    # Reflow hides the update, which for adapters takes next to no time.
    Job("8b-lora", _LLAMA_8B, is_lora=True, engines=(PLAIN, OFFRAMP, USUAL, DEEPSPEED)),
    # DeepSpeed would need some 190 GiB of RAM.
    Job("8b-full", _LLAMA_8B, is_lora=False, engines=(PLAIN, OFFRAMP, USUAL)),
]


def config_for(job: Job, engine: str) -> dict[str, Any]:
    """Stage 3 with all state in RAM. Trainer fills in what is "auto", and brings the optimizer."""
    in_ram = {"device": "cpu", "pin_memory": True}
    zero: dict[str, Any] = {
        "stage": 3,
        "offload_optimizer": in_ram,
        "offload_param": in_ram,
        "overlap_comm": engine == REFLOW or (engine == DEEPSPEED and job.is_lora),
    }
    sized = ("reduce_bucket_size", "stage3_prefetch_bucket_size")
    zero |= dict.fromkeys([*sized, "stage3_param_persistence_threshold"], "auto")
    if engine == REFLOW:
        zero["reflow"] = {}
    batch = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    trainers: dict[str, Any] = dict.fromkeys([*batch, "gradient_clipping"], "auto")
    if engine == USUAL:
        trainers["offramp"] = {"turns": False}
    return trainers | {"bf16": {"enabled": True}, "zero_optimization": zero}


def run(mode: Mode, logs: Path, deadline: float, only: re.Pattern[str] | None = None) -> Result:
    """`only` is looked for in the name of each case, such as "8b-lora offramp"."""
    start, cases = time.monotonic(), []
    for _, jobs in groupby(JOBS, lambda job: job.shape):
        with tempfile.TemporaryDirectory() as folder:
            for job in jobs:
                engines = [e for e in job.engines if not only or only.search(f"{job.name} {e}")]
                heat = _Heat(job, mode, Path(folder), logs, deadline)
                cases += heat.run(engines) if engines else []
    return Result(NAME, time.monotonic() - start, cases)


@dataclass(frozen=True)
class _Heat:
    """One job, under each of its engines. Anywhere but on a real GPU it is a miniature."""

    job: Job
    mode: Mode
    folder: Path
    logs: Path
    deadline: float

    def run(self, engines: list[str]) -> list[Case]:
        if self.job.is_lora and not version_of("peft"):
            return [self._case(one, Outcome.SKIPPED, "peft is not installed") for one in engines]
        shape = json.dumps(self.job.shape | ({} if self.mode is Mode.REAL else _MINIATURE))
        if not (model := self.folder / "model").exists():
            saved = self._python("model", ["bundle.random_llama", shape, str(model)])
            if saved.status:
                return [self._case("model", Outcome.FAILED, saved.cause())]
        return [self._contend(engine) for engine in engines]

    def _case(self, engine: str, outcome: Outcome, reason: str = "", **figures: float) -> Case:
        return Case(f"{self.job.name} {engine}", outcome, reason, figures)

    def _python(self, name: str, words: list[str]) -> processes.Ending:
        variables = {
            # Plain Trainer would use every card.
            "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
            # DeepSpeed looks there for ninja.
            "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
        }
        log = self.logs / f"{NAME}-{self.job.name}-{name}.log"
        return processes.run([sys.executable, "-m", *words], variables, log, self.deadline)

    def _contend(self, engine: str) -> Case:
        package = _PACKAGES.get(engine, engine)
        if package == DEEPSPEED and not version_of(DEEPSPEED):
            return self._case(engine, Outcome.SKIPPED, "DeepSpeed is not installed")
        if package == DEEPSPEED and self.mode is Mode.SMOKE:
            return self._case(engine, Outcome.SKIPPED, "DeepSpeed races only on a card")
        result = self.folder / f"{engine}-result.json"
        script = ["bundle.trainer_script", f"--result={result}", *self._options(engine)]
        ending = self._python(engine, [*_LAUNCHERS.get(package, []), *script])
        if ending.status is None:
            return self._case(engine, Outcome.NOT_REACHED, "the time ran out")
        if ending.status:
            # DeepSpeed may lack its compiler, and plain Trainer needs a large card.
            cause = ending.cause()
            is_excused = package == DEEPSPEED or (engine == PLAIN and "OutOfMemory" in cause)
            return self._case(engine, Outcome.SKIPPED if is_excused else Outcome.FAILED, cause)
        report = json.loads(result.read_text())
        if engine != PLAIN and report["trained_by"] != package:
            return self._case(engine, Outcome.FAILED, f"{report['trained_by']} trained instead")
        if not math.isfinite(loss := report["figures"]["loss"]):
            return self._case(engine, Outcome.FAILED, f"the loss is {loss}")
        return self._case(engine, Outcome.PASSED, **report["figures"])

    def _options(self, engine: str) -> list[str]:
        tokens = _TOKENS if self.mode is Mode.REAL else _MINIATURE_TOKENS
        options = [f"--model={self.folder / 'model'}", f"--tokens={tokens}"]
        options += ["--lora"] if self.job.is_lora else []
        options += [] if engine in (PLAIN, OFFRAMP) else ["--brief"]
        if engine != PLAIN:
            config = self.folder / f"{engine}-config.json"
            config.write_text(json.dumps(config_for(self.job, engine)))
            options += [f"--deepspeed={config}", f"--vram-gib={_VRAM_GIB}"]
        return options
