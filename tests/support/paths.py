"""Where the tests are, and how another process finds their modules."""

import os
from pathlib import Path

TESTS = Path(__file__).parent.parent
ROOT = TESTS.parent
#: Modules import each other by their bare names, whichever folder they are in.
FOLDERS = sorted({str(TESTS), *(str(module.parent) for module in TESTS.glob("*/*.py"))})


def with_test_modules():
    """This environment, for a process that imports what the tests do."""
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return os.environ | {"PYTHONPATH": os.pathsep.join(dict.fromkeys([*inherited, *FOLDERS]))}
