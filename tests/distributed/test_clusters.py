"""Several hosts: the platforms' variables, rank tables, and the comparison before HCCL starts."""

import os
import socket
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
from lightning_fabric import Fabric
from lightning_fabric.plugins.environments import KubeflowEnvironment

from npu_strategy import ConfigError
from npu_strategy._runtime import cluster
from npu_strategy._runtime.roll_call import RollCall
from npu_strategy.cli.launch import accelerate_settings
from tests.distributed.test_trainer import QUIET, Regression
from tests.support import regression
from tests.support.hosts import write_table
from tests.support.process import run_python
from tests.support.ranks import free_port, launch

LAUNCHERS = ("RANK", "LOCAL_RANK", "GROUP_RANK", "TORCHELASTIC_RUN_ID", "MASTER_ADDR")


def pod(host=1, devices=2):
    return {
        "LOCAL_RANK": ",".join(map(str, range(devices))),
        "RANK": str(host),
        "WORLD_SIZE": str(2 * devices),
        "LOCAL_WORLD_SIZE": str(devices),
        "MASTER_ADDR": "127.0.0.1",
        "MINDX_TASK_ID": "job",
    }


def modelarts(host=1):
    hosts = "127.0.0.1,127.0.0.2"
    return {"MA_NUM_HOSTS": "2", "VC_TASK_INDEX": str(host), "VC_WORKER_HOSTS": hosts}


@pytest.fixture(autouse=True)
def _own_environment():
    with mock.patch.dict(os.environ):
        yield


@pytest.mark.one_lane
@pytest.mark.parametrize("variables", [pod(), pod(devices=1), modelarts()])
def test_lightning_and_the_launcher_learn_their_hosts_place(variables):
    os.environ.update(variables)
    settings = accelerate_settings()
    assert (settings["num_machines"], settings["machine_rank"]) == (2, 1)
    assert (settings["main_process_ip"], settings["main_process_port"]) == ("127.0.0.1", 29500)
    cluster.set_pod_aside()
    with pytest.raises(ConfigError, match="2 hosts, but `num_nodes` is 3"):
        Fabric(accelerator="npu", devices=1, num_nodes=3)
    place = Fabric(accelerator="npu", devices=1, num_nodes=2).strategy.cluster_environment
    assert (place.node_rank(), place.main_address, place.main_port) == (1, "127.0.0.1", 29500)


