"""A state machine that does the same to an engine and to plain PyTorch, whatever Hypothesis draws.

Nothing is compared between two steps unless a rule looks, since a look can mend a stale cache. With
several ranks all draw the same actions, and each has data of its own.

`Script` reads the whole state after each step, which waits for the update and compacts the journal.
`RepeatedScript` then does it all again on an engine that only the script's own actions look at.
"""

import copy
import functools
import itertools
import shutil
import tempfile
import warnings
from collections import defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from hypothesis import stateful
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition
from torch import nn
from torch.utils.checkpoint import checkpoint

import offramp
import offramp._params.weights
import offramp._runtime.takeover
from offramp._runtime.managed import manager_of
from offramp.utils import safe_get_full_fp32_param, safe_get_full_grad
from parity import (
    MOMENTS,
    RANK,
    RANKS,
    assert_near,
    assert_same_bits,
    config,
    loss_of,
    state_of,
)
from plain_rules import DEPTH, NAMES, Plain
from test_habits_gradients import signal_at
from test_habits_weights import SWAPS
from tiers import Tower, settings_for

names, seeds = st.sampled_from(NAMES), st.integers(0, 3)
backwards = st.sampled_from(
    [
        "engine",
        "plain",
        "optimizer",
        "summed",
        "reentrant",
        "recomputed",
        "inside",
        "wrapped",
        "part",
    ]
)


def assign_data(tensor):
    tensor.data = tensor.data * 0.5


def scale_data(tensor):
    tensor.data *= 0.5


EDITS = {
    "scale": lambda tensor: tensor.detach().mul_(0.5),
    "nothing": lambda tensor: tensor.detach().mul_(1),
    "clamp": lambda tensor: tensor.data.clamp_(max=0.125),
    "row": lambda tensor: tensor.data[1].fill_(0.25),
    "foreach": lambda tensor: torch._foreach_mul_([tensor.detach()], 0.25),
    "scale data": scale_data,
}
edits = st.sampled_from(list(EDITS))


class InnerBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, anchor, run):
        with torch.enable_grad():
            run()
        return anchor


def recorded(action):
    @functools.wraps(action)
    def act(script, *args, **kwargs):
        if script.is_acting:  # One action is made of others.
            return action(script, *args, **kwargs)
        script.is_acting = True
        action(script, *args, **kwargs)
        script.is_acting = False
        script.actions.append((action.__name__, args, kwargs))

    return act


def initialize(**strategies):
    return lambda action: stateful.initialize(**strategies)(recorded(action))


def rule(**strategies):
    return lambda action: stateful.rule(**strategies)(recorded(action))


