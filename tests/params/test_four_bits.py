"""The 4-bit weights of bitsandbytes: loaded where they lie, and streamed with their scales."""

import copy
import weakref

import bitsandbytes
import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import four_bit_kernels
import offramp
from offramp._base.origin import Origin
from offramp._cli import main
from offramp._gate.lazy import LazyTensor
from offramp._gate.packed import is_packed, weights_of
from offramp._gate.unread import origin_of
from parity import RANK, RANKS, assert_same_bits, assert_same_state, config
from paths import TESTS
from test_frozen_weights import written_by
from test_loading import (
    _nothing_stays_at_hand,  # noqa: F401
    load,
    on_one_rank,
    saved,
    start,
    with_lora,
)
from test_stage3 import stage3
from test_transformers import language_loss

four_bit_kernels.install()
nested_or_not = pytest.mark.parametrize("is_nested", [False, True], ids=["plain", "nested"])
UP = "model.layers.0.mlp.up_proj"


def four_bits(is_nested=True, storage=torch.uint8):
    bits = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=is_nested,
        bnb_4bit_quant_storage=storage,
    )
    return {"quantization_config": bits}


def quantized(folder, dtype=torch.float32, **bits):
    """A folder of codes, as the Hub has them."""
    base = saved(folder, dtype=dtype)
    if RANK == 0:
        model = load(base, device_map="cpu", **four_bits(**bits))
        model.save_pretrained(folder / "codes", max_shard_size="100KB")
    if RANKS > 1:
        torch.distributed.barrier()
    return folder / "codes"


def entries(model):
    return {key: entry.clone() for key, entry in model.state_dict().items()}


def steps_of(engine, steps=2):
    logged = []
    for seed in range(steps):
        with torch.device(engine.device):
            engine.backward(loss := language_loss(engine.train(), seed))
        engine.step()
        logged.append((loss.item(), engine.get_global_grad_norm()))
    return logged


def logits_of(model):
    with torch.no_grad():
        return model.train()(torch.arange(9, device=model.device)[None]).logits


@nested_or_not
@pytest.mark.parametrize("checkpointing", [False, True])
def test_qlora_trains_as_if_its_base_stayed(checkpointing, is_nested, folder, device):
    base = saved(folder)

    def run(settings, given):
        model = load(base, given, device_map=device, **four_bits(is_nested))
        model = with_lora(peft.prepare_model_for_kbit_training(model, checkpointing))
        return model, steps_of(engine := start(model, settings)), engine

    settings = config(**stage3(folder / "swap"))
    (model, ours, _), (plain, theirs, _) = run(settings, settings), run(config(), None)
    assert all(isinstance(weights, LazyTensor) for weights in weights_of(model))
    assert ours == theirs
    assert min(norm for _, norm in ours) > 0
    assert_same_state(entries(model), entries(plain))


@on_one_rank
@nested_or_not
@pytest.mark.parametrize("autocasts", [False, True])
def test_the_gradients_are_pytorch_s(autocasts, is_nested, folder):
    codes, settings = quantized(folder, is_nested=is_nested), config(**stage3(folder / "swap"))
    model, plain = (with_lora(load(codes, given, device_map="cpu")) for given in (settings, None))
    for one in (model, plain):
        torch.manual_seed(2)
        for parameter in (p for p in one.parameters() if p.requires_grad):
            nn.init.normal_(parameter, std=0.1)
    start(model, settings)
    for one in (model, plain):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocasts):
            loss = language_loss(one.train(), 0)
        loss.backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_same_bits(ours.grad.clone() if ours.requires_grad else None, theirs.grad)


@pytest.mark.parametrize(
    "bits", [{}, {"is_nested": False}, {"storage": torch.bfloat16}], ids=["nested", "plain", "bf16"]
)
def test_codes_and_scales_are_read_where_they_lie(bits, folder, caplog):
    codes = quantized(folder, torch.bfloat16, **bits)
    settings = config(torch.bfloat16, **stage3(folder / "swap"))
    model, plain = (load(codes, given, device_map="cpu") for given in (settings, None))
    assert all(map(origin_of, weights_of(model)))
    assert "written to" not in caplog.text
    assert_same_state(entries(model), entries(plain))
    base_bytes = sum(weights.nbytes for weights in weights_of(plain)) // RANKS
    ours, theirs = (start(with_lora(one), settings) for one in (model, plain))
    assert steps_of(ours) == steps_of(theirs)
    assert ours.stats()["disk_bytes"] < theirs.stats()["disk_bytes"] - 0.6 * base_bytes


