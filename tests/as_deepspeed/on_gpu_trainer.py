"""Trainer on a GPU, with and without a DeepSpeed config. The bundle runs it under `offramp run`."""

import pytest
import torch

pytest.importorskip("accelerate")
transformers = pytest.importorskip("transformers")

import under_run_trainer as scripts  # noqa: E402
from parity import assert_same_bits  # noqa: E402


@pytest.fixture(params=["cpu", "cuda"])
def make_trainer(request, folder, monkeypatch):
    if request.param == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")
        monkeypatch.delenv("DS_ACCELERATOR")
        monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")

    def make(source, output, **options):
        trainer = scripts.make_trainer(
            source, folder / output, use_cpu=request.param == "cpu", **options
        )
        assert trainer.args.device.type == request.param
        return trainer

    # The fused kernels' backward adds in any order, which would hide a wrong bit.
    torch.use_deterministic_algorithms(True, warn_only=True)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        yield make
    torch.use_deterministic_algorithms(False)
    scripts.forget_the_last_run()


@pytest.mark.parametrize(
    ("name", "stage", "tier", "options"),
    [("llama", 3, "nvme", scripts.CHECKPOINTING), ("gpt2", 2, "cpu", {})],
    ids=["stage 3", "stage 2"],
)
def test_trainer_logs_and_saves_as_plain_trainer(name, stage, tier, options, make_trainer, folder):
    source = scripts.pretrained(folder, name)
    plain = make_trainer(source, "plain", **options)
    plain.train()
    ours = make_trainer(source, "ours", deepspeed=scripts.ds_config(folder, stage, tier), **options)
    ours.train()
    assert ours.model_wrapped.device.type == ours.args.device.type
    scripts.assert_same_logs(ours, plain)
    ours.save_model()
    scripts.forget_the_last_run()
    saved = transformers.AutoModelForCausalLM.from_pretrained(folder / "ours")
    scripts.assert_near_weights(saved, plain.model)


def test_a_resumed_trainer_is_as_if_never_stopped(make_trainer, folder):
    source, config = scripts.pretrained(folder), scripts.ds_config(folder, 3, "nvme")
    options = {"deepspeed": config, "save_strategy": "steps", "save_steps": 4}
    whole = make_trainer(source, "whole", **options)
    whole.train()
    resumed = make_trainer(source, "resumed", **options)
    resumed.train(resume_from_checkpoint=str(folder / "whole" / "checkpoint-4"))
    assert not (folder / "resumed" / "checkpoint-4").exists()
    assert scripts.logged(resumed) == scripts.logged(whole)
    assert_same_bits(resumed.model.state_dict(), whole.model.state_dict())
