"""`offramp.fit_activations`, beside plain PyTorch."""

import copy
import logging
import random
import re
from contextlib import contextmanager
from functools import wraps
from unittest import mock

import numpy
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import both_orders
import offramp
from conftest import SMALL_CARD_MIB, resize_card, simulated_card
from fitting import (
    LENGTH,
    SHAPES,
    STREAMED,
    WORDS,
    batch,
    chunked_classes,
    every_measure,
    language_model,
    start,
    with_adapters,
)
from marks import IS_LONG
from offramp._passes.chunks import Chunks
from offramp._passes.logits import Logits
from offramp.utils import safe_get_full_grad
from parity import RANK, Reference, assert_near, assert_same_bits, config, state_of


@pytest.fixture(autouse=True)
def _on_a_small_card(_seeded_on_cpu, monkeypatch):
    """`small_card` also empties it, which takes longer than most of these tests."""
    if not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    monkeypatch.delenv("DS_ACCELERATOR")
    _, total_bytes = torch.cuda.mem_get_info()
    torch.cuda.empty_cache()
    resize_card(SMALL_CARD_MIB + (torch.cuda.memory_reserved() >> 20))
    yield
    resize_card(total_bytes >> 20)


@pytest.fixture
def chunked():
    with every_measure(), chunked_classes() as kinds:
        yield kinds


@pytest.fixture
def told():
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.extend(re.findall("to fit .*", record.getMessage()))
    logging.getLogger("offramp").addHandler(handler)
    yield lines
    logging.getLogger("offramp").removeHandler(handler)


def own_loss(model, inputs):
    return model(**inputs).loss


def assert_trains_alike(model, loss_of=own_loss, **settings):
    engine, reference = start(model, **settings), Reference(model.cuda())
    for seed in range(2):
        torch.manual_seed(seed)
        engine.backward(loss := loss_of(engine, batch(seed)))
        engine.step()
        torch.manual_seed(seed)
        (expected := loss_of(model, batch(seed))).backward()
        reference.step()
        assert_near(loss, expected, "the loss")
        assert engine.get_global_grad_norm() == pytest.approx(reference.norm, rel=2e-5)
        state = state_of(engine) if seed == 0 else {}
        for name, master in reference.masters.items() if state else ():
            for key, moment in reference.optimizer.state[master].items():
                if key != "step" and not name.endswith("k_proj.bias"):  # That is only noise.
                    assert_near(state[f"{name}.{key}"], moment, f"{name}.{key}")
    return engine


@contextmanager
def calls_of(kind):
    """Gives the module of each. A mock would keep their inputs on the card."""
    modules, forward = [], kind.forward

    @wraps(forward)
    def noting(self, *args, **kwargs):
        modules.append(self)
        return forward(self, *args, **kwargs)

    with mock.patch.object(kind, "forward", noting):
        yield modules


@pytest.mark.parametrize("kind", SHAPES)
def test_every_measure_keeps_pytorch_s_result(kind, chunked):
    model = language_model(kind)
    with mock.patch("offramp._passes.fit._note_whole_logits") as read:
        engine = assert_trains_alike(model)
    assert not read.called
    assert "Linear" in chunked
    assert any(name.endswith("MLP") for name in chunked) == (kind != "qwen3_moe")
    assert any(name.endswith("Norm") for name in chunked) == (kind not in ("phi", "gpt2"))
    assert engine.module.config.to_dict() == model.config.to_dict()
    assert not any(vars(one).get("gradient_checkpointing") for one in engine.module.modules())


