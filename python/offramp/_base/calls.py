"""The engine's seldom-made calls, which cross the binding as JSON."""

import json
from collections.abc import Callable
from typing import Any

from offramp import _native


def ask(
    native: _native.Engine,
    call: str,
    progress: Callable[[int], object] = lambda _: None,
    **arguments: object,
) -> Any:
    return json.loads(native.ask(json.dumps({call: arguments} if arguments else call), progress))
