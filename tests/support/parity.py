"""An engine beside plain PyTorch, compared on weights, both moments and the gradient norm."""

import copy
import os
import subprocess
import sys
import textwrap

import torch
import torch.distributed as dist
from torch import nn

import offramp
from offramp.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from paths import FOLDERS

ADAMW = {"lr": 1e-2, "betas": (0.9, 0.99), "eps": 1e-6, "weight_decay": 0.1}
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
MOMENTS = ("exp_avg", "exp_avg_sq")
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
# The `device` fixture adds to this.
OFFRAMP_SECTION = {}


def config(dtype=torch.float32, swap=None, **extra):
    offload = {"device": "nvme", "nvme_path": str(swap)} if swap else {"device": "cpu"}
    return (
        {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": 0.5,
            "optimizer": {"type": "AdamW", "params": dict(ADAMW)},
            "bf16": {"enabled": dtype == torch.bfloat16},
            "fp16": {"enabled": dtype == torch.float16, "loss_scale": 64},
            "zero_optimization": {"stage": 2, "offload_optimizer": offload},
        }
        | extra
        | {"offramp": OFFRAMP_SECTION | extra.get("offramp", {})}
    )


def mlp(width=13):
    return nn.Sequential(nn.Linear(7, width), nn.Tanh(), nn.Linear(width, 3))


def loss_of(model, seed, size=1.0):
    """The same batch for the same seed and rank, whichever twin asks."""
    weight = next(model.parameters())
    batch = torch.randn(
        5, 7, generator=torch.Generator().manual_seed(seed + 1000 * RANK), device="cpu"
    )
    return (model(batch.to(weight.device, weight.dtype)).float() - 1).square().mean() * size


def train(engine, steps, start=0):
    for seed in range(start, start + steps):
        engine.backward(loss_of(engine, seed))
        engine.step()


def assert_near(actual, expected, what, tolerance=2e-5):
    """To `tolerance` of the tensor's largest value, since moments are tiny and sums cancel."""
    actual, expected = actual.detach().float().cpu(), expected.detach().float().cpu()
    scale = float(expected.abs().max()) if expected.numel() else 0.0
    torch.testing.assert_close(
        actual, expected, rtol=0, atol=tolerance * scale, msg=lambda text: f"{what}: {text}"
    )