#: With layers that share keys and values, and with a recurrent state.
ALWAYS = ["gemma3n_text", "mamba"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) if IS_LONG else ALWAYS)
def test_any_causal_model_keeps_its_gradients(name, monkeypatch):
    def loss_of(model):
        torch.manual_seed(0)  # Some routers always draw.
        ids = batch(length=12, words=60)["input_ids"] + 3
        return model(input_ids=ids, labels=ids).loss

    pytest.importorskip("peft")
    from test_turns_architectures import causal_model

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    try:
        model = causal_model(name, has_adapters=False)
        if model.supports_gradient_checkpointing:
            model.gradient_checkpointing_disable()
        (expected := loss_of(plain := copy.deepcopy(model).cuda())).backward()
    except Exception as cause:
        if name in ALWAYS:
            raise
        pytest.skip(f"Transformers alone cannot train it tiny: {type(cause).__name__}")
    with every_measure():
        engine = start(model)
        engine.backward(loss := loss_of(engine))
    assert_near(loss, expected, "the loss")
    pairs = list(zip(engine.module.parameters(), plain.parameters(), strict=True))
    assert [p.grad is None for p, _ in pairs] == [q.grad is None for _, q in pairs]
    pairs = [(p.grad.flatten(), q.grad.flatten()) for p, q in pairs if q.grad is not None]
    assert_near(*map(torch.cat, zip(*pairs, strict=True)), "the gradients")
    engine.destroy()


@pytest.mark.parametrize("is_streamed", [False, True])
def test_adapters_train_on_a_frozen_base(is_streamed, chunked):
    assert_trains_alike(with_adapters(language_model()), is_streamed=is_streamed)
    assert "LlamaMLP" in chunked


def test_adapters_train_on_four_bits(tmp_path, chunked, monkeypatch):
    def load():
        bits = transformers.BitsAndBytesConfig(load_in_4bit=True)
        loader = transformers.AutoModelForCausalLM
        model = loader.from_pretrained(tmp_path, quantization_config=bits, device_map="cuda")
        torch.manual_seed(0)
        return with_adapters(model).train()

    pytest.importorskip("bitsandbytes")
    import four_bit_kernels

    four_bit_kernels.install()
    # It wants more than a gigabyte.
    monkeypatch.setattr("transformers.modeling_utils.caching_allocator_warmup", lambda *_: None)
    language_model(hidden_size=64).save_pretrained(tmp_path)
    section = {"fit_activations": True, "device_memory": 1}
    settings = config(torch.float32, zero_optimization=STREAMED, offramp=section)
    engine, plain = offramp.initialize(model=load(), config=settings)[0], load()
    engine.backward(own_loss(engine, batch()))
    own_loss(plain, batch()).backward()
    for p, q in zip(engine.module.parameters(), plain.parameters(), strict=True):
        if q.requires_grad:
            assert_near(safe_get_full_grad(p), q.grad, "a gradient")
    assert "LlamaMLP" in chunked


def test_a_compiled_model_keeps_its_result(chunked):
    def loss_of(model, inputs):
        if isinstance(model, transformers.PreTrainedModel):
            return own_loss(model, inputs)
        return own_loss(torch.compile(model.module, backend="eager"), inputs)

    assert_trains_alike(language_model(), loss_of)
    assert "LlamaMLP" not in chunked


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_script_s_own_checkpoints_stay(reentrant, chunked):
    model = language_model()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_trains_alike(model)
    assert "LlamaMLP" in chunked


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2"])
def test_bf16_gradients_are_no_further_from_fp32(kind):
    model, inputs = language_model(kind).bfloat16(), batch(length=256)
    exact = copy.deepcopy(model).float().cuda()
    own_loss(exact, inputs).backward()

    def errors():
        engine = start(model, torch.bfloat16)
        engine.backward(own_loss(engine, inputs))
        pairs = zip(engine.module.parameters(), exact.parameters(), strict=True)
        return torch.stack(
            [(safe_get_full_grad(p).cuda() - q.grad).norm() / q.grad.norm() for p, q in pairs]
        )

    whole = errors()
    with every_measure():
        in_chunks = errors()
    assert (in_chunks / whole).log().mean().exp() <= 1.02


def test_a_sum_over_chunks_is_rounded_once():
    layer = nn.Linear(32, 48).cuda().bfloat16()
    tokens, upstream = (torch.randn(512, n, device="cuda").bfloat16() for n in (32, 48))
    Chunks(layer, tokens, 1024).run(tokens).backward(upstream)
    exact = upstream.double().T @ tokens.double(), upstream.double().sum(0)
    for parameter, gradient in zip(layer.parameters(), exact, strict=True):
        assert (parameter.grad == gradient.bfloat16()).float().mean() > 0.99


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits.view_as(logits)

    @staticmethod
    def backward(ctx, upstream):
        return 2 * upstream


