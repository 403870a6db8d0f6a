"""How much of the weights a device may hold. The planner uses this too, without PyTorch."""

import sys
from typing import Any

#: DeepSpeed's default for stage3_max_live_parameters.
_LIVE_PARAMETERS = 1_000_000_000
#: On the CPU the cache is RAM too, which a job whose weights had to spill is short of.
_SPILLED_CPU_CACHE_BYTES = 256 << 20


def streams_weights(resolved: dict[str, Any]) -> bool:
    offloads = resolved["parameter_offload"]["device"] != "none"
    return bool(offloads or resolved["device_memory_bytes"] is not None)


def cache_limit_bytes(
    resolved: dict[str, Any], weight_bytes: int, element_bytes: int, ranks: int, spills_on_cpu: bool
) -> int | None:
    """The bound of the cache; None if there is none, since the device simply keeps all weights."""
    streams, live = streams_weights(resolved), resolved["max_live_parameters"]
    if resolved["device_memory_bytes"] is not None:
        limit_bytes: int = resolved["device_memory_bytes"]
    elif streams and live is not None:
        limit_bytes = live * element_bytes
    elif spills_on_cpu:
        limit_bytes = _SPILLED_CPU_CACHE_BYTES
    else:
        limit_bytes = _LIVE_PARAMETERS * element_bytes if streams else sys.maxsize
    return None if weight_bytes <= limit_bytes and ranks == 1 and not spills_on_cpu else limit_bytes
