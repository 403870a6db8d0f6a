"""What a model asks of a machine for one sequence, and the usual formulas for it."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

ELEMENT_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2}
#: TRL's chunked loss holds the logits of at most so many tokens and words.
TILE_TOKENS, TILE_WORDS = 4096, 32768
#: So many 4-bit codes share a scale.
_CODES_A_SCALE = 64
_TYPICAL_TENSOR_ELEMENTS = 50_000_000
#: A Llama's proportions: its width to its depth, and its vocabulary.
_WIDTH_A_LAYER, _WORDS = 128, 32_000
#: What one of its layers saves for a token, and what its backward adds to that, in hidden states.
_SAVED_STATES, _BACKWARD_STATES = 22, 5
#: A rank of LoRA on all its linear layers, and the width of its MLP, in widths.
_LORA_WIDTHS, _MLP_WIDTHS = 19, 8 / 3


@dataclass(frozen=True)
class Recipe:
    """How a model is to be trained."""

    dtype: str
    #: Of a sequence, or of a picture's prompt.
    tokens: int | None = None
    lora_rank: int | None = None
    #: Empty for all linear layers.
    lora_targets: tuple[str, ...] = ()
    is_4bit: bool = False
    chunks_loss: bool = False
    #: In each sequence of a vision-language model.
    images: int = 0
    #: The width and the height of a picture, in pixels.
    resolution: tuple[int, int] | None = None
    frames: int | None = None


class Weight(NamedTuple):
    name: str
    #: 4-bit codes and their scales count as the elements that take as many bytes.
    elements: int
    is_trained: bool
    #: Whether it is made as the model loads, so that no file holds it.
    is_converted: bool = False


class Moment(NamedTuple):
    """The activations on the device at some moment of a pass."""

    #: For each sequence; and the same if the saved ones are offloaded.
    kept_bytes: int
    offloaded_bytes: int
    #: Whatever the batch: mostly the weights' gradients, until they are handed over.
    fixed_bytes: int
    #: Whether earlier gradients may still be on their way out.
    follows_gradients: bool
    #: For each sequence, until they are the workload's `most_tile_bytes`: a chunked loss's logits.
    tile_bytes: int = 0
    #: Whatever the batch, but no gradient: a 4-bit weight, unpacked for its product.
    unpacked_bytes: int = 0


@dataclass(frozen=True)
class Pass:
    """A forward and a backward of one sequence."""

    #: Those at which the peak may be, whatever the batch.
    moments: list[Moment]
    #: All that is saved at once, and the usual size of one of the larger tensors.
    saved_bytes: int
    saved_piece_bytes: int
    #: What offloading moves. That is not what the loss saves, with which backward begins.
    leaving_bytes: int
    forward_flops: float
    #: With the recomputation.
    backward_flops: float
    forward_weight_bytes: int
    backward_weight_bytes: int


@dataclass(frozen=True)
class Workload:
    weights: list[Weight]
    dtype: str
    #: The true number, whatever their bits.
    parameters: int
    #: About what the model's own files take.
    stored_bytes: int
    #: Of the weights of the largest repeated block.
    block_bytes: int
    buffer_bytes: int = 0
    #: None if activations are left out of the plan.
    sequence_tokens: int | None = None
    #: By whether activations are checkpointed.
    passes: dict[bool, Pass] = field(default_factory=dict)
    origin: str = "formulas"
    has_reference: bool = False
    #: What would keep Trainer from taking turns on its own account.
    objection: str | None = None
    #: What the plan has assumed of this model, in whole sentences.
    remarks: tuple[str, ...] = ()
    #: For a model of diffusers, a sample in words. It trains in a script's own loop.
    picture: str | None = None

    @property
    def trained_parameters(self) -> int:
        return sum(one.elements for one in self.weights if one.is_trained)

    @property
    def is_4bit(self) -> bool:
        return self.parameters > sum(one.elements for one in self.weights)

    @property
    def most_tile_bytes(self) -> int:
        return tile_bytes(TILE_TOKENS, self.dtype)


def tile_bytes(tokens: int, dtype: str) -> int:
    return tokens * TILE_WORDS * ELEMENT_BYTES[dtype]


def packed_bytes(elements: int, has_small_scales: bool = False) -> tuple[int, int]:
    """Of a 4-bit weight's codes, and of their scales, which double quantization makes small."""
    return math.ceil(elements / 2), math.ceil(elements / _CODES_A_SCALE) * (
        4 - 3 * has_small_scales
    )


