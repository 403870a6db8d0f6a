"""What `initialize` does differently for a script that has no config."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

#: The engine's advice in a refusal for want of RAM, which names keys of a config.
_ADVICE = re.compile(r"\. (Raise it|Set zero_optimization).*?(?=\. [A-Z]|$)")
_CAP = "offramp.host_memory allows"


@contextmanager
def advising_without_config(has_drive: bool) -> Iterator[None]:
    """A refusal for want of RAM keeps its figures, and names the drive as the way out."""
    try:
        yield
    except (MemoryError, ValueError) as refusal:
        if _ADVICE.search(message := str(refusal)):
            advice = (
                ". That is with all that a drive can take, so it needs more RAM"
                if has_drive
                else ". Name a folder on a fast drive, with --nvme-path or nvme_path="
            )
            refusal.args = (
                _ADVICE.sub(advice, message.replace(_CAP, "this machine's RAM allows")),
            )
        raise
