"""Builds the simulated card for this Python's PyTorch, and prints the paths of its two libraries.

It never imports PyTorch, which would cost every launch seconds.
"""

import fcntl
import hashlib
import importlib.util
import json
import runpy
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

DOES_NOT_FIT = 77
#: The runtime has the signatures of this release.
CUDA_MAJOR = "13"
RUNTIME, DRIVER = f"libcudart.so.{CUDA_MAJOR}", "libcuda.so.1"
#: These need no card, so NCCL itself answers them.
NCCL_KEEPS = {"ncclGetVersion"}

NATIVE = Path(__file__).resolve().parent / "native"
CRATE = NATIVE.parents[1]
ROOT = CRATE.parents[1]
CACHE = ROOT / "target" / "simulated-card"
COMPILE = ["g++", "-std=c++20", "-O1", "-fPIC", "-Wall"]


class MisfitError(Exception):
    """The card cannot be built here, through no fault of its own."""


class PyTorch:
    """The installed PyTorch, and NVIDIA's packages beside it."""

    def __init__(self) -> None:
        spec = importlib.util.find_spec("torch")
        if spec is None or spec.origin is None:
            raise MisfitError("PyTorch is not installed")
        self.folder = Path(spec.origin).parent
        self.version_file = self.folder / "version.py"
        about = runpy.run_path(str(self.version_file))
        version, cuda = about["__version__"], about["cuda"]
        if cuda is None:
            raise MisfitError(f"PyTorch {version} is not a CUDA build")
        if cuda.partition(".")[0] != CUDA_MAJOR:
            raise MisfitError(f"PyTorch {version} is built for CUDA {cuda}, not {CUDA_MAJOR}")
        site = self.folder.parent
        toolkit = site / "nvidia" / f"cu{CUDA_MAJOR}"
        self.runtime = toolkit / "lib" / RUNTIME
        self.nccl = site / "nvidia/nccl/lib/libnccl.so.2"
        # The runtime's headers include the compiler's, which only Triton's wheel brings along.
        compiler_headers = site / "triton/backends/nvidia/include"
        for needed in (self.runtime, self.nccl, toolkit / "include", compiler_headers):
            if not needed.exists():
                raise MisfitError(f"PyTorch {version} came without {needed}")
        self.includes: list[str | Path] = [
            *("-isystem", self.folder / "include", "-isystem", toolkit / "include"),
            *("-idirafter", compiler_headers),
        ]


def run(*command: str | Path) -> str:
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def functions_in(library: Path) -> set[str]:
    rows = map(str.split, run("nm", "--extern-only", "--defined-only", "-D", library).splitlines())
    return {name.partition("@")[0] for _, kind, name in rows if kind == "T"}


def cached(name: str, sources: Iterable[Path], make: Callable[[Path], None]) -> Path:
    """The folder that `make` fills from `sources`. It appears whole or not at all."""
    digest = hashlib.sha256()
    for source in sorted([*sources, Path(__file__).resolve()]):
        digest.update(source.read_bytes())
    folder = CACHE / f"{name}-{digest.hexdigest()[:16]}"
    if folder.exists():
        return folder
    for tool in ("g++", "nm", "cargo"):
        if shutil.which(tool) is None:
            raise MisfitError(f"{tool} is not installed")
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            print(f"Building the simulated card's {name}.", file=sys.stderr)
            with TemporaryDirectory(dir=CACHE) as scratch:
                (made := Path(scratch) / name).mkdir()
                make(made)
                made.rename(folder)
    return folder


def build_driver(folder: Path) -> None:
    """The machine itself, with all the functions of CUDA and NCCL that it has."""
    messages = run(
        *("cargo", "rustc", "--quiet", "--locked", "--package=offramp-gpu-double", "--lib"),
        *("--crate-type=cdylib", "--message-format=json-render-diagnostics"),
        *("--", f"-Clink-arg=-Wl,-soname,{DRIVER}"),
    )
    artifacts = [m for m in map(json.loads, messages.splitlines()) if "filenames" in m]
    shutil.copy(artifacts[-1]["filenames"][0], folder / DRIVER)


def build_runtime(torch: PyTorch, folder: Path) -> None:
    """The library to preload. It brings in the driver, and reports calls to all that it lacks."""
    build_driver(folder)
    link: list[str | Path] = [
        *(*COMPILE, *torch.includes, f"-I{NATIVE}", "-shared", NATIVE / "properties.cpp"),
        *("-o", folder / RUNTIME, f"-Wl,-soname,{RUNTIME}", folder / DRIVER, "-Wl,-rpath,$ORIGIN"),
    ]
    run(*link)
    nccl = {name for name in functions_in(torch.nccl) if name.startswith("nccl")}
    real = functions_in(torch.runtime) | nccl - NCCL_KEEPS
    lacking = real - functions_in(folder / DRIVER) - functions_in(folder / RUNTIME)
    stubs = [f'extern "C" int {name}() {{ return card_lacks("{name}"); }}' for name in lacking]
    (folder / "lacking.cpp").write_text("\n".join(['#include "card.h"', *sorted(stubs)]))
    # PyTorch asks for the runtime's names under this version, and for NCCL's under none.
    (folder / "versions").write_text(f"{RUNTIME} {{ global: cuda*; __cuda*; }};")
    run(*link, folder / "lacking.cpp", f"-Wl,--version-script={folder / 'versions'}")


def build_operators(torch: PyTorch, folder: Path) -> None:
    run(
        *(*COMPILE, *torch.includes, "-shared", NATIVE / "reroute.cpp"),
        *("-o", folder / "libreroute.so", f"-L{torch.folder / 'lib'}"),
        *("-ltorch_cpu", "-lc10", "-lc10_cuda"),
    )


def main() -> None:
    try:
        torch = PyTorch()
        native = [torch.version_file, *NATIVE.iterdir()]
        rust = [*(CRATE / "src").rglob("*.rs"), CRATE / "Cargo.toml"]
        operators = cached("operators", native, lambda folder: build_operators(torch, folder))
        runtime = cached("runtime", native + rust, lambda folder: build_runtime(torch, folder))
    except MisfitError as reason:
        print(f"The simulated card does not fit here: {reason}.", file=sys.stderr)
        sys.exit(DOES_NOT_FIT)
    print(runtime / RUNTIME)
    print(operators / "libreroute.so")


if __name__ == "__main__":
    main()
