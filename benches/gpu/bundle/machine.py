"""Where the bundle runs, and what follows from that."""

import os
import platform
import subprocess
import sys
from dataclasses import dataclass
from enum import Enum
from importlib import metadata

from bundle import ROOT

_PACKAGES = ("torch", "transformers", "accelerate", "deepspeed")
#: In a process of its own, since a context would take a part of the card for the whole run.
_LIST_CARDS = """
import torch
for card in range(torch.cuda.device_count()):
    print(torch.cuda.get_device_name(card))
"""


class Mode(Enum):
    REAL = "a real GPU"
    REHEARSAL = "a SIMULATED card"
    SMOKE = "the CPU alone, as a smoke test"


@dataclass(frozen=True)
class Machine:
    mode: Mode
    cards: list[str]
    cores: int

    def describe(self) -> str:
        stack = [f"Python {platform.python_version()}"]
        stack += [f"{name} {found}" for name in _PACKAGES if (found := version_of(name))]
        hardware = ", ".join([*self.cards, f"{self.cores} cores"])
        commit = (ROOT / "COMMIT").read_text().strip()
        return f"Commit {commit} on {self.mode.value}: {hardware}; {', '.join(stack)}"


def version_of(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def prepare(is_smoke: bool) -> Machine:
    """Sets the environment that all parts share, and looks at the machine."""
    os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="NO", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", PYTHONUNBUFFERED="1")
    cores = len(os.sched_getaffinity(0))
    if is_smoke:
        os.environ.update(TRITON_INTERPRET="1", DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="")
        return Machine(Mode.SMOKE, [], cores)
    listed = subprocess.run([sys.executable, "-c", _LIST_CARDS], stdout=subprocess.PIPE, text=True)
    if listed.returncode or not (cards := listed.stdout.splitlines()):
        raise SystemExit("PyTorch finds no CUDA device; --smoke runs without one")
    return Machine(
        Mode.REHEARSAL if "SIMULATED_CARD_MIB" in os.environ else Mode.REAL, cards, cores
    )
