"""The checkpoint that each model last saved or loaded, whose frozen weights its next save shares.

The folders of saves need not be neighbours: Accelerate and Lightning give each a root of its own.
"""

import os
from weakref import WeakKeyDictionary

from offramp._runtime.managed import ManagedModel

_FOLDERS: WeakKeyDictionary[ManagedModel, str] = WeakKeyDictionary()


def note(managed: ManagedModel, folder: str) -> None:
    _FOLDERS[managed] = os.path.abspath(folder)


def find(managed: ManagedModel) -> str | None:
    return _FOLDERS.get(managed)
