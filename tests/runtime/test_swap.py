"""The swap folder, and machines that refuse its fast paths."""

import contextlib
import os
import re
import tempfile
from pathlib import Path

import pytest
import torch
from torch import nn

import offramp
import sandbox
from parity import assert_same_bits, config, loss_of, mlp, run_script, state_of, train

KEY = "zero_optimization.offload_optimizer.nvme_path"


def swap_files(folder, pid="self"):
    files = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):  # It may have been closed since.
            files += [link] * os.readlink(link).startswith(str(folder))
    return files


def test_a_missing_folder_is_created_and_left_empty(tmp_path):
    folder = tmp_path / "not" / "yet"
    engine, *_ = offramp.initialize(model=mlp(), config=config(swap=folder))
    train(engine, 2)
    assert swap_files(folder)
    assert not list(folder.iterdir())
    engine.destroy()
    assert not swap_files(folder)


def test_a_folder_on_tmpfs_gets_one_warning(caplog):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        train(offramp.initialize(model=mlp(), config=config(swap=folder))[0], 1)
    (warning,) = [line for line in caplog.messages if "tmpfs" in line]
    assert f"{KEY}: {folder} " in warning
    assert "Choose a folder on a drive" in warning


def refusal(model, folder):
    with pytest.raises(OSError, match=re.escape(KEY)) as caught:
        offramp.initialize(model=model, config=config(swap=folder))
    assert str(folder) in str(caught.value)
    return str(caught.value)


def test_a_file_or_a_read_only_folder_is_refused(tmp_path):
    (tmp_path / "file").touch()
    assert "4096 bytes" in refusal(mlp(), tmp_path / "file")
    assert "4096 bytes" in refusal(mlp(), Path("/sys/kernel"))  # Not even root may write there.


def test_a_drive_that_is_too_small_is_refused_before_any_large_allocation(tmp_path, monkeypatch):
    volume = os.statvfs(tmp_path)
    elements = volume.f_blocks * volume.f_frsize // 8 + 1
    model = nn.Module()
    model.huge = nn.Parameter(torch.zeros(1).expand(elements))
    monkeypatch.setattr(
        offramp._runtime.checks, "check_values", lambda *_, **__: None
    )  # It would read them all.
    needed, _ = map(int, re.findall(r"(\d+) bytes", refusal(model, tmp_path)))
    assert 8 * elements <= needed < 8 * elements + 8192


@pytest.mark.parametrize("stage", [2, 3])
def test_a_save_elsewhere_is_whole_after_an_unfreeze_has_found_no_swap(stage, tmp_path):
    def begin(seed, swap):
        torch.manual_seed(seed)
        model, gain = mlp(), nn.Parameter(torch.rand(3), requires_grad=False)
        model[0].weight.requires_grad_(False)
        settings = config(swap=swap)
        if stage == 3:
            settings["zero_optimization"] |= {"stage": 3, "offload_param": {"device": "cpu"}}
        parameters = [*model.parameters(), gain]
        engine, *_ = offramp.initialize(model=model, model_parameters=parameters, config=settings)
        return engine, gain

    def unfreeze(engine, gain):
        engine.module[0].weight.requires_grad_(True)
        gain.requires_grad_(True)

    def step(engine, gain):
        engine.backward(loss_of(engine, 2) * gain.sum())
        engine.step()

    failed, unbroken = begin(0, tmp_path / "swap"), begin(0, None)
    for engine, gain in (failed, unbroken):
        train(engine, 2)
        unfreeze(engine, gain)
    (tmp_path / "swap").rmdir()  # The open files have no names. No further one can be made.
    (tmp_path / "swap").touch()
    with pytest.raises(OSError, match=re.escape(KEY)):
        step(*failed)
    failed[0].save_checkpoint(tmp_path / "saved")
    unfreeze(*(resumed := begin(1, None)))
    resumed[0].load_checkpoint(tmp_path / "saved")
    for job in (resumed, unbroken):
        step(*job)
    results = ((state_of(engine), gain.detach().clone()) for engine, gain in (resumed, unbroken))
    assert_same_bits(*results)


