"""Logs each step's figures to CSV files, TensorBoard or Weights & Biases."""

import csv
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from offramp._base.log import logger
from offramp._runtime.timeline import open_unless_link

#: It gets the value of each series, and the number of samples that they belong to.
_Writer = Callable[[dict[str, float], int], None]


class Monitors:
    """A monitor that fails is dropped with a warning, since it must not end the training."""

    def __init__(self, settings: list[dict[str, Any]]) -> None:
        self._writers: dict[str, _Writer] = {}
        for own in settings:
            try:
                self._writers[own["type"]] = _OPENERS[own["type"]](own)
            except Exception as failure:
                logger.warning("the %s monitor stays off: %s", own["type"], failure)

    def __bool__(self) -> bool:
        return bool(self._writers)

    def write(self, series: dict[str, float], samples: int) -> None:
        for kind, writer in list(self._writers.items()):
            try:
                writer(series, samples)
            except Exception as failure:
                del self._writers[kind]
                logger.warning("the %s monitor has stopped: %s", kind, failure)


def _open_csv(settings: dict[str, Any]) -> _Writer:
    (folder := Path(settings["folder"]).absolute()).mkdir(parents=True, exist_ok=True)

    def write(series: dict[str, float], samples: int) -> None:
        for name, value in series.items():
            path, column = folder / f"{name.replace('/', '_')}.csv", name.rpartition("/")[2]
            with open(path, "a+", newline="", opener=open_unless_link) as file:
                file.seek(0)
                if (header := next(csv.reader(file), None)) not in (None, ["step", column]):
                    raise FileExistsError(f"{path} holds something else; choose another job_name")
                rows = [] if header else [("step", column)]
                csv.writer(file).writerows([*rows, (samples, value)])

    return write


def _open_tensorboard(settings: dict[str, Any]) -> _Writer:
    board = importlib.import_module("torch.utils.tensorboard").SummaryWriter(settings["folder"])

    def write(series: dict[str, float], samples: int) -> None:
        for name, value in series.items():
            board.add_scalar(name, value, samples)
        board.flush()

    return write


def _open_wandb(settings: dict[str, Any]) -> _Writer:
    wandb = importlib.import_module("wandb")
    run = wandb.run or wandb.init(
        project=settings["project"], group=settings["group"], entity=settings["team"]
    )
    return lambda series, samples: run.log(series, step=samples)


_OPENERS = {"csv": _open_csv, "tensorboard": _open_tensorboard, "wandb": _open_wandb}
