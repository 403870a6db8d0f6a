"""The models of diffusers inside `zero.Init`, and its `EMAModel` beside an engine."""

import copy
import logging

import accelerate
import pytest
import torch
from torch import nn

import offramp
from offramp._gate.state_dict import with_frozen_unread
from offramp._gate.unread import origin_of
from offramp.utils import safe_get_full_fp32_param
from parity import assert_same_bits, config, mlp, train
from test_stage3 import stage3

diffusers = pytest.importorskip("diffusers")

#: Enough for the engine of `averaged`, and not for its average too.
TIGHT_BYTES = 100_000
HEADS = {"num_attention_heads": 1, "attention_head_dim": 12, "num_layers": 1}
SHAPES = {
    "FluxTransformer2DModel": HEADS | {"num_single_layers": 1, "joint_attention_dim": 8},
    # The first has a buffer in its files, and the second keeps some modules in fp32.
    "SD3Transformer2DModel": HEADS | {"caption_projection_dim": 12, "pos_embed_max_size": 4},
    "WanTransformer3DModel": HEADS | {"ffn_dim": 8, "text_dim": 8, "freq_dim": 8},
}


def saved(name, folder, **options):
    (kind := getattr(diffusers, name))(**SHAPES[name]).save_pretrained(folder / "base", **options)
    return lambda **options: kind.from_pretrained(folder / "base", **options)


@pytest.mark.parametrize("shard", ["10GB", "20KB"])
@pytest.mark.parametrize("name", SHAPES)
def test_weights_stay_in_their_files_and_are_those_of_a_plain_load(name, shard, folder):
    load, settings = saved(name, folder, max_shard_size=shard), stage3(folder / "swap")
    with offramp.zero.Init(config_dict_or_path=config(torch.bfloat16, **settings)):
        model = load(torch_dtype=torch.bfloat16, device_map="auto")
    plain = load(torch_dtype=torch.bfloat16)
    assert all(map(origin_of, model.parameters()))
    assert all(type(one) is torch.Tensor for one in model.buffers())
    offramp.initialize(model=model.requires_grad_(False), config=config(torch.bfloat16, **settings))
    found, expected = ({k: v.cpu() for k, v in m.state_dict().items()} for m in (model, plain))
    assert [one.dtype for one in found.values()] == [one.dtype for one in expected.values()]
    assert_same_bits(found, expected)


def test_empty_weights_inside_zero_init(folder):
    settings = config(**stage3(folder / "swap"))
    with offramp.zero.Init(config_dict_or_path=settings), accelerate.init_empty_weights():
        assert all(one.is_meta for one in mlp().parameters())


def test_a_hook_of_a_save_gets_frozen_weights_only_if_it_reads_them(folder, device):
    plain = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(8)))
    plain[1:].requires_grad_(False)
    settings = config(**stage3(folder / "swap"))
    engine = offramp.initialize(model=copy.deepcopy(plain), config=settings)[0]
    before = engine.stats()["disk_read_bytes"]
    state = with_frozen_unread(engine.module.state_dict)
    assert engine.stats()["disk_read_bytes"] - before <= 2 * plain[0].weight.nbytes
    torch.save(state, folder / "state.pt")
    found = torch.load(folder / "state.pt", map_location="cpu")
    assert_same_bits(found, {key: value.cpu() for key, value in plain.state_dict().items()})


def averaged(folder, is_early=False, **section):
    from diffusers.training_utils import EMAModel

    model = mlp(width=600)
    average = EMAModel(model.parameters(), decay=0.5) if is_early else None
    engine = offramp.initialize(model=model, config=config(torch.bfloat16, folder, **section))[0]
    return engine, average or EMAModel(model.parameters(), decay=0.5, foreach=True)


def masters_of(engine):
    return [safe_get_full_fp32_param(one).cpu() for one in engine.module.parameters()]


@pytest.mark.parametrize("is_early", [False, True])
@pytest.mark.parametrize("is_on_disk", [False, True])
def test_an_average_follows_the_masters(is_on_disk, is_early, folder, device, caplog):
    caplog.set_level(logging.INFO, "offramp")
    section = {"offramp": {"host_memory": TIGHT_BYTES}} if is_on_disk else {}
    engine, average = averaged(folder if is_on_disk else None, is_early, **section)
    average.to(engine.device)
    expected = masters_of(engine)
    for step in range(4):
        train(engine, 1, start=step)
        average.step(engine.module.parameters())
        masters, share = masters_of(engine), 1 - average.cur_decay_value
        expected = [a.lerp(b, share) for a, b in zip(expected, masters, strict=True)]
    torch.testing.assert_close([one.cpu() for one in average.shadow_params], expected)
    assert all(one.device == engine.device for one in average.shadow_params)
    has_ram = engine._managed.config.job or not is_on_disk  # The service has a budget of its own.
    assert caplog.text.count("hold the moving average") == (not has_ram)

    average.store(parameters := list(engine.module.parameters()))
    average.copy_to(parameters)
    assert all(map(torch.equal, parameters, (one.bfloat16() for one in average.shadow_params)))
    average.restore(parameters)
    assert all(map(torch.equal, masters_of(engine), masters))


def test_an_average_without_room_or_a_folder_is_refused():
    engine, average = averaged(None, offramp={"host_memory": TIGHT_BYTES})
    with pytest.raises(MemoryError, match=r"no RAM for .* of the moving average"):
        average.step(engine.module.parameters())
