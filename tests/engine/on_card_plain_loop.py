"""A script without a config, on a card that is smaller than its model."""

import copy

import pytest
import torch
import transformers
from torch import nn

import offramp
from large_model import DEPTH, WIDTH, loss_of, tower
from parity import assert_near, assert_same_bits
from plain_loop import Loops

pytestmark = pytest.mark.usefixtures("small_card")


def test_a_plain_loop_matches_pytorch_and_its_clipping_moves_no_gradient():
    loops = Loops(tower(), loss_of)
    loops.model.to("cuda")
    loops.train(2, tolerance=1e-3)


def test_a_model_that_is_on_the_card_already():
    Loops(tower(2).to("cuda"), loss_of).train(2)


class Borrowing(nn.Linear):
    """Lets plain PyTorch compute on the card too, where bf16 products may round otherwise."""

    def forward(self, hidden):
        return nn.functional.linear(hidden, self.weight.cuda())


def test_in_bf16():
    model = tower(50).bfloat16()
    model.gain, model.checkpoints = model.gain.cuda(), True
    for layer in model.layers:
        layer.__class__ = Borrowing
    batches = torch.randn(4, 2, WIDTH, dtype=torch.bfloat16, device="cuda")
    Loops(model, lambda model, seed: model(batches[seed]).float().square().mean()).train(2)


def test_a_grad_scaler_needs_no_room_for_the_gradients():
    loops, scaler = Loops(tower(), loss_of, fused=True), torch.amp.GradScaler()
    scaler.scale(loss_of(loops.model, 0)).backward()
    loss_of(loops.plain, 0).backward()
    for p, master in zip(loops.plain.parameters(), loops.masters, strict=True):
        master.grad = p.grad
    scaler.step(loops.optimizer)
    loops.plain_optimizer.step()
    loops.check(1e-3)


def test_without_an_optimizer_it_generates_the_plain_model_s_tokens():
    shape = transformers.LlamaConfig(
        vocab_size=256, hidden_size=512, intermediate_size=2048, num_hidden_layers=8
    )
    plain = copy.deepcopy(model := transformers.LlamaForCausalLM(shape).eval())
    assert model.num_parameters() * 4 > torch.cuda.mem_get_info()[1]
    offramp.initialize(model=model)
    prompt, options = torch.tensor([[1, 7, 3]]), {"max_new_tokens": 4, "pad_token_id": 0}
    tokens = model.generate(prompt.to(model.device), **options)
    assert tokens.is_cuda
    assert_same_bits(tokens.cpu(), plain.generate(prompt, **options))


def test_a_frozen_encoder_is_streamed_beside_a_model_that_trains():
    encoder, batch = tower(DEPTH).requires_grad_(False), torch.randn(2, WIDTH)
    expected = encoder(batch)
    offramp.initialize(model=encoder)
    assert_near(encoder(batch.cuda()), expected, "the encoding", 1e-4)

    def loss_on_encoding(model, seed):
        is_ours = next(model.parameters()).is_cuda
        return (model(encoder(batch.cuda()) if is_ours else expected) - seed).square().mean()

    Loops(tower(4), loss_on_encoding).train(2, tolerance=1e-3)
