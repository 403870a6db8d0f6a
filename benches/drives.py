"""The update on NVMe: through io_uring beside `pread`, and on two MODELLED drives beside one."""

import argparse
import ctypes
import errno
import os
import struct
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from offramp import _native
from offramp._cli._benchmarks import models, steps
from offramp._cli._benchmarks.timing import describe_machine, ratios, summary

LAYERS, LAYER_ELEMENTS = 48, 4_000_000
#: A tenth of a PCIe 4 drive's, so that the drive is the limit even on two cores.
READ_RATE, WRITE_RATE = 0.65e9, 0.18e9
#: The same on x86-64 and on ARM.
IO_URING_SETUP = 425


def refuse_io_uring() -> None:
    """As a sandbox does, for this thread and those that it starts. The engine then uses `pread`."""
    load, equals, answer, fail, allow = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
    rules = [(load, 0, 0, 0), (equals, 0, 1, IO_URING_SETUP)]
    rules += [(answer, 0, 0, fail | errno.EPERM), (answer, 0, 0, allow)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    program = struct.pack("HP", len(rules), ctypes.addressof(code))
    prctl, word, no_new_privileges, set_seccomp = ctypes.CDLL(None).prctl, ctypes.c_ulong, 38, 22
    if prctl(no_new_privileges, *map(word, (1, 0, 0, 0))) or prctl(set_seccomp, word(2), program):
        raise SystemExit("this system takes no seccomp filter")


def update_in(folders: list[str]) -> steps.Timed:
    model = models.Layers(LAYERS, LAYER_ELEMENTS)
    return steps.build("Offramp NVMe, update alone", model, folders)


def compare(first: steps.Timed, second: steps.Timed, rounds: int) -> str:
    """Of the seconds of the first, and the second's as a multiple."""
    seconds = [(first(), second()) for _ in range(2 + rounds)]  # Two rounds fill the journal.
    ours, other = zip(*seconds[2:], strict=True)
    return f"{summary(ours)} s, and {summary(ratios(other, ours))} times that"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--path", type=Path, default=Path(), help="a folder on the drive to test")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    os.environ["DS_ACCELERATOR"] = "cpu"
    print(describe_machine())
    with tempfile.TemporaryDirectory(dir=arguments.path) as folder:
        with ThreadPoolExecutor(1, initializer=refuse_io_uring) as sandbox:
            pair = update_in([folder]), sandbox.submit(update_in, [folder]).result()
        print(f"io_uring: {compare(*pair, arguments.rounds)} with pread", flush=True)
        drives = [f"{folder}/{name}" for name in ("first", "second")]
        for drive in drives:
            _native.model_drive(drive, READ_RATE, WRITE_RATE)
        pair = update_in(drives), update_in(drives[:1])
        print(f"two modelled drives: {compare(*pair, 3)} on one")


if __name__ == "__main__":
    main()
