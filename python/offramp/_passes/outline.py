"""Finds a model's repeated *blocks*, and its *entrances*: the modules that lead to them."""

import sys
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn
from torch.jit import ScriptModule

from offramp._base import compiler_internals as dynamo
from offramp._gate.packed import weights_of


class Outline(NamedTuple):
    blocks: list[nn.Module]
    entrances: list[nn.Module]
    #: If not, the blocks are simply the model's parts.
    repeats: bool

    def modules(self, model: nn.Module, most_bytes: int) -> list[nn.Module]:
        """The blocks, and the largest modules beside them, such as the embedding and the head."""
        above = {*map(id, self.entrances), id(model := dynamo.uncompiled(model))}
        blocks, found, unvisited = set(map(id, self.blocks)), {}, [model]
        while unvisited:
            module = unvisited.pop()
            may_be_one = id(module) not in above and _is_callable(module)
            if id(module) in blocks or (may_be_one and 0 < _size_bytes(module) <= most_bytes):
                found[id(module)] = module
            else:
                unvisited += reversed(_children(module))
        return list(found.values())


def outline_of(model: nn.Module, most_bytes: int) -> Outline:
    """A module with more than `most_bytes` of weights is no block, but its parts may be."""
    model = dynamo.uncompiled(model)
    listed = [child for one in model.modules() for child in _children(one) if _is_list(one)]
    counts = Counter(map(type, listed))
    repeated = {id(child) for child in listed if counts[type(child)] > 1}
    _search(model, outline := Outline([], [], True), most_bytes, repeated)
    # Two linear layers in a model's head are not what it is made of.
    is_whole = 2 * sum(map(_size_bytes, outline.blocks)) > _size_bytes(model)
    if is_whole or any(map(_children, outline.blocks)):
        return outline
    if _search(model, outline := Outline([], [], False), most_bytes, None):
        return outline
    return Outline([], [model], False)


def largest_block_bytes(model: nn.Module, size_bytes: Callable[[Tensor], int]) -> int:
    blocks = outline_of(model, sys.maxsize).blocks
    return max((sum(map(size_bytes, weights_of(one))) for one in blocks), default=0)


def own_modules(entrance: nn.Module, most_bytes: int) -> list[nn.Module]:
    """It and its mere containers, for the parameters that only its own forward can use."""
    lists = nn.ParameterList | nn.ParameterDict
    own = [entrance, *(child for child in entrance.children() if isinstance(child, lists))]
    size_bytes = sum(p.numel() * p.itemsize for one in own for p in one.parameters(recurse=False))
    return own if 0 < size_bytes <= most_bytes else []


def _search(module: nn.Module, outline: Outline, most_bytes: int, wanted: set[int] | None) -> bool:
    """`wanted` has the ids of the modules that may be blocks; None takes any."""
    has_blocks = False
    for child in _children(module):
        size_bytes = _size_bytes(child) if wanted is None or id(child) in wanted else 0
        if 0 < size_bytes <= most_bytes and _is_callable(child):
            outline.blocks.append(child)
            has_blocks = True
        else:  # The parts of a repeated module are repeated too.
            has_blocks |= _search(child, outline, most_bytes, None if size_bytes else wanted)
    if has_blocks and _is_callable(module):
        outline.entrances.append(module)
    return has_blocks


def _children(module: nn.Module) -> list[nn.Module]:
    return [dynamo.uncompiled(child) for child in module.children()]


def _is_list(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)


def _size_bytes(module: nn.Module) -> int:
    return sum(p.numel() * p.itemsize for p in module.parameters())


def _is_callable(module: nn.Module) -> bool:
    return not isinstance(module, ScriptModule) and type(module).forward is not nn.Module.forward
