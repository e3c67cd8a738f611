"""The recipes in configs/, on two hosts that are network namespaces, with one NPU on each."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.accelerate.test_launch import reports
from tests.support.hosts import ADDRESSES, NAMES, hosts, write_table  # noqa: F401
from tests.support.lanes import needs_torch_npu
from tests.support.process import ROOT, environment
from tests.support.ranks import free_port

pytestmark = needs_torch_npu
CONFIGS = ROOT / "configs"
LIGHTNING, ACCELERATE = ("-m", "tests.distributed.host_job"), ("-m", "tests.accelerate.job")
ON_ONE_SIMULATED_NPU = ("--set", "runtime=sim", "--devices", "1")
_SECONDS = 500


class Cluster:
    """Starts commands on the hosts, and ends what is left of them."""

    def __init__(self, hosts, directory):  # noqa: F811
        self.hosts, self.directory, self.started = hosts, directory, {}

    def start(self, host, *command, config="sim", **variables):
        path = os.pathsep.join([str(self.directory), str(Path(sys.executable).parent), os.defpath])
        variables = {"PATH": f"{path}:{os.environ['PATH']}", "OMP_NUM_THREADS": 1} | variables
        log = self.directory / f"{len(self.started)}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                [*self.hosts.prefix(host, self.directory), *map(str, command)],
                env=environment(config, **variables),
                cwd=ROOT,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self.started[process] = log
        return process

    def logs(self):
        return "\n".join(log.read_text() for log in self.started.values())

    def wait_until(self, condition, processes):
        deadline = time.monotonic() + _SECONDS
        while not condition():
            assert time.monotonic() < deadline, self.logs()
            assert not any(process.poll() for process in processes), self.logs()
            time.sleep(0.2)

    def finish(self, *processes):
        self.wait_until(lambda: all(process.poll() == 0 for process in processes), processes)

    def kill(self, process):
        """Ends a launcher and its ranks with no warning, as the loss of their host does."""
        if process.poll() is None:
            launcher = psutil.Process(process.pid)
            for each in [launcher, *launcher.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
            process.wait()


@pytest.fixture
def cluster(hosts, tmp_path):  # noqa: F811
    cluster = Cluster(hosts, tmp_path)
    yield cluster
    for process in cluster.started:
        cluster.kill(process)


def assert_lightning_trained(directory, *, resumed=False):
    expected = [(name, "npu:0", resumed) for name in NAMES]
    assert reports(directory, "host", "device", "resumed") == expected


def assert_accelerate_trained(directory):
    assert reports(directory, "backend", "size", "device") == [("hccl", 2, "npu:0")] * 2


def assert_selftest_passed(cluster):
    logs = cluster.logs()
    assert logs.count("## npu-strategy selftest") == 1
    assert "- Ranks: 1 on host-a, 1 on host-b" in logs
    assert "| collectives between ranks match the cpu | passed |" in logs
    assert " 0 failed" in logs


def torchrun(cluster, host, *command):
    variables = {"HOSTS": 2, "NPUS": 1, "FIRST_HOST": NAMES[0]}
    return cluster.start(host, "sh", CONFIGS / "torchrun.sh", *command, **variables)


@pytest.mark.full
def test_a_job_whose_host_is_killed_resumes_under_torchrun(cluster, tmp_path):
    first, second = (torchrun(cluster, host, *LIGHTNING, tmp_path, "stall") for host in (0, 1))
    cluster.wait_until((tmp_path / "stalled").exists, [first, second])
    cluster.kill(second)
    cluster.finish(first, torchrun(cluster, 1, *LIGHTNING, tmp_path))
    assert_lightning_trained(tmp_path, resumed=True)


@pytest.mark.release
def test_the_first_host_may_be_given_by_its_address(cluster, tmp_path):
    """torchrun alone would not know that address, since the host's name stands for loopback."""
    script = tmp_path / "a script.sh"
    script.write_text('echo "rank $RANK on $(hostname) has the master $MASTER_ADDR and $1"\n')
    command = ("sh", CONFIGS / "torchrun.sh", "--no-python", "sh", script, "two  words")
    variables = {"HOSTS": 2, "NPUS": 1, "FIRST_HOST": ADDRESSES[0]}
    cluster.finish(*(cluster.start(host, *command, **variables) for host in (1, 0)))
    for rank, name in enumerate(NAMES):
        line = f"rank {rank} on {name} has the master {ADDRESSES[0]} and two  words"
        assert line in cluster.logs()


