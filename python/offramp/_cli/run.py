"""Run a training script on Offramp.

With --auto, any script for Trainer, TRL or Accelerate is offloaded as it is. Without, this takes
the place of the `deepspeed` launcher, and `import deepspeed` gives Offramp. With several machines,
run it on each.
"""

import argparse
import os
import re
import signal
import socket
import sys

from offramp._base.network import LOOPBACK, choose_interface, host_store, keep_to_loopback
from offramp._cli import _cores
from offramp._cli._options import add_auto_flags, auto_variables
from offramp._cli._suspend import pass_on_to_children, suspend_descendants_with_this_process
from offramp._cli.exec import become
from offramp._deepspeed import variables_for_children

_ON_EACH_MACHINE = "run this command on each machine, with --num_nodes, --node_rank, --master_addr"
_REFUSED = {
    ("--hostfile", "-H"): _ON_EACH_MACHINE,
    ("--launcher",): _ON_EACH_MACHINE,
    ("--launcher_args",): _ON_EACH_MACHINE,
    ("--force_multi",): _ON_EACH_MACHINE,
    ("--ssh_port",): _ON_EACH_MACHINE,
    ("--venv_script",): "activate the environment first",
    ("--autotuning",): "leave it out",
    ("--save_pid",): "leave it out",
    ("--enable_each_rank_log",): "open a log for each RANK in the script",
}


