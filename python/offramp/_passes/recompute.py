"""Checkpoints a block that the script did not, where running it twice does no harm."""

import pickle
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from offramp._base import hook_internals
from offramp._base import torch_internals as internals
from offramp._passes.tokenwise import is_of_transformers
from offramp._turns.state import ModuleState
from offramp._turns.variables import switches

#: Their hooks and modules are made to run under a checkpoint.
_LIBRARIES = (
    *("offramp.", "transformers.", "accelerate."),
    *("torch.nn.modules.", "peft.", "bitsandbytes."),
)
_VALUES = (Tensor, bool, int, float, str, type(None), torch.dtype, torch.device)
#: An attribute of a cache that blocks were not given.
_DROPPED = "offramp_was_dropped"


def is_cache(value: Any) -> bool:
    """One of Transformers' keys and values."""
    return isinstance(value, getattr(sys.modules.get("transformers.cache_utils"), "Cache", ()))


def asks_for_cache(args: Any, kwargs: Any) -> bool:
    """Whether a model's caller wants one, which is more than the default of its config."""
    caches = list(filter(is_cache, (*args, *kwargs.values())))
    if any(_DROPPED in vars(cache) for cache in caches):
        raise RuntimeError(
            "this cache was left empty so that its batch would fit the GPU. Pass use_cache=True "
            "to the forward that is to fill it"
        )
    return bool(caches) or kwargs.get("use_cache") is True


def without_cache(args: Any, kwargs: Any) -> tuple[Any, Any]:
    def drop(value: Any) -> Any:
        if is_cache(value):
            vars(value)[_DROPPED] = True
        return None if is_cache(value) else value

    kwargs = {name: name != "use_cache" and drop(value) for name, value in kwargs.items()}
    return tuple(map(drop, args)), kwargs


class Recomputer:
    """Blocks of Transformers are made for checkpoints. Any other kind must first be seen to leave
    its modules, its arguments and all generators but PyTorch's default ones alone."""

    def __init__(self) -> None:
        self._is_pure: dict[object, bool] = {}

    def may_repeat(self, block: nn.Module, args: Any, kwargs: Any) -> bool | None:
        """None until one of its kind has been watched."""
        for one in block.modules():
            keeps_statistics = one.training and vars(one).get("track_running_stats")
            if keeps_statistics or hook_internals.has_hooks(one, but_those_of=_LIBRARIES):
                return False
        if hook_internals.needs_its_cache(block):
            return False
        if is_of_transformers(block) and all(map(_is_of_a_library, block.modules())):
            return True
        leaves = internals.leaves_of((args, kwargs))
        has_values = all(isinstance(one, _VALUES) or is_cache(one) for one in leaves)
        return has_values and self._is_pure.get(_kind_of(block))

    def watch(self, block: nn.Module, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        state, before = _StateWithGenerators([block]), _marks(args, kwargs)
        result = call(*args, **kwargs)
        is_as_before = state.change() is None and _marks(args, kwargs) == before
        self._is_pure[_kind_of(block)] = is_as_before and not state.has_generators
        return result


class _StateWithGenerators(ModuleState):
    has_generators = False

    def _parts_of(self, value: Any) -> Iterable[Any]:
        is_numpy_s = type(value).__module__.startswith("numpy.random")
        self.has_generators |= is_numpy_s or isinstance(value, (torch.Generator, random.Random))
        return super()._parts_of(value)


def _is_of_a_library(module: nn.Module) -> bool:
    home = str(getattr(module.forward, "__module__", ""))
    return "forward" not in vars(module) and home.startswith(_LIBRARIES)


def _kind_of(block: nn.Module) -> object:
    return tuple((type(one), one.training, "forward" in vars(one)) for one in block.modules())


def _versions(nested: Any) -> list[tuple[int, int]]:
    leaves = internals.leaves_of(nested)
    return [(id(one), isinstance(one, Tensor) and internals.writes_to(one)) for one in leaves]


def _marks(args: Any, kwargs: Any) -> list[Any]:
    return [_versions((args, kwargs)), _Draws()]


def _numpy_state() -> bytes | None:
    """As bytes, since its arrays cannot be compared with `==`."""
    numpy = sys.modules.get("numpy.random")
    return None if numpy is None else pickle.dumps(numpy.get_state(legacy=False))


@dataclass
class _Draws:
    """The state of Python's and NumPy's default generators. A checkpoint keeps only PyTorch's."""

    python: Any = field(default_factory=random.getstate)
    numpy: Any = field(default_factory=_numpy_state)

    @contextmanager
    def repeated(self) -> Iterator[None]:
        present = _Draws()
        self._restore()
        try:
            yield
        finally:
            present._restore()

    def _restore(self) -> None:
        random.setstate(self.python)
        if self.numpy is not None:
            sys.modules["numpy.random"].set_state(pickle.loads(self.numpy))


def checkpointed(block: nn.Module, run: Callable[[Any, Any], Any], args: Any, kwargs: Any) -> Any:
    """Only the first tensor, and those in the graph, are saved and so may leave the card. The
    others, such as a mask, are the same for all blocks."""
    # The one that was watched may not have drawn, as the first under stochastic depth does not.
    if (state := _StateWithGenerators([block], switches())).has_generators:
        return run(args, kwargs)
    draws, has_drawn = _Draws(), False
    values = [*args, *kwargs.values()]
    tensors = [at for at, one in enumerate(values) if isinstance(one, Tensor)]
    places = [at for at in tensors if at == tensors[0] or values[at].requires_grad]
    saved, others = [values[at] for at in places], dict(enumerate(values))
    others.update(dict.fromkeys(places))
    count, names = len(args), list(kwargs)
    unsaved = [one for one in internals.leaves_of(list(others.values())) if isinstance(one, Tensor)]
    versions = _versions(unsaved)

    def again(*given: Tensor) -> Any:
        if _versions(unsaved) != versions:
            raise _written_since_forward(block, "one of its arguments")
        every = list((others | dict(zip(places, given, strict=True))).values())
        with _as_it_was(block, state), draws.repeated() if has_drawn else nullcontext():
            return run(tuple(every[:count]), dict(zip(names, every[count:], strict=True)))

    result = checkpoint(again, *saved, use_reentrant=False)
    has_drawn = _Draws() != draws
    return result


@contextmanager
def _as_it_was(block: nn.Module, state: ModuleState) -> Iterator[None]:
    """Between a forward and its backward, a script may call `eval()`, switch adapters, or leave
    `sdpa_kernel` or `functional_call`."""
    if (name := state.change(reads_values=False)) is None:
        yield
        return
    present = ModuleState([block], switches())
    try:
        if not state.restore():
            raise _written_since_forward(block, f"'{name}', or another of its tensors,")
        yield
    finally:
        present.restore()


def _written_since_forward(block: nn.Module, what: str) -> RuntimeError:
    return RuntimeError(
        f"a {type(block).__name__} runs again in backward so that its batch fits the GPU, but "
        f"{what} has been modified by an inplace operation since the forward. Write to a clone, "
        "or after the backward"
    )
