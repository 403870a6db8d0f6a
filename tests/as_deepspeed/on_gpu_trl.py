"""TRL on a GPU that is smaller than the model. It runs under `offramp exec`.

As a rank, the twin on the CPU would leave a Gloo group to the runs on the GPU.
TRL's losses are Triton kernels, which the simulated card runs in Triton's interpreter.
"""

import pytest
import torch

pytest.importorskip("trl")

from trl_jobs import assert_trl_matches, forget_the_last_run, tiny_llama

pytestmark = pytest.mark.usefixtures("small_card")


@pytest.fixture(autouse=True)
def _as_in_a_new_process():
    yield
    forget_the_last_run()


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_trl_trains_a_model_larger_than_the_card_as_the_cpu_does(kind, folder):
    assert_trl_matches(kind, tiny_llama(folder, width=1024, depth=4), folder, use_cpu=False)
    assert 0 < torch.cuda.max_memory_allocated() < 96 << 20


def test_grpo_samples_and_trains_as_it_does_on_the_card_alone(folder):
    # With a device map, Transformers cannot load the reference model onto a card this small.
    options = {"use_cpu": False, "model_init_kwargs": {"device_map": None}}
    assert_trl_matches("GRPO", tiny_llama(folder), folder, **options)


def test_trl_s_offloading_of_activations_pins_no_weight(folder, monkeypatch):
    source, empty_like, pinned = tiny_llama(folder, width=128), torch.empty_like, []

    def noting_pinned(tensor, **options):
        pinned.extend([tuple(tensor.shape)] * options.get("pin_memory", False))
        return empty_like(tensor, **options)

    monkeypatch.setattr(torch, "empty_like", noting_pinned)
    options = {"activation_offloading": True, "gradient_checkpointing": False}
    assert_trl_matches("SFT", source, folder, use_cpu=False, **options)
    assert pinned
    assert (128, 128) not in pinned
