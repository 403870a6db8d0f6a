"""Makes an Accelerate script train as it does without DeepSpeed.

For DeepSpeed, Accelerate updates inside `backward`, and its optimizer, its scheduler and its
clipping do nothing. Here each does its own job again.
"""

from __future__ import annotations

import copy
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils.data import DataLoader

from offramp._patches.accelerate import shared_settings
from offramp._patches.checked import around, target

if TYPE_CHECKING:
    from offramp._engine.engine import Engine

Theirs = Callable[..., Any]
#: More backwards than a script adds up by hand for its first step.
_MOST_UNSTEPPED = 2048


@dataclass
class Link:
    """What a prepared optimizer steps."""

    engine: Engine
    #: The config's `gradient_clipping`; None if it leaves that to the script.
    limit: float | None
    #: Whether the engine holds a scheduler that is the script's, and not the config's.
    has_own_scheduler: bool
    #: The windows that have ended; None once the script has stepped or cleared this optimizer.
    unstepped: int | None = 0
    #: Only kept under `offramp.auto`.
    has_stepped: bool = False

    def check_stepped(self, most_windows: int = 1) -> None:
        """Some scripts leave the step out under DeepSpeed, and would now train nothing."""
        if self.unstepped is not None and self.unstepped > most_windows:
            raise RuntimeError(
                f"the script has run {self.unstepped} accumulation windows and no "
                "optimizer.step(), so nothing is trained. On Offramp, accelerator.backward makes "
                "no update. Call optimizer.step() and zero_grad() as you would without DeepSpeed"
            )


def link_of(optimizer: object) -> Link | None:
    return getattr(optimizer, "offramp_link", None)


def adjust(module: ModuleType) -> None:
    accelerator, mapping = target(module, "Accelerator"), "map_pytorch_optim_to_deepspeed"
    # With offload, it swaps any optimizer for Adam, even SGD.
    target(module, mapping, takes=["optimizer"])
    target(accelerator, "_prepare_deepspeed", uses=[mapping, "deepspeed_engine_wrapped"])
    vars(module)[mapping] = lambda optimizer: optimizer
    around(accelerator, "prepare", _prepare, ["device_placement"], ["_prepare_deepspeed"])
    around(accelerator, "backward", _backward, ["loss"], ["deepspeed_engine_wrapped"])
    around(accelerator, "clip_grad_norm_", _clip_norm, ["parameters", "max_norm", "norm_type"])
    around(accelerator, "clip_grad_value_", _clip_value, ["parameters", "clip_value"])
    optimizer = target(module, "DeepSpeedOptimizerWrapper")
    optimizer.zero_grad = target(module.AcceleratedOptimizer, "zero_grad", ["set_to_none"])
    around(optimizer, "zero_grad", _zero_grad)
    around(optimizer, "step", _step)
    around(target(module, "AcceleratedScheduler"), "step", _step_any_scheduler)
    for name in ("save_state", "get_state_dict", "end_training"):
        around(accelerator, name, _after_training)
    around(target(module, "DeepSpeedSchedulerWrapper"), "step", _step_scheduler)
    shared_settings.adjust(module)


def is_under_accelerate() -> bool:
    state = sys.modules.get("accelerate.state")
    return bool(state and state.AcceleratorState._shared_state.get("deepspeed_plugins"))


def mix_precision(engine: Engine, model: nn.Module) -> None:
    """As `prepare` does to any model without DeepSpeed, a reference model of TRL's included."""
    from accelerate.utils import convert_to_fp32  # type: ignore[import-untyped]

    from offramp._engine.floats import MixedForward, MixedPrecision

    if (dtype := engine._config.precision) not in (torch.bfloat16, torch.float16):
        return
    precision = MixedPrecision(model, dtype, engine.device)
    if isinstance(model.forward, MixedForward):
        model.forward.precision = precision
    else:
        vars(model)["_original_forward"] = model.forward  # `unwrap_model` can go back to it.
        model.forward = MixedForward(model, precision, convert_to_fp32)


