"""Jobs on two hosts that are network namespaces. Their ranks are forked, so no launcher runs."""

import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning_fabric import Fabric

from npu_strategy import ConfigError
from tests.distributed import test_process_group, test_trainer
from tests.support import regression
from tests.support.hosts import ADDRESSES, hosts, write_table  # noqa: F401
from tests.support.lanes import needs_torch_npu
from tests.support.ranks import launch

# ruff: noqa: F811
pytestmark = [pytest.mark.full, needs_torch_npu]


def with_lightning(strategy):
    return test_trainer.fit(strategy)[0]


def with_deepspeed(stage):
    from tests.distributed import test_deepspeed

    strategy = test_deepspeed.DeepSpeedStrategy(stage=stage, **test_deepspeed.SMALL)
    trainer, model = test_trainer.trainer_for(strategy), test_deepspeed.Regression()
    trainer.fit(model)
    assert trainer.strategy.model.zero_optimization_stage() == stage
    return model.weights


def with_accelerate(_):
    from accelerate import Accelerator

    accelerator, model = Accelerator(), regression.network()
    parts = model, regression.optimizer_for(model.parameters()), regression.loader(4)
    model, optimizer, batches = accelerator.prepare(*parts)
    for _ in range(regression.EPOCHS):
        for batch in batches:
            optimizer.zero_grad()
            accelerator.backward(regression.loss_of(model, batch))
            optimizer.step()
    return regression.whole(model.state_dict())


def train(hosts, framework, option):
    hosts.enter()
    state = framework(option)
    regression.assert_kept_to(int(os.environ["LOCAL_RANK"]))
    return state


@pytest.mark.parametrize(
    ("framework", "option", "has_table"),
    [
        (with_lightning, "npu_ddp", False),
        (with_lightning, "fsdp-hybrid", True),
        (with_accelerate, None, False),
        (with_deepspeed, 3, False),
        pytest.param(with_lightning, "fsdp-hybrid", False, marks=pytest.mark.release),
        pytest.param(with_accelerate, None, True, marks=pytest.mark.release),
        pytest.param(with_deepspeed, 2, True, marks=pytest.mark.release),
    ],
)
def test_hosts_with_equal_device_ids_match_one_cpu(hosts, tmp_path, framework, option, has_table):
    """HCCL's default interface leads nowhere, so only our default or the table can work."""
    variables = {}
    if has_table:
        variables["RANK_TABLE_FILE"] = write_table(tmp_path / "table.json", 2, 2)
    state, *_ = launch(train, hosts, framework, option, size=4, hosts=2, **variables)
    regression.assert_matches_one_cpu(state)


def make_every_call(hosts):
    hosts.enter()
    return test_process_group.everything()


def test_collectives_subgroups_and_messages_are_exact_with_a_rank_table(hosts, tmp_path):
    table = write_table(tmp_path / "table.json", 2, 2)
    outcomes = launch(make_every_call, hosts, size=4, hosts=2, RANK_TABLE_FILE=table)
    assert outcomes == [("hccl", 4)] * 4


def start_with(hosts, cases):
    """Starts a group for each change to the hosts' variables, and returns the errors and times."""
    hosts.enter()
    outcomes = []
    for port, changes in enumerate(cases, 29500):
        with mock.patch.dict(os.environ, changes[int(os.environ["RANK"])], MASTER_PORT=str(port)):
            fabric, began = Fabric(accelerator="npu", devices=1, num_nodes=2), time.monotonic()
            with pytest.raises(ConfigError) as caught:
                fabric.launch()
            outcomes.append((str(caught.value), time.monotonic() - began))
    return outcomes


def test_each_fault_stops_every_rank_within_30_s_with_its_cause(hosts, tmp_path):
    wrong, short = {"HCCL_SOCKET_IFNAME": "cni"}, write_table(tmp_path / "table.json", 1)
    cases = {
        "On host-b (rank 1): HCCL would use cni0 (10.88.2.1), which does not reach rank 0 on "
        "host-a, at eth0 (10.77.0.1) and port 60000: no answer.": ({}, wrong),
        "at cni0 (10.88.1.1) and port 61001: Network is unreachable.": (
            wrong | {"HCCL_HOST_SOCKET_PORT_RANGE": "61001-61009"},
            {},
        ),
        f"On host-b (rank 1): HCCL_IF_IP={ADDRESSES[0]} is not an address of this host.": (
            {"HCCL_IF_IP": ADDRESSES[0]},
        )
        * 2,
        "lists 1 ranks, but the job has 2.": ({"RANK_TABLE_FILE": short},) * 2,
        "HCCL_BUFFSIZE is 200 on host-a (rank 0), but 64 on host-b (rank 1).": (
            {},
            {"HCCL_BUFFSIZE": "64"},
        ),
    }
    by_rank = launch(start_with, hosts, list(cases.values()), hosts=2)
    for cause, (first, second) in zip(cases, zip(*by_rank, strict=True), strict=True):
        print(f"{first[1]:.1f} s and {second[1]:.1f} s: {first[0]}")
        assert first[0] == second[0]
        assert cause in first[0]
        assert max(first[1], second[1]) < 30


def reduce_in_a_group_of_the_scripts(hosts):
    hosts.enter()
    torch.npu.set_device(0)
    dist.init_process_group("hccl")
    dist.all_reduce(torch.ones(1, device="npu"))


def test_the_simulator_refuses_the_default_interface_where_nothing_has_chosen_another(hosts):
    for outcome in launch(reduce_in_a_group_of_the_scripts, hosts, hosts=2, check=False):
        assert "which does not reach the root at cni0" in outcome.error + outcome.output
