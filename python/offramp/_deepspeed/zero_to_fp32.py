"""`deepspeed.utils.zero_to_fp32`, for DeepSpeed's checkpoints and for Offramp's."""

import importlib
import json
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from offramp import _checkpoint

_Path = str | os.PathLike[str]


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: _Path,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
    lazy_mode: bool = False,
) -> dict[str, Tensor]:
    """The masters and the buffers, on the CPU. With `lazy_mode`, each is read when it is used."""
    if (saved := _checkpoint.open_saved(checkpoint_dir, tag)) is None:
        raise ValueError(f"{checkpoint_dir} has no file 'latest'. Name a tag")
    entries = saved.weights(torch.float32, with_frozen=not exclude_frozen_parameters)
    return entries if lazy_mode else _read(entries)


def load_state_dict_from_zero_checkpoint(
    model: nn.Module, checkpoint_dir: _Path, tag: str | None = None
) -> nn.Module:
    """Moves the model to the CPU, and loads the tensors that both have."""
    entries = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag, lazy_mode=True)
    model.cpu().load_state_dict(entries, strict=False)
    return model


def convert_zero_checkpoint_to_fp32_state_dict(
    checkpoint_dir: _Path,
    output_dir: _Path,
    max_shard_size: str | int | None = "5GB",
    safe_serialization: bool = False,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    """Writes files that Transformers loads. RAM holds one shard at a time."""
    entries = get_fp32_state_dict_from_zero_checkpoint(
        checkpoint_dir, tag, exclude_frozen_parameters, lazy_mode=True
    )
    (folder := Path(output_dir)).mkdir(parents=True, exist_ok=True)
    pattern = "model{suffix}.safetensors" if safe_serialization else "pytorch_model{suffix}.bin"
    shards = {(whole := pattern.format(suffix="")): list(entries)}
    if max_shard_size is not None:
        split: Any = importlib.import_module(
            "huggingface_hub"
        ).split_state_dict_into_shards_factory(
            entries,
            get_storage_size=lambda tensor: tensor.nbytes,
            get_storage_id=id,
            filename_pattern=pattern,
            max_shard_size=max_shard_size,
        )
        shards = split.filename_to_tensors
    for name, keys in shards.items():
        shard = {key: entries[key] for key in keys}
        if safe_serialization:
            _checkpoint.save_safetensors(shard, str(folder / name))
        else:
            torch.save(_read(shard), folder / name)
    if len(shards) > 1:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / f"{whole}.index.json").write_text(json.dumps(index, indent=2))


def _read(entries: dict[str, Tensor]) -> dict[str, Tensor]:
    """Tied weights stay one tensor."""
    values = {at: entry.clone() for at, entry in {id(e): e for e in entries.values()}.items()}
    return {key: values[id(entry)] for key, entry in entries.items()}