@on_one_rank
def test_what_is_quantized_on_the_way_goes_to_the_drive_announced(folder, caplog):
    settings = config(**stage3(folder / "swap"))
    model = load(saved(folder), settings, device_map="cpu", **four_bits())
    assert caplog.text.count(f"written to {folder / 'swap'}") == 1
    assert origin_of(model.lm_head.weight)


@on_one_rank
def test_such_codes_are_written_to_swap_once(folder):
    settings = config(**stage3(folder / "swap"))
    model = with_lora(load(saved(folder), settings, device_map="cpu", **four_bits(False)))
    codes_bytes = sum(one.nbytes for one in weights_of(model) if is_packed(one))
    engine = start(model, settings)
    at_start = engine.stats()["disk_written_bytes"]
    assert 0.5 * codes_bytes < at_start < 1.5 * codes_bytes
    steps_of(engine, 1)
    engine.synchronize()
    assert engine.stats()["disk_written_bytes"] - at_start < 0.5 * codes_bytes


@on_one_rank
def test_only_one_weight_at_a_time_is_read_to_be_quantized(folder, monkeypatch):
    base, read, storages, counts = saved(folder), Origin.read, [], []

    def counting(origin):
        counts.append(sum(storage() is not None for storage in storages))
        storages.append(weakref.ref((flat := read(origin)).untyped_storage()))
        return flat

    monkeypatch.setattr(Origin, "read", counting)
    load(base, config(**stage3(folder / "swap")), device_map="cpu", **four_bits())
    assert counts == [0] * 21


@on_one_rank
def test_a_new_head_is_drawn_as_in_a_plain_run(folder, device):
    base, models = saved(folder), []
    for is_ours in (True, False):
        torch.manual_seed(0)
        with offramp.zero.Init(config_dict_or_path=config(**stage3()), enabled=is_ours):
            kind = transformers.AutoModelForSequenceClassification
            models.append(kind.from_pretrained(base, device_map=device, **four_bits()))
    assert_same_state(*map(entries, models))


@on_one_rank
def test_a_layer_comes_up_with_its_scales(folder):
    def fetches(model):
        steps_of(engine := start(with_lora(model), config(**stage3())))
        return engine.stats()["cache_misses"] + engine.stats()["cache_prefetches"]

    base = saved(folder)
    assert 0 < fetches(load(base, device_map="cpu", **four_bits())) <= fetches(load(base))


@nested_or_not
def test_checkpoints_keep_the_bytes_and_resume(is_nested, folder):
    codes, settings = quantized(folder, is_nested=is_nested), config(**stage3(folder / "swap"))

    def begin(settings):
        return start(with_lora(load(codes, settings, device_map="cpu")), settings)

    steps_of(engine := begin(settings))
    base_bytes = sum(weights.nbytes for weights in weights_of(engine))
    first = written_by(engine.save_checkpoint, folder / "saved", "first")
    second = written_by(engine.save_checkpoint, folder / "saved", "second")
    assert second < first - 0.9 * base_bytes / RANKS
    engine.save_checkpoint(folder / "adapter", exclude_frozen_parameters=True)
    state, expected = entries(engine.module), steps_of(engine)
    if RANK == 0:
        out = folder / "out.safetensors"
        assert main(["export", str(folder / "saved"), str(out)]) == 0
        assert_same_state(safetensors.torch.load_file(out), state)
        assert main(["export", str(folder / "saved"), str(out), "--dtype", "bf16"]) == 0
        for key, entry in safetensors.torch.load_file(out).items():
            if "_proj.weight" in key or "base_layer" in key:
                assert_same_bits(entry, state[key])
    turns = [("saved", settings), ("saved", config()), ("again", settings), ("adapter", config())]
    for name, other in turns:
        resumed = begin(other)
        for weights in weights_of(resumed) if name != "adapter" else ():
            weights.data.zero_()
            if is_nested and isinstance(weights, bitsandbytes.nn.Params4bit):
                weights.quant_state.state2.absmax.zero_()
        resumed.load_checkpoint(folder / name)
        resumed.save_checkpoint(folder / "again")
        assert steps_of(resumed) == expected


