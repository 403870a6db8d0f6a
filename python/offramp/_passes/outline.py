"""Finds a model's repeated *blocks*, and its *entrances*: the modules that lead to them."""

from collections import Counter
from typing import NamedTuple

from torch import nn
from torch.jit import ScriptModule

from offramp._base import compiler_internals as dynamo

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


class Outline(NamedTuple):
    blocks: list[nn.Module]
    entrances: list[nn.Module]
    #: If not, the blocks are simply the model's parts.
    repeats: bool


def outline_of(model: nn.Module, most_bytes: int) -> Outline:
    """A module with more than `most_bytes` of weights is no block, but its parts may be."""
    model = dynamo.uncompiled(model)
    for repeats in (True, False):
        outline = Outline([], [], repeats)
        if _search(model, outline, most_bytes, takes_any=not repeats):
            return outline
    return Outline([], [model], False)


def _search(module: nn.Module, outline: Outline, most_bytes: int, takes_any: bool) -> bool:
    children = [dynamo.uncompiled(child) for child in module.children()]
    counts = Counter(map(type, children) if isinstance(module, _CONTAINERS) else ())
    has_blocks = False
    for child in children:
        is_wanted = takes_any or counts[type(child)] > 1
        size_bytes = sum(p.nbytes for p in child.parameters()) if is_wanted else 0
        if 0 < size_bytes <= most_bytes and _is_callable(child):
            outline.blocks.append(child)
            has_blocks = True
        else:
            has_blocks |= _search(child, outline, most_bytes, takes_any or size_bytes > most_bytes)
    if has_blocks and _is_callable(module):
        outline.entrances.append(module)
    return has_blocks


def _is_callable(module: nn.Module) -> bool:
    return not isinstance(module, ScriptModule) and type(module).forward is not nn.Module.forward
