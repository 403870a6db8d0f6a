"""Follows the calls of one model, with hooks on its entrances.

Libraries also call a model's inner parts, as TRL does to chunk its loss. So a *pass* begins at
whichever entrance is reached first.
"""

import sys
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import nn

from offramp._base import card, hook_internals, out_of_memory
from offramp._base import compiler_internals as dynamo
from offramp._base import torch_internals as internals
from offramp._base.config import Config
from offramp._gate.loans import end_loans
from offramp._params.group import Blocks
from offramp._params.weights import Weights, WeightSet
from offramp._passes.activations import Activations
from offramp._passes.calls import Runner, SiteCall, run_plainly
from offramp._passes.compiled import BlockForward, Compilers
from offramp._passes.fit import Fit
from offramp._passes.outline import outline_of, own_modules
from offramp._passes.saved import offloads, sparing_weights
from offramp._passes.saved_weights import with_parameters
from offramp._passes.sites import Site, close_openings, note_stream
from offramp._patches import pytorch as patches

_REMEMBERED_PASSES = 256
#: Of the blocks of all models. The odd ones are for what follows a list of blocks.
_PLACES = count(step=2)


class _Thread(threading.local):
    def __init__(self) -> None:
        #: How deep in module calls the running pass began, and the id of that entrance.
        self.entrance: tuple[int, int] | None = None
        self.first_operation = 0
        self.hooks = ExitStack()


