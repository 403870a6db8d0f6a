"""The parameters that one engine manages, and their step."""

import atexit
import contextlib
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from offramp import _model, _native
from offramp import _torch_internals as internals
from offramp._config import Config
from offramp._gate import LazyTensor
from offramp._groups import read_group
from offramp._interrupts import uninterrupted
from offramp._log import logger, warn
from offramp._shared import Shared
from offramp._slot import Slot
from offramp._tensors import DTYPE_NAMES, current_stream
from offramp._weights import expose_state_dict

Groups = list[dict[str, Any]]


class Runtime:
    """Takes over the parameters in `groups` that require a gradient."""

    def __init__(
        self, model: nn.Module, groups: Groups, config: Config, device: torch.device
    ) -> None:
        self._model = model
        self.steps = self.skipped_steps = 0
        self.norm: float | None = None
        self.overflow = False
        self.on_destroy: list[Callable[[], None]] = []
        self._noted_exposure = False

        trained = _name_trained(model, groups)
        dtypes = [_model.dtype_after_cast(p, config.precision) for p in trained.values()]
        _model.check_values({**dict(model.named_parameters()), **trained}.items(), config.precision)
        for (name, parameter), dtype in zip(trained.items(), dtypes, strict=True):
            _model.check_trainable(f"'{name}'", parameter, dtype)
        _model.check_unshared(trained, model)
        for earlier in {found[0] for p in trained.values() if (found := find_slot(p))}:
            logger.info("these parameters belonged to an earlier engine, which is now destroyed")
            earlier.destroy()

        shapes = [
            (name, p.numel(), DTYPE_NAMES[dtype])
            for (name, p), dtype in zip(trained.items(), dtypes, strict=True)
        ]
        try:
            native = _native.Engine(
                config.native, shapes, device.index if device.type == "cuda" else None
            )
        finally:
            for notice in _native.take_notices():
                logger.warning(notice)

        # Everything that can be refused has been, and only now does the model change.
        self.shared = Shared(native, device, config.accumulation_steps)
        self.slots: dict[int, Slot] = {}
        for index, (name, parameter) in enumerate(trained.items()):
            self.slots[id(parameter)] = Slot(
                self.shared, index, name, parameter, dtypes[index], config.gradient_dtype
            )
            vars(parameter)["offramp_runtime"] = self
        _model.place_rest(model, device, config.precision, config.buffer_dtype)
        for module in model.modules():
            if any(id(p) in self.slots for p in module.parameters(recurse=False)):
                internals.add_state_dict_hook(module, expose_state_dict)
        self._members = {
            name: p
            for name, p in model.named_parameters(remove_duplicate=False)
            if id(p) in self.slots
        }
        _LIVE.add(self)

    def zero_grad(self, parameters: Iterable[Tensor], set_to_none: bool) -> None:
        self.shared.native.check()
        for parameter in parameters:
            if slot := self.slots.get(id(parameter)):
                slot.gradient.zero(set_to_none)
            elif set_to_none:
                parameter.grad = None
            elif parameter.grad is not None:
                parameter.grad.detach().zero_()

    def count_micro_batch(self) -> None:
        self.shared.native.check()
        for slot in self.slots.values():
            slot.gradient.reconcile()
            slot.gradient.count()

    def step(self, groups: Groups, when_taken: Callable[[], None]) -> None:
        """Starts the update, and calls `when_taken` unless there was no gradient at all."""
        native = self.shared.native
        self._check_members()
        hyperparameters = self._read_groups(groups)
        for slot in self.slots.values():
            slot.gradient.reconcile()
            slot.weights.commit()
        exposed = [slot for slot in self.slots.values() if slot.weights.is_exposed()]
        native.set_weights_inherited(bool(exposed))
        native.synchronize()
        with uninterrupted():
            taken = self._start_update(hyperparameters)
            if taken:
                when_taken()
        if not taken:
            warn(
                "step() found no gradients, so nothing changed. The usual cause is a zero_grad() "
                "between backward and step: call it before backward, or not at all"
            )
        if exposed:
            self._finish_for(exposed)

    def destroy(self) -> None:
        if self.shared.is_closed:
            return
        healthy = True
        try:
            self.shared.native.synchronize()
        except (OSError, RuntimeError) as failure:
            healthy = False
            logger.warning(
                "the engine had failed, so the weights may be partly updated: %s", failure
            )
        with uninterrupted():
            for slot in self.slots.values():
                slot.release(keep_gradient=healthy)
                del vars(slot.parameter)["offramp_runtime"]
            self.shared.close()
            for callback in self.on_destroy:
                callback()

    def _start_update(self, hyperparameters: list[_native.Group]) -> bool:
        shared = self.shared
        updated = [slot for slot in self.slots.values() if slot.gradient.is_present]
        shared.epoch += 1
        try:
            norm, culprit = shared.native.step(hyperparameters, current_stream(shared.device))
        finally:
            for slot in updated:
                slot.gradient.let_go()
                slot.gradient.count()
            shared.loss_scale = shared.native.loss_scale()
        if norm is None:
            return False
        self.norm, self.overflow = norm, culprit is not None
        self.steps += 1
        if culprit is None:
            # As after any in-place update, a graph that saved the old weights now refuses to run.
            torch.autograd.graph.increment_version([slot.parameter for slot in updated])
        else:
            self.skipped_steps += 1
            name = next(slot.name for slot in self.slots.values() if slot.index == culprit)
            scale = (
                "" if shared.loss_scale == 1 else f"; the loss scale is now {shared.loss_scale:g}"
            )
            logger.warning(
                "step %d skipped: the gradient of '%s' is not finite%s", self.steps, name, scale
            )
        return True

    def _finish_for(self, exposed: list[Slot]) -> None:
        """A tensor outside the gate cannot wait, so the step has to."""
        if not self._noted_exposure:
            self._noted_exposure = True
            logger.info(
                "a state_dict() entry or another alias of '%s' is alive, so step() waits for its "
                "update. Delete the alias to overlap the update with the next forward",
                exposed[0].name,
            )
        for slot in exposed:
            slot.weights.expose()

    def _read_groups(self, groups: Groups) -> list[_native.Group]:
        found: dict[int, _native.Group] = {}
        for group in groups:
            hyperparameters = read_group(group)
            for parameter in group["params"]:
                if slot := self.slots.get(id(parameter)):
                    found[slot.index] = hyperparameters
                elif parameter.grad is not None:
                    names = (name for name, p in self._model.named_parameters() if p is parameter)
                    raise RuntimeError(
                        f"parameter '{next(names, tuple(parameter.shape))}' has a gradient, but it "
                        "was frozen or not in the optimizer when offramp.initialize ran. Call "
                        "initialize again to train it"
                    )
        for slot in self.slots.values():
            if slot.index not in found:
                raise RuntimeError(
                    f"parameter '{slot.name}' was removed from the optimizer; set its "
                    "requires_grad to False instead"
                )
        return [found[index] for index in range(len(found))]

    def _check_members(self) -> None:
        current = dict(self._model.named_parameters(remove_duplicate=False))
        moved = [name for name, p in self._members.items() if current.get(name) is not p]
        # Pruning and parametrizations keep a Parameter under a new name, which is harmless.
        kept = {id(p) for p in current.values()} if moved else set()
        for name in moved:
            if name in current or id(self._members[name]) not in kept:
                raise RuntimeError(
                    f"parameter '{name}' was replaced after offramp.initialize, so the engine "
                    "would train the old one. Copy the values into it, or call initialize again"
                )


def find_slot(parameter: Tensor) -> tuple[Runtime, Slot] | None:
    runtime = vars(parameter).get("offramp_runtime") if isinstance(parameter, LazyTensor) else None
    return (runtime, runtime.slots[id(parameter)]) if runtime else None


def _name_trained(model: nn.Module, groups: Groups) -> dict[str, Tensor]:
    """The parameters to train: the model's in its order, then any others of the optimizer."""
    others = {
        id(parameter): (f"param_groups[{group_index}][{index}]", parameter)
        for group_index, group in enumerate(groups)
        for index, parameter in enumerate(group["params"])
        if parameter.requires_grad
    }
    trained: dict[str, Tensor] = {
        name: p for name, p in model.named_parameters() if others.pop(id(p), None)
    }
    return trained | dict(others.values())


_LIVE: "weakref.WeakSet[Runtime]" = weakref.WeakSet()


@atexit.register
def _drain_workers() -> None:
    """Lets copies finish while the device and the tensors are still there."""
    for runtime in list(_LIVE):
        with contextlib.suppress(OSError, RuntimeError):
            runtime.shared.native.synchronize()
