"""Communicators that span hosts: the network to the root, rank tables, and parts of a whole."""

import ctypes
import json
import os
import struct
from pathlib import Path

import numpy as np
import pytest

from tests.sim.hccl.ranks import SUM, TYPES, CannError, call, run
from tests.support.hosts import ADDRESSES, Hosts, hosts, table_for, write_table  # noqa: F401

pytestmark = pytest.mark.no_device
PARA, NOT_SUPPORT, NOT_FOUND, UNAVAILABLE, TIMEOUT = 1, 5, 6, 7, 9
# The header of HcclCommConfig. Its length says that it has no fields, so all keep their defaults.
CONFIG = struct.pack("QIIQ", 24, 0xF0F0F0F0, 8, 0)


def total(rank):
    buffer = rank.upload(np.float32([rank.index + 1]))
    rank.hccl("AllReduce", buffer, buffer, 1, TYPES["float32"], SUM)
    return rank.download(buffer, 1)[0]


def join_across_namespaces(rank):
    Hosts(tuple(os.environ["NAMESPACES"].split())).enter(rank.index)
    call("aclrtSetDevice", 0)
    os.environ.update(json.loads(os.environ["BY_RANK"])[rank.index])
    if refusal := os.environ["REFUSAL"]:
        with pytest.raises(CannError, match=refusal) as caught:
            rank.connect()
        assert caught.value.code in (NOT_FOUND, TIMEOUT)
    else:
        rank.connect()
    rank.meet()


NAME, ADDRESS = "HCCL_SOCKET_IFNAME", "HCCL_IF_IP"


@pytest.mark.full
@pytest.mark.parametrize(
    ("first", "second", "refusal"),
    [
        ({NAME: "absent,et"}, {NAME: "^=lo,cni0"}, ""),
        ({ADDRESS: ADDRESSES[0], NAME: "cni"}, {NAME: "=eth0"}, ""),
        ({NAME: "=eth0.100"}, {NAME: "=eth0"}, ""),
        ({}, {}, r"rank 1 uses cni0 \(10.88.2.1\), which does not reach the root at cni0"),
        ({NAME: "eth"}, {}, r"cni0 .* does not reach the root at eth0 \(10.77.0.1\): .*timed out"),
        ({NAME: "lo"}, {NAME: "lo"}, r"does not reach the root at lo \(127.0.0.1\)"),
        ({NAME: "eth"}, {NAME: "=eth"}, "HCCL_SOCKET_IFNAME==eth fits no interface"),
        ({ADDRESS: ADDRESSES[1]}, {NAME: "eth"}, "HCCL_IF_IP=10.77.0.2 fits no interface"),
    ],
)
def test_a_rank_must_reach_the_root_from_the_address_it_picks(hosts, first, second, refusal):  # noqa: F811
    variables = {"NAMESPACES": " ".join(hosts.namespaces), "BY_RANK": json.dumps([first, second])}
    run(join_across_namespaces, REFUSAL=refusal, **variables)


def join_by_table(rank, name="table.json", index=None):
    comm, path = ctypes.c_void_p(), Path(os.environ["TABLES"], name)
    index = rank.index if index is None else index
    call("HcclCommInitClusterInfoConfig", bytes(path), index, CONFIG, ctypes.byref(comm))
    rank.comm = comm.value


def split(rank, whole, members):
    comm, ids = ctypes.c_void_p(), (ctypes.c_uint32 * len(members))(*members)
    arguments = (len(members), ids, 7, members.index(rank.index), CONFIG, ctypes.byref(comm))
    call("HcclCreateSubCommConfig", ctypes.byref(ctypes.c_void_p(whole)), *arguments)
    rank.comm = comm.value