class Passes:
    """It holds the sites weakly. They refer to the parameters, which keep this alive."""

    def __init__(self, model: nn.Module, weights: WeightSet, config: Config) -> None:
        self._model, self._weights, self.activations = weakref.ref(model), weights, None
        device, self._lacks_config = weights.connection.device, config.is_implied
        self._offloads = config.offloads_activations and device.type == "cuda"
        if self._offloads:
            self.activations = Activations(device, weights.memory, weights.connection)
        self._most_bytes = weights.plan.most_module_bytes or sys.maxsize
        outline = outline_of(model, self._most_bytes)
        self.repeats, self.blocks = outline.repeats, Blocks()
        self._modules = list(map(weakref.ref, outline.modules(model, self._most_bytes)))
        self._compilable = weakref.WeakSet(outline.blocks)
        self._places = weakref.WeakKeyDictionary({one: next(_PLACES) for one in outline.blocks})
        self._parents = weakref.WeakSet(
            module
            for module in model.modules()
            if any(dynamo.uncompiled(child) in self._compilable for child in module.children())
        )
        self._thread, self._compilers = _Thread(), Compilers(len(outline.blocks))
        self._sites, self._gated_kinds = weakref.WeakSet[Site](), set[type]()
        self._calls = weakref.WeakSet[SiteCall | BlockForward]()
        self._weights_by_id: dict[int, Weights] = {}
        self.compiles = False
        #: The operations of the latest passes.
        self._operations = deque[range](maxlen=_REMEMBERED_PASSES)
        self._fit: Fit | None = None
        if config.fit_activations and card.has_caching_allocator(device):
            beside, activations = _living(self._modules), self.activations_of_rounds
            self._fit = Fit(model, outline.blocks, beside, weights, activations)
        self._entrances, hooks = list(map(weakref.ref, outline.entrances)), ExitStack()
        for entrance in outline.entrances:
            enter, leave = _Hook(self, Passes.enter), _Hook(self, Passes.leave)
            register = partial(entrance.register_forward_pre_hook, with_kwargs=bool(self._fit))
            hooks.enter_context(register(enter, prepend=True))
            hooks.enter_context(entrance.register_forward_hook(leave, always_call=True))
        self._remove_hooks = weakref.finalize(self, hooks.close)
        patches.around_saved_tensors(with_parameters)
        patches.let_transforms_suspend()
        patches.let_selective_checkpoints_use_ours()
        if device.type == "cuda":
            patches.before_stream_changes(note_stream)

    def find_sites(self, weights: Iterable[Weights]) -> None:
        """For these weights, which are all that the engine has so far."""
        self._weights_by_id = {id(one.parameter): one for one in weights}
        called = {module: list(module.modules()) for module in _living(self._modules)}
        owners = {one: own_modules(one, self._most_bytes) for one in _living(self._entrances)}
        self.blocks.divide(self._weights_by_id, [*called.values(), *owners.values()])
        self._remove_calls()
        lists = ([dynamo.uncompiled(one) for one in own.children()] for own in self._parents)
        lasts = {last for own in lists for last in [one for one in own if one in self._places][-1:]}
        runners: dict[nn.Module, Runner] = {}
        for module, parts in (called | owners).items():
            self._sites.add(
                site := Site(parts, self._weights_by_id, type(module), self._gated_kinds)
            )
            site.place, site.ends_its_list = self._places.get(module), module in lasts
            site.is_entrance = module in owners
            if module in owners and self._offloads and self.activations is not None:
                site.hooks_of_pass = self.activations.pack, self.activations.unpack
            if self.compiles and module in self._compilable:
                self._calls.add(BlockForward(module, site, self._compilers))
            elif site.has_weights:
                runners[module] = site.run
        if self._fit is not None and (model := self._model()) is not None:
            for module in model.modules():
                run = runners.get(module, run_plainly)
                runners[module] = self._fit.runner_of(module, run, self.compiles)
        for module, run in runners.items():
            if run is not run_plainly:
                self._calls.add(SiteCall(module, run))

    def activations_of_rounds(self) -> Activations | None:
        """None on the CPU, where they stay in RAM anyway."""
        if (
            self.activations is None
            and (connection := self._weights.connection).device.type != "cpu"
        ):
            self.activations = Activations(
                connection.device, self._weights.memory, connection, True
            )
        return self.activations

    def outside_blocks(self) -> set[Weights]:
        """The weights that do not belong to exactly one block."""
        uses = Counter(id(p) for module in self._places for p in module.parameters())
        return {weights for key, weights in self._weights_by_id.items() if uses[key] != 1}

    def compile(self, options: dict[str, Any]) -> None:
        """From now on, blocks run under `torch.compile` with these options."""
        self._compilers.use(options)
        self._take_over_blocks()

    def close_sites(self) -> None:
        """Whatever is running goes on behind the gate."""
        close_openings(among=self._sites)

    def prepare_for_change(self, parameters: Iterable[torch.Tensor]) -> None:
        self.close_sites()
        if self._fit is not None:
            self._fit.prepare_for_change(parameters)

    def close(self) -> None:
        self._remove_hooks()
        self._thread.hooks.close()
        self._remove_calls()

    def explain(self, error: BaseException) -> None:
        weights = self._weights
        device, cached_bytes = weights.connection.device, weights.cache.held_bytes()
        remedies = self._fit.remedies() if self._fit else self._remedies()
        out_of_memory.explain(
            error, device, weights.plan, cached_bytes, remedies, self._lacks_config
        )

    def is_running(self) -> bool:
        """On this thread. Ctrl-C ends a pass without its last hook, so its call must be there."""
        entrance = self._thread.entrance
        return entrance is not None and entrance in _calls()

    def is_training(self) -> bool:
        return (model := self._model()) is None or model.training

    def has_made(self, node: Any) -> bool:
        """Whether a recent pass has added it to a graph, or has run as its forward."""
        number = internals.operation_of(node)
        return any(number in operations for operations in list(self._operations))

    def enter(self, callback: Any, args: Any = (), kwargs: Any = None) -> None:
        thread, calls = self._thread, _calls()
        if thread.entrance not in calls[:-1]:
            thread.hooks.close()  # Ctrl-C ends a pass without its last hook.
            thread.entrance = calls[-1]
            self._compilers.end_pass()
            # Without gradients, it may be the forward of the latest operation.
            thread.first_operation = internals.operations_so_far() - (not torch.is_grad_enabled())
            if internals.backward_id() == -1:
                end_loans(self._weights.connection.device)
            self._offload_from_here()
            if self._fit is not None and internals.backward_id() == -1:
                thread.hooks.enter_context(self._fit.begin(args, kwargs))
        if self._fit is not None:
            self._fit.note_entrance(args, kwargs)
        self._compilers.enter(callback)
        if not self.compiles and (callback or self._has_compiled_blocks()):
            self._take_over_blocks()

    def leave(self, *_: object) -> None:
        thread = self._thread
        if thread.entrance == _calls()[-1]:
            thread.entrance = None
            self._compilers.end_pass()
            self._operations.append(range(thread.first_operation, internals.operations_so_far()))
            thread.hooks.close()
            if (error := sys.exc_info()[1]) is not None:  # PyTorch calls this while it handles one.
                self.explain(error)

    def _remedies(self) -> list[str]:
        remedies = ["set offramp.fit_activations to true"]
        if not getattr(self._model(), "is_gradient_checkpointing", False):
            remedies.append("use activation checkpointing, if the model does not yet")
        if not self._offloads:
            remedies.append("set activation_checkpointing.cpu_checkpointing to true")
        return [
            *remedies,
            "use a smaller micro-batch with more accumulation steps, or a chunked loss",
        ]

    def _remove_calls(self) -> None:
        self.close_sites()
        for call in list(self._calls):
            call.remove()

    def _offload_from_here(self) -> None:
        """Not over anyone else's hooks, which may be those of a checkpoint around the model."""
        if not torch.is_grad_enabled() or internals.backward_id() != -1:
            return
        if self._offloads and self.activations and hook_internals.can_hook_saved_tensors():
            self._thread.hooks.enter_context(self.activations.hooks())
        elif (theirs := hook_internals.saved_tensors_hooks()) and offloads(theirs[0]):
            self._thread.hooks.enter_context(sparing_weights(*theirs))

    def _has_compiled_blocks(self) -> bool:
        return any(dynamo.is_compiled(one) for own in self._parents for one in own.children())

    def _take_over_blocks(self) -> None:
        if not self.compiles:
            self.compiles = True
            self.find_sites([one for one in self._weights_by_id.values() if not one.is_orphan])


def _living(modules: "list[weakref.ref[nn.Module]]") -> list[nn.Module]:
    return [module for ref in modules if (module := ref()) is not None]


def _calls() -> list[tuple[int, int]]:
    """The depth and the id of each module that this thread is calling, outermost first."""
    return list(enumerate(map(id, reversed(internals.running_modules()))))


class _Hook:
    """A copy of the model is no part of the engine, and gets a hook that does nothing."""

    def __init__(self, passes: Passes, method: Callable[..., None]) -> None:
        self._passes, self._method = weakref.ref(passes), method

    @dynamo.ends_graph
    def __call__(self, _: nn.Module, *call: Any) -> None:
        self._run(dynamo.dynamo_callback(), *call)

    def __reduce__(self) -> tuple[Any, ...]:
        return _idle_hook, ()

    @internals.left_uncompiled
    def _run(self, callback: Any, *call: Any) -> None:
        if (passes := self._passes()) is not None:
            self._method(passes, callback, *call)


def _idle_hook() -> Callable[..., None]:
    """Pickled models refer to it by this name."""
    return _do_nothing


def _do_nothing(*_: object) -> None:
    pass
