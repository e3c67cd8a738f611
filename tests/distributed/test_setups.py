"""What a host finds out about itself, and what rank 0 makes of the set-ups of all."""

import dataclasses
import json
import os
from types import SimpleNamespace
from unittest import mock

import pytest

from npu_strategy import ConfigError
from npu_strategy._runtime import agreement, distributed, network, rank_table, setups
from npu_strategy._runtime.network import Interface
from npu_strategy.cli import network as doctor
from tests.support.hosts import table_for, write_table

pytestmark = pytest.mark.no_device
INTERFACES = [
    Interface("lo", "127.0.0.1"),
    Interface("docker0", "172.17.0.1"),
    Interface("eth1", "10.1.0.1"),
    Interface("eth0", "10.0.0.1"),
    Interface("eth0", "fd00::1"),
    Interface("ib0", "fe80::1%ib0"),
]


@pytest.fixture(autouse=True)
def _a_host_of_our_own(monkeypatch):
    """Its routes are those of the networks 10.N, and no test here opens a socket."""

    def route_to(address):
        return next((i for i in INTERFACES[2:4] if i.address[:4] == address[:4]), None)

    monkeypatch.setattr(network, "interfaces", lambda: INTERFACES)
    monkeypatch.setattr(network, "route_to", route_to)
    monkeypatch.setattr(network, "listen", mock.Mock(return_value=None))
    with mock.patch.dict(os.environ):
        yield


@pytest.mark.parametrize(
    ("variables", "picked"),
    [
        ({}, "eth0 (10.0.0.1)"),
        ({"HCCL_SOCKET_FAMILY": "AF_INET6"}, "eth0 (fd00::1)"),
        ({"HCCL_SOCKET_IFNAME": "absent,eth"}, "eth1 (10.1.0.1)"),
        ({"HCCL_SOCKET_IFNAME": "^lo,eth"}, "docker0 (172.17.0.1)"),
        ({"HCCL_SOCKET_IFNAME": "^=l"}, "lo (127.0.0.1)"),
        ({"HCCL_SOCKET_IFNAME": "=eth10"}, "eth1 (10.1.0.1)"),
        ({"HCCL_SOCKET_IFNAME": "=ib0"}, "ib0 (fe80::1%ib0)"),
        ({"HCCL_SOCKET_IFNAME": "lo", "HCCL_IF_IP": "FD00:0::1"}, "eth0 (fd00::1)"),
    ],
)
def test_the_interface_is_the_one_that_hccl_picks(variables, picked):
    os.environ.update(variables)
    assert str(network.pick()) == picked


@pytest.mark.parametrize("setting", ["HCCL_SOCKET_IFNAME==eth", "HCCL_IF_IP=10.0.0.2"])
def test_the_interface_must_exist(setting):
    os.environ.update([setting.split("=", 1)])
    with pytest.raises(ConfigError, match=f"^{setting} "):
        network.pick()
    assert dict(doctor.rows(doctor.examine()))["interface"].startswith(f"none: {setting} ")


@pytest.mark.parametrize(
    ("text", "described"),
    [
        (json.dumps(table_for(2, 3)), ": 5 ranks on 2 servers, checksum "),
        ('{"version": "2.0", "rank_list": [{}, {}]}', ": 2 ranks, checksum "),
        ('{"status": "completed", "group_list": []}', ": a layout that is not checked"),
        ('{"status": "initializing", "server_list": []}', ", which is not completed yet"),
        ("\ufeff" + json.dumps(table_for(2), indent=2).replace("\n", "\r\n"), ": 2 ranks on 1"),
        (json.dumps(table_for(2) | {"version": "1.2"}), ": 2 ranks on 1"),
        (json.dumps(table_for(2) | {"version": 1.0}), "its version must be in quotes"),
        (json.dumps(table_for(2) | {"version": "1"}), "HCCL knows no version 1"),
        (json.dumps(table_for(2) | {"server_count": 1}), "its server_count must be in quotes"),
        (json.dumps(table_for(2) | {"server_count": "2"}), "not the number of its servers"),
        (json.dumps(table_for(1)).replace('"rank_id": "0"', '"rank_id": 0'), "rank_id must be in"),
        (json.dumps(table_for(1)).replace("status", "state"), "it lacks a 'status'"),
        ("", "is not a rank table"),
        ("import os", "is not a rank table"),
        ("[]", "is not a rank table"),
        ("[" * 100_000, "is not a rank table"),
        ('{"version": "1.0", "server_list": [{}]}', "is not a rank table"),
        (json.dumps(table_for(2)).replace('"rank_id": "1"', '"rank_id": "2"'), "without a gap"),
    ],
    ids=lambda text: text[:30],
)
def test_doctor_says_what_the_table_is(tmp_path, caplog, text, described):
    os.environ["RANK_TABLE_FILE"] = str(tmp_path / "table.json")
    (tmp_path / "table.json").write_text(text)
    facts = json.loads(json.dumps(doctor.examine()))
    assert described in dict(doctor.rows(facts))["rank table"]
    assert (rank_table.find() is None) == ("is not a rank table" in caplog.text)
    assert ("not completed" in described) == ("HCCL waits up to 30 minutes" in caplog.text)


