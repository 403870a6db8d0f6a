"""Adds to PyTorch's out-of-memory error what holds the GPU, and which setting would free it."""

import torch

from offramp._base import card
from offramp._base.device_plan import DevicePlan
from offramp._native import format_bytes

_HEADING = "\n\nOfframp: "


def explain(
    error: BaseException,
    device: torch.device,
    plan: DevicePlan,
    cached_bytes: int,
    for_activations: list[str],
) -> None:
    """The error keeps its class and its first words, by which libraries know it."""
    is_of_the_gpu = isinstance(error, torch.OutOfMemoryError) and device.type == "cuda"
    if not is_of_the_gpu or _HEADING in str(error):
        return
    reserved_bytes, held_bytes = card.counts(device)
    stays = plan.cache_bytes is None
    weight_bytes = plan.model.weights if stays else cached_bytes
    others_bytes = max(held_bytes - weight_bytes - plan.model.rest, 0)
    holders = {
        "activations, gradients and the script's own tensors": others_bytes,
        "the weights" if stays else "the cache of weights": weight_bytes,
        "buffers and frozen weights that are not streamed": plan.model.rest,
        "gaps between tensors": max(reserved_bytes - held_bytes, 0),
    }
    remedies = []
    if not plan.offloads:
        remedies.append(
            'set zero_optimization.stage to 3 and offload_param to {"device": "cpu"}, so that '
            "the GPU holds only a part of the weights"
        )
    elif weight_bytes > 2 * plan.model.largest_weight:
        remedies.append("lower offramp.device_memory")
    remedies += for_activations
    largest_first = sorted(holders.items(), key=lambda one: -one[1])
    lines = [
        f"{error}{_HEADING}of the {format_bytes(card.capacity_bytes(device))} that this process "
        "may take of the GPU, it now holds",
        *(f"  {format_bytes(size):>10}  {holder}" for holder, size in largest_first if size),
        "To make room:",
        *(f"  - {remedy}" for remedy in remedies),
        "`offramp plan MODEL --seq-len N` looks for settings that fit.",
    ]
    error.args = ("\n".join(lines),)
