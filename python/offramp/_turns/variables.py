"""State that lies on no module: PyTorch's switches, and the variables that the script's code names.

Installed libraries are left out. What they keep is mostly caches, which change with each new shape.
"""

import dis
import sys
import sysconfig
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch

_ABSENT = object()
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
#: Wherever they are installed.
_LIBRARIES = {"offramp", "torch", "transformers", "peft"}


class Variable(NamedTuple):
    name: str
    read: Callable[[], Any]
    write: Callable[[Any], object]


def switches() -> Iterator[Variable]:
    """Those that PyTorch has once for all threads, and that a script may set for one forward."""
    cuda = torch.backends.cuda
    for kernel in ("flash", "mem_efficient", "math", "cudnn"):
        read, write = (getattr(cuda, one % kernel) for one in ("%s_sdp_enabled", "enable_%s_sdp"))
        yield Variable("sdpa_kernel", read, write)
    for name in ("enabled", "benchmark", "deterministic"):
        yield _attribute(torch.backends.cudnn, name)._replace(name=f"cudnn.{name}")
    yield Variable("default_dtype", torch.get_default_dtype, torch.set_default_dtype)
    mode = torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode
    yield Variable("deterministic_algorithms", *mode)
    if _precision() is not None:
        yield Variable("float32_matmul_precision", _precision, torch.set_float32_matmul_precision)


def _attribute(owner: object, name: str) -> Variable:
    def write(value: Any) -> None:
        delattr(owner, name) if value is _ABSENT else setattr(owner, name, value)

    return Variable(name, partial(getattr, owner, name, _ABSENT), write)


def gradient_of(leaf: torch.Tensor) -> Variable:
    """It does not keep the leaf, which may be an activation."""
    ref = weakref.ref(leaf)
    return Variable(
        "grad", lambda: getattr(ref(), "grad", None), lambda value: setattr(ref(), "grad", value)
    )


def is_script_s(kind: type) -> bool:
    home = sys.modules.get(kind.__module__)
    return home is not None and _is_script(vars(home))


def variables_of(code: Any) -> Iterator[Variable]:
    """Those through which a class or a function of the script may pass something on."""
    if isinstance(code, type):
        for kind in filter(is_script_s, code.__mro__):
            names = (one for one in vars(kind) if one == "__call__" or not one.startswith("__"))
            for name in names:
                yield Variable(name, partial(vars(kind).get, name), _attribute(kind, name).write)
    elif isinstance(code, FunctionType) and _is_script(code.__globals__):
        yield from map(_cell, code.__code__.co_freevars, code.__closure__ or ())
        for name in _globals_named_by(code.__code__):
            yield _entry(code.__globals__, name)
            home = code.__globals__.get(name)
            if isinstance(home, ModuleType) and _is_script(vars(home)):
                yield from (_entry(vars(home), one) for one in code.__code__.co_names)


def wrapped_in(code: Any) -> list[Any]:
    """The function behind a method, a partial or a decorator, and what the script binds to it."""
    if isinstance(code, staticmethod | classmethod):
        return [code.__func__]
    if isinstance(code, FunctionType):
        return [vars(code).get("__wrapped__")]
    if isinstance(code, MethodType):
        inner, bound = code.__func__, [code.__self__]
    elif isinstance(code, partial):
        inner, bound = code.func, [*code.args, *code.keywords.values()]
    else:
        return []
    is_own = _is_script(getattr(inner, "__globals__", {})) or is_script_s(type(inner))
    return [inner, *bound] if is_own else [inner]


def _is_script(home: dict[str, Any]) -> bool:
    """Of a Python module's globals. A notebook's have no file."""
    name, path = str(home.get("__name__")), home.get("__file__")
    if not isinstance(path, str):
        return name == "__main__"
    is_installed = "-packages/" in path or path.startswith(_STANDARD_LIBRARY)
    return not is_installed and name.partition(".")[0] not in _LIBRARIES


@lru_cache(4096)
def _globals_named_by(code: CodeType) -> frozenset[str]:
    own = (one.argval for one in dis.get_instructions(code) if one.opname.endswith("_GLOBAL"))
    inner = (_globals_named_by(one) for one in code.co_consts if isinstance(one, CodeType))
    return frozenset(own).union(*inner)


def _entry(table: dict[str, Any], name: str) -> Variable:
    def write(value: Any) -> None:
        table.pop(name) if value is _ABSENT else table.update({name: value})

    return Variable(name, partial(table.get, name, _ABSENT), write)


def _cell(name: str, cell: CellType) -> Variable:
    def read() -> Any:
        with suppress(ValueError):
            return cell.cell_contents
        return _ABSENT

    return Variable(name, read, _attribute(cell, "cell_contents").write)


def _precision() -> str | None:
    with suppress(RuntimeError):  # The script has set it for one backend alone.
        return torch.get_float32_matmul_precision()
    return None