def shifted(logits, labels, **options):
    rows = logits[:, :-1].contiguous().view(-1, WORDS)
    return functional.cross_entropy(rows, labels[:, 1:].flatten(), **options)


def both(model, inputs):
    output = model(**inputs)
    with torch.no_grad():
        best = output.logits.max()
    return output.loss + (output.logits - best).square().mean()


def written(logits, labels):
    halved = logits / 2
    logits[..., 3] = -5
    return shifted(logits, labels) + shifted(halved, labels)


def of_logits(loss_of):
    return lambda model, inputs: loss_of(model(inputs["input_ids"]).logits, inputs["labels"])


IN_CHUNKS = {
    "items": lambda model, inputs: model(**inputs, num_items_in_batch=7).loss,
    "shift_labels": lambda model, inputs: model(**inputs, shift_labels=inputs["labels"]).loss,
    "smoothed": of_logits(lambda *pair: shifted(*pair, label_smoothing=0.2)),
    "each": of_logits(lambda *pair: shifted(*pair, reduction="none").square().mean()),
    "argmax": of_logits(lambda x, y: shifted(x, y) * x[:, 2:].argmax(-1).float().mean() / WORDS),
    "detached": of_logits(lambda x, y: shifted(x, y) * shifted(x.detach(), y)),
}
WHOLE = {
    "both": both,
    "softmax": of_logits(lambda logits, _: -logits.log_softmax(-1)[..., 5].mean()),
    "weights": of_logits(lambda x, y: shifted(x, y, weight=torch.arange(WORDS).float().cuda())),
    "function": of_logits(lambda logits, labels: shifted(Doubled.apply(logits), labels)),
    "written": of_logits(written),
    "checkpoint": of_logits(lambda x, y: checkpoint(shifted, x, y, use_reentrant=False) + x.mean()),
}


@pytest.mark.parametrize("name", IN_CHUNKS | WHOLE)
def test_whatever_reads_the_logits_gets_them(name, chunked):
    with mock.patch("offramp._passes.fit._note_whole_logits") as read:
        assert_trains_alike(language_model(), (IN_CHUNKS | WHOLE)[name])
    assert read.called == (name in WHOLE)


def test_a_weight_that_the_script_computes_passes_its_gradient_on(chunked):
    def loss_of(model, inputs):
        own = getattr(model, "module", model)
        own.lm_head.weight = 2 * own.half_of_head
        return own_loss(model, inputs)

    model = language_model()
    model.half_of_head = model.lm_head.weight
    del model.lm_head.weight
    assert_trains_alike(model, loss_of)


def test_logits_keep_their_values_over_a_step_and_refuse_after_a_write(chunked):
    engine = start(model := language_model())
    output = engine(**batch())
    assert isinstance(output.logits, Logits)
    with pytest.raises(RuntimeError, match="no gradient of their own"):
        output.logits.retain_grad()
    with pytest.raises(RuntimeError, match="no gradient of their own"):
        torch.autograd.grad(output.loss, output.logits, allow_unused=True)
    engine.backward(output.loss)
    engine.step()
    assert_near(output.logits, model.cuda()(**batch()).logits, "the logits")
    output = engine(**batch())
    with torch.no_grad():
        engine.module.lm_head.weight.zero_()
    with pytest.raises(RuntimeError, match="written since the forward"):
        output.logits.sum()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_runs_in_chunks_and_keeps_a_cache_only_for_who_may_use_it(mode, chunked):
    engine = start(model := language_model("gemma2").eval())
    with mode():
        output, expected = engine(**batch()), model.cuda()(**batch())
        assert_near(output.loss, expected.loss, "the loss")
        assert_near(output.logits.cpu(), expected.logits, "the logits")
        with pytest.raises(RuntimeError, match="Pass use_cache=True"):
            engine(batch()["input_ids"], past_key_values=output.past_key_values)
        prompt = {"input_ids": batch()["input_ids"], "max_new_tokens": 3, "do_sample": False}
        assert_same_bits(engine.module.generate(**prompt), model.generate(**prompt))
    assert {"Linear", "Gemma2MLP"} <= chunked


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_recomputing_and_offloading_change_no_bit(dtype, told):
    def outcome(**section):
        engine = start(language_model("gpt2", resid_pdrop=0.2), dtype, section=section)
        torch.manual_seed(0)
        return both_orders.outcome(engine, both_orders.usual_window, own_loss, lambda n: [batch(n)])

    expected = outcome(fit_activations=False)
    assert_same_bits(outcome(), expected)
    assert not told
    with every_measure(chunks_head=False, chunks_layers=False):
        assert_same_bits(outcome(), expected)
    assert told[0].endswith("recomputes the blocks in backward, moves what they save to RAM")


