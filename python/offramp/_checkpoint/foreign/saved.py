"""A folder that DeepSpeed saved, described as the engine describes one of its own."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from offramp import _native
from offramp._base.progress import byte_progress
from offramp._checkpoint.foreign.partitions import Partitions, cut_evenly
from offramp._checkpoint.foreign.pickles import Pickle, Run
from offramp._checkpoint.inventory import STORED_TYPES, Item, order_of
from offramp._checkpoint.saved import Saved
from offramp._checkpoint.training_state import RATES
from offramp._runtime.state import TrainingState

_UNSUPPORTED = {
    r"layer_\d+-model.*": "a pipeline",
    r".*expert_\d+_.*|expp_rank_.*": "expert parallelism",
    r".*mp_rank_(?!00_).*": "model parallelism",
}
#: The rest of a model file is the script's `client_state`.
_DEEPSPEEDS_OWN = {
    *("module", "buffer_names", "optimizer", "param_shapes", "shared_params", "lr_scheduler"),
    *("frozen_param_shapes", "frozen_param_fragments", "data_sampler", "random_ltd"),
    *("skipped_steps", "global_steps", "global_samples", "dp_world_size", "mp_world_size"),
    *("ds_config", "ds_version", "sparse_tensor_module_names", "csr_tensor_module_names"),
    *("checkpoint_parallel_dimensions", "universal_checkpoint_info"),
}
_STAGE_3_MODEL = "zero_pp_rank_{}_mp_rank_00_model_states.pt"


class SavedByDeepSpeed(Saved):
    def __init__(
        self, folder: str, rank: int = 0, ranks: int = 1, with_configs: bool = False
    ) -> None:
        """Checks this rank's part of the files. `with_configs` takes in the configs of the model
        and of its adapter, which Trainer saves beside the folder."""
        self._folder = folder
        with self._refusing():
            self._open_files()
            self._check((self._models + self._optimizers)[rank::ranks], shows_progress=rank == 0)
            description = self._describe()
            description["model"] |= (
                _configs_in(Path(folder).absolute().parent) if with_configs else {}
            )
        self._description = json.dumps(description)
        super().__init__(_native.Checkpoint.open_foreign(folder, self._description))

    def verification(self) -> tuple[str, dict[str, str]]:
        folder = os.path.abspath(self._folder)
        return "verify_foreign", {"folder": folder, "description": self._description}

    def state(self, training: TrainingState, items: list[Item]) -> dict[str, Any]:
        first = self._models[0]
        steps, saved = first.contents["global_steps"], first.contents
        others = {
            key: entry for key, entry in saved["module"].items() if not _is_weight(key, entry)
        }
        return {
            "counters": {
                "global_steps": steps,
                "micro_steps": steps * training.window.length,
                "skipped_steps": saved["skipped_steps"],
            },
            "window_position": 0,
            "groups": [self._group_like(group, items) for group in training.groups],
            "scheduler": _named(first.with_values(saved["lr_scheduler"]), training),
            "extra_state": first.with_values(others),
            "client_state": first.with_values(
                {key: value for key, value in saved.items() if key not in _DEEPSPEEDS_OWN}
            ),
        }

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except ValueError as cause:
            raise ValueError(f"cannot load DeepSpeed's {self._folder}: {cause}") from cause
        except (AttributeError, LookupError, RecursionError, TypeError) as cause:
            raise ValueError(
                f"cannot load DeepSpeed's {self._folder}: its files are not laid out as ZeRO "
                f"stages 1 to 3 leave them ({cause!r})"
            ) from cause

    def _open_files(self) -> None:
        folder, names = self._folder, os.listdir(self._folder)
        for pattern, kind in _UNSUPPORTED.items():
            if any(re.fullmatch(pattern, name) for name in names):
                raise ValueError(f"it was trained with {kind}, which Offramp does not have")
        if "zero" in names:
            raise ValueError("it is a universal checkpoint. Name the one that it was made from")
        self._is_stage_3 = any(re.fullmatch(_STAGE_3_MODEL.format(r"\d+"), name) for name in names)
        name = _STAGE_3_MODEL.format(0) if self._is_stage_3 else "mp_rank_00_model_states.pt"
        self._models, self._optimizers = [Pickle(folder, name)], []
        saved = self._models[0].contents
        ranks = range(saved["dp_world_size"])
        if self._is_stage_3:
            self._models += (Pickle(folder, _STAGE_3_MODEL.format(rank)) for rank in ranks[1:])
        # Below stage 3 the model file has whole weights, and people delete the rest to save room.
        is_kept = self._is_stage_3 or any(name.endswith("_optim_states.pt") for name in names)
        self._partitions: Partitions | None = None
        if saved.get("param_shapes") is not None and is_kept:
            prefix = "bf16_" * any(name.startswith("bf16_zero_") for name in names)
            name = prefix + "zero_pp_rank_{}_mp_rank_00_optim_states.pt"
            self._optimizers = [Pickle(folder, name.format(rank)) for rank in ranks]

    def _check(self, files: list[Pickle], shows_progress: bool) -> None:
        total_bytes = sum(file.size_bytes for file in files)
        with byte_progress("checking", total_bytes, shows_progress) as progress:
            for file in files:
                file.check_tensors(progress)

    def _describe(self) -> dict[str, Any]:
        saved = self._models[0].contents
        if self._optimizers:
            bundles = saved["param_shapes"]
            self._partitions = Partitions(self._folder, self._optimizers, bundles, self._is_stage_3)
        keys: dict[str, list[str]] = {}
        for key, entry in saved["module"].items():
            if _is_weight(key, entry):
                keys.setdefault((saved.get("shared_params") or {}).get(key, key), []).append(key)
        files: dict[str, int] = {}
        tensors, places = [], {}
        for name in keys:
            if (located := self._locate(name, saved["module"][keys[name][0]])) is None:
                continue
            tensor, runs = located
            tensors.append({"name": name, "keys": keys[name], **tensor})
            places[name] = {role: _place(own, files) for role, own in runs.items()}
        partitions = self._partitions
        trained = partitions.trained if partitions else {}
        without_frozen = bool(trained) and saved.get("frozen_param_shapes") is None
        return {
            "model": {"tensors": tensors, "without_frozen": without_frozen, "config": None},
            "optimizer": {
                "name": partitions.optimizer if partitions else "no ZeRO optimizer",
                "step_counts": {name: one.steps for name, one in trained.items()},
                "gradients": [],
                "policy": _policy(partitions and partitions.loss_scaler),
            },
            "files": list(files),
            "places": places,
        }

    def _locate(
        self, name: str, entry: Tensor
    ) -> tuple[dict[str, Any], dict[str, list[Run]]] | None:
        """A tensor as a manifest lists it, and its runs for each role. None if it was left out."""
        first = self._models[0]
        saved = first.contents
        listed: dict[str, Any] = {"dtype": STORED_TYPES[entry.dtype], "order": []}
        if self._partitions and (trained := self._partitions.trained.get(name)):
            # Before the first step there are masters, but no moments.
            kind = "trained" if len(trained.runs) > 1 else "frozen"
            return listed | {"kind": kind, "shape": trained.shape}, trained.runs
        shape = (saved.get("frozen_param_shapes") or {}).get(name)
        if self._is_stage_3 and shape is not None:
            parts = [
                one.run_of(one.contents["frozen_param_fragments"][name]) for one in self._models
            ]
            runs = cut_evenly(parts, 0, shape.numel())
            return listed | {"kind": "frozen", "shape": list(shape)}, {"weights": runs}
        # The scales of a quantized weight are under that weight's own key.
        is_buffer = name in saved["buffer_names"] or name.rpartition(".")[0] in saved["module"]
        if self._is_stage_3 and not is_buffer and not entry.numel():
            return None  # The second name of a tied weight stays behind as a placeholder.
        listed |= {"kind": "buffer" if is_buffer else "frozen", "order": order_of(entry)}
        return listed | {"shape": list(entry.shape)}, {"weights": [first.run_of(entry)]}

    def _group_like(self, own: dict[str, Any], items: list[Item]) -> dict[str, Any]:
        """The saved group with the same parameters. DeepSpeed drops the groups that are empty."""
        trained = self._partitions.trained if self._partitions else {}
        members = set(map(id, own["params"]))
        names = (item.name for item in items if id(item.tensor) in members)
        at = next((trained[name].group for name in names if name in trained), None)
        if at is None or not (self._partitions and self._partitions.groups):
            return {"params": []}
        # Which kernel ran the update is DeepSpeed's own affair.
        wanted = {*own, *RATES, "bias_correction"} - {"capturable", "foreach", "fused"}
        options = {
            key: value for key, value in self._partitions.groups[at].items() if key in wanted
        }
        return options | {"params": [name for name, one in trained.items() if one.group == at]}


def _is_weight(key: str, entry: object) -> bool:
    return isinstance(entry, Tensor) and not key.endswith("_extra_state")


def _place(runs: list[Run], files: dict[str, int]) -> dict[str, Any]:
    """Numbers the `files` as it meets them."""
    extents = [
        {
            "file": files.setdefault(run.file, len(files)),
            "offset_bytes": run.offset_bytes,
            "len_bytes": run.elements * run.dtype.itemsize,
        }
        for run in runs
        if run.elements
    ]
    return {"dtype": STORED_TYPES[runs[0].dtype], "extents": extents}


def _policy(scaler: Any) -> dict[str, Any]:
    counts = None
    if hasattr(scaler, "cur_iter"):
        counts = [scaler.cur_hysteresis, scaler.cur_iter - scaler.last_overflow_iter - 1]
    scale = float(getattr(scaler, "cur_scale", 1))
    return {"loss_scale": scale, "dynamic_scale": counts, "skips_in_a_row": 0, "hopeless_skips": 0}


def _named(
    saved: dict[str, Any] | None, training: TrainingState
) -> tuple[str, dict[str, Any]] | None:
    """DeepSpeed does not save the scheduler's class, so its fields have to tell."""
    if saved is None or not hasattr(scheduler := training.scheduler, "state_dict"):
        return None
    saved = with_empty_groups(saved, scheduler.state_dict(), training.groups)
    theirs, ours = fields_of(saved), fields_of(scheduler.state_dict())
    return type(scheduler).__name__ if theirs == ours else f"one with {', '.join(theirs)}", saved


