"""Getting a model out, for programs that have never heard of Offramp."""

import pytest
import safetensors.torch
import torch

import offramp
from offramp._cli import main
from parity import assert_same_bits, config, run_script, train
from test_checkpoints import Awkward, start
from test_stage3 import stage3
from test_transformers import build, language_loss


def tensors_of(model):
    return {key: t.cpu() for key, t in model.state_dict().items() if key != "_extra_state"}


@pytest.mark.parametrize("streamed", [False, True])
def test_an_export_has_every_key_in_the_type_that_was_asked_for(streamed, tmp_path):
    engine = start(0, torch.bfloat16, **(stage3(tmp_path) if streamed else {}))
    train(engine, 3)
    tie = torch.full((3,), 1 + 2**-8)  # The update rounds it up, and PyTorch down.
    offramp.utils.safe_set_full_fp32_param(engine.module.norm.bias, tie)
    engine.save_checkpoint(tmp_path / "saved")

    def exported(*arguments):
        out = tmp_path / "out.safetensors"
        assert main(["export", str(tmp_path / "saved"), str(out), *arguments]) == 0
        return safetensors.torch.load_file(out)

    weights, masters = tensors_of(engine.module), tensors_of(engine.module)
    parameters = dict(engine.module.named_parameters(remove_duplicate=False))
    for key, p in parameters.items():
        master = offramp.utils.safe_get_full_fp32_param(p)
        masters[key] = p.detach().float() if master is None else master
    assert_same_bits(exported(), weights)
    assert_same_bits(exported("--dtype", "bf16"), weights)
    assert_same_bits(exported("--dtype", "fp32"), masters)
    halves = masters | {key: masters[key].half() for key in parameters}
    assert_same_bits(exported("--dtype", "fp16"), halves)
    Awkward().load_state_dict(exported() | {"_extra_state": {"calls": 0}}, strict=True)


def test_from_pretrained_reads_an_export_that_needed_no_pytorch(tmp_path):
    model = build("gpt2")
    engine, *_ = offramp.initialize(model=model, config=config(**stage3(tmp_path)))
    engine.backward(language_loss(engine, 0))
    engine.step()
    engine.save_checkpoint(tmp_path / "saved")
    script = """
        from offramp._cli import main
        assert main(["export", *sys.argv[1:]]) == 0 and "torch" not in sys.modules
    """
    run_script(script, tmp_path / "saved", tmp_path / "out")
    assert_same_bits(tensors_of(type(model).from_pretrained(tmp_path / "out")), tensors_of(model))


def test_a_folder_without_a_checkpoint_is_named(tmp_path, capsys):
    assert main(["export", str(tmp_path), str(tmp_path / "out")]) == 2
    assert "neither a file 'latest' nor a manifest" in capsys.readouterr().err
    (tmp_path / "old").mkdir()
    (tmp_path / "old" / "mp_rank_00_model_states.pt").touch()
    (tmp_path / "latest").write_text("old\r\n")
    assert main(["export", str(tmp_path), str(tmp_path / "out")]) == 2
    assert "mp_rank_00_model_states.pt is truncated" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.safetensors"])
def test_save_16bit_model_writes_whole_tensors(name, device, tmp_path):
    engine = start(0, torch.bfloat16, swap=tmp_path / "swap")
    train(engine, 2)
    load = safetensors.torch.load_file if name.endswith("safetensors") else torch.load
    for without_frozen in (False, True):
        assert engine.save_16bit_model(tmp_path / "out", name, without_frozen)
        saved, expected = load(tmp_path / "out" / name), tensors_of(engine.module)
        saved.pop("_extra_state", None)
        if without_frozen:
            del expected["first.bias"]
        assert_same_bits({key: tensor.cpu() for key, tensor in saved.items()}, expected)
    assert [path.name for path in (tmp_path / "out").iterdir()] == [name]