def _is_on(accelerator: Any) -> bool:
    return accelerator.deepspeed_plugin is not None


def _prepare(theirs: Theirs, accelerator: Any, *things: Any, device_placement: Any = None) -> Any:
    """Accelerate takes one model, and would put the last optimizer in the place of all."""
    if not _is_on(accelerator) or device_placement is not None:
        return theirs(accelerator, *things, device_placement=device_placement)
    from accelerate.optimizer import AcceleratedOptimizer  # type: ignore[import-untyped]
    from accelerate.utils import DummyOptim, DummyScheduler

    from offramp import schedulers as deepspeeds
    from offramp._engine.engine import Engine

    done: dict[int, Any] = {}
    for thing in things:
        if link := link_of(thing):
            _register(accelerator, link.engine, thing)
            done[id(thing)] = thing
    optimizers = [t for t in things if isinstance(t, Optimizer | DummyOptim) and id(t) not in done]
    for model in (thing for thing in things if isinstance(thing, nn.Module)):
        members = set(map(id, model.parameters()))
        own = [one for one in optimizers if members & set(map(id, _parameters_of(one)))]
        if isinstance(model, Engine) and not own and not model._is_destroyed:
            continue
        _refuse_if_apart(
            [model], [one for one in accelerator._optimizers if type(one) is AcceleratedOptimizer]
        )
        schedulers = [
            one
            for one in things
            if (isinstance(one, DummyScheduler) or type(one).__name__ in deepspeeds.__all__)
            and (len(optimizers) < 2 or one.optimizer in own)
        ]
        if len(own) > 1 or (own and (len(schedulers) > 1 or id(own[0]) in done)):
            raise ValueError(
                "on Offramp a model has one optimizer and one of DeepSpeed's schedulers, and an "
                "optimizer has one model. Use parameter groups in place of several optimizers, "
                "and put models that share one into a torch.nn.ModuleDict"
            )
        loaders = [one for one in things if isinstance(one, DataLoader) and id(one) not in done]
        batch = [model, *own, *(schedulers if own else ()), *loaders]
        results = _prepare_engine(theirs, accelerator, model, own, schedulers * len(own), loaders)
        done.update(zip(map(id, batch), results, strict=True))
    # A scheduler needs its optimizer to be prepared.
    for thing in sorted(things, key=lambda one: isinstance(one, LRScheduler)):
        if id(thing) not in done:
            done[id(thing)] = _prepare_alone(theirs, accelerator, thing)
    results = [done[id(thing)] for thing in things]
    return tuple(results) if len(results) > 1 else results[0]


def _prepare_engine(
    theirs: Theirs,
    accelerator: Any,
    model: nn.Module,
    optimizers: list[Any],
    schedulers: list[Any],
    loaders: list[Any],
) -> list[Any]:
    config, first = accelerator.deepspeed_plugin.deepspeed_config, _first_engine(accelerator)
    optimizer, scheduler = next(iter(optimizers), None), next(iter(schedulers), None)
    with shared_settings.agreed(accelerator, optimizer, scheduler, loaders) as limit:
        has_own_scheduler = scheduler is not None and "scheduler" not in config
        accelerator.deepspeed_engine_wrapped = None  # Or it warns that a second cannot train.
        try:
            results = theirs(accelerator, model, *optimizers, *schedulers, *loaders)
        finally:
            accelerator.deepspeed_engine_wrapped = first or accelerator.deepspeed_engine_wrapped
        results = list(results) if isinstance(results, tuple) else [results]
        engine = results[0]
        engine.config = copy.deepcopy(config)
    engine._leave_plain_backwards_whole()
    if optimizers:
        results[1].offramp_link = Link(engine, limit, has_own_scheduler)
    return results


