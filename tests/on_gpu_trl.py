"""TRL on a GPU that is smaller than the model. It runs under `offramp run` or `offramp exec`."""

import pytest
import torch

for package in ("bitsandbytes", "peft", "trl"):
    pytest.importorskip(package)

import under_run_tools as tools  # noqa: E402


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_trl_trains_a_model_larger_than_the_card_as_the_cpu_does(
    kind, folder, small_card, monkeypatch
):
    monkeypatch.setattr("trl.kernels.chunked_logprob._TRITON_AVAILABLE", False)
    source = tools.tiny_llama(folder, width=1024, depth=4)
    tools.assert_trl_matches(kind, source, folder, use_cpu=False)
    assert 0 < torch.cuda.max_memory_allocated() < 96 << 20
    tools.forget_the_last_run()
