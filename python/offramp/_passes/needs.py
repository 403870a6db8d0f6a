"""What a model's shapes say of its activations, for the engine's `plan/card/fit.rs`."""

import json
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from torch import nn

from offramp import _native
from offramp._base.device_plan import DevicePlan
from offramp._passes.tokenwise import is_mlp, is_norm, size_in, width_of


class Needs(NamedTuple):
    room_bytes: int
    #: What the card holds beside activations, when the cache has given way.
    fixed_bytes: int
    #: Of the head's gradient in fp32.
    head_sum_bytes: int
    element_bytes: int
    #: The width of the head, and the number of blocks.
    words: int
    blocks: int
    #: For each token: a block's input, what all blocks save, what the largest does, and what
    #: that does outside its MLP and its norms.
    input_bytes: int
    saved_bytes: int
    block_bytes: int
    unchunked_bytes: int
    #: What a block saves for each pair of a sequence's tokens.
    pair_bytes: int

    def of_pictures(self, input_bytes: int, saved_bytes: int) -> "Needs":
        """If all blocks took as much as a convolutional one, whose tokens are positions. Those
        that are wider have fewer, so the sum of all widths would say nothing."""
        sizes = dict.fromkeys(("block_bytes", "unchunked_bytes"), saved_bytes)
        return self._replace(
            input_bytes=input_bytes, saved_bytes=self.blocks * saved_bytes, words=0, **sizes
        )


class Batch(NamedTuple):
    sequences: int
    length: int
    trains: bool
    #: Whether the script checkpoints the blocks itself.
    is_checkpointed: bool
    may_recompute: bool = True
    #: Whether something needs the whole logits.
    reads_logits: bool = False
    #: Of attention's mask, for each pair of tokens.
    mask_bytes: int = 0
    #: What a block was seen to save, and what else the card was seen to hold.
    measured_bytes: int = 0
    held_bytes: int = 0


class Choice(NamedTuple):
    chunks_head: bool
    #: Without gradients, this drops the cache of keys and values.
    recomputes: bool
    offloads: bool
    chunks_layers: bool
    #: Of a chunk's widest tensor, in fp32.
    chunk_bytes: int
    #: What the blocks would save without checkpoints.
    saved_bytes: int
    #: Of the sequences of a batch that fits, and is otherwise like this one.
    most_length: int

    @property
    def measures(self) -> tuple[bool, ...]:
        return self.recomputes, self.offloads, self.chunks_head, self.chunks_layers


@lru_cache(maxsize=256)
def choose(needs: Needs, batch: Batch) -> Choice:
    request = json.dumps([needs._asdict(), batch._asdict()])
    return Choice(**json.loads(_native.fit_activations(request)))


def heads_of(model: nn.Module, candidates: Iterable[nn.Module]) -> list[nn.Module]:
    """Those that give a value for each word."""
    words = {one.num_embeddings for one in model.modules() if isinstance(one, nn.Embedding)}
    named = []
    for one in model.modules():
        with suppress(AttributeError, NotImplementedError):
            named.append(type(one).get_output_embeddings(one))  # type: ignore[attr-defined]
    alike = [one for one in candidates if width_of(one) in words]
    return list(dict.fromkeys(one for one in named if isinstance(one, nn.Module))) or alike


def needs_of(
    model: nn.Module, blocks: Sequence[nn.Module], heads: Sequence[nn.Module], plan: DevicePlan
) -> Needs:
    assert plan.room_bytes is not None
    floats = [p for p in model.parameters() if p.is_floating_point()]
    element_bytes = max(floats, key=lambda p: p.numel()).itemsize if floats else 4
    config = _text_config(model)
    experts = size_in(config, "num_experts_per_tok") or 1

    def saved_by(modules: Iterable[nn.Module]) -> int:
        return sum(_saved_bytes(one, element_bytes, experts) for one in modules)

    def unchunked_of(block: nn.Module) -> int:
        chunked = (one for one in block.modules() if is_mlp(one) or is_norm(one))
        return saved_by(set(block.modules()) - {p for one in chunked for p in one.modules()})

    widths = (size_in(one, "in_features") for block in blocks for one in block.modules())
    hidden = size_in(config, "hidden_size") or next(filter(None, widths), 0)
    is_eager = getattr(config, "_attn_implementation", None) == "eager"
    heads_of_attention = size_in(config, "num_attention_heads") if is_eager else 0
    saved = [saved_by(block.modules()) for block in blocks]
    cached_bytes = min(max(plan.floor_bytes, plan.model.largest_weight), plan.weight_bytes)
    weight_bytes = plan.weight_bytes if plan.cache_bytes is None else cached_bytes
    return Needs(
        room_bytes=plan.room_bytes,
        fixed_bytes=plan.model.rest + weight_bytes + plan.gradient_bytes,
        head_sum_bytes=sum(4 * p.numel() for h in heads for p in h.parameters() if p.requires_grad),
        element_bytes=element_bytes,
        words=max((width_of(one) for head in heads for one in head.modules()), default=0),
        blocks=len(blocks),
        input_bytes=hidden * element_bytes,
        saved_bytes=sum(saved),
        block_bytes=max(saved, default=0),
        unchunked_bytes=max(map(unchunked_of, blocks), default=0),
        pair_bytes=heads_of_attention * (4 + element_bytes),
    )


def position_bytes(block: nn.Module) -> int:
    """What it saves for each position of a picture; 0 if it has no convolution for those."""
    values, area, element_bytes = 0.0, 1, 0
    for one in block.modules():
        if isinstance(one, nn.Conv2d | nn.Conv3d):
            area = max(area, math.prod(one.stride))
            element_bytes = next((p.itemsize for p in one.parameters()), 4)
            values += 3 * one.out_channels / area  # Before and after a norm, and an activation.
        else:
            values += 2 * width_of(one) / area
    return math.ceil(values * element_bytes)


def _saved_bytes(module: nn.Module, element_bytes: int, experts: int) -> int:
    """For each token, by the module itself. A product's output is usually saved in two forms, as
    before and after an activation, and a norm keeps its input in fp32."""
    own = list(module.parameters(recurse=False))
    if own and width_of(module):
        return 2 * element_bytes * width_of(module)
    if "Norm" in type(module).__name__:
        return (4 + 2 * element_bytes) * max((p.numel() for p in own), default=0)
    stacked = (p for p in own if p.dim() == 3 and "Experts" in type(module).__name__)
    return sum(2 * element_bytes * experts * max(p.shape[1:]) for p in stacked)


def _text_config(model: nn.Module) -> Any:
    for one in model.modules():
        with suppress(KeyError, AttributeError, ValueError):  # It has none, or several.
            return vars(one)["config"].get_text_config()
    return None
