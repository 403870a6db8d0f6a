"""cuDNN's recurrent layers, which want their weights in one buffer. The GPU bundle runs this."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from parity import Twins, assert_near

LAYERS = {
    "lstm": lambda: nn.LSTM(7, 16, num_layers=2, bidirectional=True),
    "projected lstm": lambda: nn.LSTM(7, 16, proj_size=5),
    "gru": lambda: nn.GRU(7, 16, num_layers=2),
    "rnn": lambda: nn.RNN(7, 16, bias=False),
}


def output_of(layer, seed):
    batch = torch.randn(6, 3, 7, generator=torch.Generator("cpu").manual_seed(seed), device="cpu")
    batch = batch.to(layer.weight_ih_l0.device)
    if seed % 2 == 0:
        return layer(batch)[0]
    return layer(pack_padded_sequence(batch, torch.tensor([6, 4, 1], device="cpu")))[0].data


@pytest.mark.filterwarnings("ignore:RNN module weights")
@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("device", ["streamed", "cuda", "cuda-streamed"], indirect=True)
def test_a_recurrent_layer_trains_and_evaluates_as_in_pytorch(kind, device):
    if device == "cuda" and not torch.backends.cudnn.is_acceptable(torch.empty(1)):
        pytest.skip("cuDNN is absent or switched off")
    twins = Twins(LAYERS[kind]())
    for seed in range(4):
        if seed == 2:  # Scripts call this to silence cuDNN's warning.
            twins.model.flatten_parameters()
        twins.backward(lambda layer, at: (output_of(layer.train(), at) - 1).square().mean(), seed)
        twins.step()
        with torch.inference_mode() if seed % 2 else torch.no_grad():
            assert_near(*(output_of(layer.eval(), seed) for layer in twins.both), "the output")