def by_count(parameters: int, recipe: Recipe) -> Workload:
    """A model with a Llama's proportions."""
    (width, layers), element_bytes = _shape(parameters), ELEMENT_BYTES[recipe.dtype]
    packed = recipe.is_4bit * (parameters - 2 * _words(parameters) * width)
    weights = _cut(parameters - packed, is_trained=recipe.lora_rank is None)
    codes = _cut(sum(packed_bytes(packed)) // element_bytes, is_trained=False)
    weights += [one._replace(is_converted=True) for one in codes]
    block_bytes = sum(one.elements for one in weights) // layers * element_bytes
    adapters = layers * (recipe.lora_rank or 0) * _LORA_WIDTHS * width
    weights += _cut(adapters, is_trained=True)
    total = parameters + adapters
    passes = passes_by_formula(weights, total, recipe) if recipe.tokens else {}
    sizes = total, 2 * parameters, block_bytes
    return Workload(weights, recipe.dtype, *sizes, sequence_tokens=recipe.tokens, passes=passes)


def passes_by_formula(
    weights: list[Weight], parameters: int, recipe: Recipe, words: int | None = None
) -> dict[bool, Pass]:
    trained = sum(one.elements for one in weights if one.is_trained)
    (width, layers), element_bytes = _shape(parameters), ELEMENT_BYTES[recipe.dtype]
    tokens, words = recipe.tokens or 0, words or _words(parameters)
    state_bytes = tokens * width * element_bytes
    weight_bytes = sum(one.elements for one in weights) * element_bytes
    layer_bytes = (_SAVED_STATES + _BACKWARD_STATES) * state_bytes
    unpacked_bytes = recipe.is_4bit * round(_MLP_WIDTHS * width * width) * element_bytes
    gradient_bytes = min(words * width, trained) * element_bytes
    products, attention = 2.0 * parameters * tokens, 2.0 * tokens**2 * width * layers
    if recipe.chunks_loss:  # It sums its gradients in fp32.
        own_bytes, sum_bytes = 4 * tokens * width, 4 * words * width * (trained == parameters)
        loss = Moment(own_bytes, own_bytes, sum_bytes, False, tile_bytes(tokens, recipe.dtype))
    else:  # In fp32: the log-probabilities, and two gradients.
        loss = Moment(3 * 4 * tokens * words, 3 * 4 * tokens * words, 0, False)

    def one_pass(checkpoints: bool) -> Pass:
        saved_bytes = layers * state_bytes * (1 if checkpoints else _SAVED_STATES)
        moments = [
            loss._replace(kept_bytes=saved_bytes + loss.kept_bytes),
            Moment(saved_bytes + layer_bytes, layer_bytes, gradient_bytes, True, 0, unpacked_bytes),
        ]
        backward = products + 2.0 * trained * tokens + 2.5 * attention
        backward += checkpoints * (products + attention)
        backward += recipe.chunks_loss * 2.0 * words * width * tokens
        forward = products + attention
        sizes = saved_bytes, state_bytes, saved_bytes
        return Pass(moments, *sizes, forward, backward, weight_bytes, weight_bytes)

    return {checkpoints: one_pass(checkpoints) for checkpoints in (True, False)}


def _shape(parameters: int) -> tuple[int, int]:
    """The width and the depth, at 12 squared widths a layer."""
    width = math.ceil((parameters * _WIDTH_A_LAYER / 12) ** (1 / 3))
    return width, max(round(width / _WIDTH_A_LAYER), 1)


def _words(parameters: int) -> int:
    return min(_WORDS, parameters // (4 * _shape(parameters)[0]))


def _cut(elements: int, is_trained: bool) -> list[Weight]:
    starts = range(0, elements, _TYPICAL_TENSOR_ELEMENTS)
    return [Weight("", min(_TYPICAL_TENSOR_ELEMENTS, elements - at), is_trained) for at in starts]