def tables_that_fit(rank):
    # A job for one host may name an interface that only the real machine has.
    os.environ[NAME] = "absent0"
    rank.connect()
    # A part waits for no rank outside it, though that rank has not even made the whole.
    if rank.index < 2:
        join_by_table(rank)
        whole = rank.comm
        split(rank, whole, [0, 1])
        assert total(rank) == 3
        rank.comm = whole
    rank.meet()
    if rank.index == 2:
        join_by_table(rank)
    assert total(rank) == 6
    # Communicators of one table are matched in the order in which each rank made them.
    made = []
    for name in ("table.json", "table.json", "950"):
        join_by_table(rank, name)
        made.append(rank.comm)
    for rank.comm in made:
        assert total(rank) == 6
    rank.meet()


@pytest.mark.parametrize("layout", ["processes", "threads"])
def test_ranks_meet_by_a_table_at_their_first_call(tmp_path, layout):
    as_on_windows = {"encoding": "utf-8-sig", "newline": "\r\n"}
    (tmp_path / "table.json").write_text(json.dumps(table_for(3), indent=2), **as_on_windows)
    ranks = [{"rank_id": i, "device_id": i, "level_list": [{"a": None}]} for i in (2, 0, 1)]
    (tmp_path / "950").write_text(json.dumps({"version": "2.0", "rank_list": ranks}))
    run(tables_that_fit, size=3, layout=layout, TABLES=tmp_path, MASTER_PORT=os.getpid())


GOOD = json.dumps(table_for(2))
REJECTED = {
    "not JSON at byte": (GOOD[:-1], PARA),
    "not JSON at byte 32": ("[" * 100_000, PARA),
    'lacks a "rank_id"': (GOOD.replace("rank_id", "rank"), PARA),
    "is not a whole number": (GOOD.replace('"device_id": "1"', '"device_id": "-1"'), PARA),
    "without a gap or a repeat": (GOOD.replace('"rank_id": "1"', '"rank_id": "0"'), PARA),
    "server_count is 2": (GOOD.replace('"server_count": "1"', '"server_count": "2"'), PARA),
    "is empty or repeated": (json.dumps(table_for(1, 1)).replace("server-1", "server-0"), PARA),
    "rank_id is not in quotes": (GOOD.replace('"rank_id": "1"', '"rank_id": 1'), PARA),
    "its version is 3": (GOOD.replace("1.0", "3"), NOT_SUPPORT),
    "its status is": (GOOD.replace("completed", "initializing"), UNAVAILABLE),
}


def tables_that_do_not_fit(rank):
    def refused(reason, code, action, *arguments):
        with pytest.raises(CannError, match=reason) as caught:
            action(rank, *arguments)
        assert caught.value.code == code

    for number, (reason, (_, code)) in enumerate(REJECTED.items()):
        refused(reason, code, join_by_table, f"{number}.json")
    refused("does not end in .json", PARA, join_by_table, "table.txt")
    refused("cannot be read", PARA, join_by_table, "absent")
    refused("lists 2 ranks, so it has no rank 2", PARA, join_by_table, "table.json", 2)
    refused("on physical device", UNAVAILABLE, join_by_table, "table.json", 1 - rank.index)
    os.environ["GROUP_RANK"] = str(rank.index)
    join_by_table(rank)
    refused("ranks 0 and 1 on one server, but they run on different hosts", PARA, total)
    os.environ["NPU_SIM_CONNECT_TIMEOUT_MS"] = "200"
    join_by_table(rank, "long.json")
    rank.meet()
    refused("rank 2 did not arrive", TIMEOUT, total)
    rank.meet()


def test_a_table_that_does_not_match_the_job_is_refused(tmp_path):
    for number, (text, _) in enumerate(REJECTED.values()):
        (tmp_path / f"{number}.json").write_text(text)
    write_table(tmp_path / "table.json", 2)
    write_table(tmp_path / "long.json", 3)
    write_table(tmp_path / "table.txt", 2)
    run(tables_that_do_not_fit, TABLES=tmp_path, MASTER_PORT=os.getpid())
