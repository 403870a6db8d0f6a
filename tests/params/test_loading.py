"""`from_pretrained` inside `zero.Init`, whose weights are read from the files that they lie in."""

import copy
import gc
import os
import shutil
import weakref
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers

import offramp
from offramp._gate.unread import origin_of
from parity import RANK, RANKS, assert_same_bits, assert_same_state, config, state_of
from test_stage3 import stage3
from test_transformers import build, language_loss

SHAPE = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2, "vocab_size": 256}
SHAPES = {
    "llama": {"intermediate_size": 512},
    "qwen3_moe": {"moe_intermediate_size": 32, "num_experts": 16, "num_key_value_heads": 1},
}
on_one_rank = pytest.mark.skipif(RANKS > 1, reason="it changes the files under the ranks")


@pytest.fixture(autouse=True)
def _nothing_stays_at_hand(monkeypatch):
    monkeypatch.setattr("offramp._gate.shelf._AT_HAND_BYTES", 0)


def saved(folder, name="llama", dtype=torch.float32, seed=0):
    """In several shards."""
    if RANK == 0:
        torch.manual_seed(seed)
        shape = transformers.AutoConfig.for_model(name, **SHAPE, **SHAPES[name])
        model = transformers.AutoModelForCausalLM.from_config(shape).to(dtype)
        model.save_pretrained(folder / "base", max_shard_size="300KB")
    if RANKS > 1:
        torch.distributed.barrier()
    return folder / "base"


def load(base, settings=None, **options):
    with offramp.zero.Init(config_dict_or_path=settings, enabled=settings is not None):
        return transformers.AutoModelForCausalLM.from_pretrained(base, **options)


def with_lora(model):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=1, target_modules=["q_proj", "v_proj"]))


def start(model, settings):
    return offramp.initialize(model=model, config=settings)[0]


def losses_of(engine, steps=2):
    losses = []
    for seed in range(steps):
        with torch.device(engine.device):
            engine.backward(loss := language_loss(engine, seed))
        engine.step()
        losses.append(loss.item())
    return losses


def lora_pair(base, settings):
    """One engine that reads in place, and one that was given the values."""
    return [start(with_lora(load(base, given)), settings) for given in (settings, None)]


def trained_state(engine):
    return {name: p.detach().clone() for name, p in engine.module.named_parameters()}


def files_of(base):
    return sorted(base.glob("*.safetensors"))


@pytest.mark.parametrize(
    ("name", "stored", "precision", "section"),
    [
        ("llama", torch.bfloat16, torch.bfloat16, {}),
        ("llama", torch.float32, torch.bfloat16, {"host_memory": 1 << 19}),
        ("qwen3_moe", torch.float32, torch.float32, {}),
    ],
    ids=["dense", "cast, and partly in RAM", "experts"],
)
def test_lora_writes_nothing_of_its_base(name, stored, precision, section, folder, device):
    base = saved(folder, name, stored)
    settings = config(precision, **stage3(folder / "swap", **section))
    with torch.device("cpu"):
        model, plain = (with_lora(load(base, given)) for given in (settings, None))
    assert all(origin_of(p) for p in model.parameters() if not p.requires_grad)
    base_bytes = sum(p.numel() for p in plain.parameters()) * precision.itemsize // RANKS
    ours, theirs = start(model, settings), start(plain, settings)
    assert losses_of(ours) == losses_of(theirs)
    assert_same_bits(trained_state(ours), trained_state(theirs))
    if not ours._managed.config.job:  # The service keeps a copy.
        for key in ("disk_written_bytes", "disk_bytes"):
            assert ours.stats()[key] < theirs.stats()[key] - 0.6 * base_bytes, key


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("place", ["disk", "both", "RAM"])
def test_all_weights_train_from_the_files(place, precision, folder):
    section = {"host_memory": 1 << 20} if place == "both" else {}
    settings = config(precision, **stage3(None if place == "RAM" else folder / "swap", **section))
    base = saved(folder)
    ours, theirs = (start(load(base, given), settings) for given in (settings, None))
    assert losses_of(ours) == losses_of(theirs)
    assert ours.get_global_grad_norm() == theirs.get_global_grad_norm()
    assert_same_bits(state_of(ours), state_of(theirs))


