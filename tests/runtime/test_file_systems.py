"""File systems whose free space is not what it seems: btrfs, ZFS, and the two of WSL2.

Each case runs in a process of its own. Only btrfs is real. Without `fallocate`, any file system
makes sparse files as ZFS does, and a small tmpfs stands for a Windows drive.
"""

import fcntl
import json
import os
import shutil
import subprocess
import sys
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import nn

import offramp
import sandbox
from offramp import _native
from offramp._base.host_memory import HostMemory
from offramp._cli import main
from parity import config, mlp, run_script
from paths import with_test_modules
from test_swap import refusal, swap_files

MIB, LEFT_TO_WINDOWS_MIB = 1 << 20, 2048
GET_FLAGS, NO_COPY_ON_WRITE = 0x80086601, 0x800000
PRIVATE_MOUNTS = ["unshare", "--mount", *["--map-root-user"] * (os.geteuid() != 0)]


def report_of(*words: object) -> Any:
    with redirect_stdout(output := StringIO()):
        main([*map(str, words), "--json"])
    return json.loads(output.getvalue())


def model_of(elements: int) -> nn.Module:
    """Its moments take 8 bytes an element."""
    model = nn.Module()
    model.weight = nn.Parameter(torch.zeros(elements))
    return model


def with_mounts(case: str, folder: Path, mounts: str, **environment: str) -> None:
    """Runs a function of this file, after shell commands whose mounts only it sees."""
    tried = subprocess.run([*PRIVATE_MOUNTS, "sh", "-ec", mounts], cwd=folder, capture_output=True)
    if tried.returncode:
        pytest.skip(f"this user cannot mount: {tried.stderr.decode().strip()}")
    script = f"import test_file_systems as t; t.{case}(t.Path.cwd())"
    command = [*PRIVATE_MOUNTS, "sh", "-ec", f'{mounts}; exec "$@"', "sh", sys.executable]
    result = subprocess.run(
        [*command, "-c", script],
        cwd=folder,
        env=with_test_modules() | environment,
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert result.returncode == 0, result.stdout + result.stderr


def on_btrfs(folder: Path) -> None:
    drive = folder / "drive"
    # A journal and two checkpoints would fit the drive, but not beside the state.
    model = model_of(shutil.disk_usage(drive).free // 40)
    engine, *_ = offramp.initialize(model=model, config=config(torch.bfloat16, drive))
    assert engine.stats()["journal_bytes"] == 0
    engine.destroy()
    os.sync()

    model = model_of(18 * MIB)  # More pages than the ring holds.
    engine, *_ = offramp.initialize(model=model, config=config(swap=drive))
    os.sync()
    free_bytes = shutil.disk_usage(drive).free
    assert free_bytes < engine.stats()["disk_bytes"], "a second copy would fit"
    for _ in range(4):
        engine.backward(model.weight.sum())
        engine.step()
        engine.synchronize()
        os.sync()
        assert shutil.disk_usage(drive).free > free_bytes - MIB
    _blob = _native.Blobs(drive, []).make(1)
    flags = [fcntl.ioctl(int(link.name), GET_FLAGS, bytes(8)) for link in swap_files(drive)]
    assert {int.from_bytes(one, sys.byteorder) & NO_COPY_ON_WRITE != 0 for one in flags} == {True}
    assert "btrfs, where swap" in report_of("doctor", "--path", drive)["drive"]["found"]


@pytest.mark.skipif(not shutil.which("mkfs.btrfs"), reason="btrfs-progs is not installed")
def test_swap_on_btrfs_keeps_to_the_room_that_it_reserved(tmp_path: Path) -> None:
    (tmp_path / "drive").mkdir()
    with (tmp_path / "image").open("wb") as image:
        image.truncate(300 * MIB)
    subprocess.run(["mkfs.btrfs", image.name], check=True, capture_output=True)
    try:
        with_mounts("on_btrfs", tmp_path, "mount -o loop image drive")
    finally:
        os.unlink(image.name)


def on_zfs(folder: Path) -> None:
    sandbox.refuse("fallocate")
    assert "sets no room aside" in report_of("doctor", "--path", folder)["drive"]["found"]
    size_bytes = shutil.disk_usage(folder).free * 6 // 10
    first = _native.Scratch(str(folder), size_bytes)
    with pytest.raises(OSError, match="the job's other files will still take"):
        _native.Scratch(str(folder), size_bytes)
    del first
    second = _native.Scratch(str(folder), size_bytes)
    del second

    # Its weights, its gradients and its moments would each fit alone.
    model = nn.Module()
    model.huge = nn.Parameter(torch.zeros(1).expand(size_bytes // 8))
    offramp._runtime.checks.check_values = lambda *_, **__: None  # It would read them all.
    settings = config(swap=folder, offramp={"host_memory": "1GiB"})
    with pytest.raises(OSError, match=r"nvme_path: .* the job's other files will still take"):
        offramp.initialize(model=model, config=settings)


def on_a_windows_drive(folder: Path) -> None:
    sandbox.refuse("fallocate", "ftruncate")
    said = "loses track of an open file once it has no name"
    message = refusal(mlp(), folder)
    assert said in message
    assert "No such file" not in message
    assert said in report_of("doctor", "--path", folder)["drive"]["remedy"]
    plan = report_of("plan", "--params", "2e10", "--nvme-path", folder)
    assert any(said in problem for problem in plan["problems"])


@sandbox.needed
@pytest.mark.parametrize("case", ["on_zfs", "on_a_windows_drive"])
def test_a_file_system_without_fallocate(case: str, tmp_path: Path) -> None:
    run_script(f"import test_file_systems as t; t.{case}(t.Path(sys.argv[1]))", tmp_path)


def on_a_virtual_disk(folder: Path) -> None:
    said = f"on {folder / 'd'} (the Windows drive that holds WSL2's virtual disk"
    assert report_of("doctor", "--path", folder)["free_space"]["found"].startswith(
        f"100.0 MiB {said}"
    )
    plan = report_of("plan", "--params", "2e10", "--nvme-path", folder)
    assert any(f"has 100.0 MiB free {said}" in problem for problem in plan["problems"])
    assert said in refusal(model_of(16 * MIB), folder)

    # What its swap has reserved on ext4, the virtual disk has yet to grow by.
    engine, *_ = offramp.initialize(model=model_of(10 * MIB), config=config(swap=folder))
    assert _native.free_bytes(folder) == 100 * MIB - engine.stats()["disk_bytes"]
    with pytest.raises(OSError, match="Windows drive"):
        engine.save_checkpoint(folder / "checkpoint")
    with pytest.raises(OSError, match="Windows drive"):
        _native.Blobs(folder, []).make(32 * MIB)
    copy = HostMemory(folder=str(folder), model_bytes=40 * MIB).empty_in_file(MIB, torch.float32)
    assert copy.untyped_storage().resizable(), "a scratch file would crowd the save out"


@pytest.mark.parametrize("is_named", [False, True])
def test_wsl2_is_held_to_the_room_of_its_windows_drive(is_named: bool, tmp_path: Path) -> None:
    root = json.loads(_native.survey_drive("/"))
    is_like_wsl = root["file_system"] == "ext4" and tmp_path.stat().st_dev == os.stat("/").st_dev
    if not is_named and not is_like_wsl:
        pytest.skip("a distribution has its files on an ext4 root")
    (tmp_path / "d").mkdir()
    (program := tmp_path / "c/Windows/System32/reg.exe").parent.mkdir(parents=True)
    keys = ["HKEY_1", "DistributionName REG_SZ Debian", r"BasePath REG_SZ \\?\D:\wsl"]
    program.write_text("#!/bin/sh\nprintf '%s\\r\\n' " + " ".join(f"'{key}'" for key in keys))
    program.chmod(0o755)
    mounts = (
        rf"mount -t tmpfs -o size={LEFT_TO_WINDOWS_MIB + 100}M 'D:\' d; "
        rf"mkdir -p drive_c; mount -t tmpfs 'C:\' drive_c; cp -r c/Windows drive_c"
    )
    named, found = {"OFFRAMP_WSL_DRIVE": str(tmp_path / "d")}, {"WSL_DISTRO_NAME": "Debian"}
    with_mounts("on_a_virtual_disk", tmp_path, mounts, **named if is_named else found)


def test_a_windows_drive_that_is_misnamed_is_an_error(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("OFFRAMP_WSL_DRIVE", "D:")
    assert "OFFRAMP_WSL_DRIVE is D:, which is not a folder" in refusal(mlp(), tmp_path)
