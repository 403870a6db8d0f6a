"""What autograd saves of a block's weights is put aside without their memory, so that they can
leave the device until backward asks for them."""

import threading
import weakref
from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from offramp._base import hook_internals
from offramp._base import torch_internals as internals
from offramp._base.tensors import unseen
from offramp._gate.lazy import LazyTensor, Link, over
from offramp._params.weights import Weights
from offramp._passes.saved import Kept, offloads, written_since_saved

Hooks = tuple[Callable[..., Any], Callable[..., Any]]
#: Has the `weights` that a custom function is being given.
_UNPACKING = threading.local()


class Call(Protocol):
    """The opening of a site for one call."""

    def parameter_under(self, tensor: Tensor) -> LazyTensor | None: ...

    def look_for_cast(self, saved: Tensor) -> None: ...


class Reopened(Protocol):
    """Its site."""

    def open_for_backward(self) -> object: ...


class _SavedWeight(NamedTuple):
    link: Link
    form: internals.Form
    parameter: LazyTensor
    #: Its class, if it is the stand-in itself and no view of that.
    kind: type[Tensor] | None
    #: None under hooks that may recompute it, or do anything else.
    version: int | None
    packed: Any = None


class Saving:
    """Hooks on saved tensors, over any that are in force. A graph keeps them, but not the site."""

    def __init__(self, opening: Call, site: Reopened, outer: Hooks | None) -> None:
        self._opening, self._site = weakref.ref(opening), weakref.ref(site)
        hooks: Hooks = outer or (Kept, Kept.unpack)
        self._pack, self._unpack = hooks
        self.innermost: Callable[..., Any] = getattr(self._pack, "innermost", self._pack)
        self._is_foreign = not (hook_internals.is_ours(self.innermost) or offloads(self.innermost))
        hook_internals.pass_for(self, self._pack)

    @internals.left_uncompiled
    def __call__(self, tensor: Tensor) -> Any:
        if (opening := self._opening()) is None:
            return self._pack(tensor)
        if (parameter := opening.parameter_under(tensor)) is None:
            if tensor.itemsize == 2 and not self._is_foreign:
                opening.look_for_cast(tensor)
            return self._pack(tensor)
        link, form = parameter.offramp_link, internals.form_of(tensor)
        if self._is_foreign:
            return _SavedWeight(link, form, parameter, None, None, self._pack(link.view(form)))
        kind = None if internals.parameter_of(tensor) is tensor else type(tensor)
        return _SavedWeight(link, form, parameter, kind, internals.version_of(parameter))

    @internals.left_uncompiled
    def unpack(self, saved: Any) -> Any:
        if type(saved) is not _SavedWeight:
            return self._unpack(saved)
        link, form = saved.link, saved.form
        if saved.version is None:
            if not isinstance(tensor := self._unpack(saved.packed), LazyTensor):
                return tensor
            link, form = tensor.offramp_link, internals.form_of(tensor)
        elif saved.version != internals.version_of(saved.parameter):
            raise written_since_saved(tuple(form.shape))
        site, source = self._site(), link.source
        # A graph of the gradients would keep the memory.
        is_brief = internals.backward_id() != -1 and not torch.is_grad_enabled()
        if site is None or not (is_brief and isinstance(source, Weights)):
            tensor = link.view(form)
        else:
            site.open_for_backward()
            tensor = unseen(lambda: over(source.expose(raw=True), link.dtype, form))
        if saved.kind and (unpacked := vars(_UNPACKING).get("weights")) is not None:
            unpacked.append((tensor, saved))
        return tensor


@internals.left_uncompiled
def with_parameters(saved_tensors: Callable[[], tuple[Any, ...]]) -> tuple[Any, ...]:
    """Autograd makes a new tensor of what a hook unpacks. A custom function that has saved a
    parameter expects that back, with its `.grad` and its attributes."""
    outer, unpacked = vars(_UNPACKING).get("weights"), list[tuple[Tensor, _SavedWeight]]()
    _UNPACKING.weights = unpacked
    try:
        tensors = list(saved_tensors())
    finally:
        _UNPACKING.weights = outer
    for (values, saved), (at, tensor) in product(unpacked, enumerate(tensors)):
        if isinstance(tensor, LazyTensor) and tensor.shows_the_same(values):
            tensors[at] = saved.parameter
        elif type(tensor) is type(values) is Tensor and internals.is_same_view(tensor, values):
            (tensors[at],) = unseen(
                internals.make_stand_ins, [saved.parameter], [values], saved.kind
            )
    return tuple(tensors)
