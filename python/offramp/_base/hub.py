"""Finds the folder that `from_pretrained` read for a name, without the network."""

from contextlib import suppress
from pathlib import Path


def folder_of(name: str | None, revision: str | None = None) -> Path | None:
    if not name:
        return None
    if Path(name).is_dir():
        return Path(name)
    with suppress(ImportError, ValueError):  # A path that has gone is no name on the Hub.
        from huggingface_hub import try_to_load_from_cache

        if isinstance(
            config := try_to_load_from_cache(name, "config.json", revision=revision), str
        ):
            return Path(config).parent
    return None
