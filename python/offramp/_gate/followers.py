"""The script's tensors that share memory with values which the engine has taken a copy of.

In PyTorch such a tensor would go on showing the weights, the gradient or the moment. So it becomes
a lazy view of the engine's copy. Where it cannot, because that copy has another type or device, or
the tensor shows more than those values, it raises instead of going stale.
"""

import gc
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Set
from typing import NamedTuple

import torch
from torch import Tensor, nn

from offramp._base import torch_internals as internals
from offramp._base.fingerprint import fingerprint
from offramp._base.torch_internals import Form, form_of
from offramp._gate.lazy import LazyTensor, Link, Source, as_lazy, put_behind_gate
from offramp._gate.model import is_waiting

#: By a memory: what has values there, and their place.
_Owners = dict[object, list[tuple[object, Form]]]


class _Extent(NamedTuple):
    """The bytes of its memory that a tensor lies in."""

    start: int
    end: int

    @staticmethod
    def of(form: Form) -> "_Extent":
        last = sum((size - 1) * step for size, step in zip(form.shape, form.strides, strict=True))
        elements = last + 1 if form.shape.numel() else 0
        return _Extent(*(at * form.dtype.itemsize for at in (form.offset, form.offset + elements)))

    def overlaps(self, other: "_Extent") -> bool:
        return max(self.start, other.start) < min(self.end, other.end)


class Follower(NamedTuple):
    tensor: Tensor
    #: Of the values that the engine has copied, in the memory of `tensor`.
    original: Form

    def follow(self, target: LazyTensor, is_current: Callable[[], bool], refusal: str) -> None:
        """If it cannot show `target`, it may still be read for as long as it `is_current`."""
        tensor, form = self.tensor, self._form_in(target)
        if not isinstance(tensor, LazyTensor) and not tensor.untyped_storage().resizable():
            # It may be all that keeps the memory of a NumPy array.
            vars(tensor)["offramp_former_memory"] = tensor.untyped_storage()
        if form is None:
            own = as_lazy(tensor.detach())
            link, form = own.offramp_link, form_of(own)
            source = _LeftBehind(link.source, is_current, refusal)
            put_behind_gate(tensor, Link(source, link.dtype, link.device, link.elements), form)
        elif tensor.grad_fn is None:
            put_behind_gate(tensor, target.offramp_link, form)
        else:  # Its gradients must reach the parameter.
            with torch.enable_grad():
                internals.swap_contents(tensor, target.as_strided(*form[1:]))
            vars(tensor)["offramp_link"] = target.offramp_link

    def _form_in(self, target: LazyTensor) -> Form | None:
        form, original = form_of(self.tensor), self.original
        own, whole = _Extent.of(form), _Extent.of(original)
        offset, misfit = divmod(own.start - whole.start, form.dtype.itemsize)
        is_alike = original[:3] == form_of(target)[:3] and self.tensor.device == target.device
        is_inside = offset >= 0 and own.end <= whole.end and not misfit
        return form._replace(offset=offset) if is_alike and is_inside else None


class _LeftBehind(Source):
    def __init__(self, values: Source, is_current: Callable[[], bool], refusal: str) -> None:
        self._values, self._is_current, self._refusal = values, is_current, refusal

    def read(self) -> Tensor:
        if not self._is_current():
            raise RuntimeError(self._refusal)
        return self._values.read()

    def begin_write(self, only_scales: bool) -> Tensor:
        raise RuntimeError(self._refusal)


def find_followers(parameters: Iterable[Tensor], but: Set[int]) -> dict[int, list[Follower]]:
    """By the id of each parameter, the other tensors over its memory, except those with the ids in
    `but`."""
    owners: _Owners = defaultdict(list)
    for parameter in parameters:
        if not isinstance(parameter, LazyTensor):
            if internals.has_other_views(parameter):
                owners[_memory_of(parameter)].append((parameter, form_of(parameter)))
        elif is_waiting(parameter):
            form = form_of(parameter)
            owners[parameter.offramp_link].append((parameter, form))
            for storage, start in parameter.offramp_link.source.exposed_memory():
                owners[storage].append((parameter, form._replace(offset=start + form.offset)))
    return _search(owners, but)


