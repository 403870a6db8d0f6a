"""One lock for all that threads share behind the gate: caches, loans and unreported writes.

It is taken before any of the engine's own, and is never held while autograd runs.
"""

import os
import threading

GATE_LOCK = threading.RLock()
# The thread that holds it may not exist in the child.
os.register_at_fork(after_in_child=GATE_LOCK._at_fork_reinit)  # type: ignore[attr-defined]
