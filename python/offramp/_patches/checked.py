"""What Offramp replaces in other libraries, checked before it is replaced.

A patch that misses its target would change nothing, and the job might train wrongly in silence.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any


def target(owner: Any, name: str, takes: Iterable[str] = (), uses: Iterable[str] = ()) -> Any:
    """The attribute `name` of a module or a class. It must have the parameters in `takes`, and
    its code must mention the names in `uses`."""
    if (found := getattr(owner, name, None)) is None:
        raise _misfit(owner, name, "exist")
    for parameter in takes:
        if parameter not in inspect.signature(found).parameters:
            raise _misfit(owner, name, f"take '{parameter}'")
    for used in uses:
        if used not in inspect.unwrap(found).__code__.co_names:
            raise _misfit(owner, name, f"use '{used}'")
    return found


def around(
    owner: Any,
    name: str,
    ours: Callable[..., Any],
    takes: Iterable[str] = (),
    uses: Iterable[str] = (),
) -> None:
    """Replaces a function of a module or a class with `ours`, which gets it as first argument."""
    theirs, kind = target(owner, name, takes, uses), type(inspect.getattr_static(owner, name))
    theirs = theirs.__func__ if kind is classmethod else theirs

    @functools.wraps(theirs)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return ours(theirs, *args, **kwargs)

    setattr(owner, name, kind(replacement) if kind in (classmethod, staticmethod) else replacement)


def _misfit(owner: Any, name: str, expectation: str) -> RuntimeError:
    path = owner.__name__ if inspect.ismodule(owner) else f"{owner.__module__}.{owner.__name__}"
    library = path.partition(".")[0]
    version = getattr(sys.modules.get(library), "__version__", "of an unknown version")
    return RuntimeError(
        f"Offramp cannot work with {library} {version}: it needs {path}.{name} to {expectation}. "
        f"Install a version of {library} that Offramp's manual names, or a newer Offramp"
    )