def layers_from(seed, settings):
    """With double quantization, whose state's length depends on `seed`, and without."""
    torch.manual_seed(seed)
    layers = [bitsandbytes.nn.Linear4bit(64, 64, False, None, nested) for nested in (True, False)]
    return start(nn.Sequential(nn.Linear(4, 64), *layers).to("cpu"), settings)


@on_one_rank
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("version", [1, 2])
def test_scales_are_loaded_with_their_codes_and_never_without(version, stage, folder):
    """The checkpoints of version 1 have the scales even if they lack the codes. Never save them
    again."""
    settings, root = config(**(stage3() if stage == 3 else {})), TESTS / "checkpoint_v1/qlora"
    expected = safetensors.torch.load_file(root / "state.safetensors")
    if version == 2:
        (engine := layers_from(0, settings)).load_checkpoint(root, "whole")
        engine.save_checkpoint(root := folder, "whole")
        engine.save_checkpoint(root, "adapter", exclude_frozen_parameters=True)
    trained, lengths = {key: expected[key] for key in ("0.weight", "0.bias")}, set()
    for seed in range(1, 9):
        own = entries((engine := layers_from(seed, settings)).module)
        lengths.add(len(own["1.weight.quant_state.bitsandbytes__fp4"]))
        engine.load_checkpoint(root, "adapter")
        assert_same_state(entries(engine.module), own | trained)
        engine.load_checkpoint(root, "whole")
        assert_same_state(entries(engine.module), expected)
    assert len(lengths) > 1


@on_one_rank
def test_a_job_gives_back_its_codes_with_all_that_unpacks_them(service):
    job = config(offramp=service.section("codes"))
    expected = entries((first := layers_from(0, job)).module)
    first.destroy()
    assert_same_state(entries((second := layers_from(1, job)).module), expected)
    second.destroy()


@on_one_rank
def test_codes_of_another_kind_are_refused_even_by_a_lenient_load(folder):
    layers_from(0, config()).save_checkpoint(folder)
    engine = layers_from(0, config())
    engine.module[2].weight.quant_state.quant_type = "nf4"
    with pytest.raises(ValueError, match=r"lacks '2\.weight\.quant_state\.bitsandbytes__nf4'"):
        engine.load_checkpoint(folder, load_module_strict=False)


@on_one_rank
@pytest.mark.parametrize("bits", [4, 8])
def test_what_leaves_out_frozen_weights_leaves_out_their_scales(bits, folder):
    quantization = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
    model = with_lora(load(saved(folder), device_map="cpu", quantization_config=quantization))
    engine, leaving = start(model, config(**stage3())), {"exclude_frozen_parameters": True}
    engine.save_checkpoint(folder / "saved", **leaving)
    engine.save_16bit_model(folder, "weights.safetensors", **leaving)
    assert main(["export", str(folder / "saved"), str(folder / "out.safetensors")]) == 0
    states = [safetensors.torch.load_file(folder / f"{n}.safetensors") for n in ("weights", "out")]
    for state in (*states, engine._zero3_consolidated_16bit_state_dict(**leaving)):
        keys = {key for key in state if not key.endswith("weight_format")}
        assert keys == {name for name, p in model.named_parameters() if p.requires_grad}


@on_one_rank
@pytest.mark.parametrize("swaps", [False, True])
def test_it_saves_copies_and_ends_as_an_ordinary_model(swaps, folder, device):
    codes, settings = quantized(folder), config(**stage3(folder / "swap" if swaps else None))
    model, plain = (load(codes, given, device_map=device) for given in (settings, None))
    assert model.device == plain.device
    assert_same_bits(logits_of(model), expected := logits_of(plain))
    model.lm_head.requires_grad_()
    engine = start(model, settings)
    model.save_pretrained(folder / "again", save_original_format=False)
    assert_same_state(entries(load(folder / "again", device_map="cpu")), entries(plain))
    twin = copy.deepcopy(model)
    assert isinstance(twin.get_submodule(UP).weight, bitsandbytes.nn.Params4bit)
    assert_same_bits(logits_of(twin), expected)
    assert model.cpu().get_submodule(UP).weight.quant_state.absmax.is_cpu
    assert_same_bits(logits_of(model.to(device)), expected)
    engine.destroy()
    assert list(map(type, weights_of(model))) == list(map(type, weights_of(plain)))
    assert_same_bits(logits_of(model.to(device)), expected)


