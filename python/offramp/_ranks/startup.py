"""`offramp.init_distributed`: starts `torch.distributed`, with or without a launcher."""

import os
from datetime import timedelta

import torch.distributed as dist

from offramp._base.devices import choose_device
from offramp._base.network import joining_ranks, keep_to_loopback
from offramp._ranks.group import default_timeout

_MPI_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE")


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = 29500,
    verbose: bool = True,
    timeout: timedelta | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Starts the default process group, unless it is running. The arguments are DeepSpeed's.

    Without a launcher the group is this one process, and it needs no port.
    """
    if dist.is_initialized():
        return
    if dist_init_required is False:
        raise RuntimeError("dist_init_required is False, but torch.distributed is not initialized")
    backend = dist_backend or ("nccl" if choose_device([]).type == "cuda" else "gloo")
    timeout = timeout or default_timeout()
    if init_method is not None or world_size != -1 or "WORLD_SIZE" in os.environ:
        os.environ.setdefault("MASTER_PORT", str(distributed_port))
        size = max(world_size, int(os.environ.get("WORLD_SIZE", 1)))
        with joining_ranks(size, init_method, rank):
            dist.init_process_group(backend, init_method, timeout, world_size, rank)
        return
    for name in _MPI_SIZES if auto_mpi_discovery else ():
        if int(os.environ.get(name, 1)) > 1:
            raise RuntimeError(
                f"{name} is set, but Offramp does not discover ranks through MPI. Use "
                "`offramp run`, or set RANK, LOCAL_RANK, WORLD_SIZE and MASTER_ADDR"
            )
    keep_to_loopback()
    store = dist.HashStore()  # type: ignore[attr-defined]
    dist.init_process_group(backend, timeout=timeout, world_size=1, rank=0, store=store)
