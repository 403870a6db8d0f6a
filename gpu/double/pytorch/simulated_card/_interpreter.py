"""Gives Triton's interpreter what the kernels of losses and norms need: functions of CUDA's math
library, and loops whose bounds are arguments."""

import importlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

_AS_IN_NUMPY = ("exp", "exp2", "expm1", "log", "log1p", "log2", "rint", "sqrt", "tanh")
_FUNCTIONS: dict[str, Callable[[Any], Any]] = {name: getattr(np, name) for name in _AS_IN_NUMPY} | {
    "erf": lambda values: np.vectorize(math.erf, [values.dtype])(values),
    "rsqrt": lambda values: 1 / np.sqrt(values),
}


def install() -> None:
    # Kernels take them from either, and the interpreter gives None for the first's.
    for place in ("libdevice", "cuda.libdevice"):
        module = importlib.import_module(f"triton.language.extra.{place}")
        vars(module).update({name: partial(_apply, one) for name, one in _FUNCTIONS.items()})
    interpreter: Any = importlib.import_module("triton.runtime.interpreter")
    interpreter._patch_lang_tensor = partial(_patch_tensor, interpreter._patch_lang_tensor)


def _patch_tensor(theirs: Callable[[Any, Any], None], tensor: Any, scope: Any) -> None:
    theirs(tensor, scope)
    # Triton 3.6 calls `int` on an array of one element, which NumPy 2.4 refuses.
    scope.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))


def _apply(function: Callable[[Any], Any], block: Any) -> Any:
    builder = importlib.import_module("triton.runtime.interpreter").interpreter_builder
    return type(block)(builder.unary_op(block.handle, function), block.type)