def test_a_damaged_page_is_caught_and_the_failure_latches(tmp_path):
    model = nn.Sequential(*mlp(), nn.Linear(3, 1))
    model.large = nn.Parameter(torch.ones(18 << 20))  # More pages than the ring holds.
    engine, optimizer, _, _ = offramp.initialize(model=model, config=config(swap=tmp_path))

    def step():
        engine.backward(model.large.sum())
        engine.step()
        engine.synchronize()

    step()
    with swap_files(tmp_path)[0].open("r+b") as swap:
        for offset in range(5000, engine.stats()["disk_bytes"], 1 << 20):
            os.pwrite(swap.fileno(), b"\xa5", offset)
    calls = [
        step,
        engine.step,
        engine.synchronize,
        optimizer.zero_grad,
        lambda: loss_of(engine, 0),
        lambda: state_of(engine),
    ]
    for call in calls:
        with pytest.raises(OSError, match=rf"{re.escape(str(tmp_path))}.*checksum"):
            call()


def test_host_memory_caps_the_ram_and_spare_room_saves_traffic(tmp_path):
    stats = {}
    for mebibytes in (48, 64, 256):
        model = nn.Linear(2048, 2048)
        engine, *_ = offramp.initialize(
            model=model, config=config(swap=tmp_path, offramp={"host_memory": f"{mebibytes}MiB"})
        )
        assert engine.stats()["host_bytes"] <= mebibytes << 20
        stats[mebibytes] = engine.stats()["disk_bytes"]
    assert stats[48] > stats[64] > stats[256] == 0


SANDBOXED = """
    import os, sandbox
    folder = sys.argv[1]
    sandbox.refuse(*sys.argv[2].split(","))

    import torch, test_swap
    torch.save(test_swap.paged_run(folder), os.path.join(folder, "state.pt"))
"""


def paged_run(swap):
    torch.manual_seed(0)
    cap = {"host_memory": "3MiB"} if swap else {}
    engine, *_ = offramp.initialize(
        model=mlp(40_000), config=config(torch.bfloat16, swap, offramp=cap)
    )
    train(engine, 3)
    assert (engine.stats()["disk_read_bytes"] > 0) == bool(swap)
    return state_of(engine)


@sandbox.needed
@pytest.mark.parametrize("refused", ["io_uring", "O_DIRECT", "O_DIRECT,io_uring"])
def test_a_refused_fast_path_gives_one_notice_and_the_same_bits(refused, tmp_path):
    lines = run_script(SANDBOXED, tmp_path, refused).stderr.splitlines()
    (notice,) = (line for line in lines if "is refused" in line)
    assert all(f"{name} is refused" in notice for name in refused.split(","))
    assert_same_bits(torch.load(tmp_path / "state.pt"), paged_run(None))


def test_pages_are_dealt_over_several_drives_with_the_same_bits(tmp_path):
    drives = [tmp_path / name for name in ("first", "second", "third")]
    settings = config(torch.bfloat16, offramp={"host_memory": "3MiB"})
    settings["zero_optimization"]["offload_optimizer"] = {"device": "nvme", "nvme_path": drives}
    torch.manual_seed(0)
    engine, *_ = offramp.initialize(model=mlp(40_000), config=settings)
    train(engine, 3)
    assert_same_bits(state_of(engine), paged_run(None))
    stats = engine.stats()
    for drive in drives:
        sizes = {(found := link.stat()).st_ino: found.st_size for link in swap_files(drive)}
        assert 0.25 < sum(sizes.values()) / (stats["disk_bytes"] + stats["journal_bytes"]) < 0.42


def test_a_bad_one_among_several_drives_is_named(tmp_path):
    (tmp_path / "file").touch()
    settings = config()
    drives = [tmp_path, tmp_path / "file"]
    settings["zero_optimization"]["offload_optimizer"] = {"device": "nvme", "nvme_path": drives}
    with pytest.raises(OSError, match=rf"{re.escape(KEY)}.*{re.escape(str(drives[1]))}"):
        offramp.initialize(model=mlp(), config=settings)
