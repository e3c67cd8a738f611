"""The checks before HCCL starts, on the networks that sites have. No healthy one may be refused."""

import contextlib
import functools
import os
import socket
import subprocess
from datetime import timedelta

import pytest
import torch

from npu_strategy import ConfigError, _runtime
from npu_strategy._runtime import agreement, roll_call
from tests.support.hosts import ADDRESSES, hosts  # noqa: F401
from tests.support.ranks import launch

# ruff: noqa: F811
pytestmark = [pytest.mark.full, pytest.mark.one_lane]


@pytest.fixture
def ip(hosts):
    """Runs `ip` on a host, and afterwards a second command that undoes it."""

    def run(host, command):
        done = subprocess.run(
            ["ip", "-n", hosts.namespaces[host], *command.split()], capture_output=True, text=True
        )
        return done.stderr if done.returncode else None

    def change(host, command, undo=None):
        if error := run(host, command):
            pytest.skip(f"this kernel cannot do `ip {command}`: {error.strip()}")
        if undo:
            stack.callback(run, host, undo)

    with contextlib.ExitStack() as stack:
        yield change


def block(ip, ports):
    """Stands in for a firewall in front of the first host's eth0."""
    rule = f"to {ADDRESSES[0]} ipproto tcp dport {ports} prohibit"
    ip(1, f"rule add {rule}", f"rule delete {rule}")


def agree(hosts, master=ADDRESSES[0], busy_ports=()):
    """Returns the address that HCCL is given, if any, or the error."""
    hosts.enter()
    _runtime.require()
    os.environ.update(MASTER_ADDR=master, MASTER_PORT="29500")
    connect = functools.partial(torch.distributed.rendezvous, "env://")
    with contextlib.ExitStack() as another_job:
        for port in busy_ports:
            another_job.enter_context(socket.create_server(("", port)))
        agree.call = roll_call.begin(connect, "env://", -1, -1, timedelta(minutes=2))
        try:
            agreement.require(agree.call, 0)
        except ConfigError as error:
            return str(error)
    return os.environ.get("HCCL_IF_IP")


def test_hccl_keeps_its_own_interface_if_only_that_one_works(hosts, ip):
    block(ip, "60000-60031")
    for error in launch(agree, hosts, hosts=2):
        assert "use eth0 (10.77.0.2), which does not reach rank 0 on host-a, at eth0" in error
    pair = f"link add name bond0 type veth peer name bond0 netns {hosts.namespaces[1]}"
    ip(0, pair, "link delete bond0")
    for host in (0, 1):
        ip(host, f"address add 10.99.0.{host + 1}/24 dev bond0")
        ip(host, "link set bond0 up")
    assert launch(agree, hosts, hosts=2) == [None, None]


@pytest.mark.parametrize("busy", [1, 32])
def test_a_port_that_another_job_holds_is_no_fault_behind_a_firewall(hosts, ip, busy):
    block(ip, "30000-59999")
    block(ip, "60032-65000")
    ports = range(60000, 60000 + busy)
    assert launch(agree, hosts, ADDRESSES[0], ports, hosts=2) == list(ADDRESSES)


def test_the_default_follows_a_master_that_has_an_ipv6_address(hosts, ip):
    addresses = ["fd77::1", "fd77::2"]
    for host, address in enumerate(addresses):
        on_eth0 = f"{address}/64 dev eth0"
        ip(host, f"address add {on_eth0} nodad", f"address delete {on_eth0}")
    assert launch(agree, hosts, addresses[0], hosts=2) == addresses
