"""What reaches for a weight past PyTorch's operators, or from another stream."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import offramp
import parity
from large_model import MIB, WEIGHT_BYTES, WIDTH, loss_of, start, tower, train, vram_below
from parity import Twins, assert_same_bits, config, mlp

simulated_card = pytest.importorskip("simulated_card")
pytestmark = pytest.mark.usefixtures("small_card")


def downloaded_bytes(rows):
    return sum(row.bytes for row in rows if row.kind == "d2h")


def test_a_kernel_that_reads_by_address_costs_no_download_and_no_write(tmp_path):
    model = tower()
    model.layers[::2].requires_grad_(False)
    first_bytes = [bytes(p.detach()[0, :4].numpy()) for p in model.parameters()]
    seen = []
    for layer in model.layers:
        layer.register_forward_pre_hook(
            lambda layer, _: seen.extend(
                simulated_card.kernel("read", reads=[(layer.weight.data_ptr(), 16)])
            )
        )
    engine = start(model, swap=tmp_path, device_memory="16MiB")
    engine.synchronize()
    written_before = engine.stats()["disk_written_bytes"]
    with vram_below(64), simulated_card.trace() as rows:
        train(engine, 1)
        engine.synchronize()
    assert seen == first_bytes
    assert downloaded_bytes(rows) <= WEIGHT_BYTES / 2 + MIB
    # The trained half: its weights and two moments.
    assert engine.stats()["disk_written_bytes"] - written_before <= 3 * WEIGHT_BYTES / 2 + MIB


def test_resident_weights_come_down_only_if_a_kernel_has_changed_them():
    twins = Twins(mlp(6000).cuda())
    twins.train(1)
    weight = twins.model[2].weight
    address = [layer.weight.data_ptr() for layer in twins.model[::2]][1] + 4 * 6000
    # Two neighbours change places, which no plain sum would show.
    (pair,) = simulated_card.kernel("read", reads=[(address, 8)])
    simulated_card.kernel("write", writes=[(address, pair[4:] + pair[:4])])
    row = twins.plain[2].weight.data[1]
    row[:2] = row[:2].flip(0)
    twins.reference.adopt_writes()
    twins.backward(parity.loss_of, 1)
    with simulated_card.trace() as rows:
        twins.engine.step()
    assert weight.nbytes <= downloaded_bytes(rows) < weight.nbytes + 100
    twins.reference.step()
    twins.reference.check(twins.engine)


@pytest.mark.parametrize("when", ["at once", "after all addresses"])
def test_a_kernel_that_writes_by_address_is_trained_on(when):
    engine = start(device_memory="4MiB")
    weights = list(engine.parameters())[:17]
    # A table of addresses may be built with other allocations in between.
    addresses = (p.data_ptr() + 0 * len(torch.empty(9, device="cuda")) for p in weights)
    three = torch.tensor(3.0).numpy().tobytes()
    with torch.inference_mode(when != "at once"):
        for at, address in enumerate(addresses if when == "at once" else list(addresses)):
            simulated_card.kernel("write", writes=[(address + 4 * at, three)])
    assert weights[-1][0, len(weights) - 1] == 3
    engine.optimizer.param_groups[0]["lr"] = 0
    train(engine, 1)
    for at, (ours, plain) in enumerate(zip(weights, tower().parameters(), strict=False)):
        plain.data[0, at] = 3
        assert_same_bits(offramp.utils.safe_get_full_fp32_param(ours).cpu(), plain.data)


@pytest.mark.parametrize("bound", ["8MiB", "64MiB"])
def test_a_weight_outlives_its_kernel_on_a_second_stream(bound):
    engine, side = start(device_memory=bound), torch.cuda.Stream()
    batch = torch.ones(1, WIDTH, device="cuda")
    with torch.no_grad():
        expected = [layer(batch).cpu() for layer in engine.module.layers]
        loss_of(engine, 0)
        simulated_card.compute(launch_us=3000)
        try:
            results = []
            for at, layer in enumerate(engine.module.layers):
                with torch.cuda.stream(side if at % 3 == 0 else None):
                    results.append(layer(batch))
            torch.cuda.synchronize()
        finally:
            simulated_card.compute()
    assert_same_bits([result.cpu() for result in results], expected)
    assert simulated_card.faults() == []


def test_a_write_on_a_second_stream_is_waited_for():
    for settings in (config(), config(offramp={"device_memory": 1})):
        model, side = (
            offramp.initialize(model=mlp(), config=settings)[0].module,
            torch.cuda.Stream(),
        )
        with torch.cuda.stream(side):
            model[0].bias.data.fill_(1)
        model[2].bias.data.fill_(2)  # This hands the first write to the engine.
        torch.cuda.synchronize()
        assert offramp.utils.safe_get_full_fp32_param(model[0].bias).tolist() == [1] * 13
    assert simulated_card.faults() == []


def test_record_stream_is_no_write():
    engine = start(tower(2), device_memory=1)
    with simulated_card.trace() as rows:
        for p in engine.parameters():
            p.record_stream(torch.cuda.Stream())
        engine.module.layers.state_dict()
    assert downloaded_bytes(rows) == 0


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("section", [{}, {"device_memory": 1}], ids=["resident", "streamed"])
def test_cudnn_finds_that_the_weights_of_an_rnn_are_not_in_one_buffer(kind, section):
    model = offramp.initialize(model=kind(3, 4), config=config(offramp=section))[0].module
    # As its C++ does, which no Python override sees. Too short a buffer makes it copy the weights.
    storage = torch.Tensor.untyped_storage(model.weight_ih_l0)
    assert len(torch.empty(0, device="cuda").set_(storage)) == model.weight_ih_l0.numel()
    with torch.inference_mode():
        assert model(torch.ones(2, 3, device="cuda"))[0].shape == (2, 4)


def test_an_address_may_be_asked_for_inside_a_selective_checkpoint():
    keeping = partial(create_selective_checkpoint_contexts, [torch.ops.aten.sum.dim_IntList])

    def loss(model, seed):
        def run():
            model[0].weight.data_ptr()
            return parity.loss_of(model, seed)[None].sum(0).square()

        return checkpoint(run, use_reentrant=False, context_fn=keeping)

    Twins(mlp(6000).cuda()).train(2, loss)


def test_state_that_only_a_module_knows_of_moves_with_the_model():
    torchmetrics = pytest.importorskip("torchmetrics")
    model = mlp()
    model[0].metric = torchmetrics.MeanSquaredError()
    engine, *_ = offramp.initialize(model=model, config=config(offramp={"device_memory": 1}))
    model[0].metric.update(torch.ones(2, device="cuda"), torch.zeros(2, device="cuda"))
    assert model[0].metric.sum_squared_error.is_cuda
    engine.destroy()
    assert (model[0].metric.compute().device.type, model[0].metric.compute()) == ("cpu", 1)


@pytest.mark.parametrize("section", [{}, {"device_memory": 1}], ids=["resident", "streamed"])
def test_nothing_of_the_engine_s_goes_into_a_cuda_graph(section, monkeypatch):
    twins = Twins(mlp().cuda(), offramp=section)
    weight, alone = twins.model[0].weight, nn.Parameter(torch.ones(2, device="cuda"))
    alone.grad = torch.ones_like(alone)
    twins.backward(parity.loss_of, 0)
    captured = [
        lambda: parity.loss_of(twins.model, 1),
        weight.data_ptr,
        weight.data.zero_,
        weight.grad.norm,
        twins.engine.step,
        offramp.optim.AdamW([alone]).step,
    ]
    with monkeypatch.context() as driver:
        driver.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        for call in captured:
            with pytest.raises(RuntimeError, match="a CUDA graph cannot capture"):
                call()
    twins.step()
