"""What a model asks of a machine for one sequence, and the usual formulas for it."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

ELEMENT_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2}
_TYPICAL_TENSOR_ELEMENTS = 50_000_000
#: A Llama's proportions: its width to its depth, and its vocabulary.
_WIDTH_A_LAYER, _WORDS = 128, 32_000
#: What one of its layers saves for a token, and what its backward adds to that, in hidden states.
_SAVED_STATES, _BACKWARD_STATES = 22, 5
#: A rank of LoRA on all its linear layers, in widths.
_LORA_WIDTHS = 19


class Weight(NamedTuple):
    name: str
    elements: int
    is_trained: bool


class Moment(NamedTuple):
    """The activations on the device at some moment of a pass."""

    #: For each sequence; and the same if the saved ones are offloaded.
    kept_bytes: int
    offloaded_bytes: int
    #: Whatever the batch: mostly the weights' gradients, until they are handed over.
    fixed_bytes: int
    #: Whether earlier gradients may still be on their way out.
    follows_gradients: bool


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


def by_count(parameters: int, dtype: str, tokens: int | None, lora_rank: int | None) -> Workload:
    """A model with a Llama's proportions."""
    width, layers = _shape(parameters)
    weights = _cut(parameters, is_trained=lora_rank is None)
    if lora_rank is not None:
        weights += _cut(layers * lora_rank * _LORA_WIDTHS * width, is_trained=True)
    block_bytes = parameters // layers * ELEMENT_BYTES[dtype]
    passes = {} if tokens is None else passes_by_formula(weights, dtype, tokens)
    return Workload(weights, dtype, block_bytes, sequence_tokens=tokens, passes=passes)


def passes_by_formula(
    weights: list[Weight], dtype: str, tokens: int, words: int | None = None
) -> dict[bool, Pass]:
    parameters = sum(one.elements for one in weights)
    trained = sum(one.elements for one in weights if one.is_trained)
    (width, layers), element_bytes = _shape(parameters), ELEMENT_BYTES[dtype]
    words = words or min(_WORDS, parameters // (4 * width))
    state_bytes, weight_bytes = tokens * width * element_bytes, parameters * element_bytes
    logit_bytes = 3 * 4 * tokens * words  # In fp32: the log-probabilities, and two gradients.
    layer_bytes = (_SAVED_STATES + _BACKWARD_STATES) * state_bytes
    gradient_bytes = min(words * width, trained) * element_bytes
    products, attention = 2.0 * parameters * tokens, 2.0 * tokens**2 * width * layers

    def one_pass(checkpoints: bool) -> Pass:
        saved_bytes = layers * state_bytes * (1 if checkpoints else _SAVED_STATES)
        moments = [
            Moment(saved_bytes + logit_bytes, logit_bytes, 0, False),
            Moment(saved_bytes + layer_bytes, layer_bytes, gradient_bytes, True),
        ]
        backward = products + 2.0 * trained * tokens + 2.5 * attention
        backward += checkpoints * (products + attention)
        forward = products + attention
        sizes = saved_bytes, state_bytes, saved_bytes
        return Pass(moments, *sizes, forward, backward, weight_bytes, weight_bytes)

    return {checkpoints: one_pass(checkpoints) for checkpoints in (True, False)}


def _shape(parameters: int) -> tuple[int, int]:
    """The width and the depth, at 12 squared widths a layer."""
    width = math.ceil((parameters * _WIDTH_A_LAYER / 12) ** (1 / 3))
    return width, max(round(width / _WIDTH_A_LAYER), 1)


def _cut(elements: int, is_trained: bool) -> list[Weight]:
    starts = range(0, elements, _TYPICAL_TENSOR_ELEMENTS)
    return [Weight("", min(_TYPICAL_TENSOR_ELEMENTS, elements - at), is_trained) for at in starts]
