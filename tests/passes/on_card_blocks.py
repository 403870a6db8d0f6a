"""Blocks on a card that is smaller than the model: their slots, their writes and their waits."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import offramp
from large_model import (
    DEPTH,
    LAYER_BYTES,
    MIB,
    WEIGHT_BYTES,
    WIDTH,
    loss_of,
    start,
    streaming,
    tower,
    train,
    vram_below,
)
from offramp.utils import safe_get_full_fp32_param, safe_get_full_grad
from parity import assert_near, assert_same_bits
from test_blocks import Adapted

simulated_card = pytest.importorskip("simulated_card")
pytestmark = pytest.mark.usefixtures("small_card")


def uploaded_bytes(engine, work):
    before = engine.stats()["upload_bytes"]
    work()
    engine.synchronize()
    return engine.stats()["upload_bytes"] - before


def with_large_logits(model):
    """Each row of its batch then takes 2 MiB at the end of the forward, as under a large head."""

    def ballast(_, __, hidden):
        torch.empty(len(hidden), 2 * MIB, dtype=torch.uint8, device=hidden.device)

    model.register_forward_hook(ballast)
    return model


@pytest.mark.parametrize("spills", [False, True], ids=["linux", "wsl"])
def test_growing_batches_fit_and_leave_the_driver_room_and_generation_gets_the_card(spills):
    engine, free = start(with_large_logits(tower().requires_grad_(False))), []
    engine.module.layers[-1].register_forward_hook(
        lambda *_: free.append(torch.cuda.mem_get_info()[0])
    )
    simulated_card.spill(spills)
    try:
        for rows in (1, 1, 1, 6, 6, 6, 13, 13, 13, 25, 25, 25):
            loss_of(engine, 0, rows)
            assert rows > 1 or len(free) < 3 or engine.stats()["cache_peak_bytes"] > 48 * MIB
        with torch.no_grad():
            uploads = [uploaded_bytes(engine, lambda: loss_of(engine, 0, 1)) for _ in range(6)]
        loss_of(engine, 0, 25)
        assert simulated_card.spilled_bytes() == 0
    finally:
        simulated_card.spill(False)
    assert min(free) >= 4 * MIB
    assert uploads[-1] <= WEIGHT_BYTES - 32 * MIB


@pytest.mark.parametrize("change", ["growth", "another engine"])
def test_the_cache_is_as_large_afterwards(change):
    model = tower()
    model.layers[1:].requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters())
    settings = streaming() | {"optimizer": None}
    engine = offramp.initialize(model=model, optimizer=optimizer, config=settings)[0]
    train(engine, 3)
    before = uploaded_bytes(engine, lambda: train(engine, 1))
    assert before < 1.5 * WEIGHT_BYTES
    if change == "growth":
        model.layers[1].requires_grad_(True)
    else:
        other = offramp.initialize(model=nn.Linear(3, 3), config=streaming())[0]
        other(torch.ones(3, device="cuda"))
    train(engine, 2)
    assert uploaded_bytes(engine, lambda: train(engine, 1)) <= before + 2 * LAYER_BYTES


@pytest.mark.parametrize("bound", ["4MiB", "12MiB", "64MiB"])
def test_a_kernel_s_write_inside_a_block_is_not_filled_over(bound):
    model, three = tower(8), torch.tensor(3.0).numpy().tobytes()

    def write(layer, _):
        simulated_card.kernel("write", writes=[(layer.weight.data_ptr() + 4 * len(losses), three)])

    for layer in model.layers[::3]:
        layer.register_forward_pre_hook(write)
    engine, plain, losses = start(model, device_memory=bound), tower(8), []
    engine.optimizer.param_groups[0]["lr"] = 0
    for at in range(3):
        for layer in plain.layers[::3]:
            layer.weight.data[0, at] = 3
        losses.append(loss_of(engine, at))
        engine.backward(losses[-1])
        plain.zero_grad()
        loss_of(plain, at).backward()
        assert_near(
            safe_get_full_grad(model.layers[1].weight), plain.layers[1].weight.grad, "", 1e-4
        )
        engine.step()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_same_bits(safe_get_full_fp32_param(ours).cpu(), theirs.detach())


def test_kernels_that_take_addresses_do_not_stop_the_host(monkeypatch):
    model = tower()
    for layer in model.layers:
        layer.register_forward_pre_hook(lambda layer, _: layer.weight.data_ptr() and None)
    engine, waits = start(model, device_memory="16MiB"), []
    train(engine, 2)
    monkeypatch.setattr(torch, "equal", lambda *_: waits.append("equal"))
    monkeypatch.setattr(torch.cuda.Stream, "synchronize", lambda _: waits.append("stream"))
    synchronize = torch.cuda.Event.synchronize

    def wait_for_event(event):
        waits.extend(["event"] * (not event.query()))
        synchronize(event)

    monkeypatch.setattr(torch.cuda.Event, "synchronize", wait_for_event)
    simulated_card.compute(launch_us=200)
    try:
        with simulated_card.trace() as rows:
            engine.backward(loss_of(engine, 0))
    finally:
        simulated_card.compute()
    assert waits == []
    assert sum(row.bytes for row in rows if row.kind == "d2h") < WEIGHT_BYTES + 4 * DEPTH


def test_addresses_of_more_weights_than_fit_raise_and_nothing_is_lost():
    engine, three = start(device_memory="8MiB"), torch.tensor(3.0).numpy().tobytes()
    table = []
    with pytest.raises(RuntimeError, match="no more fit"):
        table.extend(p.data_ptr() for p in engine.parameters())
    assert len(set(table)) == len(table) > 16
    simulated_card.kernel("write", writes=[(address, three) for address in table])
    loss_of(engine, 0)
    assert torch.cuda.memory_allocated() < 16 * MIB
    assert [bool(p[0, 0] == 3) for p in engine.parameters()] == [
        at < len(table) for at in range(DEPTH)
    ]


def test_weights_that_are_kept_on_the_context_do_not_pile_up():
    model = nn.Sequential(*(Adapted(WIDTH) for _ in range(DEPTH)))
    plain, batch = copy.deepcopy(model), torch.randn(2, WIDTH)
    engine = start(model, device_memory="16MiB")
    with vram_below(28):
        for _ in range(2):
            engine.backward(engine(batch.cuda()).sum())
            plain(batch).sum().backward()
    for ours, theirs in zip(model, plain, strict=True):
        assert_near(safe_get_full_grad(ours.gain), theirs.gain.grad, "the gradient", 1e-4)


def test_a_stream_that_a_block_starts_may_outlast_it():
    side = torch.cuda.Stream()

    class Forking(nn.Linear):
        def forward(self, batch):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                return super().forward(batch)

    layers = nn.ModuleList(Forking(WIDTH, WIDTH) for _ in range(6))
    batch = torch.ones(1, WIDTH)
    expected = [nn.Linear.forward(layer, batch) for layer in layers]
    _engine, batch = start(layers, device_memory="5MiB"), batch.cuda()
    with torch.no_grad():
        results = [layer(batch) for layer in layers]
    torch.cuda.synchronize()
    assert_same_bits([result.cpu() for result in results], expected)


def test_a_slot_that_was_not_filled_over_a_write_never_passes_for_the_next_block():
    class Decaying(nn.Module):
        def __init__(self):
            super().__init__()
            self.base = nn.Linear(256, 256, bias=False).requires_grad_(False)
            self.adapter = nn.Parameter(torch.randn(2, 256) / 10)

        def forward(self, hidden):
            self.adapter.data.mul_(0.99)
            return hidden + self.base(hidden).tanh() + hidden @ self.adapter.t() @ self.adapter

    layers, skips = nn.ModuleList(Decaying() for _ in range(8)), random.Random(0)
    bases = [layer.base.weight.detach().clone() for layer in layers]
    settings = streaming(device_memory="800KiB") | {"gradient_accumulation_steps": 2}
    engine = offramp.initialize(model=layers, config=settings)[0]
    for _ in range(12):
        hidden = torch.randn(2, 256, device="cuda", requires_grad=True)
        for layer in [layers[0], *(one for one in layers[1:] if skips.random() >= 0.3)]:
            hidden = checkpoint(layer, hidden, use_reentrant=True)
        engine.backward(hidden.square().mean())
        engine.step()
    assert_same_bits([layer.base.weight.detach().cpu() for layer in layers], bases)


def test_casts_of_a_block_that_enters_autocast_itself_do_not_pile_up():
    class Casting(nn.Linear):
        def forward(self, batch):
            with torch.autocast("cuda", torch.bfloat16):
                return super().forward(batch).float()

    engine = start(nn.Sequential(*(Casting(WIDTH, WIDTH) for _ in range(24))), device_memory="9MiB")
    with vram_below(20):
        loss_of(engine, 0)