@contextmanager
def scaled_adapters(model):
    layers = [one for one in model.modules() if hasattr(one, "scale_layer")]
    for layer in layers:
        layer.scale_layer(4)
    yield
    for layer in layers:
        layer.unscale_layer(4)


def with_a_context(context):
    def loss_of(model, inputs):
        with context(getattr(model, "module", model)):
            return own_loss(model, inputs)

    return loss_of


def with_other_weights(model, inputs):
    own = getattr(model, "module", model)
    doubled = {name: 2 * p for name, p in own.named_parameters() if "lora_A" in name}
    return torch.func.functional_call(own, doubled, (), inputs).loss


def with_a_later_hook(model, inputs):
    """It is there during backward, but was not in the forward."""
    loss, own = own_loss(model, inputs), getattr(model, "module", model)
    layer = own.base_model.model.model.layers[0].mlp.up_proj
    handle = layer.register_forward_hook(lambda *call: 3 * call[-1])
    weight = own.base_model.model.model.layers[0].self_attn.q_proj.lora_A.default.weight
    weight.register_hook(lambda _: handle.remove())
    return loss


ONLY_IN_FORWARD = {
    "scaling": with_a_context(scaled_adapters),
    "kernel": with_a_context(lambda _: sdpa_kernel(SDPBackend.MATH)),
    "weights": with_other_weights,
    "hook": with_a_later_hook,
}


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("name", ONLY_IN_FORWARD)
def test_what_runs_again_finds_things_as_they_were(name, recomputes):
    with every_measure(recomputes=recomputes):
        assert_trains_alike(with_adapters(language_model()), ONLY_IN_FORWARD[name])


def test_what_cannot_run_again_as_it_did_raises(chunked):
    engine = start(language_model())
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(
            own_loss(engine, batch()), engine.module.lm_head.weight, None, True, True
        )
    mask = torch.ones(2, 1, LENGTH, LENGTH, dtype=torch.bool, device="cuda").tril()
    loss = own_loss(engine, batch() | {"attention_mask": mask})
    mask.fill_(True)
    with pytest.raises(RuntimeError, match="one of its arguments has been modified"):
        engine.backward(loss)
    loss = own_loss(engine, batch())
    with torch.no_grad():
        engine.module.model.layers[1].mlp.up_proj.bias.add_(1)
    with pytest.raises(RuntimeError, match=r"'mlp\.up_proj\.bias', or another"):
        engine.backward(loss)


def test_recomputation_draws_the_same_masks_and_sees_the_same_adapters():
    def loss_of(model, inputs):
        (own := getattr(model, "module", model)).train()
        loss = own_loss(model, inputs)
        own.eval()
        return loss

    with every_measure(chunks_head=False, chunks_layers=False):
        assert_trains_alike(with_adapters(language_model(), lora_dropout=0.3), loss_of)


def test_chunks_draw_the_same_masks_in_backward():
    layer = nn.Sequential(nn.Dropout(0.5))
    tokens = torch.ones(64, 32, device="cuda", requires_grad=True)
    output = Chunks(layer, tokens, 1024).run(tokens)
    state = torch.cuda.get_rng_state()
    output.sum().backward()
    assert_same_bits([tokens.grad, torch.cuda.get_rng_state()], [output, state])
    assert not torch.equal(output[:8], output[8:16])


