"""What `initialize` does differently for a script that has no config."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from torch.optim import Optimizer

from offramp._runtime.managed import manager_of

#: The engine's advice in a refusal for want of RAM, which names keys of a config.
_ADVICE = re.compile(r"\. (Raise it|Set zero_optimization).*?(?=\. [A-Z]|$)")
_CAP = "offramp.host_memory allows"


def refuse_second_optimizer(optimizer: Optimizer) -> None:
    """One for another part of the same model would end the first one's engine, and its state."""
    own = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
    for earlier in filter(None, set(map(manager_of, own))):
        is_in_use = earlier.client is not None and any(
            slot.parameter.requires_grad for slot in earlier.trained
        )
        if is_in_use and not any(map(earlier.trained_slot, own)):
            raise ValueError(
                "another optimizer trains the rest of this model. Use parameter groups in place of "
                "several optimizers, or give initialize each one with only its own module as model="
            )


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
