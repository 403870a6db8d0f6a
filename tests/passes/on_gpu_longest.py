"""An 8B's widths on 45,056 tokens and 12 GiB, with `offramp.fit_activations`.

The blocks' inputs leave the card, so more of them would only cost time. A simulated card gets the
job in miniature.
"""

import math

import pytest
import torch
import transformers

import offramp
from conftest import resize_card, simulated_card
from fitting import STREAMED, batch, every_measure
from parity import config

NARROWING = 8 if simulated_card else 1
CARD_MIB, TOKENS = 12_288 // NARROWING**2, 45_056 // NARROWING
WIDTHS = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128_256}


@pytest.mark.usefixtures("small_card")
def test_the_true_length_fits(tmp_path):
    resize_card(CARD_MIB if simulated_card else min(CARD_MIB, torch.cuda.mem_get_info()[1] >> 20))
    widths = {name: size // NARROWING for name, size in WIDTHS.items()}
    shape = transformers.LlamaConfig(num_hidden_layers=2, num_key_value_heads=8, **widths)
    model = transformers.AutoModelForCausalLM.from_config(shape, dtype=torch.bfloat16)
    zero = STREAMED | {"offload_optimizer": {"device": "nvme", "nvme_path": str(tmp_path)}}
    section = {"fit_activations": True, "moments": "int8"}
    settings = config(torch.bfloat16, zero_optimization=zero, offramp=section)
    engine = offramp.initialize(model=model.train(), config=settings)[0]
    inputs = batch(length=TOKENS, sequences=1, words=shape.vocab_size)
    if simulated_card:
        simulated_card.compute(skip_matmuls=True)
    try:
        with every_measure(least_length=math.inf, offloads=True):
            for _ in range(2):
                engine.backward(loss := engine(**inputs).loss)
                engine.step()
                assert 0 < loss < 2 * math.log(shape.vocab_size)
                assert 0 < engine.get_global_grad_norm() < math.inf
    finally:
        if simulated_card:
            simulated_card.compute()
    assert engine.stats()["activation_bytes"] > 0
    peak_mib = torch.cuda.max_memory_reserved() >> 20
    print(f"{TOKENS:,} tokens reserved {peak_mib:,} MiB of {CARD_MIB:,}")
    assert peak_mib <= CARD_MIB