class Script(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        #: `is_acting` stays set after an action that failed.
        self.actions, self.is_acting = [], False
        #: Of each update, the engine's norm and the weights that PyTorch's twin went on from.
        self.norms, self.adopted = [], []
        #: For each signal, whether its handler ran after the step.
        self.were_late = []

    @initialize(
        tier=st.sampled_from(["ram", "nvme", "disk", "mirrored"]),
        dtype=st.sampled_from([torch.bfloat16, torch.float32]),
        cached_weights=st.sampled_from([180, 100, 0, None]),
        window=st.sampled_from([1, 2, 4]),
        starts_frozen=st.booleans(),
    )
    def start(self, tier, dtype, cached_weights, window, starts_frozen):
        self.cleanup = ExitStack()
        self.cleanup.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        folders = [Path(tempfile.mkdtemp()) if RANK == 0 else None]
        if RANKS > 1:
            dist.broadcast_object_list(folders)
        self.folder = folders[0]
        if tier == "mirrored":
            mirrored = offramp._params.weights.MirroredWeights
            self.cleanup.enter_context(
                mock.patch.object(
                    offramp._runtime.takeover, "resident_class", return_value=mirrored
                )
            )
        torch.manual_seed(0)
        self.model = Tower(DEPTH).to(dtype)
        self.model.layers[0].requires_grad_(not starts_frozen)
        self.plain = Plain(copy.deepcopy(self.model), window)
        self.both = (self.model, self.plain.model)
        #: Pairs of tensors that the script holds, by what they were taken from.
        self.kept, self.saved, self.tags = defaultdict(list), None, itertools.count()
        self.keep(NAMES[3], "weight")
        section = {}
        if cached_weights is not None and tier != "mirrored":
            section["device_memory"] = 1 + cached_weights * dtype.itemsize
        settings = settings_for(tier, self.model, self.folder, **section)
        settings = config(dtype, gradient_accumulation_steps=window, **settings)
        self.engine, self.optimizer, _, _ = offramp.initialize(model=self.model, config=settings)
        self.trained = set(NAMES[2 * starts_frozen :])

    def teardown(self):
        if not hasattr(self, "engine"):
            return
        with self.cleanup:
            self.engine.destroy()
        if RANKS > 1:
            dist.barrier()
        if RANK == 0:
            shutil.rmtree(self.folder)

    def pair(self, name):
        return [model.get_parameter(name) for model in self.both]

    def states(self, name):
        """Both entries of the optimizer's state, if there are any."""
        ours = self.optimizer.state.get(self.model.get_parameter(name))
        theirs = self.plain.optimizer.state.get(self.plain.masters[name])
        assert bool(ours) == bool(theirs), name
        return [ours, theirs] if theirs else []

    # Forwards and backwards.

    @rule(times=st.integers(1, 2), mode=st.sampled_from([torch.no_grad, torch.inference_mode]))
    def evaluate(self, times, mode):
        for seed in range(times):
            with mode():
                assert_same_bits(*(loss_of(model, seed) for model in self.both))

    @rule(kind=backwards, seed=seeds)
    def backward(self, kind, seed):
        def loss(model, backward, share):
            if kind in ("reentrant", "recomputed"):
                anchor = torch.ones((), requires_grad=True)
                run = lambda anchor: loss_of(model, seed) * anchor  # noqa: E731
                return checkpoint(run, anchor, use_reentrant=kind == "reentrant")
            if kind == "inside":
                other = loss_of(model, seed + 4)
                with model.layers[1].register_forward_pre_hook(lambda *_: backward(other)):
                    return loss_of(model, seed)
            if kind == "wrapped":
                run = lambda: backward(loss_of(model, seed + 4) / share)  # noqa: E731
                InnerBackward.apply(torch.ones(()), run)
            if kind == "part":
                return model.layers[1 + seed % 3].weight.float().square().sum() * (1 + RANK)
            return loss_of(model, seed)

        ours = loss(self.model, torch.Tensor.backward, 1)
        theirs = loss(self.plain.model, self.plain.backward, self.plain.window)
        self.plain.backward(theirs if kind == "summed" else theirs / self.plain.window)
        if kind in ("plain", "reentrant"):
            ours.backward()
        elif kind == "optimizer":
            self.optimizer.backward(ours)
        else:
            self.engine.backward(ours, scale_wrt_gas=kind != "summed")

    @rule(layer=st.integers(1, DEPTH - 2), poisons=st.booleans())
    def go_wrong_in_backward(self, layer, poisons):
        """An exception half-way, or a gradient that is not finite."""

        def spoil(gradient):
            return gradient * torch.inf if poisons else 1 / 0

        def watch(_module, _inputs, output):
            output.register_hook(spoil)

        backwards = self.engine.backward, lambda loss: self.plain.backward(loss / self.plain.window)
        for model, backward in zip(self.both, backwards, strict=True):
            with model.layers[layer].register_forward_hook(watch), suppress(ZeroDivisionError):
                backward(loss_of(model, 0))
        safe_get_full_grad(self.model.get_parameter(NAMES[-1]))  # It ends the ranks' reduction.

    # Steps.

    @rule()
    def step(self):
        self.engine.step()
        self.compare(self.plain.step())

    @rule(seed=seeds)
    def finish_the_window(self, seed):
        for _ in range(self.plain.window - self.plain.micro_steps % self.plain.window):
            self.engine.backward(loss_of(self.engine, seed))
            self.plain.backward(loss_of(self.plain.model, seed) / self.plain.window)
            self.step()

    @rule(call=st.integers(0, 3000))
    def step_under_a_signal_that_saves(self, call):
        seen, before = [], self.plain.save()

        def handle():
            seen.append(self.engine.micro_steps)
            self.engine.save_checkpoint(self.folder, next(self.tags))

        with signal_at(call, handle):
            self.engine.step()
        self.compare(self.plain.step())
        self.were_late.append(seen == [self.plain.micro_steps])
        self.saved = self.plain.save() if self.were_late[-1] else before

    def compare(self, norm):
        assert self.engine.micro_steps == self.plain.micro_steps
        if norm is None:
            return
        assert self.optimizer.overflow == (not norm.isfinite())
        if self.optimizer.overflow:
            return
        self.norms.append(self.engine.get_global_grad_norm())
        self.check_the_update(norm)

    def check_the_update(self, norm):
        assert_near(torch.tensor(self.norms[-1]), norm, "the norm")
        for name, master in self.plain.current_masters().items():
            ours = self.model.get_parameter(name)
            found = safe_get_full_fp32_param(ours)
            assert_near(ours if found is None else found, master, name)
            torch.testing.assert_close(ours.float(), master, rtol=2**-8, atol=2e-5)
            states = self.states(name)
            for key in ("step", *MOMENTS) if states else ():
                assert_near(states[0][key], states[1][key], f"{name} {key}")
        self.adopted.append({name: self.pair(name)[0].detach().clone() for name in NAMES})
        self.plain.adopt(self.adopted[-1])
        self.look_at_kept_tensors()

    # Weights.

    @rule(name=names, edit=edits)
    def edit_a_weight(self, name, edit):
        for p in self.pair(name):
            EDITS[edit](p)

    @rule(name=names)
    def assign_a_weight(self, name):
        # The entries that are left behind no longer share memory with views of the old `.data`.
        old = self.plain.weight(name).detach()
        left = old.clone()
        for _, entry in self.kept.get("entry", ()):
            if entry.data_ptr() == old.data_ptr():
                entry.data = left
        for p in self.pair(name):
            assign_data(p)

    @rule(name=names)
    def assign_a_weight_that_is_kept(self, name):
        """The engine shares its memory with the tensor from the next update on."""
        self.assign_a_weight(name)
        pair = [p.detach().clone() for p in self.pair(name)]
        for p, values in zip(self.pair(name), pair, strict=True):
            p.data = values
        before = pair[1].clone()
        self.finish_the_window(0)
        if not torch.equal(before, pair[1]):
            self.kept["weight"].append(pair)

    @rule(name=names)
    def write_an_element_on_each_rank(self, name):
        ours, theirs = self.pair(name)
        if manager_of(ours) is None:  # Frozen and not streamed, so each rank's own, as under DDP.
            return
        self.save()  # Each sees the others' writes only as they meet.
        ours.data.view(-1)[RANK] = RANK + 0.5
        theirs.data.view(-1)[:RANKS] = torch.arange(RANKS) + 0.5
        self.save()

    @rule(name=names, other=names)
    def edit_evaluate_and_edit_another(self, name, other):
        self.edit_a_weight(name, "scale")
        self.evaluate(1, torch.no_grad)
        self.edit_a_weight(other, "nothing")
        self.look_at_a_weight(name)

    @rule(name=names)
    def look_at_a_weight(self, name):
        assert_same_bits(*(p.detach().clone() for p in self.pair(name)))

    @rule(swap=st.sampled_from(SWAPS), meanwhile=st.sampled_from(["evaluate", "backward", "save"]))
    def swap_the_weights_and_back(self, swap, meanwhile):
        if "by_data" in swap.__name__:  # Such a swap ends every alias but a restored `.data`.
            self.kept.pop("entry", None)
        if swap.__name__ == "by_data_from_a_state_dict":
            self.kept.pop("weight", None)
        swaps = [swap(model.layers) for model in self.both]
        with torch.no_grad():
            for swapping in swaps:
                next(swapping)
        if meanwhile == "evaluate":
            self.evaluate(1, torch.no_grad)
        else:
            self.backward("engine", 0) if meanwhile == "backward" else self.save()
        with torch.no_grad():
            for swapping in swaps:
                next(swapping, None)

    @rule(is_frozen=st.booleans(), kind=backwards)
    def freeze_or_unfreeze(self, is_frozen, kind):
        for model in self.both:
            model.layers[0].requires_grad_(not is_frozen)
        if not is_frozen and self.trained != set(NAMES):
            self.trained = set(NAMES)
            self.backward(kind, 0)

    # Gradients and state.

    @rule(name=names, edit=st.sampled_from([*EDITS, "assign", "replace", "clear"]))
    def edit_a_gradient(self, name, edit):
        ours, theirs = self.pair(name)
        if edit == "clear":
            self.optimizer._managed.zero_grad([ours], set_to_none=True)
            self.plain.clear(name)
            return
        for p in (ours, theirs) if theirs.grad is not None else ():
            if edit == "replace":
                p.grad = p.grad * 0.5
            else:
                EDITS.get(edit, assign_data)(p.grad)

    @rule(foreach=st.booleans())
    def clip(self, foreach):
        for model in self.both:
            nn.utils.clip_grad_norm_(model.parameters(), 0.25, foreach=foreach)

    @rule(through_the_engine=st.booleans())
    def zero_grad(self, through_the_engine):
        (self.engine if through_the_engine else self.optimizer).zero_grad()
        for name in NAMES:
            self.plain.clear(name)

    @rule(name=names, edit=st.sampled_from([*EDITS, "assign", "recount", "forget"]))
    def edit_the_state(self, name, edit):
        for state in self.states(name):
            if edit == "assign":
                state["exp_avg_sq"] = state["exp_avg_sq"] + 0.5
            elif edit == "recount":
                state["step"] += 3
            elif edit == "forget":
                state.clear()
            else:
                EDITS[edit](state["exp_avg"])

    @rule()
    def replace_the_state(self):
        for optimizer in (self.optimizer, self.plain.optimizer):
            optimizer.state = defaultdict(dict)

    @rule(name=names, edit=edits, what=st.sampled_from(["weight", "gradient", "state", "save"]))
    def act_under_inference_mode(self, name, edit, what):
        with torch.inference_mode():
            if what == "save":
                self.engine.save_checkpoint(self.folder, next(self.tags))
            elif what == "weight":
                self.edit_a_weight(name, edit)
            else:
                (self.edit_a_gradient if what == "gradient" else self.edit_the_state)(name, edit)
        if what == "save":
            self.saved = self.plain.save()

    # Tensors that the script keeps.

    @rule(name=names, kind=st.sampled_from(["weight", "entry", "gradient", "state"]))
    def keep(self, name, kind):
        if kind == "entry" and name not in self.trained:  # It would then follow as a view does.
            return
        if kind == "weight":
            pair = [p.data[1:] for p in self.pair(name)]
        elif kind == "entry":
            pair = [model.state_dict()[name] for model in self.both]
        elif kind == "gradient":
            pair = [p.grad.data for p in self.pair(name)] if self.has_gradient(name) else []
        else:
            pair = [state["exp_avg"] for state in self.states(name)]
        if pair:
            self.kept[kind].append(pair)

    def has_gradient(self, name):
        return self.plain.weight(name).grad is not None

    @precondition(lambda self: any(self.kept.values()))
    @rule(which=st.integers(0, 7), edit=edits)
    def edit_a_kept_tensor(self, which, edit):
        pairs = [pair for pairs in self.kept.values() for pair in pairs]
        for tensor in pairs[which % len(pairs)]:
            EDITS[edit](tensor)

    @rule()
    def look_at_kept_tensors(self):
        for kind, pairs in self.kept.items():
            for ours, theirs in pairs:
                if kind == "state":
                    assert_near(ours, theirs, "a kept moment")
                else:
                    assert_same_bits(ours.clone(), theirs)

    @rule()
    def let_go(self):
        self.kept.clear()

    # Checkpoints.

    @rule()
    def save(self):
        self.engine.save_checkpoint(self.folder, next(self.tags))
        self.saved = self.plain.save()

    @precondition(lambda self: self.saved)
    @rule()
    def load(self):
        self.engine.load_checkpoint(self.folder)
        self.plain.load(self.saved)

    def outcome(self):
        """Everything, for a comparison bit for bit."""
        counts = {name: state[0]["step"] for name in NAMES if (state := self.states(name))}
        return copy.deepcopy((state_of(self.engine), counts, self.norms))


class RepeatedScript(Script):
    """Its actions are done again by `Unwatched`, which must end with the same bits."""

    @rule(windows=st.integers(2, 6))
    def train(self, windows):
        for seed in range(windows):
            self.finish_the_window(seed)

    def teardown(self):
        if self.is_acting or not self.actions:
            return super().teardown()
        try:
            self.train(3)  # So that an update is under way at the comparison.
            expected = self.outcome()
        finally:
            super().teardown()
        again = Unwatched(self)
        try:
            for name, args, kwargs in self.actions:
                getattr(again, name)(*args, **kwargs)
            assert_same_bits(again.outcome(), expected)
        finally:
            again.teardown()


class Unwatched(Script):
    """It reads nothing after a step. PyTorch's twin goes on from the watched run's weights."""

    train = RepeatedScript.train

    def __init__(self, watched):
        super().__init__()
        self.to_adopt, self.is_late = iter(watched.adopted), iter(watched.were_late)

    def check_the_update(self, _norm):
        self.plain.adopt(next(self.to_adopt))

    def step_under_a_signal_that_saves(self, call):
        """The same call might be on the other side of the step this time."""
        for action in (self.step, self.save) if next(self.is_late) else (self.save, self.step):
            action()