@pytest.mark.parametrize("loaded", [torch.float16, torch.bfloat16, torch.float64])
def test_each_cast_on_the_way_rounds_as_it_would_in_memory(loaded, folder):
    base, settings = saved(folder), config(torch.float16, **stage3(folder / "swap"))
    model, plain = (
        load(base, settings, dtype=loaded).float(),
        load(base, dtype=loaded).half().float(),
    )
    assert_same_bits({n: p.clone() for n, p in model.state_dict().items()}, plain.state_dict())


def test_a_cast_a_copy_and_a_look_at_the_addresses_leave_weights_in_their_files(folder):
    base, settings = saved(folder), config(**stage3(folder / "swap"))
    model, expected = load(base, settings).bfloat16(), load(base).bfloat16().state_dict()
    twin = copy.deepcopy(model)
    widened = load(base := saved(folder / "narrow", dtype=torch.bfloat16), settings)
    for p in widened.parameters():
        p.data = p.data.float()
    assert_same_bits(widened.lm_head.weight.clone(), load(base).lm_head.weight.float())
    safetensors.torch.save_file(model.state_dict(), folder / f"{RANK}.safetensors")
    assert_same_bits(safetensors.torch.load_file(folder / f"{RANK}.safetensors"), expected)
    assert all(origin_of(p) for one in (model, twin, widened) for p in one.parameters())
    assert_same_bits({n: p.clone() for n, p in twin.state_dict().items()}, expected)


def test_frozen_weights_take_edits_before_and_after_initialize_and_unfreeze(folder):
    base, settings = saved(folder), config(**stage3(folder / "swap"))
    before, results = [path.read_bytes() for path in files_of(base)], []
    for given in (settings, None):
        model = with_lora(copy.deepcopy(load(base, given)))
        layers = model.get_submodule("base_model.model.model.layers")
        layers[0].mlp.up_proj.weight.data[3].mul_(2)
        layers[0].mlp.down_proj.weight.detach().numpy()[1] += 1
        engine = start(model, settings)
        losses = losses_of(engine)
        layers[1].mlp.up_proj.weight.data[-1].add_(1)
        model.merge_adapter()
        losses.append(language_loss(engine, 0).item())
        model.unmerge_adapter()
        layers[2].mlp.requires_grad_()
        results.append((losses + losses_of(engine), trained_state(engine)))
    assert_same_bits(*results)
    assert [path.read_bytes() for path in files_of(base)] == before


@on_one_rank
def test_files_may_be_deleted_or_replaced_or_saved_over(folder):
    base, settings = saved(folder), config(**stage3(folder / "swap"))
    expected = {name: tensor.clone() for name, tensor in load(base).state_dict().items()}
    ours, theirs = lora_pair(base, settings)
    whole = start(load(base, settings), settings)
    whole.module.save_pretrained(base, max_shard_size="300KB")
    assert_same_bits(load(base).state_dict(), expected)
    shutil.rmtree(base)
    saved(folder, seed=1)
    assert losses_of(ours) == losses_of(theirs)
    assert_same_state(whole.module.state_dict(), expected)


