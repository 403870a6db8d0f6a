"""Which network interface leads to a job's other machines.

Left alone, Gloo listens at the address of the host's name. On Debian and Ubuntu that is a loopback
address, which no other machine can reach.
"""

import fcntl
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_VARIABLE = "GLOO_SOCKET_IFNAME"
_SIOCGIFADDR = 0x8915


def choose_interface(master_address: str) -> None:
    """Sets the variable, unless the user has, or the address says nothing of the network."""
    if _VARIABLE not in os.environ and (name := interface_towards(master_address)) not in (
        None,
        "lo",
    ):
        os.environ[_VARIABLE] = str(name)


def interface_towards(address: str) -> str | None:
    with suppress(OSError, UnicodeError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))  # It only looks up the route, and sends nothing.
        own = socket.inet_aton(probe.getsockname()[0])
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # It has no IPv4 address.
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", name.encode()))
                if answer[20:24] == own:
                    return name
    return None


@contextmanager
def joining_ranks(size: int) -> Iterator[None]:
    """A block that starts a process group of `size` ranks."""
    if size <= int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        yield
        return
    choose_interface(os.environ.get("MASTER_ADDR", "localhost"))
    try:
        yield
    except RuntimeError as cause:
        raise RuntimeError(
            f"the job's machines could not connect: {cause}. On each one, set {_VARIABLE} to the "
            f"interface that reaches the others (here it is {os.getenv(_VARIABLE, 'unset')})"
        ) from cause