def _first_engine(accelerator: Any) -> Any:
    first = accelerator.deepspeed_engine_wrapped
    return None if first is None or first.engine._is_destroyed else first


def _prepare_alone(theirs: Theirs, accelerator: Any, thing: Any) -> Any:
    """Accelerate would return a scheduler or an optimizer as it is, to step at each micro-batch."""
    from offramp._engine.sections import refuse_second_scheduler

    if isinstance(thing, LRScheduler):
        for optimizer in accelerator._optimizers:
            inner = optimizer.optimizer
            if thing.optimizer not in (optimizer, inner, getattr(inner, "optimizer", None)):
                continue
            link = link_of(optimizer)
            if link and (held := link.engine.lr_scheduler) is not None:
                raise refuse_second_scheduler({"name": type(held).__name__}, type(thing).__name__)
            scheduler = accelerator.prepare_scheduler(thing)
            scheduler.optimizers, scheduler._is_accelerate_prepared = [optimizer], True
            return scheduler
        return accelerator.prepare_scheduler(thing)
    if isinstance(thing, Optimizer):
        _refuse_if_apart(accelerator._models, [thing])
        if accelerator.mixed_precision == "fp16":
            raise ValueError(
                "this optimizer has no model, so its gradients would keep the fp16 loss scale. Put "
                "its parameters into a module, and pass both to one call of accelerator.prepare"
            )
        return accelerator.prepare_optimizer(thing)
    if not isinstance(thing, DataLoader):
        return thing
    with shared_settings.agreed(accelerator, None, None, []):
        return theirs(accelerator, thing)


def _refuse_if_apart(models: list[nn.Module], optimizers: list[Any]) -> None:
    members = {id(p) for model in models for p in model.parameters()}
    if any(id(p) in members for one in optimizers for p in _parameters_of(one)):
        raise ValueError(
            "an optimizer and its model were prepared apart. Pass both to one call of "
            "accelerator.prepare"
        )


def _register(accelerator: Any, engine: Engine, optimizer: Any) -> None:
    """Takes in what an earlier `prepare` has made."""
    from accelerate.utils import DeepSpeedEngineWrapper

    accelerator.deepspeed_engine_wrapped = _first_engine(accelerator) or DeepSpeedEngineWrapper(
        engine
    )
    for known, one in ((accelerator._models, engine), (accelerator._optimizers, optimizer)):
        if one not in known:
            known.append(one)


def _parameters_of(optimizer: Any) -> list[Tensor]:
    if isinstance(optimizer, Optimizer):
        return [p for group in optimizer.param_groups for p in group["params"]]
    # A `DummyOptim` keeps what it was given, which may be generators.
    optimizer.params = list(optimizer.params)
    found: list[Tensor] = []
    for entry in optimizer.params:
        if isinstance(entry, dict):
            entry["params"] = _listed(entry["params"])
        found += entry["params"] if isinstance(entry, dict) else [entry]
    return found


def _listed(parameters: Any) -> list[Tensor]:
    return [parameters] if isinstance(parameters, Tensor) else list(parameters)


def _links(accelerator: Any) -> list[Link]:
    links = filter(None, map(link_of, accelerator._optimizers))
    return [link for link in links if not link.engine._is_destroyed]


def _backward(
    theirs: Theirs, accelerator: Any, loss: Tensor, scale_wrt_gas: bool = True, **options: Any
) -> None:
    # An engine whose optimizer the script never gets can only be stepped here.
    if not _is_on(accelerator) or not (links := _links(accelerator)):
        theirs(accelerator, loss, **options, **({} if scale_wrt_gas else {"scale_wrt_gas": False}))
        return
    for link in links:  # So that a checkpoint holds the gradients of an open window.
        link.engine.set_gradient_accumulation_boundary(accelerator.sync_gradients)
    if len(links) == 1 and links[0].unstepped is not None:  # One of several may begin late.
        links[0].unstepped += accelerator.sync_gradients
        links[0].check_stepped(_MOST_UNSTEPPED)
    if scale_wrt_gas and accelerator.gradient_accumulation_steps > 1:
        loss = loss / accelerator.gradient_accumulation_steps
    engine = links[0].engine  # Its backward gives any other engine its gradients too.
    if options.keys() <= {"retain_graph"}:
        engine.backward(loss, scale_wrt_gas=False, **options)
    else:
        engine.scale(loss).backward(**options)


