"""Takes over a module's calls, hooks included, as to open its site for each."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from offramp._base import compiler_internals as dynamo

#: It gets the module, the call of its hooks and its forward, and the arguments of both kinds.
Runner = Callable[[nn.Module, Any, Any, Any], Any]


def run_plainly(_: nn.Module, call: Any, args: Any, kwargs: Any) -> Any:
    return call(*args, **kwargs)


class SiteCall:
    """It lies where `Module.compile` would put the compiled call, which copies of a module and
    pickles leave out. A hook could not do its work, since Ctrl-C ends a call without one."""

    def __init__(self, module: nn.Module, run: Runner) -> None:
        self._module, self._run = weakref.ref(module), run
        if not dynamo.is_compiled(module):
            dynamo.replace_call(module, self)

    @dynamo.ends_graph
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        assert module is not None
        if dynamo.dynamo_callback():
            return dynamo.call_of(module)(*args, **kwargs)
        return self._run(module, dynamo.call_of(module), args, kwargs)

    def __bool__(self) -> bool:
        return False  # Libraries ask this of a module, to tell whether it is compiled.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def remove(self) -> None:
        if (module := self._module()) is not None:
            dynamo.restore_call(module, self)
