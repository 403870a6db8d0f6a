"""A note, beside the service's save of a job, of a checkpoint that the script has saved since.

A service that is killed saves nothing. Without the note, the next would take the job back to the
last stop, and the script would then write over its own later work.
"""

import json
import os
from contextlib import suppress
from pathlib import Path


def note(saves: str, root: str | os.PathLike[str], tag: str) -> None:
    with suppress(FileNotFoundError):  # The service has never saved this job.
        path, stamp = _place(saves)
        draft = path.with_suffix(".new")
        draft.write_text(json.dumps({"after": stamp, "root": os.path.abspath(root), "tag": tag}))
        draft.replace(path)


def find(saves: str) -> tuple[str, str] | None:
    """Its folder and tag, unless the service has saved again or the checkpoint has gone."""
    with suppress(FileNotFoundError, json.JSONDecodeError):
        path, stamp = _place(saves)
        noted = json.loads(path.read_text())
        if noted["after"] == stamp and Path(noted["root"], noted["tag"]).is_dir():
            return noted["root"], noted["tag"]
    return None


def _place(saves: str) -> tuple[Path, int]:
    """The note lies in the save's own folder, and so goes with it."""
    latest = Path(saves, "latest")
    return Path(saves, latest.read_text().strip(), "later_save.json"), latest.stat().st_mtime_ns