@pytest.mark.no_device
@pytest.mark.parametrize(
    ("variables", "num_nodes"),
    [
        (modelarts(), 1),
        (modelarts() | {"NODE_RANK": "0"}, 2),
        (pod(devices=1) | {"TORCHELASTIC_RUN_ID": "job"}, 2),
        ({"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "RANK": "1"}, 2),
    ],
)
def test_a_job_that_arranges_its_own_hosts_is_left_alone(variables, num_nodes):
    os.environ.update(variables)
    before = dict(os.environ)
    cluster.set_pod_aside()
    cluster.tell_lightning(num_nodes)
    assert os.environ == before


@pytest.mark.no_device
def test_a_pod_is_set_aside_before_an_import_reads_it_but_only_under_a_config(tmp_path):
    (tmp_path / "torchmetrics.py").write_text("import os; print(os.environ.get('LOCAL_RANK'))")
    assert run_python("import torchmetrics", cwd=tmp_path, **pod()).stdout == "None\n"
    assert run_python("import torchmetrics", config=None, cwd=tmp_path, **pod()).stdout == "0,1\n"


def start_accelerate():
    from accelerate import PartialState

    for _ in range(2):
        with pytest.raises(ConfigError, match="npu-strategy launch"):
            PartialState()
        cluster.set_pod_aside()


@pytest.mark.full
@pytest.mark.one_lane
def test_accelerate_without_a_launcher_is_refused_in_a_pod():
    launch(start_accelerate, hosts=0, **pod())


def fit_on_a_platform(platform):
    host = int(os.environ["RANK"])
    for name in LAUNCHERS:
        del os.environ[name]
    os.environ.update(platform(host))
    cluster.set_pod_aside()
    options = {"devices": 2, "num_nodes": 2, "max_epochs": regression.EPOCHS, **QUIET}
    pl.Trainer(accelerator="npu", strategy="npu_ddp_notebook", **options).fit(model := Regression())
    return model.net.state_dict()


@pytest.mark.full
@pytest.mark.parametrize("platform", [pod, modelarts])
def test_two_hosts_of_a_platform_train_together(platform, tmp_path):
    table = (
        {"RANK_TABLE_FILE": write_table(tmp_path / "table.json", 2, 2)} if platform is pod else {}
    )
    state, _ = launch(fit_on_a_platform, platform, **table)
    regression.assert_matches_one_cpu(state)


def start_with(changes):
    """Starts a group once for each change to rank 1's environment, and returns the errors."""
    errors = []
    for port, change in changes:
        own = change if os.environ["RANK"] == "1" else {}
        with mock.patch.dict(os.environ, own, MASTER_PORT=str(port)):
            with pytest.raises(ConfigError) as caught:
                Fabric(accelerator="npu", devices=1, num_nodes=2).launch()
            errors.append(str(caught.value))
    return errors


def test_a_host_that_does_not_fit_fails_every_rank_with_the_cause(tmp_path):
    host = socket.gethostname()
    cases = {
        f"HCCL_BUFFSIZE is 200 on {host} (rank 0), but 64 on {host} (rank 1)": {
            "HCCL_BUFFSIZE": "64"
        },
        f"On {host} (rank 1): HCCL_SOCKET_IFNAME=absent0 matches none": {
            "HCCL_SOCKET_IFNAME": "absent0"
        },
        "lists 1 ranks, but the job has 2": {
            "RANK_TABLE_FILE": write_table(tmp_path / "table.json", 1)
        },
    }
    changes = [(free_port(), change) for change in cases.values()]
    first, second = launch(start_with, changes, hosts=2)
    assert first == second
    for cause, error in zip(cases, first, strict=True):
        assert cause in error


def start_on_one_host():
    with pytest.raises(ConfigError, match="lists 8 ranks, but the job has 2"):
        Fabric(accelerator="npu", devices=2).launch()


def test_a_table_for_more_devices_than_the_job_uses_is_refused(tmp_path):
    launch(start_on_one_host, RANK_TABLE_FILE=write_table(tmp_path / "table.json", 8))


def make_a_later_group(directory):
    """Each rank makes a group of its own, which is smaller than the job's rank table."""
    fabric = Fabric(accelerator="npu", devices=1, num_nodes=2)
    fabric.launch()
    fabric.barrier()
    torch.distributed.destroy_process_group()
    address = f"file://{directory}/store{fabric.global_rank}"
    torch.distributed.init_process_group("gloo", address, rank=0, world_size=1)
    return torch.distributed.get_backend()


@pytest.mark.one_lane
def test_a_group_that_the_script_makes_later_is_not_checked(tmp_path):
    table = write_table(tmp_path / "table.json", 1, 1)
    assert launch(make_a_later_group, tmp_path, hosts=2, RANK_TABLE_FILE=table) == ["gloo"] * 2


@pytest.mark.one_lane
def test_a_cluster_environment_of_the_users_is_left_alone():
    os.environ.update(pod(devices=1))
    Fabric(accelerator="npu", devices=1, strategy="npu_ddp", plugins=KubeflowEnvironment())
    assert "NODE_RANK" not in os.environ


@pytest.mark.no_device
@pytest.mark.parametrize(("devices", "rank"), [(1, "1"), (2, None)])
def test_the_launcher_keeps_a_pods_variables_if_they_are_a_ranks(devices, rank):
    os.environ.update(pod(devices=devices))
    cluster.forget_pod()
    assert os.environ.get("RANK") == rank


def start_and_reduce():
    os.environ["HCCL_ALGO"] = f"level0:NA;level1:{'ring' if os.environ['RANK'] == '0' else 'NHR'}"
    fabric = Fabric(accelerator="npu", devices=1, num_nodes=2)
    fabric.launch()
    return fabric.all_reduce(torch.ones(1), reduce_op="sum").item()


@pytest.mark.full
@pytest.mark.one_lane
def test_a_check_that_the_config_lists_only_warns():
    outcomes = launch(
        start_and_reduce, hosts=2, check=False, config={"hccl": {"warn_only": "Settings, chip"}}
    )
    assert [outcome.value for outcome in outcomes] == [2, 2]
    assert "HCCL may fail to start. HCCL_ALGO is level0:na;level1:ring on" in outcomes[0].output


def start_with_other_devices():
    """Lightning's own launcher numbers the ranks from each host's own count of devices."""
    host = int(os.environ.pop("GROUP_RANK"))
    for name in ("RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID"):
        del os.environ[name]
    os.environ["NODE_RANK"] = str(host)
    with pytest.raises(ConfigError, match=r"The job has 4 ranks on .* but 2 on .* \(rank 1\)"):
        Fabric(accelerator="npu", devices=2 - host, num_nodes=2).launch()


@pytest.mark.full
@pytest.mark.one_lane
def test_hosts_with_different_numbers_of_devices_do_not_wait_for_each_other():
    launch(start_with_other_devices, hosts=2)


def start_again_after_ctrl_c():
    if os.environ["RANK"] == "0":
        interrupted = mock.patch.object(RollCall, "_collect", side_effect=KeyboardInterrupt)
        # As a notebook does, this keeps the traceback, and with it the store.
        with interrupted, pytest.raises(KeyboardInterrupt) as _kept:
            Fabric(accelerator="npu", devices=1, num_nodes=2).launch()
    fabric = Fabric(accelerator="npu", devices=1, num_nodes=2)
    fabric.launch()
    assert torch.distributed.group.WORLD.group_name == "0"
    return fabric.all_reduce(torch.ones(1), reduce_op="sum").item()


@pytest.mark.full
def test_a_rank_that_was_interrupted_as_it_waited_can_start_again():
    assert launch(start_again_after_ctrl_c, hosts=2) == [2, 2]
