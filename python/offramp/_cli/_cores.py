"""`python -m offramp._cli._cores CORES COMMAND...` runs a rank on its share of the cores."""

import os
import re
import sys


def parse_cores(text: str | None) -> list[int]:
    """Those in a list such as `0-3,8`, or all that this process may use."""
    allowed = os.sched_getaffinity(0)
    if text is None:
        return sorted(allowed)
    cores: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,5})(?:-(\d{1,5}))?\s*", part)
        if not match or not (listed := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise ValueError(f"--bind_core_list takes a list such as 0-3,8, not {text}")
        cores += listed
    if absent := set(cores) - allowed:
        raise ValueError(f"--bind_core_list names core {min(absent)}, which this job may not use")
    return list(dict.fromkeys(cores))


def _main() -> None:
    cores, command = parse_cores(sys.argv[1]), sys.argv[2:]
    rank, ranks = (int(os.environ[name]) for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE"))
    start, stop = (at * len(cores) // ranks for at in (rank, rank + 1))
    own = cores[start : max(stop, start + 1)]
    os.sched_setaffinity(0, own)
    os.execvpe(command[0], command, os.environ | {"OMP_NUM_THREADS": str(len(own))})


if __name__ == "__main__":
    _main()