def state_of(engine, moments=MOMENTS):
    """Everything that a step may change, for bit-for-bit comparison."""
    state = {}
    for name, p in engine.module.named_parameters():
        state[name] = p.detach().clone()
        state[f"{name}.master"] = safe_get_full_fp32_param(p)
        state |= {f"{name}.{key}": safe_get_full_optimizer_state(p, key) for key in moments}
    return state


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_same_state(actual, expected):
    """Of two state dicts. Those of streamed weights are on the CPU, wherever the model runs."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_device=False)


def average_gradients(*models):
    """Data parallelism in plain PyTorch. A gradient that no rank has stays None."""
    for p in (p for model in models for p in model.parameters()) if RANKS > 1 else ():
        everyone = [None] * RANKS
        dist.all_gather_object(everyone, None if p.grad is None else p.grad.detach())
        found = [each.to(p.device).to_dense().double() for each in everyone if each is not None]
        p.grad = (sum(found) / RANKS).to(p.dtype) if found else None


class Reference:
    """Rule 1 in plain PyTorch: AdamW on fp32 masters, after `clip_grad_norm_`."""

    moments = MOMENTS

    def __init__(self, model, clip=0.5, make_optimizer=None):
        self.model, self.clip, self.norm = model, clip, None
        self.masters = {
            name: p.detach().float().clone()
            for name, p in model.named_parameters()
            if p.requires_grad
        }
        make_optimizer = make_optimizer or (
            lambda named: torch.optim.AdamW(named.values(), **ADAMW)
        )
        self.optimizer = make_optimizer(self.masters)

    def pairs(self):
        return [(self.model.get_parameter(name), master) for name, master in self.masters.items()]

    def step(self, loss_scale=1):
        average_gradients(self.model)
        for p, master in self.pairs():
            master.grad = (
                None if p.grad is None else (p.grad.detach().to_dense() + 0).float() / loss_scale
            )
            p.grad = None
        self.norm = float(nn.utils.clip_grad_norm_(self.masters.values(), self.clip or torch.inf))
        self.optimizer.step()
        with torch.no_grad():
            for p, master in self.pairs():
                p.copy_(master)

    def adopt_writes(self):
        """Rule 8: a written weight becomes its own master, and the others keep theirs."""
        for p, master in self.pairs():
            master.copy_(torch.where(p.detach() == self.shown[master], master, p.detach().float()))

    def check(self, engine, tolerance=2e-5):
        assert abs(engine.get_global_grad_norm() - self.norm) <= tolerance * self.norm
        self.shown = {}
        for name, master in self.masters.items():
            p = engine.module.get_parameter(name)
            ours = safe_get_full_fp32_param(p)
            assert_near(ours, master, name, tolerance)
            half_step = torch.finfo(p.dtype).eps / 2
            torch.testing.assert_close(p.detach().float(), ours, rtol=half_step, atol=3e-8)
            for key in self.moments:
                expected = self.optimizer.state.get(master, {}).get(key, torch.zeros_like(master))
                assert_near(
                    safe_get_full_optimizer_state(p, key), expected, f"{name} {key}", tolerance
                )
            # Masters that agree can still round apart. From the same weights both twins compute
            # the same gradients, so the next step is held as tightly as this one.
            self.model.get_parameter(name).data.copy_(p.detach())
            self.shown[master] = p.detach().clone()


class Twins:
    """One model twice. A test does the same to both, then calls `step`."""

    def __init__(self, model, dtype=torch.float32, make_optimizer=None, **settings):
        settings = config(dtype, **settings)
        plain = copy.deepcopy(model)
        for p in plain.parameters():
            p.data = p.data.to(dtype)
        self.reference = Reference(plain, settings["gradient_clipping"], make_optimizer)
        client = make_optimizer(dict(model.named_parameters())) if make_optimizer else None
        self.engine, self.optimizer, _, self.scheduler = offramp.initialize(
            model=model, optimizer=client, config=settings
        )
        self.model, self.plain, self.client = model, plain, client
        self.both = (model, plain)
        self.window = settings.get("gradient_accumulation_steps", 1)

    def backward(self, loss=loss_of, *args, **kwargs):
        self.engine.backward(loss(self.model, *args, **kwargs))
        self.plain_backward(loss(self.plain, *args, **kwargs))

    def plain_backward(self, loss):
        (loss / self.window * self.optimizer.loss_scale).backward()
        average_gradients(self.plain)

    def step(self):
        boundary, loss_scale = (
            self.engine.is_gradient_accumulation_boundary(),
            self.optimizer.loss_scale,
        )
        self.engine.step()
        if boundary:
            self.reference.step(loss_scale)
            self.reference.check(self.engine)

    def train(self, steps, loss=loss_of, start=0):
        for seed in range(start, start + steps):
            self.backward(loss, seed)
            self.step()


def train_unwatched(model, steps, dtype=torch.float32, loss=loss_of, **settings):
    """Trains as a script does, with one comparison at the end. It gives both engines' `stats()`.

    `Reference.check` waits for the update and compacts the journal. Without it PyTorch's weights
    would round apart from ours, so the measure is an engine that it did check: the bits must agree.
    """
    twins, norms = Twins(copy.deepcopy(model), dtype, **settings), []
    for seed in range(steps):
        twins.train(1, loss, seed)
        norms.append(twins.engine.get_global_grad_norm())
    expected, watched_stats = state_of(twins.engine), twins.engine.stats()
    twins.engine.destroy()

    engine, found = offramp.initialize(model=model, config=config(dtype, **settings))[0], []
    for seed in range(steps):
        engine.backward(loss(model, seed))
        engine.step()
        found.append(engine.get_global_grad_norm())
    assert_same_bits(state_of(engine), expected)
    assert found == norms
    return watched_stats, engine.stats()


def run_script(script, *arguments):
    """Runs `script` in a new interpreter that can import test modules, and expects success."""
    prelude = f"import sys; sys.path[:0] = {FOLDERS!r}\n"
    command = [sys.executable, "-c", prelude + textwrap.dedent(script), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=180)
    assert result.returncode == 0, result.stdout + result.stderr
    return result