class _Refuse(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        parser.error(f"{self.option_strings[0]} is not supported: {self.const}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False
    parser.usage = "offramp run [options] SCRIPT [ARGS ...]"
    add_auto_flags(parser)
    add = parser.add_argument
    which = parser.add_mutually_exclusive_group().add_argument
    which(
        "--num_gpus",
        "--num_accelerators",
        type=int,
        default=-1,
        metavar="N",
        help="processes on this machine (default: one for each GPU, or one)",
    )
    which("-i", "--include", metavar="localhost:0,1", help="use these GPUs")
    which("-e", "--exclude", metavar="localhost:0,1", help="use all GPUs but these")
    add("--num_nodes", type=int, default=1, metavar="N", help="machines in the job")
    add("--node_rank", type=int, metavar="N", help="this machine's number, from 0")
    add("--master_addr", metavar="HOST", help="the address of machine 0")
    add("--master_port", type=int, metavar="PORT", help="(default: any on one machine, or 29500)")
    kind = parser.add_mutually_exclusive_group().add_argument
    kind("--module", action="store_true", help="SCRIPT is a module, as for python -m")
    kind("--no_python", action="store_true", help="SCRIPT is a program of its own")
    add("--no_local_rank", action="store_true", help="do not pass --local_rank=N to SCRIPT")
    add("--bind_cores_to_rank", action="store_true", help="give each rank its share of the cores")
    add("--bind_core_list", metavar="0-3,8", help="the cores to share out (default: all)")
    # This launcher never logs in anywhere, and says nothing unless the job fails.
    add("--no_ssh", "--no_ssh_check", "-q", "--quiet", action="store_true", help=argparse.SUPPRESS)
    add("--log_level", help=argparse.SUPPRESS)
    for flags, remedy in _REFUSED.items():
        add(*flags, action=_Refuse, nargs="?", const=remedy, help=argparse.SUPPRESS)
    add("script", nargs=argparse.REMAINDER, metavar="SCRIPT", help="the script and its arguments")


def run(arguments: argparse.Namespace) -> int:
    job = [*_machines(arguments), *_program(arguments)]
    processes, auto = _choose_gpus(arguments), auto_variables(arguments)
    if auto and processes == 1 >= arguments.num_nodes and not arguments.bind_cores_to_rank:
        return become(_command(arguments)[1], auto)  # As it would run without Offramp.
    if auto:  # torchrun would kill the ranks long before they have ended their step and saved.
        pass_on_to_children(signal.SIGINT, signal.SIGTERM)
        job.insert(0, "--signals-to-handle=SIGHUP,SIGQUIT")
    address, port = arguments.master_addr, arguments.master_port
    if arguments.num_nodes > 1:
        choose_interface(address)
        port = port or 29500
    else:
        keep_to_loopback()
        try:
            store = host_store(LOOPBACK, port or 0)  # torchrun takes it for its own.
        except OSError as cause:
            raise OSError(f"cannot listen: {cause.strerror}. Leave out --master_port") from None
        address, port = LOOPBACK, store.port
    os.environ.update(
        variables_for_children() | auto,
        LOCAL_SIZE=str(processes),
        CROSS_RANK=str(arguments.node_rank or 0),
        CROSS_SIZE=str(max(arguments.num_nodes, 1)),
    )
    master = [f"--master-addr={address}", f"--master-port={port}"]
    return _torchrun([f"--nproc-per-node={processes}", *master, *job])


def _machines(arguments: argparse.Namespace) -> list[str]:
    count, port = max(arguments.num_nodes, 1), arguments.master_port
    if count > 1 and (arguments.node_rank is None or arguments.master_addr is None):
        raise ValueError(f"--num_nodes is {count}, so {_ON_EACH_MACHINE}")
    if not 0 <= (arguments.node_rank or 0) < count:
        raise ValueError(f"--node_rank is {arguments.node_rank}, but --num_nodes is {count}")
    if port is not None and not 0 < port < 65536:
        raise ValueError(f"--master_port is {port}, which is not a port")
    return [f"--nnodes={count}", f"--node-rank={arguments.node_rank or 0}"]


def _command(arguments: argparse.Namespace) -> tuple[int, list[str]]:
    """Its words, after the number of those that come before the script."""
    words = arguments.script[1:] if arguments.script[:1] == ["--"] else arguments.script
    if not words:
        raise ValueError("name the script to run")
    if arguments.no_python:
        start = []
    elif arguments.module:
        start = [sys.executable, "-u", "-m"]
    elif os.path.exists(words[0]):
        start = [sys.executable, "-u"]
    else:
        raise FileNotFoundError(f"there is no script {words[0]}")
    return len(start), [*start, *words]


def _program(arguments: argparse.Namespace) -> list[str]:
    before_script, command = _command(arguments)
    # torchrun fills in ${local_rank} in every argument, and turns $$ into $.
    rest = [word.replace("$", "$$") for word in command[1:]]
    if not (arguments.no_local_rank or arguments.auto):
        rest.insert(before_script, "--local_rank=${local_rank}")
    binding = []
    if arguments.bind_cores_to_rank:
        cores = ",".join(map(str, _cores.parse_cores(arguments.bind_core_list)))
        binding = [sys.executable, "-m", _cores.__name__, cores]
    return ["--no-python", "--", *binding, command[0], *rest]


def _choose_gpus(arguments: argparse.Namespace) -> int:
    """Leaves the chosen GPUs visible, and returns the number of processes."""
    if arguments.include:
        chosen = _slots("--include", arguments.include) or _visible_gpus()
    elif arguments.exclude:
        visible, unwanted = _visible_gpus(), _slots("--exclude", arguments.exclude)
        if absent := [slot for slot in unwanted if slot not in visible]:
            raise ValueError(f"--exclude names GPU {absent[0]}, which is not visible")
        chosen = [slot for slot in visible if unwanted and slot not in unwanted]
        if not chosen:
            raise ValueError(f"--exclude {arguments.exclude} leaves no GPU")
    else:
        wanted = int(arguments.num_gpus)
        if wanted < 1 and wanted != -1:
            raise ValueError(f"--num_gpus is {wanted}; it must be at least 1")
        if 0 < (count := len(_visible_gpus())) < wanted:
            raise ValueError(f"--num_gpus is {wanted}, but only {count} can be seen")
        return max(count, 1) if wanted == -1 else wanted
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(chosen)
    return max(len(chosen), 1)


def _slots(flag: str, text: str) -> list[str]:
    """The GPU numbers in `localhost:0,2`; none for the bare host."""
    hosts = "|".join(map(re.escape, ("localhost", "127.0.0.1", socket.gethostname())))
    if not (match := re.fullmatch(rf"(?:{hosts})(?::(\d+(?:,\d+)*))?", text)):
        raise ValueError(f"{flag} takes this machine's GPUs, as in localhost:0,1, not {text}")
    return list(dict.fromkeys(match[1].split(","))) if match[1] else []


def _visible_gpus() -> list[str]:
    import torch

    count = 0 if os.environ.get("DS_ACCELERATOR") == "cpu" else torch.cuda.device_count()
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.replace(" ", "").split(",")[:count] if listed else list(map(str, range(count)))


def _torchrun(arguments: list[str]) -> int:
    """The job's exit status, which is that of the first process to fail."""
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    suspend_descendants_with_this_process()
    try:
        torchrun.run(torchrun.parse_args(arguments))
    except ChildFailedError as failed:
        rank, failure = failed.get_first_failure()
        status = failure.exitcode
        how = f"exited with status {status}" if status > 0 else f"got {failure.signal_name()}"
        print(f"offramp run: rank {rank} {how}", file=sys.stderr)
        return status if status > 0 else 128 - status
    except SignalException as signalled:
        return 128 + signalled.sigval
    return 0
