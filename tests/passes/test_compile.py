"""`torch.compile` over managed weights, beside the same engine in eager mode."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import offramp
from marks import ON_CUDA
from parity import Twins, assert_near, assert_same_bits, config, loss_of, state_of
from tiers import Tower

DEVICES = ["cpu", "streamed", pytest.param("cuda-streamed", marks=ON_CUDA)]


@pytest.fixture(autouse=True)
def _no_earlier_graphs():
    torch.compiler.reset()


class Counting:
    def __init__(self):
        self.graphs, self.runs = [], []

    def __call__(self, graph, _):
        self.graphs.append(code := graph.code)

        def run(*inputs):
            self.runs.append(code)
            return graph(*inputs)

        return run

    def of_blocks(self):
        return [code for code in self.graphs if "silu" in code or "dot_product_attention" in code]


def llama(checkpointing=None):
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "vocab_size": 50}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**shape, num_hidden_layers=3, use_cache=False)
    )
    if checkpointing is not None:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
    return model.train()


def start(model):
    return offramp.initialize(model=model, config=config())[0]


def step(engine, called, seed):
    batch = torch.randint(50, (2, 6), generator=torch.Generator().manual_seed(seed), device="cpu")
    batch = batch.to(engine.device)
    engine.backward(called(input_ids=batch, labels=batch).loss)
    engine.step()


def by_the_engine(model, backend):
    (engine := start(model)).compile(backend, {"fullgraph": True})
    return engine, engine


def of_the_model(model, backend):
    return start(model), torch.compile(model, backend=backend)


def of_the_engine(model, backend):
    return (engine := start(model)), torch.compile(engine, backend=backend)


def before_initialize(model, backend):
    return (engine := start(torch.compile(model, backend=backend))), engine


def block_by_block(model, backend):
    engine = start(model)
    for block in model.model.layers:
        block.compile(backend=backend)
    return engine, engine


@pytest.mark.parametrize("device", DEVICES, indirect=True)
@pytest.mark.parametrize(
    ("way", "checkpointing"),
    [
        (by_the_engine, None),
        (by_the_engine, "plain"),
        (by_the_engine, "reentrant"),
        (of_the_model, None),
        (of_the_model, "plain"),
        (of_the_engine, None),
        (before_initialize, None),
        (block_by_block, "plain"),
    ],
)
def test_a_llama_block_is_one_graph_and_gives_eager_mode_s_bits(way, checkpointing, device):
    eager, backend = start(llama(checkpointing)), Counting()
    engine, called = way(llama(checkpointing), backend)
    for seed in range(4):
        graphs = len(backend.graphs)
        step(eager, eager, seed)
        step(engine, called, seed)
        assert seed < 2 or len(backend.graphs) == graphs
    assert_same_bits(list(state_of(engine).values()), list(state_of(eager).values()))
    # A reentrant checkpoint's first run has no gradients, which is another graph. So is any
    # recomputation under the fixture's default device, which autograd's thread lacks.
    runs_otherwise = checkpointing == "reentrant" or (checkpointing and device == "cuda")
    assert len(backend.of_blocks()) == 1 + bool(runs_otherwise)
    assert all(code.count("linear(") == 7 for code in backend.of_blocks())
    runs = sum(code in backend.of_blocks() for code in backend.runs)
    assert runs == 4 * 3 * (1 if checkpointing is None else 2)


@pytest.mark.parametrize("device", ["streamed"], indirect=True)
def test_the_default_backend_matches_eager_mode(device):
    eager, engine = start(llama("plain")), start(llama("plain"))
    engine.compile()
    assert engine.is_compiled
    for seed in range(2):
        step(eager, eager, seed)
        step(engine, engine, seed)
        assert engine.get_global_grad_norm() == pytest.approx(eager.get_global_grad_norm(), 2e-5)
    for (name, expected), actual in zip(
        state_of(eager).items(), state_of(engine).values(), strict=True
    ):
        assert_near(actual, expected, name)
    assert torch._dynamo.utils.counters["inductor"]


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("device", ["streamed"], indirect=True)
def test_streamed_weights_leave_between_forward_and_backward(device, backend):
    twins, saved = Twins(Tower(depth=5)), []
    twins.engine.compile(backend)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        twins.engine.backward(loss_of(twins.model, 0))
    weights = [tensor for tensor in saved if tensor.shape == (8, 8)]
    assert len(weights) == 3
    assert all(hasattr(tensor, "offramp_link") for tensor in weights)


def test_a_graph_from_before_a_step_refuses_to_run():
    twins = Twins(Tower())
    twins.engine.compile("aot_eager")
    stale = loss_of(twins.model, 0)
    twins.train(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        twins.engine.backward(stale)


class Gated(nn.Module):
    def __init__(self, outputs=3):
        super().__init__()
        self.up, self.down = nn.Linear(7, 13), nn.Linear(13, outputs)

    def forward(self, batch):
        hidden = self.up(batch)
        return self.down(hidden.sigmoid() * hidden)


def test_a_model_without_blocks_compiles_in_parts_with_the_options():
    twins, backend = Twins(Gated()), Counting()
    twins.engine.compile(backend, {"dynamic": True})
    twins.train(2)
    assert any("linear" in graph and "SymInt" in graph for graph in backend.graphs)
    assert any("sigmoid" in graph for graph in backend.graphs)


def test_the_model_itself_its_copies_and_what_destroy_leaves_are_eager():
    twins, backend = Twins(model := Tower()), Counting()
    loss_of(torch.compile(model, backend=backend), 0)
    assert any("linear" in code for code in backend.runs)
    backend.runs.clear()
    expected = loss_of(twins.plain, 0)
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same_bits(loss_of(each, 0), expected)
    assert not backend.runs
    copied = copy.deepcopy(model)
    copied.layers[1].weight.data.zero_()
    assert loss_of(copied, 0) != expected
    twins.engine.destroy()
    assert not any("forward" in vars(one) or one._forward_hooks for one in model.modules())


@pytest.mark.parametrize("device", ["streamed"], indirect=True)
def test_casts_of_streamed_weights_are_not_kept(device):
    engine, backend = start(Tower()), Counting()
    engine.compile(backend)
    with pytest.warns(UserWarning, match="uncompiled"), torch.autocast("cpu", torch.bfloat16):
        loss_of(engine, 0)
    assert not backend.graphs


class Pairs(nn.Module):
    """Its repeated parts are in lists of their own, and it is called under checkpoints."""

    def __init__(self):
        super().__init__()
        pairs = ([Gated(7), nn.Sequential(nn.Linear(7, 7), nn.Linear(7, 7))] for _ in range(2))
        self.layers = nn.ModuleList(map(nn.ModuleList, pairs))

    def forward(self, hidden):
        for part in (part for pair in self.layers for part in pair):
            hidden = hidden + checkpoint(part, hidden, use_reentrant=False)
        return hidden


def test_parts_in_nested_lists_are_blocks_and_compiled_and_eager_passes_mix():
    twins, backend = Twins(model := Pairs()), Counting()
    torch.compile(model, backend=backend)(torch.ones(1, 7, requires_grad=True))
    assert sorted(code.count("linear(") for code in backend.graphs if "linear(" in code) == [2, 2]
    compiled = torch.compile(model, backend="aot_eager")

    def loss(each, seed):
        first, last = (compiled, compiled) if each is model else (each, each)
        return loss_of(first, seed) + loss_of(each, seed + 9) + loss_of(last, seed + 5)

    twins.train(2, loss)


def test_a_whole_step_may_be_inside_a_compiled_function():
    twins = Twins(Tower())

    @torch.compile(backend="eager")
    def step(batch):
        twins.engine.backward(twins.engine(batch).square().mean())
        twins.engine(batch).sum().backward()
        twins.engine.step()

    step(batch := torch.ones(2, 7))
    (twins.plain(batch).square().mean() + twins.plain(batch).sum()).backward()
    twins.reference.step()
    twins.reference.check(twins.engine)


def test_a_copy_of_the_model_can_be_exported():
    copied, batch = copy.deepcopy(Twins(Tower()).model), torch.ones(2, 7)
    exported = torch.export.export(copied, (batch,), strict=True)
    assert_same_bits(exported.module()(batch), copied(batch))
