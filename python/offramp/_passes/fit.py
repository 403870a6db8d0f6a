"""Makes a batch's activations fit the card, by the cheapest measures that the plan can find.

Each call of a block, an MLP, a norm or the head asks the plan about the shape of its own input.
Nothing is set on the modules or in their config, so micro-batches that take turns, and ranks, may
each get other measures.
"""

import math
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from offramp._base import card, hook_internals
from offramp._base import torch_internals as internals
from offramp._base.log import logger
from offramp._base.thread_internals import may_have_backward
from offramp._params.weights import WeightSet
from offramp._passes import recompute
from offramp._passes.activations import Activations
from offramp._passes.calls import Runner
from offramp._passes.chunks import Chunks
from offramp._passes.logits import Head
from offramp._passes.needs import Batch, Choice, Needs, choose, heads_of, needs_of, position_bytes
from offramp._passes.sites import checkpoints_itself
from offramp._passes.tokenwise import is_mlp, is_norm, is_tokenwise
from offramp._turns.round import HERE

_IN_WORDS = (
    "recomputes the blocks in backward",
    "moves what they save to RAM",
    "runs the head and the loss in chunks",
    "runs the MLPs and the norms in chunks",
)
_WITHOUT_GRADIENTS = ("keeps no cache of keys and values", *_IN_WORDS[1:])


@dataclass
class _Pass:
    trains: bool = False
    #: Whether the script may go on from its cache of keys and values.
    keeps_cache: bool = True
    #: What the card held beside the engine's own as it reached the first block of each class.
    held_bytes: dict[type, int] = field(default_factory=dict)
    batch: Batch | None = None
    needs: Needs | None = None
    #: Whether its blocks leave room for whole logits. None until it has met a head in chunks.
    expects_reader: bool | None = None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.latest = _Pass()


