"""Reads other ranks' shards of gradients and state, whatever their main threads are doing.

Each rank has a thread that answers from its engine's RAM or disk. It never touches the GPU, which
may be waiting in one of the script's collectives. What it reads stands still, because a rank
changes its shards only after all have met. The thread keeps the engine until all others have left.
"""

import atexit
import ctypes
import os
import secrets
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener, wait
from typing import Any

import torch
from torch import Tensor

from offramp import _native
from offramp._base.interrupts import uninterrupted
from offramp._base.tensors import span
from offramp._patches.stdlib import before_bare_exits

_FIELDS = ("gradient", "master", "exp_avg", "exp_avg_sq", "stash", "norm")
#: The field, the parameter, and the bytes of the shard.
_REQUEST = struct.Struct("<BQQ")
#: How long a process that is ending waits for a further request. It cannot wait for ever, since the
#: others may be waiting for it in a collective.
_LINGER_SECONDS = 10
_CATCH_UP_SECONDS = 1


def read_shard(native: _native.Engine, field: str, index: int, out: Tensor) -> None:
    """From one's own engine, into RAM."""
    if field == "gradient":
        native.read_gradient(index, span(out))
    elif field == "norm":  # Past the model's own parameters, an engine may list copies of others'.
        sums = out.view(torch.float64)
        sums.copy_(sums.new_tensor([*native.squares(), *[0.0] * len(sums)][: len(sums)]))
    else:
        native.wait_weights(index)
        native.read(index, field, span(out))


class Reader:
    def __init__(
        self,
        rank: int,
        size: int,
        is_one_machine: bool,
        timeout_seconds: float,
        together: Callable[[Callable[[], Any]], list[Any]],
        stashes: dict[int, Callable[[Tensor], None]],
    ) -> None:
        self._stashes = stashes
        #: What this rank answers from.
        self.native: _native.Engine | None = None
        self._timeout_seconds, self._lock = timeout_seconds, threading.Lock()
        self._answered_at = 0.0
        #: Since the ranks last met.
        self.has_just_read = False
        self._asked: dict[int, Connection] = {}
        self._askers: list[Connection] = []

        def listen() -> tuple[Any, bytes]:
            key, (bound, public) = secrets.token_bytes(32), _addresses(is_one_machine)
            listener = Listener(bound, backlog=size, authkey=key)
            self._thread = threading.Thread(
                target=self._serve, args=(listener, size - 1), name="offramp-reader", daemon=True
            )
            _SERVING.add(self)
            before_bare_exits(_let_others_finish)
            self._thread.start()
            return (listener.address if is_one_machine else (public, listener.address[1])), key

        def connect() -> None:
            for other, (address, key) in enumerate(invitations):
                if other != rank:
                    self._asked[other] = Client(address, authkey=key)

        invitations = together(listen)
        together(connect)

    def read(self, rank: int, field: str, index: int, out: Tensor) -> None:
        with self._lock, uninterrupted():  # Or the next read would get this one's answer.
            try:
                connection = self._asked[rank]
                connection.send_bytes(_REQUEST.pack(_FIELDS.index(field), index, out.nbytes))
                if not connection.poll(self._timeout_seconds):
                    raise TimeoutError
                if not (failure := connection.recv_bytes()):
                    connection.recv_bytes_into(_bytes_of(out))
            except (KeyError, EOFError, OSError) as cause:
                self._asked.pop(rank, None)
                raise RuntimeError(
                    f"rank {rank} holds a part of this {field}, and has ended or does not answer. "
                    "If it only finished first, end the script with a barrier"
                ) from cause
        if failure:
            raise RuntimeError(f"rank {rank} failed: {failure.decode()}")

    def leave(self) -> None:
        """Tells the others that this rank reads no more. If it has just read, they probably are
        doing the same, and it gives them time in case its process is about to end abruptly."""
        while self._asked:
            self._asked.popitem()[1].close()
        if self.has_just_read:
            self.has_just_read = False
            self.linger(time.monotonic(), _CATCH_UP_SECONDS)

    def _serve(self, listener: Listener, others: int) -> None:
        with listener:
            while len(self._askers) < others:
                with suppress(AuthenticationError, EOFError, ConnectionError):
                    self._askers.append(listener.accept())
        while self._askers:
            ready: list[Any] = wait(self._askers)
            for asker in ready:
                try:
                    self._answer(asker)
                except (EOFError, OSError):
                    self._askers.remove(asker)
        self.native = None
        _SERVING.discard(self)

    def _answer(self, asker: Connection) -> None:
        field, index, size_bytes = _REQUEST.unpack(asker.recv_bytes())
        self._answered_at = float("inf")
        try:
            if self.native is None:
                raise RuntimeError("its engine is gone")
            shard = torch.empty(size_bytes, dtype=torch.uint8, device="cpu")
            if _FIELDS[field] == "stash":
                self._stashes[index](shard)
            else:
                read_shard(self.native, _FIELDS[field], index, shard)
        except (KeyError, MemoryError, OSError, RuntimeError, ValueError) as failure:
            asker.send_bytes(repr(failure).encode())
        else:
            asker.send_bytes(b"")
            asker.send_bytes(_bytes_of(shard))
        finally:
            self._answered_at = time.monotonic()

    def linger(self, since: float, idle_seconds: float = _LINGER_SECONDS) -> None:
        """Waits until the others have left, or have asked nothing for long."""
        while self._thread.is_alive() and self._thread is not threading.current_thread():
            if time.monotonic() > max(since, self._answered_at) + idle_seconds:
                return
            self._thread.join(0.1)


def _bytes_of(flat: Tensor) -> Any:
    return (ctypes.c_char * flat.nbytes).from_address(span(flat).address)


def _addresses(is_one_machine: bool) -> tuple[Any, str]:
    """Where to listen, and the host by which other machines know this one."""
    if is_one_machine:
        return f"\0offramp-{secrets.token_hex(16)}", ""
    first = os.environ.get("MASTER_ADDR") or socket.gethostname()
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((first, 1))  # It only looks up the route.
        own = probe.getsockname()[0]
    if own.startswith("127.") and first not in (own, "localhost"):
        return ("", 0), first  # Its own name leads this machine to loopback, and others do not.
    return (own, 0), own


_SERVING: set[Reader] = set()


@atexit.register
def _let_others_finish() -> None:
    readers, now = list(_SERVING), time.monotonic()
    for reader in readers:
        reader.leave()
    for reader in () if hasattr(sys, "last_value") else readers:  # Not after an uncaught error.
        reader.linger(now)


def _close_in_child() -> None:
    """Or a loader's worker would keep the connections of a rank that has gone."""
    for reader in _SERVING:
        for connection in (*reader._asked.values(), *reader._askers):
            connection.close()
    _SERVING.clear()


os.register_at_fork(after_in_child=_close_in_child)