def test_autocast_holds_in_backward(chunked):
    def loss_of(model, inputs):
        with torch.autocast("cuda", torch.bfloat16):
            return own_loss(model, inputs)

    engine, model = start(model := language_model()), model.cuda()
    engine.backward(loss_of(engine, batch()))
    loss_of(model, batch()).backward()
    for p, q in zip(engine.module.parameters(), model.parameters(), strict=True):
        assert_near(safe_get_full_grad(p), q.grad, "a gradient", torch.finfo(torch.bfloat16).eps)


def test_a_hook_still_sees_all_tokens_once(chunked):
    engine, shapes = start(language_model()), []
    product = engine.module.model.layers[0].mlp.up_proj
    product.register_forward_hook(lambda _, inputs, output: shapes.append(output.shape[:2]))
    engine.backward(own_loss(engine, batch()))
    assert shapes == [batch()["input_ids"].shape]


class Counting(both_orders.Layer):
    calls = 0

    def forward(self, hidden):
        self.calls += 1
        return super().forward(hidden) * self.calls


class Drawing(both_orders.Layer):
    def forward(self, hidden):
        return super().forward(hidden) * random.uniform(0.5, 1)


NOISE = torch.Generator()


class Noisy(both_orders.Layer):
    def forward(self, hidden):
        return super().forward(hidden) * (0.5 + torch.rand((), generator=NOISE) / 2)


@pytest.mark.parametrize("layer", [both_orders.Layer, Counting, Drawing, Noisy])
def test_a_block_of_the_script_s_own_runs_again_only_if_it_is_pure(layer, chunked):
    def loss_of(model, inputs):
        random.seed(0)
        NOISE.manual_seed(0)
        return model(inputs["input_ids"])

    with calls_of(nn.Linear) as modules:
        engine = assert_trains_alike(both_orders.Stack(layer, words=WORDS), loss_of)
    assert modules.count(engine.module.layers[-1].up) == (4 if layer is both_orders.Layer else 2)
    assert chunked == {"Linear"}


class Deeper(both_orders.Layer):
    """As under stochastic depth, only the later ones draw."""

    draw = generator = None

    def forward(self, hidden):
        if self.generator is not None:
            return super().forward(hidden * torch.rand((), generator=self.generator))
        return super().forward(hidden if self.draw is None else hidden * self.draw())


DRAWS = {
    "python": {"draw": lambda: random.random()},
    "numpy": {"draw": lambda: numpy.random.rand()},
    "own": {"generator": torch.Generator()},
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_block_that_draws_where_the_first_did_not_keeps_its_numbers(name, chunked):
    def loss_of(model, inputs):
        random.seed(0)
        numpy.random.seed(0)
        return model(inputs["input_ids"])

    vars((model := both_orders.Stack(Deeper, words=WORDS)).layers[-1]).update(DRAWS[name])
    assert_trains_alike(model, loss_of)


def test_turns_give_the_usual_bits_when_only_some_batches_are_long():
    def outcome(run, turns):
        engine = start(language_model(), section={"turns": turns}, gradient_accumulation_steps=4)
        found = both_orders.outcome(
            engine, run, own_loss, lambda step: [batch(step, n) for n in (9, 40, 12, 50)]
        )
        return found, engine.stats()["round_size"]

    with every_measure(least_length=30):
        usual, _ = outcome(both_orders.usual_window, False)
        in_turns, round_size = outcome(both_orders.in_turns, True)
    assert_same_bits(in_turns, usual)
    assert round_size == 4


@pytest.fixture
def large_model(small_card):
    """Without the key, a card of 96 MiB takes under 1,000 of its tokens."""
    if simulated_card:
        simulated_card.compute(skip_matmuls=True)
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "vocab_size": 4096}
    yield language_model(num_hidden_layers=4, **sizes)
    if simulated_card:
        simulated_card.compute()


def step(engine, length, **inputs):
    engine.backward(own_loss(engine, batch(length=length, sequences=1) | inputs))
    engine.step()


def start_large(model, **section):
    settings = {"stage": 3, "offload_param": {"device": "cpu"}}
    section = {"device_memory": "12MiB"} | section
    return start(model, is_streamed=False, section=section, zero_optimization=settings)