def _clip_norm(
    theirs: Theirs, accelerator: Any, parameters: Any, max_norm: float, norm_type: float = 2
) -> Any:
    if not _is_on(accelerator):
        return theirs(accelerator, parameters, max_norm, norm_type)
    if not (links := _links(accelerator)) and (first := _first_engine(accelerator)):
        if float(max_norm) not in (first.engine.gradient_clipping(), math.inf):
            raise RuntimeError(
                "accelerator.backward has made the update already, since the script has no "
                "optimizer to step. Pass a DummyOptim to accelerator.prepare, and step that"
            )
        return theirs(accelerator, parameters, max_norm, norm_type)
    given = _listed(parameters)
    known = set(map(id, given))
    for link in links if float(norm_type) == 2 else ():
        assert link.engine.optimizer is not None
        trained = {id(p) for p in _parameters_of(link.engine.optimizer) if p.requires_grad}
        if not trained <= known:
            continue
        if link.limit is not None and float(max_norm) not in (link.limit, math.inf):
            raise shared_settings.contradiction(
                shared_settings.CLIPPING, link.limit, f"clips at {max_norm}"
            )
        if all(p.grad is None for p in given if id(p) not in trained):
            norm = link.engine.clip_grad_norm_(float(max_norm))  # It then reports this norm.
            return torch.tensor(norm, dtype=torch.float32, device=link.engine.device)
    return nn.utils.clip_grad_norm_(given, max_norm, norm_type)


def _clip_value(theirs: Theirs, accelerator: Any, parameters: Any, clip_value: float) -> None:
    if _is_on(accelerator) and _links(accelerator):
        nn.utils.clip_grad_value_(parameters, clip_value)
    else:
        theirs(accelerator, parameters, clip_value)


def _after_training(theirs: Theirs, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    for link in _links(accelerator):
        link.check_stepped()
    return theirs(accelerator, *args, **kwargs)


def _step_any_scheduler(theirs: Theirs, scheduler: Any, *args: Any, **kwargs: Any) -> None:
    for link in filter(None, map(link_of, scheduler.optimizers)):
        link.check_stepped()
    theirs(scheduler, *args, **kwargs)


def _zero_grad(theirs: Theirs, optimizer: Any, *args: Any, **kwargs: Any) -> None:
    if link := link_of(optimizer):
        link.unstepped = None
    theirs(optimizer, *args, **kwargs)


def _step(theirs: Theirs, optimizer: Any, closure: Callable[[], object] | None = None) -> None:
    if (link := link_of(optimizer)) is None or not optimizer.gradient_state.sync_gradients:
        return
    link.unstepped = None
    if closure is not None:
        with torch.enable_grad():
            closure()
    link.engine.set_gradient_accumulation_boundary(True)
    if link.has_own_scheduler:
        link.engine._step(scheduler_arguments=None)
    else:
        link.engine.step()


def _step_scheduler(theirs: Theirs, scheduler: Any, *args: Any, **kwargs: Any) -> None:
    """The config's scheduler follows each update by itself, unless it needs a metric."""
    (optimizer,), inner = scheduler.optimizers, scheduler.scheduler
    if (link := link_of(optimizer)) is None:
        return
    link.check_stepped()
    is_due = scheduler.gradient_state.sync_gradients and not optimizer.step_was_skipped
    if isinstance(inner, ReduceLROnPlateau) or (link.has_own_scheduler and is_due):
        inner.step(*args, **kwargs)