def fields_of(state: dict[str, Any]) -> list[str]:
    """A scheduler's. The private ones, and `verbose`, come and go with PyTorch's releases."""
    return sorted(key for key in state if not key.startswith("_") and key != "verbose")


def with_empty_groups(saved: Any, own: Any, groups: list[dict[str, Any]]) -> Any:
    """A scheduler's `saved` state, with its `own` values for the groups that DeepSpeed drops."""
    if isinstance(saved, dict) and isinstance(own, dict):
        return type(saved)({k: with_empty_groups(v, own.get(k), groups) for k, v in saved.items()})
    if not (isinstance(saved, list) and isinstance(own, list)):
        return saved
    if len(saved) == len(own):
        return [with_empty_groups(*pair, groups) for pair in zip(saved, own, strict=True)]
    is_kept, values = [bool(group["params"]) for group in groups], iter(saved)
    if (len(saved), len(own)) != (sum(is_kept), len(groups)):
        return saved
    return [next(values) if kept else value for kept, value in zip(is_kept, own, strict=True)]


def _configs_in(folder: Path) -> dict[str, Any]:
    def read(name: str) -> Any:
        if not (path := folder / name).is_file():
            return None
        return json.loads(path.read_bytes(), parse_constant=lambda word: {"__float__": word})

    adapter = read("adapter_config.json")
    if adapter is not None:
        return {"adapter": {"name": "default", "config": adapter}}
    return {"config": read("config.json")}