@pytest.mark.parametrize(("name", "encoding"), [("table.txt", "utf-8"), ("table.json", "utf-16")])
def test_a_table_that_hccl_cannot_open_does_not_stop_the_job(tmp_path, caplog, name, encoding):
    (tmp_path / name).write_text(json.dumps(table_for(8)), encoding=encoding)
    os.environ.update(RANK_TABLE_FILE=str(tmp_path / name), MASTER_ADDR="10.1.0.1")
    assert not agree_with()
    assert os.environ["HCCL_IF_IP"] == "10.1.0.1"
    assert "torch_npu goes on without it" in caplog.text


def test_a_link_or_a_directory_is_no_rank_table_as_for_torch_npu(tmp_path, caplog):
    (tmp_path / "link").symlink_to(write_table(tmp_path / "table.json", 8))
    for path in (tmp_path / "link", tmp_path, tmp_path / "absent"):
        os.environ["RANK_TABLE_FILE"] = str(path)
        assert rank_table.find() is None
        assert f"{path} is " in doctor.examine()["rank_table_error"]
    assert not caplog.text


def test_doctor_says_that_a_job_on_several_hosts_takes_another_interface():
    os.environ["MASTER_ADDR"] = "10.1.0.9"
    assert dict(doctor.rows(doctor.examine())) == {
        "interface": "eth0 (10.0.0.1), by HCCL's default order",
        "on several hosts": "eth1 (10.1.0.1), the interface that leads to the master",
        "rank table": "none",
    }


def setup(host, **fields):
    plain = setups.Setup(host, host, host, host, 0, shared={}, warn_only=[], route=None)
    return dataclasses.replace(plain, **fields)


@pytest.mark.parametrize(
    ("routes", "chosen"),
    [
        (["10.1.0.1", "10.0.0.2"], "eth1"),
        ([None, None, "10.1.0.2"], "eth1"),  # The master knows itself only as loopback.
        (["10.0.0.1", "10.0.0.1"], None),  # IPVS gives the master's address to every host.
        (["10.0.0.1", "10.0.0.1", "10.1.0.2"], "eth1"),
    ],
)
def test_the_root_takes_the_interface_that_leads_to_the_others(routes, chosen):
    interface = agreement.default_for_root([setup(str(i), route=r) for i, r in enumerate(routes)])
    assert (interface and interface.name) == chosen


def agree_with(**peer):
    """Is rank 0 beside a peer whose set-up differs in these fields. Returns the error's lines."""
    lines = []

    def exchange(step, note, decide, **options):
        theirs = {
            "setups": lambda: note | {"host": "peer", "node": "peer"} | peer,
            "faults": lambda: {"faults": [], "is_redirected": False},
            "verdict": list,
        }[step]()
        return json.loads(json.dumps(decide(json.loads(json.dumps([note, theirs])))))

    agreement.require(SimpleNamespace(rank=0, size=2, exchange=exchange, fail=lines.extend), 0)
    return lines


@pytest.mark.parametrize(
    ("variables", "address"),
    [
        ({}, "10.1.0.1"),
        ({"HCCL_SOCKET_IFNAME": "lo"}, None),
        ({"HCCL_SOCKET_FAMILY": "AF_INET6"}, None),
        ({"HCCL_WHITELIST_DISABLE": "0"}, None),
    ],
)
def test_the_network_defaults_to_the_route_to_the_master(variables, address):
    os.environ.update(variables, MASTER_ADDR="10.1.0.1")
    assert not agree_with()
    assert os.environ.get("HCCL_IF_IP") == address
    distributed.unset_hccl_defaults()
    assert "HCCL_IF_IP" not in os.environ


def changed(check, name, value):
    shared = setups.describe(0, None).shared
    return shared | {check: shared[check] | {name: value}}


def test_a_difference_names_the_hosts_and_the_way_round_it():
    difference, way_round = agree_with(shared=changed("chip", "The chip", "an A3"))
    assert difference.startswith("The chip is an A2 on ")
    assert "(rank 0), but an A3 on peer (rank 1)." in difference
    assert "`hccl: {warn_only: [chip]}`" in way_round


