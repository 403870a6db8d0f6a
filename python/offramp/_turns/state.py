"""What a model keeps on its modules, so that a micro-batch which changes it is noticed and undone.

That is every attribute, hook and buffer, and what the containers and plain objects among them hold.
It is also what the script's own hooks and forwards can reach by name, as `variables.py` finds it.
A model has tens of thousands of such containers, so they are compared as flat lists.
"""

from argparse import Namespace
from collections import deque
from collections.abc import Iterable
from itertools import chain
from operator import attrgetter, is_
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from offramp._base import torch_internals as internals
from offramp._base.tensors import same_bits
from offramp._turns.variables import Variable, is_script_s, variables_of, wrapped_in

#: Of a tensor whose values are kept. Of a larger one, and of a parameter, only the version is.
_MOST_COPIED_BYTES = 1 << 20
#: Of containers and objects below a module, as in `config.text_config.rope_parameters`.
_MOST_DEPTH = 6
#: Of a container that code names. A longer one is a data set.
_MOST_NAMED_ITEMS = 10_000
_CONTAINERS = dict, list, set, deque, tuple
_PLAIN = {bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, torch.Size}
_requires_grad = attrgetter("requires_grad")


class ModuleState:
    def __init__(self, roots: Iterable[Any], variables: Iterable[Variable] = ()) -> None:
        """The `roots` are models, or any data."""
        self._roots, self._variables = list(roots), list(variables)
        self._values = [one.read() for one in self._variables]
        #: The containers that were empty, the other dicts, and the other lists and sets.
        self._empty: list[Any] = []
        self._dicts: list[dict[Any, Any]] = []
        self._sequences: list[Any] = []
        self._tensors: list[Tensor] = []
        #: The classes and callables that are still to be followed.
        self._code: list[Any] = []
        self._follows_code, seen = False, set[int]()
        self._collect([*self._roots, *self._values], seen)
        self._follow_code(seen)
        self._keys = list(chain.from_iterable(self._dicts))
        self._lengths, self._items = self._contents()
        self._marks = self._read_marks()
        self._copies = {id(one): (one, _bytes_of(one).clone()) for one in self._copied()}

    def change(self, reads_values: bool = True) -> str | None:
        """The name of something that differs by now, if anything does. To read the tensors'
        values, it must wait for the device."""
        for variable, _ in self._changed_variables():
            return variable.name
        lengths, items = self._contents()
        is_same = not any(self._empty) and lengths == self._lengths
        if not (is_same and (all(map(is_, items, self._items)) or _are_equal(items, self._items))):
            return self._name_of(*next(self._changed_containers()))
        written = next(iter(self._written(reads_values)), None)
        return None if written is None else self._name_of(written)

    def restore(self) -> bool:
        """Returns whether that was possible for everything."""
        for variable, value in list(self._changed_variables()):
            variable.write(value)
        for container, before in [(one, was) for one, was, _ in self._changed_containers()]:
            container.clear()
            (container.extend if isinstance(container, list | deque) else container.update)(before)
        is_whole = True
        for tensor, (version, requires_grad) in zip(self._tensors, self._marks, strict=True):
            if tensor.requires_grad != requires_grad:
                tensor.requires_grad_(requires_grad)
            if id(tensor) in self._copies and _is_copied(tensor):
                is_whole &= (own := _bytes_of(tensor)).shape == self._copies[id(tensor)][1].shape
                if is_whole:
                    own.copy_(self._copies[id(tensor)][1])
            else:
                is_whole &= internals.version_of(tensor) == version
        return is_whole

    def _collect(self, values: Iterable[Any], seen: set[int], depth: int = 0) -> None:
        for value in values:
            if type(value) in _PLAIN or id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, dict | list | set | deque) and not value:
                self._empty.append(value)
            elif isinstance(value, Tensor):
                self._tensors += [] if value.is_inference() else [value]
            elif isinstance(value, nn.Module):
                self._collect([type(value), vars(value)], seen)
            elif depth < _MOST_DEPTH:
                self._collect(self._parts_of(value), seen, depth + 1)

    def _follow_code(self, seen: set[int]) -> None:
        """Last, since it stops at a library's objects, which a module's own attributes do not."""
        self._follows_code = True
        while self._code:
            variables = list(variables_of(code := self._code.pop()))
            self._variables += variables
            self._values += (values := [one.read() for one in variables])
            self._collect([*values, *wrapped_in(code)], seen)

    def _parts_of(self, value: Any) -> Iterable[Any]:
        if self._follows_code and isinstance(value, _CONTAINERS) and len(value) > _MOST_NAMED_ITEMS:
            return ()
        if isinstance(value, dict):
            self._dicts.append(value)
            return dict.values(value)
        if isinstance(value, list | set | deque):
            self._sequences.append(value)
        if isinstance(value, list | set | deque | tuple):
            return value
        if is_script_s(type(value)) and not isinstance(value, type):
            return [type(value), getattr(value, "__dict__", None)]
        if callable(value) or isinstance(value, classmethod):
            self._code.append(value)
            return ()
        is_foreign = type(value).__module__.startswith(("offramp.", "logging")) or (
            self._follows_code and not isinstance(value, Namespace | SimpleNamespace)
        )
        has_fields = hasattr(value, "__dict__") and not isinstance(value, ModuleType)
        return [vars(value)] if has_fields and not is_foreign else ()

    def _changed_variables(self) -> Iterable[tuple[Variable, Any]]:
        """Each with what it held."""
        pairs = zip(self._variables, self._values, strict=True)
        return (pair for pair in pairs if not _is_equal(pair[0].read(), pair[1]))

    def _contents(self) -> tuple[list[int], list[Any]]:
        """The length of each container, and all their items."""
        values = chain(map(dict.values, self._dicts), self._sequences)
        lengths = list(map(len, chain(self._dicts, self._sequences)))
        return lengths, list(chain.from_iterable(values))

    def _changed_containers(self) -> Any:
        """Each with what it held, and with a key that differs."""
        yield from ((one, (), None) for one in self._empty if one)
        start = 0
        for container, length in zip([*self._dicts, *self._sequences], self._lengths, strict=True):
            items, keys = (one[start : start + length] for one in (self._items, self._keys))
            start += length
            if isinstance(container, dict):
                was, absent = dict(zip(keys, items, strict=True)), object()
                for key in chain(was, container):
                    if not _is_equal(was.get(key, absent), container.get(key, absent)):
                        yield container, was, key
                        break
                else:
                    if list(was) != list(container):
                        yield container, was, None
            elif len(container) != length or not _are_equal(container, items):
                yield container, items, None

    def _read_marks(self) -> list[tuple[int, bool]]:
        versions = map(internals.version_of, self._tensors)
        return list(zip(versions, map(_requires_grad, self._tensors), strict=True))

    def _copied(self) -> Iterable[Tensor]:
        return filter(_is_copied, self._tensors)

    def _written(self, reads_values: bool) -> Iterable[Tensor]:
        if (marks := self._read_marks()) != self._marks:
            triples = zip(self._tensors, marks, self._marks, strict=True)
            yield from (tensor for tensor, now, before in triples if now != before)
        # `.data` has a version of its own.
        for tensor, before in self._copies.values() if reads_values else ():
            if not (_is_copied(tensor) and same_bits(before, _bytes_of(tensor))):
                yield tensor

    def _name_of(self, thing: Any, _: object = None, key: object = None) -> str:
        for path, module in chain.from_iterable(one.named_modules() for one in self._roots):
            tensors = chain(module.named_parameters(recurse=False), module.named_buffers("", False))
            names = [name for name, own in chain(tensors, vars(module).items()) if own is thing]
            if names or thing is vars(module):
                return ".".join(filter(None, [path, *names[:1], str(key or "")]))
        named = zip(self._variables, self._values, strict=True)
        names = [variable.name for variable, value in named if value is thing]
        return str(names[0] if names else key or type(thing).__name__)


def _is_equal(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if type(first) is type(second) is tuple:
        return len(first) == len(second) and _are_equal(first, second)
    return type(first) is type(second) and type(first) in _PLAIN and bool(first == second)


def _are_equal(first: Iterable[Any], second: Iterable[Any]) -> bool:
    return all(map(_is_equal, first, second))


def _is_copied(tensor: Tensor) -> bool:
    is_plain = type(tensor) is Tensor and internals.has_storage(tensor) and not tensor.is_quantized
    is_plain = is_plain and not (tensor.is_nested or tensor.is_conj() or tensor.is_neg())
    return is_plain and tensor.is_contiguous() and 0 < tensor.nbytes <= _MOST_COPIED_BYTES


def _bytes_of(tensor: Tensor) -> Tensor:
    """Writing them advances no version."""
    return tensor.data.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
