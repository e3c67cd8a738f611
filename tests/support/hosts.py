"""Two hosts on this machine: network namespaces that are joined to each other and to nothing else.

Each also has `cni0`, which leads nowhere and which HCCL's default order puts before `eth0`.
"""

import contextlib
import ctypes
import json
import os
import shutil
import socket
import subprocess
import uuid
from dataclasses import dataclass
from pathlib import Path

import pytest

NAMES = ("host-a", "host-b")
ADDRESSES = ("10.77.0.1", "10.77.0.2")
DEAD_ENDS = ("10.88.1.1", "10.88.2.1")
_CLONE_NEWUTS, _CLONE_NEWNET = 0x04000000, 0x40000000


@dataclass(frozen=True)
class Hosts:
    namespaces: tuple[str, ...]

    def enter(self, host=None):
        """Moves a process of one thread to a host, by default its launcher's node."""
        host = int(os.environ["GROUP_RANK"]) if host is None else host
        libc = ctypes.CDLL(None, use_errno=True)
        with Path("/run/netns", self.namespaces[host]).open() as namespace:
            status = libc.setns(namespace.fileno(), _CLONE_NEWNET) or libc.unshare(_CLONE_NEWUTS)
        assert status == 0, os.strerror(ctypes.get_errno())
        socket.sethostname(NAMES[host])
        os.environ.update(MASTER_ADDR=ADDRESSES[0], GLOO_SOCKET_IFNAME="eth0")

    def prefix(self, host, directory):
        """The words that run a command on a host. As on Debian, its own name is loopback."""
        names = directory / f"{NAMES[host]}.hosts"
        other = f"{ADDRESSES[1 - host]} {NAMES[1 - host]}"
        names.write_text(f"127.0.0.1 localhost\n127.0.1.1 {NAMES[host]}\n{other}\n")
        script = 'hostname "$1" && mount --bind "$2" /etc/hosts && shift 2 && exec "$@"'
        apart = ["ip", "netns", "exec", self.namespaces[host], "unshare", "--uts", "--mount"]
        return [*apart, "sh", "-c", script, "sh", NAMES[host], str(names)]


def _ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True, text=True)


@pytest.fixture(scope="module")
def hosts():
    if not shutil.which("ip"):
        pytest.skip("iproute2 is not installed")
    first, second = spaces = tuple(f"npu-test-{uuid.uuid4().hex[:12]}" for _ in NAMES)
    with contextlib.ExitStack() as stack:
        try:
            for space in spaces:
                _ip(f"netns add {space}")
                stack.callback(_ip, f"netns delete {space}")
            _ip(f"-n {first} link add name eth0 type veth peer name eth0 netns {second}")
        except subprocess.CalledProcessError as error:
            lack = "network namespaces need CAP_SYS_ADMIN, CAP_NET_ADMIN and veth"
            pytest.skip(f"{lack}: {error.stderr.strip()}")
        for space, address, dead_end in zip(spaces, ADDRESSES, DEAD_ENDS, strict=True):
            _ip(f"-n {space} link add name cni0 type veth peer name unplugged")
            _ip(f"-n {space} address add {dead_end}/24 dev cni0")
            _ip(f"-n {space} address add {address}/24 dev eth0")
            for interface in ("lo", "cni0", "eth0"):
                _ip(f"-n {space} link set {interface} up")
        yield Hosts(spaces)


def table_for(*counts):
    """A rank table of servers with these numbers of devices."""
    ranks = iter(range(sum(counts)))
    servers = [
        {
            "server_id": f"server-{server}",
            "device": [{"device_id": str(i), "rank_id": str(next(ranks))} for i in range(count)],
        }
        for server, count in enumerate(counts)
    ]
    header = {"status": "completed", "version": "1.0", "server_count": str(len(counts))}
    return header | {"server_list": servers}


def write_table(path, *counts):
    path.write_text(json.dumps(table_for(*counts), indent=2))
    return str(path)
