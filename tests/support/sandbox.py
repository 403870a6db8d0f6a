"""Makes system calls fail for the rest of a process, with a seccomp filter as a container would."""

import ctypes
import errno
import fcntl
import os
import platform
import struct

import pytest

needed = pytest.mark.skipif(
    platform.machine() != "x86_64", reason="the filter has x86-64's call numbers"
)

_LOAD, _EQUALS, _HAS_BITS, _RETURN, _FAIL, _ALLOW = 0x20, 0x15, 0x45, 0x06, 0x50000, 0x7FFF0000
_FCNTL, _FTRUNCATE, _FALLOCATE, _IO_URING_SETUP = 72, 77, 285, 425
_Rule = tuple[int, int, int, int]


def _failing(call: int, error: int) -> list[_Rule]:
    return [(_EQUALS, 0, 1, call), (_RETURN, 0, 0, _FAIL | error)]


_RULES: dict[str, list[_Rule]] = {
    "io_uring": _failing(_IO_URING_SETUP, errno.EPERM),
    "fallocate": _failing(_FALLOCATE, errno.EOPNOTSUPP),
    "ftruncate": _failing(_FTRUNCATE, errno.ENOENT),
    "O_DIRECT": [
        *[(_EQUALS, 0, 5, _FCNTL), (_LOAD, 0, 0, 24), (_EQUALS, 0, 3, fcntl.F_SETFL)],
        *[(_LOAD, 0, 0, 32), (_HAS_BITS, 0, 1, os.O_DIRECT), (_RETURN, 0, 0, _FAIL | errno.EINVAL)],
    ],
}


def refuse(*names: str) -> None:
    """It holds for this thread, and for those that it starts from now on."""
    rules = [rule for name in names for rule in [(_LOAD, 0, 0, 0), *_RULES[name]]]
    rules.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    program = struct.pack("HP", len(rules), ctypes.addressof(code))
    libc, word = ctypes.CDLL(None), ctypes.c_ulong
    assert libc.prctl(38, word(1), word(0), word(0), word(0)) == 0  # No new privileges.
    assert libc.prctl(22, word(2), program) == 0