class Fit:
    """It holds the modules weakly, since their calls refer to it."""

    def __init__(
        self,
        model: nn.Module,
        blocks: list[nn.Module],
        beside: Iterable[nn.Module],
        weights: WeightSet,
        activations: Callable[[], Activations | None],
    ) -> None:
        self._weights, self._activations = weights, weakref.WeakMethod(activations)
        self._device, self._blocks = weights.connection.device, weakref.WeakSet(blocks)
        heads = heads_of(model, (one for one in beside if one not in self._blocks))
        self._heads = weakref.WeakSet(one for one in heads if not self._has_blocks(one))
        self._needs = needs_of(model, blocks, heads, plan := weights.plan)
        #: What the plan knows the card to hold beside the cache, with what was there before it.
        self._planned_bytes = plan.model.rest + plan.gradient_bytes
        self._planned_bytes += plan.weight_bytes if plan.cache_bytes is None else 0
        self._planned_bytes += card.capacity_bytes(self._device) - self._needs.room_bytes
        self._position_bytes = weakref.WeakKeyDictionary({b: position_bytes(b) for b in blocks})
        #: With and without gradients: whether logits that were to run in chunks were ever read.
        self._has_reader: dict[bool, bool] = {}
        self._thread, self._recomputer = _Thread(), recompute.Recomputer()
        self._deferred = weakref.WeakSet[Head]()
        #: For each kind of block, the elements of the largest input measured, and what it saved.
        self._measured: dict[object, tuple[int, int]] = {}
        self._is_checkpointed = self._has_recomputed = False
        #: With and without gradients: the last measures for each class of block.
        self._last: dict[tuple[bool, type], tuple[bool, ...]] = {}
        self._seen, self._told = set[object](), set[str]()

    def runner_of(self, module: nn.Module, run: Runner, compiles: bool) -> Runner:
        """What is to run the module's calls in place of `run`."""
        if module in self._heads:
            return partial(self._run_head, run)
        if compiles:
            return run
        if (is_mlp(module) or is_norm(module)) and not self._has_blocks(module):
            run = partial(self._run_layer, run)
        return partial(self._run_block, run) if module in self._blocks else run

    def begin(self, args: Any, kwargs: Any) -> AbstractContextManager[Any]:
        """Returns what a pass is to run under. A script's checkpoint saves a block's input before
        the block is called, so its offload must start here."""
        trains = torch.is_grad_enabled()
        self._thread.latest = _Pass(trains, keeps_cache=not trains and kwargs.get("labels") is None)
        named = (kwargs.get(name) for name in ("input_ids", "inputs_embeds"))
        first = _first_tensor((*named, *args), kwargs)
        if first is None or not trains:
            return nullcontext()
        shape = self._tokens_in(first) if first.is_floating_point() else first.shape
        batch = self._thread.latest.batch = self._batch_of(shape, trains)
        return self._offloading() if choose(self._needs, batch).offloads else nullcontext()

    def note_entrance(self, args: Any, kwargs: Any) -> None:
        self._thread.latest.keeps_cache |= recompute.asks_for_cache(args, kwargs)

    def prepare_for_change(self, parameters: Iterable[Tensor]) -> None:
        changing = set(map(id, parameters)) if self._deferred else set()
        for head in list(self._deferred):
            head.keep_weights(changing, self._weights.memory)

    def remedies(self) -> list[str]:
        """For this thread's latest batch, which has run out of memory."""
        if (batch := self._thread.latest.batch) is None:
            return []
        length = choose(self._thread.latest.needs or self._needs, batch).most_length
        if not 0 < length < batch.length:  # The estimate has missed something, or cannot tell.
            return [f"shorten this batch of {_in_words(batch)}, or free what else the GPU holds"]
        remedies = [f"shorten this batch of {_in_words(batch)}: {length:,} tokens each would fit"]
        if batch.reads_logits:
            remedies.append("give the logits only to cross_entropy or argmax, which take chunks")
        if self._needs.pair_bytes:
            remedies.append('load the model with attn_implementation="sdpa", which keeps no scores')
        elif batch.mask_bytes:
            remedies.append("use sequences without padding, whose attention needs no mask")
        return remedies

    def _run_block(self, run: Runner, block: nn.Module, call: Any, args: Any, kwargs: Any) -> Any:
        hidden, latest = _first_tensor(args, kwargs), self._thread.latest
        if hidden is None or internals.backward_id() != -1 or internals.is_transforming():
            return run(block, call, args, kwargs)
        has_gradients = torch.is_grad_enabled()
        is_checkpointed = checkpoints_itself(block) or hook_internals.is_checkpointing()
        # A reentrant checkpoint runs its forward without gradients.
        is_checkpointed |= latest.trains and not has_gradients and may_have_backward()
        trains = has_gradients or is_checkpointed
        if trains:
            self._is_checkpointed = is_checkpointed
        needs, batch = self._needs, self._batch_at(block, hidden, args, kwargs, trains)
        if hidden.dim() > 3 and (saved_bytes := self._position_bytes[block]):
            needs = needs.of_pictures(hidden.shape[1] * hidden.itemsize, saved_bytes)
            batch = batch._replace(sequences=len(hidden), length=math.prod(hidden.shape[2:]))
        choice = choose(needs, batch)
        if choice.chunks_head and self._expects_reader():
            whole = choose(needs, with_reader := batch._replace(reads_logits=True))
            if whole.most_length >= batch.length:
                batch, choice = with_reader, whole
        if choice.recomputes or self._is_crowded_out(batch, choice):
            may_recompute = not (latest.keeps_cache and _has_cache(args, kwargs)) and (
                self._recomputer.may_repeat(block, args, kwargs)
                if trains
                else not hook_internals.needs_its_cache(block)
            )
            if may_recompute is None:
                call = partial(self._recomputer.watch, block, call)
            batch = batch._replace(may_recompute=bool(may_recompute))
            choice = choose(needs, batch)._replace(recomputes=batch.may_recompute)
        latest.batch, latest.needs = batch, needs
        self._note(type(block), batch, choice)
        if choice.recomputes:
            args, kwargs = recompute.without_cache(args, kwargs)
        if not has_gradients:
            return run(block, call, args, kwargs)
        with self._offloading() if choice.offloads else nullcontext():
            if choice.recomputes:
                self._has_recomputed = True
                return recompute.checkpointed(block, partial(run, block, call), args, kwargs)
            measured_elements, _ = self._measured.get(self._kind_of(block), (0, 0))
            if not is_checkpointed and hidden.numel() > measured_elements:
                call = partial(self._measure, block, hidden.numel(), call)
            return run(block, call, args, kwargs)

    def _expects_reader(self) -> bool:
        """The blocks run before anything reads the logits, so the first batch must allow for it."""
        if (latest := self._thread.latest).expects_reader is None:
            latest.expects_reader = self._has_reader.get(latest.trains, True)
            self._has_reader.setdefault(latest.trains, False)
        return latest.expects_reader

    def _measure(
        self, block: nn.Module, elements: int, call: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        activations = self._living_activations()
        sent_bytes, held_bytes = activations.sent_bytes, self._held_bytes()
        result = call(*args, **kwargs)
        saved_bytes = max(self._held_bytes() - held_bytes, activations.sent_bytes - sent_bytes)
        self._measured[self._kind_of(block)] = elements, saved_bytes
        return result

    def _kind_of(self, block: nn.Module) -> object:
        """The stages of a convolutional net are of one class, and differ in all else."""
        return type(block), self._position_bytes[block]

    def _run_layer(self, run: Runner, module: nn.Module, call: Any, args: Any, kwargs: Any) -> Any:
        # A reentrant checkpoint's two forwards must draw the same random numbers.
        choice = self._choice_for(args, kwargs, module.training or torch.is_grad_enabled())
        if choice is None or not (choice.chunks_layers and is_tokenwise(module)):
            return run(module, call, args, kwargs)

        def in_chunks(hidden: Tensor) -> Tensor:
            tokens = hidden.reshape(-1, hidden.shape[-1])
            output = Chunks(module, tokens, choice.chunk_bytes).run(tokens)
            return output.view(*hidden.shape[:-1], -1)

        return run(module, in_chunks, args, kwargs)

    def _run_head(self, run: Runner, module: nn.Module, call: Any, args: Any, kwargs: Any) -> Any:
        choice = self._choice_for(args, kwargs, torch.is_grad_enabled())
        on_read = partial(_note_whole_logits, self._thread.latest, self._has_reader)
        if choice is None or not choice.chunks_head or internals.backward_id() != -1:
            return run(module, call, args, kwargs)
        if hook_internals.is_checkpointing() or not is_tokenwise(module):
            on_read()
            return run(module, call, args, kwargs)

        def deferred(hidden: Tensor) -> Tensor:
            head = Head(module, hidden, choice.chunk_bytes, on_read)
            self._deferred.add(head)
            return head.logits()

        return run(module, deferred, args, kwargs)

    def _choice_for(self, args: Any, kwargs: Any, trains: bool) -> Choice | None:
        hidden = args[0] if len(args) == 1 and not kwargs else None
        if type(hidden) is not Tensor or not hidden.is_cuda or hidden.dim() < 2:
            return None
        if hidden.is_nested or not hidden.numel() or internals.is_transforming():
            return None
        shape: tuple[int, ...] = hidden.shape[:-1]
        if len(shape) > 2:  # The norm of a query has a row for each head.
            shape = shape[0], max(shape[1:])
        return choose(self._needs, self._batch_of(shape, trains))

    def _tokens_in(self, values: Tensor) -> tuple[int, ...]:
        """A picture counts as the tokens that have as many values."""
        width = self._needs.input_bytes // self._needs.element_bytes
        if not width or values.dim() < 3:
            return values.shape[:-1]
        return len(values), math.prod(values.shape[1:]) // width

    def _batch_of(self, shape: tuple[int, ...], trains: bool) -> Batch:
        """`shape` has an element for each token."""
        sequences = shape[0] if len(shape) > 1 else 1
        length = math.prod(shape) // max(sequences, 1)
        return Batch(sequences, length, trains, trains and self._is_checkpointed)

    def _batch_at(
        self, block: nn.Module, hidden: Tensor, args: Any, kwargs: Any, trains: bool
    ) -> Batch:
        kind, held = type(block), self._thread.latest.held_bytes
        if kind not in held:
            held[kind] = max(self._held_bytes() - self._planned_bytes, 0)
        elements, saved_bytes = self._measured.get(self._kind_of(block), (1, 0))
        masks = (one for one in (*args, *kwargs.values()) if _is_mask(one) and one is not hidden)
        return self._batch_of(self._tokens_in(hidden), trains)._replace(
            # Attention turns one of truth values into one that it adds.
            mask_bytes=max((one.itemsize + hidden.itemsize for one in masks), default=0),
            measured_bytes=saved_bytes * hidden.numel() // elements * trains,
            held_bytes=held[kind],
        )

    def _is_crowded_out(self, batch: Batch, choice: Choice) -> bool:
        """A round's RAM may have been planned from checkpointed batches, which save far less."""
        if (turn := HERE.turn) is None or not self._has_recomputed or batch.is_checkpointed:
            return False
        count, ram_bytes = len(turn.round.turns), self._weights.memory.account.activation_bytes()
        return batch.trains and count > 1 and count * choice.saved_bytes > ram_bytes

    def _note(self, kind: type, batch: Batch, choice: Choice) -> None:
        choice = choice._replace(chunks_head=choice.chunks_head and bool(self._heads))
        key, measures = (batch.trains, kind), choice.measures
        if (last := self._last.get(key)) == measures:
            return
        self._last[key] = measures
        if last is not None:
            # A shorter batch with fewer measures may need more, and needs tensors of other sizes.
            self._weights.cache.forget_passes()
            if (key, measures) not in self._seen:  # In a round, they may change at every call.
                torch.cuda.empty_cache()
        self._seen.add((key, measures))
        words = _IN_WORDS if batch.trains else _WITHOUT_GRADIENTS
        taken = [one for one, is_on in zip(words, measures, strict=True) if is_on]
        if not self._told.issuperset(taken):
            self._told.update(taken)
            doubt = f". Even so, only about {choice.most_length:,} each may fit"
            is_doubtful = 0 < choice.most_length < batch.length
            logger.info(
                "to fit %s on the GPU, Offramp %s%s",
                *(_in_words(batch), ", ".join(taken), doubt * is_doubtful),
            )

    def _offloading(self) -> AbstractContextManager[Any]:
        """Not over anyone else's hooks."""
        if not hook_internals.has_only_our_hooks():
            return nullcontext()
        return self._living_activations().hooks(is_urgent=True)

    def _living_activations(self) -> Activations:
        activations = (find := self._activations()) and find()
        assert activations
        return activations

    def _held_bytes(self) -> int:
        return card.counts(self._device).held_bytes - self._weights.cache.held_bytes()

    def _has_blocks(self, module: nn.Module) -> bool:
        """Micro-batches would wait at those for each chunk."""
        return any(one in self._blocks for one in module.modules() if one is not module)


def _first_tensor(args: Any, kwargs: Any) -> Tensor | None:
    tensors = (one for one in (*args, *kwargs.values()) if isinstance(one, Tensor))
    return next((one for one in tensors if not one.is_nested), None)


def _has_cache(args: Any, kwargs: Any) -> bool:
    return any(map(recompute.is_cache, (*args, *kwargs.values())))


def _is_mask(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() == 4 and value.shape[-1] == value.shape[-2]


def _note_whole_logits(own: _Pass, has_reader: dict[bool, bool]) -> None:
    has_reader[own.trains] = True
    own.batch = own.batch and own.batch._replace(reads_logits=True)


def _in_words(batch: Batch) -> str:
    sequences = f"{batch.sequences:,} sequences" if batch.sequences > 1 else "1 sequence"
    return f"{sequences} of {batch.length:,} tokens"
