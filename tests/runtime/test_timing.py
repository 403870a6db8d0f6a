"""Where the time goes. These check the bookkeeping, never a speed."""

import json
import os
import re
import time

import pytest

import offramp
from offramp._runtime import timing
from parity import config, loss_of, mlp, train
from test_process import large_engine
from test_stage3 import stage3


def test_stats_count_the_bytes_and_name_the_limit(tmp_path):
    engine = large_engine(tmp_path)
    assert engine.stats()["update_seconds"] == 0
    for _ in range(3):
        engine.backward(engine.module.large.sum())
        engine.step()
        engine.synchronize()
    stats = engine.stats()
    assert stats["download_bytes"] == 3 * engine.module.large.nbytes
    for part in ("stalled", "update", "disk", "download"):
        assert 0 < stats[f"{part}_seconds"] <= stats["seconds"]
    assert stats["upload_seconds"] == stats["upload_bytes"] == 0

    def limit_with(stalls, **pauses):
        usage = {name: {"busy_seconds": 0, "stalled_seconds": 0, "bytes": 0} for name in stalls}
        later = {name: usage[name] | {"stalled_seconds": stalls[name]} for name in stalls}
        before = timing._Mark(0, usage, {}, dict.fromkeys(pauses, 0))
        return timing._between(before, timing._Mark(1, later, {}, pauses))["limit"]

    assert limit_with({"disk": 0.3, "update": 0.1, "download": 0, "upload": 0}) == "disk"
    stalls = {"disk": 0.03, "update": 0.01, "download": 0, "upload": 0}
    assert limit_with(stalls, save=0.01, script=0.01) == "compute"
    assert limit_with(stalls, save=0.01, script=0.2) == "script"


def test_the_script_s_own_time_and_saves_are_no_compute(device, tmp_path):
    engine, *_ = offramp.initialize(model=mlp(), config=config())
    train(engine, 1)
    time.sleep(0.1)
    engine.save_checkpoint(tmp_path)
    train(engine, 1)
    engine.synchronize()
    stats = engine.stats()
    assert stats["script_seconds"] >= 0.09
    assert 0 < stats["save_seconds"] <= stats["seconds"] - 0.1


def test_a_job_ends_with_one_summary_that_counts_from_before_it_grew(tmp_path, caplog):
    (model := mlp(5000))[0].requires_grad_(False)
    engine, *_ = offramp.initialize(model=model, config=config(swap=tmp_path))
    train(engine, 9)
    engine.synchronize()
    time.sleep(0.1)
    before = engine.stats()["disk_written_bytes"]
    model[0].requires_grad_()
    train(engine, 1)
    engine.synchronize()
    written = engine.stats()["disk_written_bytes"]
    engine.destroy()
    engine.destroy()
    (summary,) = [line for line in caplog.messages if line.startswith("the job took")]
    assert written > before > 0
    assert "s for the script and its data" in summary
    assert f"wrote {offramp._native.format_bytes(written)} of weights" in summary


def test_the_breakdown_is_logged(caplog):
    settings = config(wall_clock_breakdown=True, steps_per_print=2)
    train(offramp.initialize(model=mlp(), config=settings)[0], 5)
    lines = re.findall(r"step (\d): .* stalled; busy: update .* limited by \w+", caplog.text)
    assert lines == ["2", "4"]


def test_the_timeline_has_a_track_for_each_kind_of_work(device, tmp_path):
    path = tmp_path / "new" / "timeline.json"
    settings = config(**stage3(tmp_path, timeline=path, host_memory="2MiB"))
    engine, *_ = offramp.initialize(model=mlp(60_000), config=settings)
    began = time.monotonic()
    engine.backward(loss_of(engine, 0))
    engine.step()
    train(engine, 1)
    engine.synchronize()
    events, ended = json.loads(path.read_text()), time.monotonic()
    names = {event["tid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    tracks = {}
    for event in (event for event in events if event["ph"] == "X"):
        tracks.setdefault(names[event["tid"]], []).append((event["ts"], event["ts"] + event["dur"]))
    assert tracks.keys() >= {"forward", "backward", "download", "update", "disk", "upload"}
    assert len(tracks["backward"]) == 2
    for spans in tracks.values():
        moments = [began * 1e6, *(moment for span in spans for moment in span), ended * 1e6]
        assert moments == sorted(moments), "one clock, and no overlap within a track"


def test_a_timeline_that_cannot_be_written_is_refused_first(tmp_path):
    with pytest.raises(OSError, match=r"offramp\.timeline: cannot write"):
        offramp.initialize(model=mlp(), config=config(offramp={"timeline": tmp_path}))


def test_a_timeline_replaces_only_a_timeline(tmp_path):
    def run(name):
        settings = config(offramp={"timeline": tmp_path / name})
        train(offramp.initialize(model=mlp(), config=settings)[0], 1)

    others = {"notes.txt": "mine", "trace.json": '[{"ph": "M"}]', "__init__.py": ""}
    for name, text in others.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "link").symlink_to("own.json")
    (tmp_path / "dangling").symlink_to("absent")
    os.mkfifo(tmp_path / "pipe")
    for _ in range(2):
        run("own.json")
        events = json.loads((tmp_path / "own.json").read_text())
        assert sum(event["name"] == "backward" for event in events) == 1
    for name in (*others, "link", "dangling", "pipe"):
        with pytest.raises(OSError, match=f"{name} is there already, and is no timeline"):
            run(name)
    assert {name: (tmp_path / name).read_text() for name in others} == others
    assert not (tmp_path / "absent").exists()


def test_no_rank_s_timeline_replaces_another_file(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    (tmp_path / "time.rank1.json").write_text("mine")
    with pytest.raises(OSError, match=r"time\.rank1\.json is there already"):
        offramp._runtime.timeline.check_timeline(str(tmp_path / "time.json"))
