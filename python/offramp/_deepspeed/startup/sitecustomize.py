"""Python imports this as it starts, since `offramp run` and `exec` put this folder on PYTHONPATH.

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


class _WithoutOfframp:
    """A job may start any Python. One that lacks Offramp must not quietly train on DeepSpeed."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "deepspeed":
            raise ImportError(f"this job runs on Offramp, which {sys.executable} does not have")


try:
    _run_the_hidden_one()
finally:
    if importlib.util.find_spec("offramp") is None:
        sys.meta_path.insert(0, _WithoutOfframp())
    else:
        import offramp._auto

        offramp.replace_deepspeed()
        offramp._auto.start_launched_process()
