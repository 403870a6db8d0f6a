"""Where a job listens: on loopback, or on the interface that leads to its other machines.

Left alone, PyTorch's store listens on every interface and asks for no credential, NCCL takes any
but loopback, and Gloo takes the address of the host's name. On Debian and Ubuntu that is a loopback
address, which no other machine can reach.
"""

import fcntl
import ipaddress
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import ParseResult, parse_qs, urlparse

LOOPBACK = "127.0.0.1"
_VARIABLE = "GLOO_SOCKET_IFNAME"
_SIOCGIFADDR = 0x8915


def keep_to_loopback() -> None:
    """For the process groups of a job on one machine, unless the user has chosen an interface."""
    for variable in (_VARIABLE, "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, "lo")


def host_store(address: str, port: int) -> Any:
    """A store that listens only there. While it lives, PyTorch shares it with whatever in this
    process asks for one on its port, and opens no other."""
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, port), family=family)
    port = listener.getsockname()[1]
    return TCPStore(
        address, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )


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
def joining_ranks(size: int, init_method: str | None = None, rank: int = -1) -> Iterator[None]:
    """A block that starts a process group of `size` ranks, with these arguments of PyTorch's."""
    url = urlparse(init_method or "env://")
    address = url.hostname if url.scheme == "tcp" else os.environ.get("MASTER_ADDR")
    size = max(size, int(parse_qs(url.query).get("world_size", ["1"])[0]))
    on_machine = os.environ.get("LOCAL_WORLD_SIZE")
    if size <= int(on_machine or 1) or (not on_machine and _as_loopback(address)):
        keep_to_loopback()
        _store = _host_if_first(url, rank)  # Held until the group has it.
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


def _host_if_first(url: ParseResult, rank: int) -> Any:
    """The store that PyTorch is about to start in this process, if any, but on loopback."""
    import torch.distributed as dist

    if dist.is_initialized():
        return None
    variables = os.environ
    has_launchers = variables.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if url.scheme == "env" and not has_launchers and "MASTER_ADDR" in variables:
        address = variables["MASTER_ADDR"] = _as_loopback(variables["MASTER_ADDR"]) or LOOPBACK
        port, own = variables.get("MASTER_PORT"), variables.get("RANK")
    elif url.scheme == "tcp" and str(url.port) != (has_launchers and variables.get("MASTER_PORT")):
        address, port, own = _as_loopback(url.hostname) or "", str(url.port), None
    else:
        return None
    own = str(rank) if rank >= 0 else parse_qs(url.query).get("rank", [own or ""])[0]
    if own == "0" and address and port and port.isdecimal():
        # The port may be an earlier store's of this process. If not, PyTorch says what is wrong.
        with suppress(OSError, OverflowError):
            return host_store(address, int(port))
    return None


def _as_loopback(address: str | None) -> str | None:
    """A host's own name does not count, whatever it resolves to here."""
    with suppress(ValueError):
        return address if ipaddress.ip_address(address or "").is_loopback else None
    return LOOPBACK if address == "localhost" else None