@on_one_rank
@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize("harm", ["overwritten", "cut short"])
def test_a_file_that_changes_is_named(harm, steps_before, folder):
    settings = config(**stage3(folder / "swap", host_memory=1 << 18))
    engine = start(with_lora(load(base := saved(folder), settings)), settings)
    losses_of(engine, steps_before)
    engine.synchronize()
    path = files_of(base)[-2]
    with path.open("r+b") as file:
        half = file.seek(path.stat().st_size // 2)
        file.truncate() if harm == "cut short" else file.write(bytes(half))
    for _ in range(2):
        with pytest.raises(OSError, match=f"{path} failed: it was overwritten or touched"):
            losses_of(engine)


@on_one_rank
def test_a_new_time_alone_does_not_stop_training(folder):
    settings = config(**stage3(folder / "swap", host_memory=1 << 18))
    ours, theirs = lora_pair(base := saved(folder), settings)
    assert losses_of(ours) == losses_of(theirs)
    for path in files_of(base):
        os.utime(path, (1, 1))
    assert losses_of(ours) == losses_of(theirs)


@on_one_rank
@pytest.mark.parametrize("section", [{}, {"host_memory": "1GiB"}], ids=["on disk", "in RAM"])
def test_a_damaged_weight_is_named_by_the_first_forward(section, folder):
    (model := build("llama")).model.layers[1].mlp.up_proj.weight.data[2, 3] = torch.nan
    model.save_pretrained(folder)
    settings = config(**stage3(folder / "swap", **section))
    with pytest.raises(OSError, match=r"model.safetensors .*1.mlp.up_proj.weight' has non-finite"):
        language_loss(start(load(folder, settings), settings), 0)


@pytest.mark.skipif(RANKS == 1, reason="needs several ranks")
def test_ranks_that_load_different_files_get_the_first_ones_weights(folder):
    bases = [saved(folder / str(rank), seed=rank) for rank in range(RANKS)]
    settings = config(**stage3(folder / "swap"))
    engine = start(load(bases[RANK], settings), settings)
    assert_same_state(engine.module.state_dict(), load(bases[0]).state_dict())


@on_one_rank
def test_a_destroyed_engine_lets_go_of_the_files(folder):
    def are_open():
        links = (path.resolve() for path in Path("/proc/self/fd").iterdir())
        return any(link.parent == base for link in links)

    base, settings = saved(folder), config(**stage3(folder / "swap"))
    losses_of(engine := start(with_lora(load(base, settings)), settings), 1)
    assert are_open()
    engine.destroy()
    gc.collect()
    assert not are_open()


@pytest.mark.parametrize("with_embeddings", [False, True])
def test_peft_saves_its_adapter_without_reading_the_base(with_embeddings, folder, device):
    base, settings, files = saved(folder), config(**stage3(folder / "swap")), []
    with torch.device("cpu"):
        model, plain = (with_lora(load(base, given)) for given in (settings, None))
    before = (engine := start(model, settings)).stats()["disk_read_bytes"]
    for name, one in (("ours", model), ("plain", plain)):
        one.save_pretrained(out := folder / f"{name}{RANK}", save_embedding_layers=with_embeddings)
        files.append(safetensors.torch.load_file(out / "adapter_model.safetensors"))
    assert_same_bits(*files)
    if not with_embeddings:  # Their pages hold much of so small a model.
        base_bytes = sum(path.stat().st_size for path in files_of(base))
        assert engine.stats()["disk_read_bytes"] - before < base_bytes / 20


@on_one_rank
def test_under_auto_the_next_engine_reads_the_base_in_place_too(folder, device, monkeypatch):
    monkeypatch.setattr("offramp._base.unconfigured.AUTO.is_on", True)
    settings = config(**stage3(folder / "swap"))
    with torch.device("cpu"):
        models = [with_lora(load(saved(folder), given)) for given in (settings, None)]
    engines = [start(model, settings) for model in models]
    for engine in engines:
        losses_of(engine)
        engine.module.get_input_embeddings().weight.data.mul_(2)
    ours, theirs = (start(model, settings) for model in models)
    frozen = [one for one in ours.module.parameters() if not one.requires_grad]
    in_place = 0 if ours._managed.config.job else len(frozen) - 1  # The service keeps a copy.
    assert len(ours._managed.taken.origins) == in_place
    assert losses_of(ours) == losses_of(theirs)
    ours.destroy()
    assert sum(map(bool, map(origin_of, frozen))) == in_place
    assert_same_bits(*({k: v.cpu() for k, v in trained_state(e).items()} for e in (ours, theirs)))


def test_the_files_of_new_weights_go_once_the_engine_has_them(folder):
    settings = config(**stage3(folder / "swap"))
    gc.disable()
    try:
        with offramp.zero.Init(config_dict_or_path=settings):
            model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(4)))
        shelf = weakref.ref(model[0].weight.offramp_link.source._shelf)
        start(model, settings)
        assert shelf() is None
    finally:
        gc.enable()
