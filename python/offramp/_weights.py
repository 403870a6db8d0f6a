"""One parameter's weights: behind the gate, with the user's writes reported to the engine."""

import weakref
from functools import cache
from typing import Any

import torch
from torch import Tensor

from offramp import _torch_internals as internals
from offramp._gate import LazyTensor, Snapshot, freeze
from offramp._shared import ParameterSource, Shared
from offramp._tensors import Layout, span, tensor_at


class WeightSlot(ParameterSource):
    """Takes over `parameter`, cast to `dtype`. Subclasses say where the real values are."""

    def __init__(
        self, shared: Shared, index: int, parameter: Tensor, layout: Layout, dtype: torch.dtype
    ) -> None:
        super().__init__(shared, index, parameter, layout, dtype)
        self._plain_class = type(parameter)
        self._flat = self._place(parameter)
        self._finished_epoch = shared.epoch
        self._is_written = False
        self._version = internals.version_of(self._flat)
        #: The users of the memory before any was handed out; None if none has been.
        self._own_storage_users: int | None = None

        link = self._new_link()
        internals.swap_contents(parameter, link.tensor(layout, _gated_class(self._plain_class)))
        vars(parameter).update(offramp_link=link, _is_param=True)

    def _place(self, values: Tensor) -> Tensor:
        """Gives the engine its first weights, and returns the tensor that operators will use."""
        raise NotImplementedError

    def _report_write(self) -> None:
        raise NotImplementedError

    def _own_values(self) -> Tensor:
        """The weights in memory that outlives the engine."""
        raise NotImplementedError

    def read(self) -> Tensor:
        if self._finished_epoch != (epoch := self._shared.epoch):
            self._shared.native.wait_weights(self._index)
            self._finished_epoch = epoch
        return self._flat

    def expose(self, raw: bool = False) -> Tensor:
        flat = self.read()
        if self._own_storage_users is None:
            self._own_storage_users = internals.storage_users(flat)
        return flat

    def is_exposed(self) -> bool:
        """Whether a tensor outside the gate, such as a `state_dict()` entry, shares the memory."""
        if self._own_storage_users is None:
            return False
        if internals.storage_users(self._flat) <= self._own_storage_users:
            self._own_storage_users = None
        return self._own_storage_users is not None

    def begin_write(self, only_scales: bool) -> Tensor:
        flat = self.read()
        self._is_written = True
        return flat

    def end_write(self, flat: Tensor) -> None:
        previous, self._shared.last_written = self._shared.last_written, self
        if previous is not None and previous is not self:
            previous.commit()

    def commit(self) -> None:
        """Tells the engine of the user's writes, if there were any."""
        version = internals.version_of(self._flat)
        if self._is_written or version != self._version:
            self._report_write()
            self._is_written, self._version = False, version

    def assign(self, tensor: LazyTensor, value: Tensor) -> None:
        if tensor is self._parameter:
            # In PyTorch an earlier `p.data` keeps the old values, and scripts restore from it.
            old_link = weakref.ref(tensor.offramp_link)
            tensor.offramp_link = self._new_link()
            freeze(old_link, lambda: self.read().clone())
        tensor.data.copy_(value)

    def release(self) -> None:
        """Makes the parameter an ordinary one again. No update may be running."""
        flat, attributes = self._own_values(), vars(self._parameter)
        attributes.pop("offramp_link").source = Snapshot(flat)
        del attributes["_is_param"]
        internals.swap_contents(
            self._parameter, internals.as_leaf(self._plain_class, self._layout.shaped(flat))
        )
        del self._flat


class InPlaceWeights(WeightSlot):
    """The CPU computes on the engine's own copy."""

    #: The weights before the writes that are not reported yet.
    _before: Tensor | None = None
    _is_written_past_gate = False

    def _place(self, values: Tensor) -> Tensor:
        native = self._shared.native
        flat = tensor_at(
            native.weights_address(self._index), self._layout.elements, self._dtype, native
        )
        self._layout.shaped(flat).copy_(values.detach())
        return flat

    def begin_write(self, only_scales: bool) -> Tensor:
        if not self._is_written:
            self.commit()
        self._remember()
        return super().begin_write(only_scales)

    def expose(self, raw: bool = False) -> Tensor:
        if self._own_storage_users is None:
            self._shared.native.set_weights_inherited(True)
        flat = super().expose(raw)
        # A copy for every reader of state_dict() would double the model, so only writers pay.
        if self._is_written_past_gate:
            self._remember()
        return flat

    def commit(self) -> None:
        super().commit()
        self._before = None

    def _remember(self) -> None:
        if self._before is None and self._dtype == torch.bfloat16:
            self._before = self.read().clone()

    def _report_write(self) -> None:
        self._is_written_past_gate |= not self._is_written
        self._shared.native.note_overwrite(
            self._index, None if self._before is None else span(self._before)
        )

    def _own_values(self) -> Tensor:
        return self._flat.clone()


class MirroredWeights(WeightSlot):
    """The device computes on a copy, which the workers refresh."""

    def _place(self, values: Tensor) -> Tensor:
        flat = self._layout.copy(values, self._shared.device, self._dtype)
        self._shared.native.pull_weights(self._index, span(flat))
        self._shared.native.attach_mirror(self._index, span(flat))
        return flat

    def expose(self, raw: bool = False) -> Tensor:
        # Nothing records a write through a raw pointer, so assume one.
        self._is_written |= raw
        return super().expose(raw)

    def _report_write(self) -> None:
        self._shared.native.pull_weights(self._index, span(self._flat))

    def _own_values(self) -> Tensor:
        return self._flat


def slot_class(device: torch.device) -> type[WeightSlot]:
    return InPlaceWeights if device.type == "cpu" else MirroredWeights


@cache
def _gated_class(plain_class: type) -> type[LazyTensor]:
    """Keeps the methods of a user's Parameter subclass."""
    if plain_class in (torch.nn.Parameter, Tensor):
        return LazyTensor
    return type(plain_class.__name__, (LazyTensor, plain_class), {})


def expose_state_dict(
    module: torch.nn.Module, state: dict[str, Any], prefix: str, _: object
) -> None:
    """A state-dict hook: entries are ordinary tensors, which any program can save and load."""
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        entry = state.get(prefix + name)
        if isinstance(entry, LazyTensor) and id(entry) != id(parameter):
            state[prefix + name] = entry.exposed()
