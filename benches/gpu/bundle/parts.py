"""The untimed parts: which tests each has, and how they are started."""

import sys
from dataclasses import dataclass, field
from pathlib import Path

from bundle import ROOT
from bundle.machine import Machine, Mode

#: Each holds a context on the card.
_MOST_SUITE_PROCESSES = 8
#: cuBLAS's usual workspaces would take much of the 96 MiB that some tests allow themselves.
_SMALL_WORKSPACES = {"CUBLAS_WORKSPACE_CONFIG": ":16:8", "CUBLASLT_WORKSPACE_SIZE": "128"}
_WITHOUT_RANKS = ["offramp", "exec", sys.executable, "-m"]


@dataclass(frozen=True)
class Part:
    name: str
    #: For pytest.
    arguments: list[str]
    #: What follows `python -m` and precedes `pytest`.
    launcher: list[str] = field(default_factory=list)
    #: The processes among which its cases are shared out.
    shares: int = 1
    variables: dict[str, str] = field(default_factory=dict)

    def command(self) -> list[str]:
        return [sys.executable, "-m", *self.launcher, "pytest", *self.arguments]


def _on_ranks(count: int) -> list[str]:
    return ["offramp", "run", "--no_local_rank", f"--num_gpus={count}", "--module"]


def parts_for(machine: Machine) -> list[Part]:
    """The suite is last, so that where cores are few the tests of a real GPU get the time."""
    is_smoke = machine.mode is Mode.SMOKE
    cases = ["-k", "not cuda" if is_smoke else "cuda"]
    every_case = cases if is_smoke else []
    special = [
        Part("triton", ["tests/gate/on_gpu_triton.py", *cases]),
        Part("recurrent", ["tests/gate/on_gpu_recurrent.py", *cases]),
        Part("trainer", ["tests/as_deepspeed/on_gpu_trainer.py", *cases], _on_ranks(1)),
        Part(
            "nccl",
            ["tests/ranks/on_gpu_nccl.py", "--noconftest", *cases],
            _on_ranks(1 if len(machine.cards) == 1 else 2),
        ),
        *(
            Part(
                name,
                [f"tests/as_deepspeed/on_gpu_{name}.py"],
                _WITHOUT_RANKS,
                variables=_SMALL_WORKSPACES,
            )
            for name in ("trl", "qlora")
        ),
    ]
    plain = [
        Part(Path(file).stem.removeprefix("on_gpu_"), [file, *every_case])
        for file in _files("on_gpu_*.py")
        if not any(file in part.arguments for part in special)
    ]
    card = Part("card", _files("on_card_*.py"), variables=_SMALL_WORKSPACES)
    suite = Part(
        "suite",
        ["tests", "-k", "mirrored" if is_smoke else "cuda"],
        shares=min(machine.cores, _MOST_SUITE_PROCESSES),
    )
    return [*special, *plain, card, suite]


def _files(pattern: str) -> list[str]:
    return sorted(str(path.relative_to(ROOT)) for path in ROOT.glob(f"tests/*/{pattern}"))