@pytest.mark.release
def test_the_selftest_under_torchrun(cluster):
    cluster.finish(*(torchrun(cluster, host, "-m", "npu_strategy", "selftest") for host in (0, 1)))
    assert_selftest_passed(cluster)


@pytest.mark.release
@pytest.mark.parametrize("job", ["training", "selftest"])
def test_accelerate_launch(cluster, tmp_path, job):
    command = ["accelerate", "launch", "--config_file", CONFIGS / "accelerate/two-hosts.yaml"]
    command += ["--num_processes=2", f"--main_process_ip={NAMES[0]}"]
    script = (*ACCELERATE, tmp_path) if job == "training" else ("-m", "npu_strategy", "selftest")
    cluster.finish(*(cluster.start(i, *command, f"--machine_rank={i}", *script) for i in (0, 1)))
    if job == "training":
        assert_accelerate_trained(tmp_path)
    else:
        assert_selftest_passed(cluster)


@pytest.mark.release
def test_our_launcher_with_the_config_for_several_hosts(cluster, tmp_path):
    command = ["npu-strategy", "launch", "-c", CONFIGS / "multi-host.yaml", *ON_ONE_SIMULATED_NPU]
    for setting in ("num_processes=2", f"main_process_ip={NAMES[0]}", "mixed_precision=no"):
        command.append(f"--set=accelerate.{setting}")
    ranks = [f"--set=accelerate.machine_rank={host}" for host in (0, 1)]
    cluster.finish(*(cluster.start(i, *command, ranks[i], *ACCELERATE, tmp_path) for i in (0, 1)))
    assert_accelerate_trained(tmp_path)


def slurm(host):
    variables = {"SLURM_JOB_ID": 1, "SLURM_JOB_NAME": "train", "SLURM_NODELIST": ",".join(NAMES)}
    variables |= {"SLURM_NTASKS": 2, "SLURM_NTASKS_PER_NODE": 1, "SLURM_NNODES": 2}
    variables |= {"SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NUM_NODES": 2}
    return variables | {"SLURM_PROCID": host, "SLURM_NODEID": host, "SLURM_LOCALID": 0}


@pytest.mark.release
def test_slurm_by_its_variables(cluster, tmp_path):
    """Each host runs the batch script, with an `srun` that starts only that host's task."""
    (tmp_path / "srun").write_text('#!/bin/sh\nexec "$@"\n')
    (tmp_path / "srun").chmod(0o755)
    command = ("sh", CONFIGS / "slurm.sh", *LIGHTNING, tmp_path)
    cluster.finish(*(cluster.start(host, *command, **slurm(host)) for host in (0, 1)))
    assert_selftest_passed(cluster)
    assert_lightning_trained(tmp_path)


def mindcluster(host):
    variables = {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "RANK": host, "WORLD_SIZE": 2}
    return variables | {"MASTER_ADDR": NAMES[0], "MINDX_TASK_ID": "job"}


def modelarts(host):
    return {"MA_NUM_HOSTS": 2, "VC_TASK_INDEX": host, "VC_WORKER_HOSTS": ",".join(NAMES)}


@pytest.mark.release
@pytest.mark.parametrize("command", ["run", "launch", "selftest"])
@pytest.mark.parametrize("platform", [mindcluster, modelarts])
def test_a_platform_by_its_variables(cluster, tmp_path, tmp_path_factory, platform, command):
    config = CONFIGS / f"{platform.__name__}.yaml"
    script = {"run": (*LIGHTNING, tmp_path), "launch": (*ACCELERATE, tmp_path), "selftest": ()}
    words = ["npu-strategy", command, "-c", config, *ON_ONE_SIMULATED_NPU, *script[command]]
    common = {"config": None, "MASTER_PORT": free_port()}
    if platform is modelarts:
        # The ranks' reports are all the JSON files in `tmp_path`.
        common["RANK_TABLE_FILE"] = write_table(tmp_path_factory.mktemp("table") / "t.json", 1, 1)
    cluster.finish(*(cluster.start(host, *words, **common, **platform(host)) for host in (0, 1)))
    if command == "run":
        assert_lightning_trained(tmp_path)
    elif command == "launch":
        assert_accelerate_trained(tmp_path)
    else:
        assert_selftest_passed(cluster)
