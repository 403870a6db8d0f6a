"""Jobs as forks of this process, which spares each the seconds of importing PyTorch."""

import os
import signal
import traceback
import uuid

import torch.distributed as dist

import parity


def fork_job(work, ranks, folder):
    """Runs `work(pipe)` on each rank. Returns their ids, and the pipe's other end."""
    store, (reader, writer), pids = folder / f"store-{uuid.uuid4()}", os.pipe(), []
    for rank in range(ranks):
        pids.append(os.fork())
        if pids[-1] == 0:
            os._exit(_run_rank(work, rank, ranks, store, writer))
    os.close(writer)
    return pids, open(reader, "rb", buffering=0)


def _run_rank(work, rank, ranks, store, pipe):
    try:
        parity.RANK, parity.RANKS = rank, ranks
        if ranks > 1:
            dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
        work(lambda message: os.write(pipe, message * (rank == 0)))
    except BaseException as failure:
        if "lost another rank" not in str(failure):
            traceback.print_exc()
        return 1
    return 0


def kill(pids):
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
