"""Other projects' configs train. They are not ours to commit, so this skips without them."""

import copy
import logging
import re

import pytest
import torch

import offramp
from offramp.schedulers import WarmupDecayLR
from parity import Reference, assert_same_bits, loss_of, mlp, state_of
from paths import ROOT

FOLDER = ROOT.parent / "shared" / "configs"
REFUSED = {
    "DeepSpeedExamples__bert_lamb.json": '"Lamb"',
    "DeepSpeedExamples__bert_onebitadam.json": '"OneBitAdam"',
    "trl__launcher_zero2.yaml": "Accelerate launcher file",
}
VALID = sorted({path.name for path in FOLDER.glob("*__*")} - REFUSED.keys())

pytestmark = [
    pytest.mark.skipif(not FOLDER.is_dir(), reason="the published configs are absent"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]


def with_swap_in(folder, name):
    """A copy of the file, in which only the NVMe paths differ."""
    swap = f'"nvme_path": "{folder}"'.encode()
    text = re.sub(rb'"nvme_path"\s*:\s*"[^"]*"', swap, (FOLDER / name).read_bytes())
    (folder / name).write_bytes(text)
    return folder / name


@pytest.mark.parametrize("name", VALID)
def test_a_valid_config_trains_as_pytorch_does(name, tmp_path):
    path, model = with_swap_in(tmp_path, name), mlp()
    own = None if b'"optimizer"' in path.read_bytes() or "yaml" in name else torch.optim.AdamW
    engine, optimizer, *_ = offramp.initialize(model=model, optimizer=own, config=path)
    (group,) = optimizer.param_groups
    settings = {key: group[key] for key in ("betas", "eps", "weight_decay")}
    settings["decoupled_weight_decay"] = group["decoupled_weight_decay"]
    reference = Reference(
        copy.deepcopy(model),
        engine.gradient_clipping(),
        lambda masters: torch.optim.Adam(masters.values(), **settings),
    )
    initial, window, taken = state_of(engine), engine.gradient_accumulation_steps(), 0
    for seed in range(40):  # A dynamic loss scale may start far too high.
        reference.optimizer.param_groups[0]["lr"], scale = group["lr"], optimizer.loss_scale
        reference.model.zero_grad()
        for _ in range(window):
            engine.backward(loss_of(engine, seed))
            engine.step()
            (loss_of(reference.model, seed) / window * scale).backward()
        if engine.was_step_applied():
            reference.step(scale)
            reference.check(engine)
            if (taken := taken + 1) == 4:
                break
    assert taken == 4
    assert not torch.equal(state_of(engine)["0.weight.master"], initial["0.weight.master"])


@pytest.mark.parametrize("name", REFUSED)
def test_the_others_are_refused_by_name(name):
    with pytest.raises(ValueError, match=REFUSED[name]):
        offramp.initialize(model=mlp(), config=FOLDER / name)


def test_zero_and_nan_norms_under_the_hydra_yaml(caplog):
    path, model = FOLDER / "own__hydra_bf16_stage0.yaml", mlp()
    engine, _, _, scheduler = offramp.initialize(model=model, config=path)
    reference = Reference(
        copy.deepcopy(model),
        1.0,
        lambda masters: torch.optim.AdamW(masters.values(), 3e-4, (0.9, 0.98), 1e-8, 0.05),
    )
    schedule = WarmupDecayLR(reference.optimizer, 5000, 0, 3e-4, 100, "linear")
    assert model[0].weight.dtype == torch.bfloat16

    def step(seed, size):
        engine.backward(loss_of(engine, seed, size))
        engine.step()

    for seed, size in enumerate([1, 100, 1, 0, 1, torch.nan, 1]):
        before = state_of(engine)
        with caplog.at_level(logging.WARNING):
            step(seed, size)
        if size is torch.nan:
            assert_same_bits(state_of(engine), before)
            assert "'0.weight' is not finite" in caplog.text
        else:
            loss_of(reference.model, seed, size).backward()
            reference.step()
            schedule.step()
            reference.check(engine)
        assert scheduler.get_last_lr() == schedule.get_last_lr()
    assert (engine.global_steps, engine.skipped_steps) == (7, 1)

    corrupt = mlp()
    corrupt[2].bias.data[1] = torch.nan
    with pytest.raises(ValueError, match=r"non-finite initial weights in '2\.bias'"):
        offramp.initialize(model=corrupt, config=path)
