"""`run_window` gives the usual order's bits, whichever way its micro-batches go."""

import copy
import logging
import os
import threading
from contextvars import ContextVar

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import offramp._runtime.round_size
from both_orders import (
    WINDOW,
    Layer,
    Stack,
    assert_usual_bits,
    batches,
    in_turns,
    outcome,
    plain_loss,
    start,
    usual_window,
)
from marks import ON_CUDA
from parity import DTYPES, RANKS, Twins, assert_near, assert_same_bits, state_of

STREAMED = {"device_memory": 1}
STREAMED_ON_CUDA = pytest.param("cuda-streamed", marks=ON_CUDA)


def most_in_a_round(monkeypatch, count):
    monkeypatch.setattr(offramp._runtime.round_size, "_MOST_MICRO_BATCHES", count)
    monkeypatch.setattr("offramp._params.sums._STAYING_SHARE", 0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_masters_moments_and_norms_have_the_usual_bits(reentrant, dtype, device):
    engine = assert_usual_bits(Stack(reentrant=reentrant), dtype=dtype)
    assert engine.stats()["round_size"] == WINDOW


@pytest.mark.parametrize("most", [1, 2, 3, 6])
@pytest.mark.parametrize("gradient_dtype", ["bf16", "fp32"])
@pytest.mark.parametrize("device", ["streamed", STREAMED_ON_CUDA], indirect=True)
def test_every_size_of_round_gives_them(gradient_dtype, most, device, monkeypatch):
    most_in_a_round(monkeypatch, most)
    types = {"grad_accum_dtype": gradient_dtype}
    engine = assert_usual_bits(
        Stack(width=64),
        windows=lambda step: batches(step, 6),
        dtype=torch.bfloat16,
        window=6,
        data_types=types,
    )
    assert engine.stats()["round_size"] == most


class Convolving(Layer):
    def __init__(self, width):
        super().__init__(width)
        self.mix = nn.Conv2d(width, width, 3, padding=1).to(memory_format=torch.channels_last)

    def forward(self, hidden):
        return super().forward(hidden) + self.mix(hidden.permute(2, 0, 1)).permute(1, 2, 0)


@pytest.mark.parametrize("most", [2, WINDOW])
def test_so_do_other_memory_formats_and_sparse_gradients(most, device, monkeypatch):
    most_in_a_round(monkeypatch, most)
    model = Stack(Convolving, depth=2)
    model.embedding.sparse = True
    assert assert_usual_bits(model).stats()["round_size"] == most


def test_it_matches_plain_pytorch(device):
    twins = Twins(Stack(), gradient_accumulation_steps=WINDOW, offramp={"turns": True})
    for step in range(2):
        window = [batch.to(device) for batch in batches(step)]
        losses = twins.engine.run_window(twins.engine, window)
        for batch, loss in zip(window, losses, strict=True):
            assert_near(loss, expected := twins.plain(batch), "the loss")
            (expected / WINDOW).backward()
        twins.reference.step()
        twins.reference.check(twins.engine)
    assert twins.engine.stats()["round_size"] == WINDOW


@pytest.mark.parametrize("device", ["streamed", STREAMED_ON_CUDA], indirect=True)
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_round_fetches_the_weights_twice_and_sends_one_gradient(reentrant, device):
    engine = start(model := Stack(reentrant=reentrant), window=8)
    in_turns(engine, plain_loss, batches(0, 8))
    before, size_bytes = engine.stats(), sum(p.nbytes for p in model.parameters())
    in_turns(engine, plain_loss, batches(1, 8))
    after = engine.stats()
    assert size_bytes < after["upload_bytes"] - before["upload_bytes"] <= 2 * size_bytes
    assert after["download_bytes"] - before["download_bytes"] == size_bytes // RANKS


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_micro_batches_may_take_different_paths(reentrant, device):
    skips = [(1, 4), (), (0, 1, 2, 3), (2,), (0, 1, 2, 3, 4), (3,)]

    def loss_of(engine, batch):
        return engine(batch[0].to(engine.device), batch[1])

    def windows(step):
        return list(zip(batches(step, 6), skips[::-1] if step else skips, strict=True))

    model = Stack(reentrant=reentrant)
    engine = assert_usual_bits(model, loss_of, windows, window=6, dtype=torch.bfloat16)
    assert engine.stats()["round_size"] == 6


class Towers(nn.Module):
    """Only some batches have a picture, and each has one of two heads."""

    def __init__(self):
        super().__init__()
        self.text, self.scale = Stack(), nn.Parameter(torch.ones(16))
        self.vision = nn.ModuleList(Layer() for _ in range(3))
        self.heads = nn.ModuleDict({"even": nn.Linear(16, 2), "odd": nn.Bilinear(16, 16, 3)})

    def forward(self, tokens):
        hidden = self.text.embedding(tokens) * self.scale
        for layer in [*(self.vision if tokens.size(1) % 3 else ()), *self.text.layers]:
            hidden = layer(hidden)
        odd = len(tokens) % 2
        return (self.heads.odd(hidden, hidden) if odd else self.heads.even(hidden)).square().mean()


def test_weights_outside_the_blocks_add_up_in_the_usual_order(device):
    engine = assert_usual_bits(
        Towers(), windows=lambda step: batches(step, 7, 5 + step), window=7, dtype=torch.bfloat16
    )
    assert engine.stats()["round_size"] == 7


def test_a_layer_may_be_used_twice_and_a_teacher_pass_may_come_first(device):
    def loss_of(engine, batch):
        with torch.no_grad():
            target = plain_loss(engine, batch)
        return (plain_loss(engine, batch) - target / 2).square()

    (model := Stack()).layers.append(model.layers[1])
    assert assert_usual_bits(model, loss_of, dtype=torch.bfloat16).stats()["round_size"] == WINDOW


def test_zero_grad_in_a_micro_batch_keeps_the_window(device):
    def loss_of(engine, batch):
        (engine if len(batch) == 1 else engine.module).zero_grad()
        return plain_loss(engine, batch)

    assert assert_usual_bits(Stack(), loss_of).stats()["round_size"] == WINDOW


def test_an_overflow_in_one_micro_batch_skips_the_step_and_lowers_the_scale(device):
    def loss_of(engine, batch):
        return plain_loss(engine, batch) * (1e9 if batch.size(1) == 7 else 1)

    fp16 = {"enabled": True, "initial_scale_power": 8, "hysteresis": 1}
    engine = assert_usual_bits(
        Stack(), loss_of, lambda step: batches(step, length=5 + 3 * step), fp16=fp16
    )
    assert (engine.skipped_steps, engine.optimizer.loss_scale) == (1, 128)


@pytest.mark.parametrize("turns", [True, False])
def test_a_short_window_ends_in_a_step_and_the_next_starts_afresh(turns, device):
    usual, engine = start(copy.deepcopy(model := Stack()), False), start(model, turns)
    for at, batch in enumerate(batches(0, 3)):
        usual.set_gradient_accumulation_boundary(at == 2)
        usual_window(usual, plain_loss, [batch])
    for at, batch in enumerate(batches(1)):
        usual.set_gradient_accumulation_boundary(at == WINDOW - 1)
        usual_window(usual, plain_loss, [batch])
    in_turns(engine, plain_loss, iter(batches(0, 3)))
    usual_window(engine, plain_loss, batches(1)[:1])
    in_turns(engine, plain_loss, batches(1)[1:])
    assert (engine.global_steps, engine.micro_steps) == (2, 3 + WINDOW)
    assert_same_bits(state_of(engine), state_of(usual))


@pytest.mark.parametrize(("window", "got"), [([], "none"), (iter(int, 1), "more")])
def test_a_list_that_is_no_window_is_refused(window, got):
    with pytest.raises(ValueError, match=f"needs 1 to {WINDOW} batches.*but got {got}"):
        start(Stack()).run_window(print, window)


def test_a_micro_batch_sees_its_place_in_the_window():
    def loss_of(engine, batch):
        weight = engine.micro_steps + engine.is_gradient_accumulation_boundary()
        return plain_loss(engine, batch) * weight

    assert assert_usual_bits(Stack(), loss_of).stats()["round_size"] == WINDOW


def test_a_micro_batch_cannot_step():
    engine = start(Stack())
    with pytest.raises(RuntimeError, match="cannot be called by a micro-batch"):
        engine.run_window(lambda _: engine.step(), batches(0))


def test_micro_batches_inherit_the_caller_s_settings(device):
    variable, seen, packed = ContextVar("variable"), [], []

    def loss_of(engine, batch):
        seen.append((variable.get(), torch.is_autocast_enabled(device), torch.ones(1).device.type))
        return plain_loss(engine, batch)

    def pack(tensor):
        packed.append(threading.get_ident())
        return tensor.detach()

    variable.set(7)
    with torch.autocast(device), torch.autograd.graph.saved_tensors_hooks(pack, lambda one: one):
        engine = start(Stack())
        in_turns(engine, loss_of, batches(0))
    assert seen == [(7, True, device)] * WINDOW
    assert len(set(packed)) == WINDOW


def test_micro_batches_inherit_the_caller_s_modes():
    class Doubling(TorchFunctionMode):
        def __torch_function__(self, function, _, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return result * 2 if function is nn.functional.cross_entropy else result

    def run(turns, order):
        engine = start(copy.deepcopy(model), turns)
        with Doubling(), FlopCounterMode(display=False) as counter:
            losses = order(engine, plain_loss, batches(0))
        return engine.stats()["round_size"], losses, counter.get_total_flops()

    model = Stack()
    (size, *found), (_, *expected) = run(True, in_turns), run(False, usual_window)
    assert size == WINDOW
    assert_same_bits(found, expected)
    assert found[0][0] == 2 * model(batches(0)[0])


@pytest.mark.parametrize("is_after", [False, True])
def test_hooks_on_parameters_edit_the_same_gradients(is_after, device, monkeypatch):
    """That of a tied one gets the sum of its uses."""

    def clamp_sum(parameter):
        parameter.grad.clamp_(-0.01, 0.01)

    def run(turns, order):
        engine = start(copy.deepcopy(model), turns)
        for parameter in engine.module.parameters():
            if is_after:
                parameter.register_post_accumulate_grad_hook(clamp_sum)
            else:
                parameter.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        return outcome(engine, order), engine.stats()["round_size"]

    monkeypatch.setattr("offramp._params.ties._CPU_ROUND_BYTES", 0)
    monkeypatch.setattr("offramp._params.ties._ROUND_SHARE", 1 << 60)
    model = Stack(tied=True, depth=2)
    assert_same_bits(run(True, in_turns), (run(False, usual_window)[0], WINDOW))


def test_a_micro_batch_may_run_a_backward_of_its_own(device):
    def loss_of(engine, batch):
        engine.backward(plain_loss(engine, batch.flip(1)))
        return plain_loss(engine, batch)

    model = Stack()
    expected = outcome(start(copy.deepcopy(model), False), usual_window, loss_of, steps=1)
    found = outcome(engine := start(model), in_turns, loss_of, steps=1)
    assert engine.stats()["round_size"] == WINDOW
    for name in filter(lambda name: "exp_avg" in name, expected):
        assert_near(found[name], expected[name], name)


def test_backward_is_under_autocast_only_where_the_usual_order_s_is(device):
    seen = []

    def loss_of(engine, batch):
        with torch.autocast(device, torch.bfloat16):
            loss = plain_loss(engine, batch)
        loss.register_hook(lambda _: seen.append(torch.is_autocast_enabled(device)))
        return loss

    assert assert_usual_bits(Stack(reentrant=False), loss_of).stats()["round_size"] == WINDOW
    assert seen == [False] * 4 * WINDOW


class Dropping(Layer):
    def forward(self, hidden):
        if torch.rand((), device="cpu") < 0.2:
            return hidden * 1
        return nn.functional.dropout(super().forward(hidden), 0.3)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_dropout_repeats_whatever_the_round_s_size(reentrant, device, monkeypatch):
    found = []
    for most, kind in ((WINDOW, reentrant), (1, reentrant), (2, None)):
        most_in_a_round(monkeypatch, most)
        torch.manual_seed(0)
        engine = start(Stack(Dropping, kind))
        found.append(outcome(engine, in_turns, windows=lambda _: batches(0)[:1] * WINDOW))
        assert engine.stats()["round_size"] == most
    assert_same_bits(found[1], found[0])
    assert_same_bits(found[2], found[0])
    assert len({float(loss) for step in "01" for loss in found[0][f"losses {step}"]}) == 2 * WINDOW


def test_a_model_that_draws_nothing_leaves_the_generator_alone():
    engine, window = start(Stack()), batches(0)
    before = torch.get_rng_state()
    in_turns(engine, plain_loss, window)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_run_with_dropout_resumes_bit_for_bit(device, folder):
    engine = start(Stack(Dropping, tied=True))
    in_turns(engine, plain_loss, batches(0))
    engine.save_checkpoint(folder)
    torch.manual_seed(5)
    in_turns(engine, plain_loss, batches(1))
    (resumed := start(Stack(Dropping, tied=True))).load_checkpoint(folder)
    torch.manual_seed(5)
    in_turns(resumed, plain_loss, batches(1))
    assert_same_bits(state_of(resumed), state_of(engine))


@pytest.mark.parametrize("device", ["cpu", "streamed", STREAMED_ON_CUDA], indirect=True)
def test_a_large_tied_embedding_has_the_same_bits_for_every_size_of_round(device, monkeypatch):
    monkeypatch.setattr("offramp._params.ties._CPU_ROUND_BYTES", 0)
    monkeypatch.setattr("offramp._params.ties._ROUND_SHARE", 1 << 60)
    model, found = Stack(tied=True), []
    expected = outcome(start(copy.deepcopy(model), False), usual_window, steps=1)
    for most in (1, 2, WINDOW):
        most_in_a_round(monkeypatch, most)
        found.append(outcome(start(copy.deepcopy(model)), in_turns, steps=1))
    assert_same_bits(found[1:], found[:2])
    for name in ("embedding.weight.exp_avg", "embedding.weight.exp_avg_sq"):
        assert not torch.equal(found[0][name], expected[name])
        assert_near(found[0][name], expected[name], name, 1e-6)


@pytest.mark.parametrize(
    ("turns", "section", "size", "line"),
    [
        (True, {}, WINDOW, "take turns at each block, 4 to a round, as offramp.turns asks"),
        (False, STREAMED, 1, "usual order, one after another: offramp.turns is false"),
        ("auto", {}, 1, "usual order, one after another: the weights need not be fetched"),
    ],
)
def test_one_line_says_which_order_runs(turns, section, size, line, caplog):
    engine = start(Stack(), turns, section=section)
    with caplog.at_level(logging.INFO, "offramp"):
        outcome(engine, in_turns)
    (said,) = [text for text in caplog.messages if text.startswith("micro-batches")]
    assert line in said
    assert engine.stats()["round_size"] == size


def test_another_value_of_turns_is_refused():
    with pytest.raises(ValueError, match='turns: expected "auto", true or false'):
        start(Stack(), "sometimes")


@pytest.mark.parametrize("is_forbidden", [False, True])
def test_a_micro_batch_is_bound_to_a_core_only_while_it_wakes(is_forbidden, monkeypatch):
    cores, bind, asked, seen = os.sched_getaffinity(0), os.sched_setaffinity, [], []

    def spy(thread, mask):
        asked.append(frozenset(mask))
        if is_forbidden:
            raise PermissionError
        bind(thread, mask)

    def loss_of(engine, batch):
        loss = plain_loss(engine, batch)
        seen.append(os.sched_getaffinity(0))
        return loss

    monkeypatch.setattr(os, "sched_setaffinity", spy)
    monkeypatch.setattr("offramp._turns.round.current_core", lambda: max(cores))
    in_turns(engine := start(Stack()), loss_of, batches(0))
    assert engine.stats()["round_size"] == WINDOW
    assert set(asked) == {frozenset({max(cores)}), frozenset(cores)}
    assert seen == [cores] * WINDOW
    assert os.sched_getaffinity(0) == cores
