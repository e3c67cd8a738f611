"""Which of this host's interfaces HCCL will use, and whether that one reaches another host.

Without a rank table, HCCL's root listens on its address, and every rank connects from its own.
"""

import contextlib
import ipaddress
import os
import re
import socket
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from npu_strategy.errors import ConfigError

_DEFAULT_PORTS = range(60000, 60032)  # HCCL's root takes the first of these that is free.
# This is long enough for the kernel to send a lost request three more times.
_CONNECT_SECONDS = 8.0


@dataclass(frozen=True)
class Interface:
    """One address of a host, and the name of the interface that has it."""

    name: str
    #: An IPv6 address may end in its zone, as in ``fe80::1%eth0``.
    address: str

    def __str__(self) -> str:
        return f"{self.name} ({self.address})"

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if ":" in self.address else socket.AF_INET


def interfaces() -> list[Interface]:
    """Return this host's IP addresses, in the system's order."""
    import psutil

    return [
        Interface(name, entry.address)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    ]


def setting() -> str | None:
    """Return the variable that chooses HCCL's interface, with its value, if one is set."""
    names = ("HCCL_IF_IP", "HCCL_SOCKET_IFNAME")
    return next((f"{name}={os.environ[name]}" for name in names if os.environ.get(name)), None)


def has_whitelist() -> bool:
    """Whether HCCL's root picks only among the addresses of a file, which we do not read."""
    return os.environ.get("HCCL_WHITELIST_DISABLE") == "0"


def is_chosen() -> bool:
    """Whether the job has told HCCL which network to use, or has narrowed its choice."""
    return bool(setting()) or has_whitelist() or _family() == socket.AF_INET6


def pick() -> Interface:
    """Return the interface that HCCL picks under the present variables, or raise if it has none."""
    found = interfaces()
    if address := os.environ.get("HCCL_IF_IP"):
        candidates = [each for each in found if _plain(each.address) == _plain(address)]
        lack = f"{setting()} is not an address of this host. Correct it, or unset it."
    elif pattern := os.environ.get("HCCL_SOCKET_IFNAME"):
        candidates = [each for each in found if _matches(each.name, pattern)]
        names = ", ".join(sorted({each.name for each in found}))
        lack = (
            f"{setting()} matches none of this host's interfaces that have an address ({names}). "
            "Correct it, or unset it."
        )
    else:
        candidates = sorted(found, key=_default_order)
        lack = "This host has no interface with an address. Bring one up."
    if not candidates:
        raise ConfigError(lack)
    return next((each for each in candidates if each.family == _family()), candidates[0])


def _family() -> socket.AddressFamily:
    return socket.AF_INET6 if os.environ.get("HCCL_SOCKET_FAMILY") == "AF_INET6" else socket.AF_INET


def _default_order(interface: Interface) -> tuple[bool, bool, str]:
    """Left alone, HCCL takes the first by name, but Docker's and then loopback come last."""
    return interface.name.startswith("lo"), interface.name.startswith("docker"), interface.name


def _plain(address: str) -> str:
    """Return the one spelling of an IP address, without its zone. Other text stays as it is."""
    try:
        return str(ipaddress.ip_address(address.partition("%")[0]))
    except ValueError:
        return address


def _matches(interface: str, pattern: str) -> bool:
    """HCCL's pattern lists prefixes, or whole names after "=". A "^" before either negates it.

    HCCL compares a whole name only as far as the interface's own goes, so "=eth10" fits eth1 too.
    """
    names = pattern.removeprefix("^")
    listed = tuple(names.removeprefix("=").split(","))
    if names.startswith("="):
        found = any(name.startswith(interface) for name in listed)
    else:
        found = interface.startswith(listed)
    return found != pattern.startswith("^")


def route_to(host: str) -> Interface | None:
    """Return this host's end of its route to `host`, unless there is none but loopback.

    Like HCCL, this prefers IPv4.
    """
    try:
        targets = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
    except (OSError, UnicodeError):
        return None
    for family, *_, target in sorted(targets, key=lambda target: target[0] != socket.AF_INET):
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)  # For UDP this looks up the route, and sends nothing.
            address: str = probe.getsockname()[0]
            if not ipaddress.ip_address(address).is_loopback:
                return next((each for each in interfaces() if each.address == address), None)
    return None


def route_to_master() -> Interface | None:
    master = os.environ.get("MASTER_ADDR")
    return route_to(master) if master else None


def listen(own: Interface, device: int) -> socket.socket | None:
    """Listen as HCCL's root on that device would, or return None if all its ports are busy.

    Any other port would prove nothing, since a firewall may allow only HCCL's.
    """
    for port in _hccl_ports(device):
        with contextlib.suppress(OSError, OverflowError):
            return _listen_on(own, port)
    return None


def _hccl_ports(device: int) -> Iterator[int]:
    ranges = os.environ.get("HCCL_HOST_SOCKET_PORT_RANGE")
    base = os.environ.get("HCCL_IF_BASE_PORT", "")
    if ranges == "auto":
        yield 0
    elif ranges:
        for first, last in re.findall(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", ranges):
            yield from range(int(first), int(last or first) + 1)
    elif base.isdecimal():
        yield int(base) + device
    else:
        yield from _DEFAULT_PORTS


def _listen_on(own: Interface, port: int) -> socket.socket:
    address = _socket_address(own, own.address, port)
    listener = socket.create_server(address, family=own.family, backlog=socket.SOMAXCONN)
    listener.setblocking(False)
    return listener


def accept_all(listener: socket.socket) -> None:
    """Take the waiting connections, so that those of a large job do not fill the queue."""
    with contextlib.suppress(BlockingIOError, ConnectionError):
        while True:
            _reset(listener.accept()[0])


def connection_error(own: Interface, address: str, port: int) -> str | None:
    """Connect from `own` to a listener, as HCCL's ranks do. Return why that failed, if it did."""
    try:
        with socket.socket(own.family, socket.SOCK_STREAM) as connection:
            connection.settimeout(_CONNECT_SECONDS)
            connection.bind(_socket_address(own, own.address, 0))
            connection.connect(_socket_address(own, address, port))
    except ConnectionResetError:  # The listener has taken the connection and ended it already.
        return None
    except OSError as error:
        return error.strerror or "no answer"
    return None


def _socket_address(own: Interface, address: str, port: int) -> tuple[Any, ...]:
    """Return what a socket on `own` takes for that address. Link-local ones need its zone."""
    if zone := own.address.partition("%")[2]:
        return _plain(address), port, 0, socket.if_nametoindex(zone)
    return _plain(address), port


def _reset(connection: socket.socket) -> None:
    """End a connection at once. After an orderly close, its port would stay busy for a minute."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()
