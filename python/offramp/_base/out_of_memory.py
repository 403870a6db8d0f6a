"""Adds to PyTorch's out-of-memory error what holds the GPU, and which setting would free it."""

import torch

from offramp._base import card
from offramp._base.device_plan import DevicePlan
from offramp._native import format_bytes

_HEADING = "\n\nOfframp: "
#: What takes less than this part of the card is not worth naming, or freeing.
_LEAST_SHARE = 0.02


def explain(
    error: BaseException,
    device: torch.device,
    plan: DevicePlan,
    cached_bytes: int,
    for_activations: list[str],
    lacks_config: bool,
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
    capacity_bytes = card.capacity_bytes(device)
    least_bytes, for_weights = _LEAST_SHARE * capacity_bytes, []
    if not plan.offloads and weight_bytes > least_bytes:
        for_weights.append(
            'set zero_optimization.stage to 3 and offload_param to {"device": "cpu"}, so that '
            "the GPU holds only a part of the weights"
        )
    elif not lacks_config and weight_bytes > max(2 * plan.model.largest_weight, least_bytes):
        for_weights.append("lower offramp.device_memory")
    are_weights_most = weight_bytes > others_bytes
    remedies = for_weights + for_activations if are_weights_most else for_activations + for_weights
    rows = sorted(holders.items(), key=lambda one: -one[1])
    rows[1:] = [(holder, size) for holder, size in rows[1:] if size > least_bytes]
    lines = [
        f"{error}{_HEADING}of the {format_bytes(capacity_bytes)} that this process "
        "may take of the GPU, it now holds",
        *(f"  {format_bytes(size):>10}  {holder}" for holder, size in rows),
        "To make room:",
        *(f"  - {remedy}" for remedy in remedies or ["use a smaller or a shorter batch"]),
        "`offramp plan MODEL --seq-len N` looks for settings that fit.",
    ]
    error.args = ("\n".join(lines),)