@pytest.mark.parametrize(
    ("name", "own", "theirs", "is_alike"),
    [
        ("HCCL_OP_EXPANSION_MODE", "", "HOST", True),
        ("HCCL_OP_EXPANSION_MODE", "AI_CPU", "AICPU_TS", True),
        ("HCCL_OP_EXPANSION_MODE", "", "AIV", False),
        ("HCCL_OP_RETRY_ENABLE", "", "L1:0, L2:0", True),
        ("HCCL_OP_RETRY_ENABLE", "L2:1,L1:1", "L1:1, L2:1", True),
        ("HCCL_OP_RETRY_ENABLE", "L1:1,L2:0", "L1:1,L2:1", False),
        ("HCCL_ALGO", "level0:NA; level1:ring", "level0:NA;level1:ring", True),
    ],
)
def test_settings_are_compared_by_what_they_mean(name, own, theirs, is_alike):
    os.environ[name] = theirs
    shared = setups.describe(0, None).shared
    os.environ[name] = own
    assert (agree_with(shared=shared) == []) == is_alike


def test_hosts_of_one_name_are_each_named():
    places = [setup("localhost", network=str(i), node=str(i)) for i in range(2)]
    [(_, text)] = setups.merge([[setups.Fault("network", "It is down.")]] * 2, places)
    assert text == "On localhost (rank 0), localhost (rank 1): It is down."


def test_tasks_that_a_scheduler_keeps_apart_may_each_have_a_device_0(monkeypatch):
    tasks = iter(["0::/job/task_0", "0::/job/task_1"])
    monkeypatch.setattr(setups, "_control_groups", lambda: next(tasks))
    assert not list(setups.compare([setups.describe(0, None) for _ in range(2)], None))


def test_one_hosts_config_can_let_a_difference_pass(caplog):
    shared = changed("versions", "torch", "2.7.1.1")
    assert agree_with(shared=shared, warn_only=["chip"])
    assert not agree_with(shared=shared, warn_only=["versions"])
    assert "but 2.7.1.1 on peer" in caplog.text


@pytest.mark.parametrize("peer_has_asked", [False, True])
def test_a_job_that_has_not_asked_for_us_is_only_warned(monkeypatch, caplog, peer_has_asked):
    os.environ["MASTER_ADDR"] = "10.1.0.1"
    shared = changed("settings", "HCCL_BUFFSIZE", "64")
    monkeypatch.setattr(setups.lifecycle, "is_asked_for", lambda: False)
    lines = agree_with(shared=shared, warn_only=[] if peer_has_asked else None)
    assert bool(lines) == ("HCCL_IF_IP" in os.environ) == peer_has_asked
    assert ("HCCL_BUFFSIZE is 200" in caplog.text) != peer_has_asked


def test_the_models_of_one_generation_may_be_mixed():
    chips = ("910B", "910ProB", "910B2", "910B4-1", "910_9391", "950DT_9581", "310P3")
    names = [setups.generation(f"Ascend{chip}") for chip in chips]
    assert [names.index(name) for name in names] == [0, 0, 2, 2, 4, 5, 6]


def test_two_ranks_of_a_host_may_not_share_a_device():
    os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "1,3"
    assert setups.describe(1, None).device == 3
    places = [setup("a"), setup("a", device=1), setup("b"), setup("b")]
    [(check, text)] = setups.compare(places, None)
    assert (check, text[:40]) == ("devices", "On b, ranks [2, 3] use the same NPU, 0. ")


def test_a_server_of_the_table_is_one_machine(tmp_path):
    os.environ["RANK_TABLE_FILE"] = write_table(tmp_path / "table.json", 2)
    table = rank_table.find()
    assert not list(setups.compare([setup("a"), setup("b", machine="a")], table))
    [(_, text)] = setups.compare([setup("a"), setup("b")], table)
    assert "ranks [0, 1] on the server server-0, but they run on a (rank 0), b (rank 1)" in text


def test_a_fault_names_few_hosts_and_takes_an_unknown_for_no_difference():
    versions = ["unknown", "8.5", *["9.0"] * 12]
    places = [
        setup(f"h{rank // 2}", device=rank, shared={"versions": {"CANN": version}})
        for rank, version in enumerate(versions)
    ]
    [(_, text)] = setups.compare(places, None)
    assert text.startswith("CANN is 8.5 on h0 (rank 1), but 9.0 on h1 (rank 2), h2 (rank 4),")
    assert "h4 (rank 8) and 2 more." in text
