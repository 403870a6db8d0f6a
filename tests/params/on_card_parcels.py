"""What small gradients cost on the bus, and the streams that they come from."""

import copy

import pytest
import torch
from torch import nn

import offramp
from offramp._base.torch_internals import raw_stream
from parity import assert_near, config

simulated_card = pytest.importorskip("simulated_card")
pytestmark = pytest.mark.usefixtures("small_card")


def engine_and_twin():
    model = nn.Sequential(*(nn.Linear(8 + at, 9 + at) for at in range(20)))
    twin = copy.deepcopy(model).cuda()
    return offramp.initialize(model=model, config=config())[0], twin


def assert_same_gradients(engine, twin):
    for name, p in twin.named_parameters():
        assert_near(engine.module.get_parameter(name).grad, p.grad, name)


def test_small_gradients_come_down_in_one_copy():
    (engine, twin), batch = engine_and_twin(), torch.randn(4, 8, device="cuda")
    loss = engine(batch).sum()
    with simulated_card.trace() as rows:
        engine.backward(loss)
    sizes = [row.bytes for row in rows if row.kind == "d2h"]
    assert sizes == [sum(p.nbytes for p in twin.parameters())]
    twin(batch).sum().backward()
    assert_same_gradients(engine, twin)


def test_gradients_of_several_streams_do_not_race():
    (engine, twin), batch = engine_and_twin(), torch.randn(4, 8, device="cuda")
    hidden, stream = batch, torch.cuda.current_stream()
    for layer in engine.module:
        stream, earlier = torch.cuda.Stream(), stream
        stream.wait_stream(earlier)
        hidden.record_stream(stream)
        with torch.cuda.stream(stream):
            hidden = layer(hidden)
    torch.cuda.current_stream().wait_stream(stream)
    engine.backward(hidden.sum())
    twin(batch).sum().backward()
    assert_same_gradients(engine, twin)


def test_without_room_for_a_parcel_they_leave_one_by_one(monkeypatch):
    def refuse(_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("offramp._params.outbox.Outbox._pack", refuse)
    (engine, twin), batch = engine_and_twin(), torch.randn(4, 8, device="cuda")
    engine.backward(engine(batch).sum())
    twin(batch).sum().backward()
    assert_same_gradients(engine, twin)


def test_the_raw_stream_is_the_current_one():
    """On this thread, since coverage does not see autograd's."""
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert raw_stream(stream.device) == stream.cuda_stream != 0
