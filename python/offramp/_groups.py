"""Reads PyTorch's parameter groups."""

from collections.abc import Mapping
from typing import Any

from offramp import _native


def read_group(group: Mapping[str, Any]) -> _native.Group:
    """The group's hyperparameters as they are now, checked."""
    for option in ("amsgrad", "differentiable"):
        if group.get(option):
            raise ValueError(f"Offramp does not implement Adam with {option}=True")
    beta1, beta2 = group["betas"]
    return _native.Group(
        float(group["lr"]),
        (float(beta1), float(beta2)),
        float(group["eps"]),
        float(group["weight_decay"]),
        bool(group["decoupled_weight_decay"]),
        bool(group.get("bias_correction", True)),
        bool(group.get("maximize", False)),
    )
