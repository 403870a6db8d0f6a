"""Python imports this as it starts, because `offramp run` puts this folder on PYTHONPATH.

So the script is the real `__main__`, and the workers that it spawns can import it again.
"""

import importlib.machinery
import importlib.util
import os
import sys


def _run_the_hidden_one() -> None:
    """Runs the environment's own `sitecustomize`, if it has one."""
    here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


try:
    _run_the_hidden_one()
finally:
    import offramp

    offramp.replace_deepspeed()