def _search(owners: _Owners, but: Set[int] = frozenset()) -> dict[int, list[Follower]]:
    """PyTorch keeps no list of a memory's tensors, so this goes through the collector's."""
    found = defaultdict(list)
    for tensor in gc.get_objects() if owners else ():
        if issubclass(type(tensor), Tensor) and id(tensor) not in but:
            for owner, form in owners.get(_memory_of(tensor), ()):
                if _Extent.of(form).overlaps(_Extent.of(form_of(tensor))):
                    found[id(owner)].append(Follower(tensor, form))
                    break
    return found


def _memory_of(tensor: Tensor) -> Link | torch.UntypedStorage | None:
    if issubclass(type(tensor), LazyTensor):
        return vars(tensor).get("offramp_link")
    is_ordinary = type(tensor) in (Tensor, nn.Parameter) and internals.has_storage(tensor)
    return tensor.untyped_storage() if is_ordinary else None


class Assigned:
    """A tensor that the script gave as `p.data`, `p.grad` or state. It stays an ordinary one until
    the engine changes its copy, since most are only swapped in for a while, or dropped at once."""

    def __init__(self, tensor: Tensor, role: str, name: str) -> None:
        self._what = f"the {role} of '{name}'"
        self._tensors = [weakref.ref(one) for one in (internals.base_of(tensor), tensor)]
        self._version, self._before = self._read_version(), None
        if isinstance(memory := _memory_of(tensor), torch.UntypedStorage):
            self._storage, self._form = weakref.ref(memory), form_of(tensor)
            self._before = self._fingerprint()

    def check(self, thoroughly: bool = True) -> None:
        """Raises if it has been written. Only a thorough check sees a write through `.data`."""
        version = self._read_version()
        is_written = version not in (None, self._version)
        if self._before is not None and (thoroughly or is_written):
            now = self._fingerprint()
            is_written = now is not None and not torch.equal(now, self._before)
        if is_written:
            raise RuntimeError(
                f"a tensor was written after it was assigned as {self._what}. Offramp had copied "
                "it, so assign it again for the write to take effect, or assign a .clone()"
            )
        self._version = version

    def share(self, target: LazyTensor) -> None:
        """Hears that the engine's copy, which `target` shows, is changing."""
        tensors, self._tensors = {id(one := ref()): one for ref in self._tensors}, []
        for tensor in tensors.values() if self._before is not None else ():
            if tensor is not None and _memory_of(tensor) is self._storage():
                self._lead(Follower(tensor, self._form), target)

    @staticmethod
    def share_with_all(targets: "dict[Assigned, LazyTensor]") -> None:
        """`share`, also with the other tensors over their memory. None needs a check after it."""
        owners: _Owners = defaultdict(list)
        for assigned, target in targets.items():
            assigned.share(target)
        for assigned in targets:
            if assigned._before is not None and (storage := assigned._storage()) is not None:
                owners[storage].append((assigned, assigned._form))
        found = _search(owners)
        for assigned, target in targets.items():
            for follower in found.get(id(assigned), ()):
                assigned._lead(follower, target)

    def _lead(self, follower: Follower, target: LazyTensor) -> None:
        refusal = (
            f"this tensor, or a part of it, was assigned as {self._what}, which has changed "
            "since, and it cannot follow that. Assign a .clone() of it"
        )
        if internals.can_swap_contents(follower.tensor):
            follower.follow(target, lambda: False, refusal)

    def _read_version(self) -> int | None:
        base = self._tensors[0]() if self._tensors else None
        return None if base is None or base.is_inference() else internals.version_of(base)

    def _fingerprint(self) -> Tensor | None:
        if (storage := self._storage()) is None:
            return None
        start, end = _Extent.of(self._form)
        words = torch.empty(0, dtype=torch.int16, device=storage.device).set_(storage)
        return fingerprint(words[start // 2 : end // 2])
