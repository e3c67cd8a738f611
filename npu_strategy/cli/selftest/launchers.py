"""Finds out whether a launcher has started the self-test as one rank of several."""

import os
import sys
from dataclasses import dataclass

from npu_strategy._runtime import cluster
from npu_strategy.cli.launch import device_count
from npu_strategy.cli.run import replace_process


@dataclass(frozen=True)
class Place:
    """A process's place in a job of one process for each NPU."""

    rank: int
    size: int
    local_rank: int
    one_host: bool


def start_ranks_on_a_platform(*, as_json: bool) -> None:
    """Become a torchrun of the self-test, if MindCluster or ModelArts has given several hosts."""
    if (found := cluster.find()) is None or found.hosts == 1:
        return
    flags = [
        f"--nnodes={found.hosts}",
        f"--node-rank={found.this_host}",
        f"--nproc-per-node={device_count()}",
        f"--master-addr={found.address}",
        f"--master-port={found.port}",
    ]
    cluster.forget_pod()
    selftest = ["-m", "npu_strategy", "selftest", *["--json"] * as_json]
    replace_process([sys.executable, "-m", "torch.distributed.run", *flags, *selftest])


def find_place() -> Place | None:
    """Return the place that torchrun, `accelerate launch` or `srun` has given this process."""
    if numbers := _numbers("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"):
        rank, size, local_rank, local_size = numbers
        return Place(rank, size, local_rank, local_size == size) if size > 1 else None
    # Only a step's tasks have its counts. A batch script has SLURM_NTASKS too, and runs alone.
    step = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_NUM_NODES")
    if (numbers := _numbers(*step)) and numbers[1] > 1 and not _is_typed_into_a_steps_shell():
        _name_slurms_master()
        rank, size, local_rank, hosts = numbers
        return Place(rank, size, local_rank, hosts == 1)
    return None


def _is_typed_into_a_steps_shell() -> bool:
    """`srun --pty bash` gives a terminal to its first task alone, and the others do not follow."""
    is_the_task = os.environ.get("SLURM_TASK_PID") == str(os.getpid())
    return any(map(os.isatty, range(3))) and not is_the_task


def _name_slurms_master() -> None:
    """Name the step's first host, and the port that Lightning would take in this job."""
    from lightning_fabric.plugins.environments import SLURMEnvironment

    # A step may run on only some of the job's hosts.
    hosts = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_NODELIST", "127.0.0.1")
    # Making an instance would fail in a step that has `--ntasks` but no `--ntasks-per-node`.
    os.environ.setdefault("MASTER_ADDR", SLURMEnvironment.resolve_root_node_address(hosts))
    os.environ.setdefault("MASTER_PORT", str(15000 + int(os.environ.get("SLURM_JOB_ID", "0")[-4:])))


def _numbers(*names: str) -> list[int] | None:
    texts = [os.environ.get(name, "") for name in names]
    return [int(text) for text in texts] if all(map(str.isdecimal, texts)) else None