@on_one_rank
def test_peft_merges_into_streamed_codes(folder):
    codes, settings = quantized(folder), config(**stage3(folder / "swap"))
    merged = []
    for given in (settings, None):
        model = with_lora(load(codes, given, device_map="cpu"))
        steps_of(start(model, given or config()))
        with pytest.warns(UserWarning, match="rounding"):
            merged.append(logits_of(model.merge_and_unload()))
    assert_same_bits(*merged)


@on_one_rank
@pytest.mark.filterwarnings("ignore:.*rounding")
def test_a_checkpoint_has_the_codes_that_peft_has_put_in_the_place_of_streamed_ones(folder):
    codes, settings = quantized(folder), config(**stage3(folder / "swap"))
    engine, resumed = (
        start(with_lora(load(codes, settings, device_map="cpu")), settings) for _ in range(2)
    )
    steps_of(engine)
    engine.module.merge_adapter()
    engine.module.unmerge_adapter()
    engine.save_checkpoint(folder / "saved")
    resumed.load_checkpoint(folder / "saved")
    assert steps_of(resumed) == steps_of(engine)


@on_one_rank
def test_the_export_merges_as_it_does_for_codes_that_stayed(folder):
    base, merged = saved(folder), []
    for given in (config(**stage3(folder / "swap")), None):
        model = with_lora(load(base, given, device_map="cpu", **four_bits(is_nested=False)))
        steps_of(engine := start(model, given or config()))
        engine.save_checkpoint(out := folder / str(len(merged)))
        assert main(["export", str(out), str(out / "merged"), "--merge"]) == 0
        merged.append(entries(load(out / "merged")))
    assert_same_bits(*merged)


@on_one_rank
def test_an_adapter_s_folder_loads_its_quantized_base(folder, device):
    model = with_lora(load(quantized(folder), device_map="cpu"))
    model.save_pretrained(folder / "adapter")
    settings = config(**stage3(folder / "swap"))
    ours, plain = (load(folder / "adapter", given, device_map=device) for given in (settings, None))
    assert {p.device for p in ours.parameters()} == {plain.device}
    assert_same_bits(logits_of(ours), logits_of(plain))


@pytest.mark.parametrize("shape", [(3, 6), (8, 24), (16, 1032)], ids=str)
def test_odd_numbers_of_bytes_train_too(shape, device):
    """In turn the codes, the scales, and each rank's part of both."""

    def run(settings):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, shape[0]), bitsandbytes.nn.Linear4bit(*shape, False))
        engine = start(model.to(device), settings)
        engine.backward(loss := engine(torch.ones(2, 4)).square().sum())
        engine.step()
        return loss.item(), engine.get_global_grad_norm()

    assert run(config(**stage3())) == run(config())


@on_one_rank
def test_it_leaves_the_device_and_returns_with_a_bias_that_bitsandbytes_has_cast(device):
    def run(settings, leaves):
        torch.manual_seed(0)
        layer = bitsandbytes.nn.Linear4bit(64, 64, compute_dtype=torch.float32)
        engine = start(
            nn.Sequential(nn.Linear(4, 64), layer.requires_grad_(False)).to(device), settings
        )
        first = engine(inputs := torch.ones(2, 4, dtype=torch.bfloat16))
        if leaves:
            engine.offload_states()
            engine.reload_states()
        return first, engine(inputs)

    expected = run(config(torch.bfloat16), leaves=False)
    for settings in (config(torch.bfloat16), config(torch.bfloat16, **stage3())):
        assert_same_bits(run(settings, leaves=True), expected)


@on_one_rank
def test_a_cpu_that_would_repack_the_codes_evaluates_them_as_they_are(folder):
    model = with_lora(load(saved(folder), device_map="cpu", **four_bits()))
    expected, layer = logits_of(model), model.get_base_model().get_submodule(UP)
    layer.support_avx512bf16_for_cpu = True
    engine = start(model, config(**stage3()))
    with torch.no_grad():
        assert_same_bits(model.eval()(torch.arange(9)[None]).logits, expected)
    engine.destroy()
    assert layer.support_avx512bf16_for_cpu


@on_one_rank
def test_an_8_bit_model_is_left_to_its_quantizer(folder):
    base, settings = saved(folder), config(**stage3(folder / "swap"))
    options = {"quantization_config": transformers.BitsAndBytesConfig(load_in_8bit=True)}
    ours, plain = (load(base, given, device_map="cpu", **options) for given in (settings, None))
    assert steps_of(start(with_lora(ours), settings)) == steps_of(start(with_lora(plain), config()))
