"""Write a checkpoint's model as ordinary safetensors.

A folder gets the model as it came, with its tokenizer and its other files. For a LoRA run it gets
the adapter, as PEFT saves it, or with --merge the base with the adapter merged in. A .safetensors
file gets the model's state_dict().
"""

import argparse
import json
import re
import sys
from pathlib import Path
from typing import Any

from offramp import _native
from offramp._base import hub
from offramp._base.progress import byte_progress
from offramp._cli import _companions as companions

_TRAINERS_CHECKPOINT = re.compile(r"checkpoint-(\d+)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint", help="a save_dir, the folder of one of its tags, or Trainer's output folder"
    )
    parser.add_argument("out", help="a folder for from_pretrained, or a .safetensors file")
    parser.add_argument("--tag", help="default: the latest")
    parser.add_argument("--dtype", choices=["fp32", "bf16", "fp16"], help="default: the model's")
    parser.add_argument("--merge", action="store_true", help="merge a LoRA adapter into its base")
    parser.add_argument(
        "--base",
        help="the pretrained model, as a folder or a name in the Hub's cache; default: the one "
        "that the run loaded",
    )


def run(arguments: argparse.Namespace) -> int:
    checkpoint, out = _open(Path(arguments.checkpoint), arguments.tag), Path(arguments.out)
    model = json.loads(checkpoint.model())
    base = _find_base(model, arguments.base)
    is_folder = out.suffix != ".safetensors"
    if is_folder and "origin" not in model:
        model = _with_origin(checkpoint, model, base, arguments.merge)
    with byte_progress("exporting", None) as progress:
        if arguments.merge:
            is_named = arguments.base is not None
            path = checkpoint.merge(base, is_named, out, arguments.dtype, progress)
        else:
            path = checkpoint.export(out, arguments.dtype, progress)
    if is_folder and (model.get("config") or model.get("adapter")):
        _add_companions(Path(checkpoint.folder()), model.get("origin", {}), base, out)
    if is_folder and not model.get("adapter") and "remark" in model.get("origin", {}):
        _note_own_names(model["origin"]["remark"])
    print(f"wrote {path}")
    return 0


def _open(root: Path, tag: str | None) -> _native.Checkpoint:
    steps = {
        int(match[1]): folder
        for folder in root.glob("checkpoint-*")
        if (match := _TRAINERS_CHECKPOINT.fullmatch(folder.name))
    }
    for folder in (root, *(steps[step] for step in sorted(steps, reverse=True))):
        # A save that was killed has no file `latest` yet, and so is passed over.
        if (checkpoint := _open_in(folder, tag)) is not None:
            if folder != root:
                _note(f"the newest checkpoint is {folder}")
            return checkpoint
    raise FileNotFoundError(
        f"{root} has neither a file 'latest' nor a manifest, nor a checkpoint of Trainer's that "
        "has. Name a tag"
    )


def _open_in(root: Path, tag: str | None) -> _native.Checkpoint | None:
    if (folder := _native.Checkpoint.find_foreign(root, tag)) is None:
        return _native.Checkpoint.open(root, tag, 0, 1)
    from offramp._checkpoint.foreign import SavedByDeepSpeed

    return SavedByDeepSpeed(folder, with_configs=True).native


def _find_base(model: dict[str, Any], named: str | None) -> Path | None:
    if named is not None:
        if (folder := hub.folder_of(named)) is None:
            raise FileNotFoundError(f"--base {named} is neither a folder nor in the Hub's cache")
        return folder
    if origin := model.get("origin"):
        return hub.folder_of(origin["source"], origin["revision"])
    options = model.get("adapter", {}).get("config", {})
    return hub.folder_of(options.get("base_model_name_or_path"), options.get("revision"))


def _with_origin(
    checkpoint: _native.Checkpoint, model: dict[str, Any], base: Path | None, merges: bool
) -> dict[str, Any]:
    """Works out what DeepSpeed and version 1 did not save, if this export needs it."""
    if not (model.get("adapter") if merges else model["config"] and not model.get("adapter")):
        return model
    try:
        from offramp._checkpoint import rebuilt

        described = rebuilt.describe(model, base)
    except Exception as cause:  # Transformers may be missing, or may not know the model.
        if merges:
            raise ValueError(f"cannot merge the adapter: {cause}") from cause
        _note_own_names(str(cause))
        return model
    checkpoint.set_origin(*(json.dumps(described[key]) for key in ("origin", "adapter")))
    return model | described


def _add_companions(tag: Path, origin: dict[str, Any], base: Path | None, out: Path) -> None:
    """Those that the script saved beside the checkpoint come before the base's."""
    beside = tag.absolute().parent
    is_trainers = _TRAINERS_CHECKPOINT.fullmatch(beside.name)
    bases = [base] if base else []
    folders = [beside, *([beside.parent] if is_trainers else []), *bases]
    if not companions.copy(companions.TOKENIZER, folders, out):
        _note("found no tokenizer beside the checkpoint or in the base, which --base can name")
    companions.copy(companions.PROCESSOR, folders, out)
    if text := origin.get("generation_config"):
        (path := out / companions.GENERATION_CONFIG[0]).unlink(missing_ok=True)
        path.write_text(text, encoding="utf-8")
    else:
        companions.copy(companions.GENERATION_CONFIG, folders, out)
    if any(b'"auto_map"' in path.read_bytes() for path in out.glob("*config.json")):
        companions.copy(companions.CODE, [*([beside] if is_trainers else []), *bases], out)


def _note_own_names(cause: str) -> None:
    _note(f"the tensors keep the names that the model has in memory ({cause})")


def _note(text: str) -> None:
    print(f"offramp export: {text}", file=sys.stderr)