def test_only_a_long_batch_gets_measures_and_a_driver_that_never_fails_spills_nothing(
    large_model, told
):
    engine, calls = start_large(large_model), []
    if simulated_card:
        simulated_card.spill(True)
    try:
        for length in (128, 1024, 2048, 300, 128):
            with calls_of(type(large_model.model.layers[0].self_attn)) as attention:
                step(engine, length)
            calls.append(len(attention))
        assert not (simulated_card and simulated_card.spilled_bytes())
    finally:
        if simulated_card:
            simulated_card.spill(False)
    assert calls == [4, 8, 8, 4, 4]
    assert len(told) == 2
    assert "2,048 tokens" in told[1]
    assert "MLPs and the norms in chunks" in told[1]


@pytest.mark.usefixtures("large_model")
@pytest.mark.parametrize("is_read", [False, True])
def test_the_blocks_leave_room_for_logits_that_may_be_read(is_read):
    """Without recomputation, this batch fits only if its loss runs in chunks."""
    sizes = {"hidden_size": 64, "intermediate_size": 512, "vocab_size": 16384}
    model = language_model(num_hidden_layers=16, **sizes)
    engine, inputs, calls = start_large(model), batch(length=250, sequences=1), []
    smoother = transformers.trainer_pt_utils.LabelSmoother()
    loss_of = of_logits(lambda x, y: smoother((x,), y, shift_labels=True)) if is_read else own_loss
    for _ in range(2):
        with calls_of(type(model.model.layers[0].self_attn)) as attention:
            engine.backward(loss_of(engine, inputs))
        calls.append(len(attention))
    assert calls == [32, 32 if is_read else 16]


@pytest.mark.usefixtures("large_model")
def test_pictures_that_fit_are_left_alone_and_more_of_them_get_measures(told):
    sizes = {"embedding_size": 16, "hidden_sizes": [64, 128, 256, 512], "depths": [2] * 4}
    engine = start_large(transformers.ResNetModel(transformers.ResNetConfig(**sizes)).train())
    for count in (8, 96):
        assert not told
        engine.backward(engine(torch.ones(count, 3, 64, 64, device="cuda")).pooler_output.sum())
    assert "Offramp moves what they save to RAM" in told[0]
    assert "head" not in told[0]


@pytest.mark.parametrize(("attention", "least_length"), [("sdpa", 2000), ("eager", 500)])
def test_the_error_gives_a_length_that_fits(large_model, attention, least_length):
    large_model.set_attn_implementation(attention)
    engine = start_large(large_model)
    with pytest.raises(torch.OutOfMemoryError, match="1 sequence of 12,000 tokens") as caught:
        step(engine, 12_000)
    length = int(re.findall(r"([\d,]+) tokens each would", str(caught.value))[0].replace(",", ""))
    del caught
    engine.zero_grad()
    step(engine, length)
    assert length > least_length


def test_the_error_of_a_plain_backward_names_the_batch_too(large_model):
    engine, taken = start_large(large_model), []
    loss = own_loss(engine, batch(sequences=1))
    loss.register_hook(lambda _: taken.append(torch.empty(1 << 30, device="cuda")))
    with pytest.raises(torch.OutOfMemoryError, match="shorten this batch of 1 sequence of 43"):
        loss.backward()


def test_without_the_key_the_error_names_it(large_model):
    engine = start_large(large_model, fit_activations=False)
    with pytest.raises(torch.OutOfMemoryError, match=r"set offramp\.fit_activations"):
        step(engine, 1024)


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_each_rank_takes_the_measures_of_its_own_batch(kind, is_streamed):
    """The long batch goes from rank to rank."""
    steps = {}

    def loss_of(model, inputs):
        step = steps[model] = steps.get(model, -1) + 1
        length = LENGTH if (step + RANK) % 2 else 9
        return own_loss(model, {name: one[:, :length] for name, one in inputs.items()})

    with every_measure(least_length=30), chunked_classes() as kinds:
        assert_trains_alike(language_model(kind), loss_of, is_streamed=is_streamed)
    assert "Linear" in kinds
