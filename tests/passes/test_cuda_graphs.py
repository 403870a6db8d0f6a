"""Scripts that ask for CUDA graphs, with a mock in Inductor's place. on_gpu_graphs.py has none."""

import weakref

import pytest
import torch
import torch._inductor.compile_fx
import transformers
from torch import nn
from torch._inductor.cudagraph_trees import CUDAGraphTreeManager

from parity import Twins, assert_same_bits, loss_of
from test_compile import llama, start

pytestmark = pytest.mark.parametrize("device", ["cpu", "streamed"], indirect=True)
TOKENS = torch.arange(1, 7)[None]


class Graphs:
    """As CUDA graphs do, it reuses all their outputs' memory once a new iteration has begun."""

    def __init__(self):
        self.with_graphs, self.without = [], []
        self.iteration, self.outputs = None, []

    def compile(self, graph, _, config_patches, **__):
        if not config_patches.get("triton.cudagraphs", torch._inductor.config.triton.cudagraphs):
            self.without.append((graph.code, config_patches))
            return graph.forward
        self.with_graphs.append(graph.code)
        return lambda *inputs: self.replay(graph, inputs)

    def replay(self, graph, inputs):
        if self.iteration != (iteration := CUDAGraphTreeManager.get_curr_generation()):
            for output in filter(torch.is_tensor, (kept() for kept in self.outputs)):
                output.fill_(torch.nan)
            self.iteration, self.outputs = iteration, []
        outputs = graph(*inputs)
        floats = (one for one in outputs if torch.is_tensor(one) and one.is_floating_point())
        self.outputs += map(weakref.ref, floats)
        return outputs

    def assert_blocks_have_none(self):
        assert any("linear(" in code for code, _ in self.without)
        assert not any("linear(" in code for code in self.with_graphs)


@pytest.fixture
def graphs(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(torch._inductor.compile_fx, "compile_fx", (mock := Graphs()).compile)
    yield mock
    torch.compiler.reset()


@pytest.mark.parametrize(
    "asked",
    [
        {"mode": "reduce-overhead"},
        {"mode": "max-autotune"},
        {"options": {"triton.cudagraphs": True}},
    ],
    ids=str,
)
@pytest.mark.parametrize("by_engine", [False, True])
def test_blocks_keep_all_else_that_was_asked_for(by_engine, asked, graphs, device):
    engine = start(llama())
    with torch.no_grad():
        expected = engine(TOKENS).logits
        if by_engine:
            engine.compile(compile_kwargs=asked)
        called = engine if by_engine else torch.compile(engine.module, **asked)
        for _ in range(2):
            assert_same_bits(called(TOKENS).logits, expected)
    graphs.assert_blocks_have_none()
    tunes = {patches.get("max_autotune", False) for _, patches in graphs.without}
    assert tunes == {asked.get("mode") == "max-autotune"}


class Skipping(nn.Module):
    """What its first graph returns is needed after the blocks."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(7, 7), nn.Linear(7, 7))

    def forward(self, batch):
        early = batch.sin()
        return self.layers(early) * early


def test_the_script_s_own_graphs_outlive_the_blocks_between_them(graphs, device):
    twins = Twins(Skipping())
    compiled = torch.compile(twins.model, mode="reduce-overhead")
    with torch.no_grad():
        for seed in range(2):
            assert_same_bits(loss_of(compiled, seed), loss_of(twins.plain, seed))
    assert len(graphs.with_graphs) == 2
    graphs.assert_blocks_have_none()


def test_generate_with_a_static_cache(graphs, device):
    model = start(llama()).module.eval()
    options = {"max_new_tokens": 4, "do_sample": False, "use_cache": True}
    expected = model.generate(TOKENS, **options)
    compiling = transformers.CompileConfig()
    compiling._compile_all_devices = True  # On a GPU it compiles unasked.
    static = {"cache_implementation": "static", "compile_config": compiling}
    assert_same_bits(model.generate(TOKENS, **options, **static), expected)
    graphs.assert_blocks_have_none()
