"""Checkpoints share the bytes of frozen weights, and still stand alone."""

import shutil
import tempfile
from pathlib import Path

import bitsandbytes
import pytest
import safetensors.torch
import torch
from torch import nn

import offramp
from offramp._cli import main
from parity import assert_same_bits, config, mlp, train
from test_stage3 import stage3

BASE_BYTES = 3 << 20  # Several of a file's blocks.


def start(seed, dtype=torch.float32, **settings):
    torch.manual_seed(seed)
    model = mlp()
    model.base = nn.Parameter(torch.randn(BASE_BYTES // dtype.itemsize), requires_grad=False)
    return offramp.initialize(model=model, config=config(dtype, **settings))[0]


def weights_of(engine):
    return {key: tensor.clone() for key, tensor in engine.module.state_dict().items()}


def exported(root):
    assert main(["export", str(root), str(root / "out.safetensors")]) == 0
    return safetensors.torch.load_file(root / "out.safetensors")


def written_by(save, *arguments):
    """The bytes that this process hands to the kernel."""

    def so_far():
        return int(Path("/proc/self/io").read_text().split("wchar:")[1].split()[0])

    before = so_far()
    save(*arguments)
    return so_far() - before


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("streamed", [False, True])
def test_later_saves_write_no_base_and_stand_alone(streamed, dtype, tmp_path):
    settings = stage3() if streamed else {}
    engine = start(0, dtype, **settings)
    assert written_by(engine.save_checkpoint, tmp_path / "first") > BASE_BYTES
    for root in ("first", "first", "second"):  # Accelerate gives each save a root of its own.
        train(engine, 1)
        assert written_by(engine.save_checkpoint, tmp_path / root, "tag") < 0.05 * BASE_BYTES
    twin = start(0, dtype, **settings)
    assert written_by(twin.save_checkpoint, tmp_path / "first") < 0.05 * BASE_BYTES
    shutil.rmtree(tmp_path / "first")

    resumed = start(1, dtype, **settings)
    resumed.load_checkpoint(tmp_path / "second")
    assert written_by(resumed.save_checkpoint, tmp_path / "third") < 0.05 * BASE_BYTES
    shutil.rmtree(tmp_path / "second")
    assert_same_bits(exported(tmp_path / "third"), weights_of(engine))


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("element", [0, -1])
def test_an_edited_base_is_saved_and_leaves_the_earlier_checkpoint_alone(
    streamed, element, tmp_path
):
    engine, expected = start(0, **(stage3() if streamed else {})), {}
    for tag in ("before", "after"):
        engine.save_checkpoint(tmp_path, tag)
        expected[tag] = weights_of(engine)
        engine.module.base.data[element] += 1
    for tag, weights in expected.items():
        engine.load_checkpoint(tmp_path, tag)
        assert_same_bits(weights_of(engine), weights)


@pytest.mark.parametrize("damage", [lambda whole: whole[:-1], lambda whole: whole[:-4] + b"four"])
def test_a_save_does_not_inherit_an_earlier_one_s_damage(damage, tmp_path):
    engine, other = start(0), start(1)
    engine.save_checkpoint(tmp_path, "damaged")
    (path,) = tmp_path.glob("damaged/frozen*")
    path.write_bytes(damage(path.read_bytes()))
    engine.save_checkpoint(tmp_path, "sound")
    other.load_checkpoint(tmp_path, "sound")
    assert_same_bits(weights_of(other), weights_of(engine))
    assert not list(tmp_path.rglob("*.unfinished"))


def test_a_save_on_another_file_system_writes_its_own_base(tmp_path):
    engine, other = start(0), start(1)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as elsewhere:
        engine.save_checkpoint(elsewhere)
        engine.save_checkpoint(tmp_path)
    other.load_checkpoint(tmp_path)
    assert_same_bits(weights_of(other), weights_of(engine))


def test_the_scales_of_a_quantized_base_are_shared_with_its_codes(tmp_path):
    model = mlp()
    model[1].base = bitsandbytes.nn.Linear4bit(1024, 1024, False, compress_statistics=False).to(
        "cpu"
    )
    engine, *_ = offramp.initialize(model=model, config=config())
    scales = engine.module.state_dict()["1.base.weight.absmax"]
    engine.save_checkpoint(tmp_path, "first")
    train(engine, 1)
    assert written_by(engine.save_checkpoint, tmp_path, "second") < scales.nbytes / 2
    assert_same_bits(exported(tmp_path), weights_of(engine))
