"""Has the ranks of several hosts compare their set-ups and try their network, before HCCL starts.

HCCL itself finds a mismatch only at its connect timeout, or reports it as a bare code. There are
three exchanges with rank 0. In the first it learns the set-ups, and answers with where it listens.
In the second it learns what each rank has found wrong. If our default network is at fault, it
answers with where HCCL would listen if left alone. In the third it gives the verdict.
"""

import logging
import socket
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from npu_strategy._runtime import distributed, network, rank_table, setups
from npu_strategy._runtime.roll_call import CalledOffError, RollCall
from npu_strategy._runtime.setups import Fault, Setup
from npu_strategy.errors import ConfigError

_log = logging.getLogger("npu_strategy")

_ADDRESS = "HCCL_IF_IP"


@dataclass(frozen=True)
class Root:
    """What the other ranks must know of rank 0, which is HCCL's root."""

    host: str
    #: Its `Setup.network`.
    network: str
    #: Whether a rank that has chosen no interface is to take the one that leads here.
    sets_default: bool = False
    interface: str | None = None
    address: str | None = None
    #: Where it listens. It is None if there is nothing to try.
    port: int | None = None


def require(roll_call: RollCall, device: int) -> None:
    """Raise on every rank unless their set-ups fit, and choose their network."""
    rank = _Rank(roll_call, device)
    try:
        verdict = rank.agree()
    except CalledOffError as silent:
        if roll_call.rank == 0 or silent.args == ([0],):
            _log.warning(
                "Ranks %s run another release of npu-strategy, or none. So the hosts' set-ups are "
                "not compared, and HCCL picks its interface by itself.",
                silent.args[0],
            )
        require_fitting_table(roll_call.size, rank.table)
        return
    finally:
        rank.stop_listening()
    if verdict:
        roll_call.fail(verdict)


def require_fitting_table(size: int, table: rank_table.RankTable | None) -> None:
    """Make the one check that a rank can make without the others."""
    if table and (problem := table.size_problem(size)):
        lenient = setups.warn_only()
        if lenient is not None and "rank_table" not in lenient:
            raise ConfigError(problem)
        _log.warning("%s", problem)


class _Rank:
    """One rank's part in the agreement. The methods that answer an exchange run on rank 0."""

    def __init__(self, roll_call: RollCall, device: int) -> None:
        self.roll_call = roll_call
        self.table = rank_table.find()
        self.own = setups.describe(device, self.table)
        self.all: list[Setup] = []
        self.listener: socket.socket | None = None
        #: Whether our default is another address than the one that HCCL would pick.
        self.is_redirected = False
        #: By rank, what was found wrong at the first try. Only rank 0 has it.
        self.found: list[list[Fault]] = []

    def agree(self) -> list[str]:
        """Return the lines of the error that every rank must raise, or none."""
        exchange = self.roll_call.exchange
        root = Root(**exchange("setups", asdict(self.own), self._open))
        faults = list(self._own_faults(root))
        note = {"faults": faults, "is_redirected": self.is_redirected}
        if second_root := exchange("faults", note, self._reopen, meanwhile=self._accept):
            distributed.remove_hccl_default(_ADDRESS)
            faults = list(self._own_faults(Root(**second_root)))
        verdict: list[str] = exchange(
            "verdict", faults, self._judge, is_last=True, meanwhile=self._accept
        )
        return verdict

    def stop_listening(self) -> None:
        if self.listener:
            self._accept()
            self.listener.close()
            self.listener = None

    def _open(self, notes: list[dict[str, Any]]) -> dict[str, Any]:
        """Choose the root's address, and listen on it if any rank is on another host."""
        self.all = [Setup(**note) for note in notes]
        if self.table or network.has_whitelist():
            return asdict(Root(self.own.host, self.own.network))
        is_asked_for = any(setup.warn_only is not None for setup in self.all)
        if is_asked_for and not network.is_chosen():
            self._take(default_for_root(self.all))
        # If the root's address is HCCL's own guess, then the others' may as well be.
        return asdict(self._listen(sets_default=is_asked_for and network.setting() is not None))

    def _reopen(self, notes: list[dict[str, Any]]) -> dict[str, Any] | None:
        """Listen where HCCL would if left alone, in case our default has broken a working job.

        A firewall may let only the launcher's port through on the network of the master's name.
        """
        self.found = [[Fault(*fault) for fault in note["faults"]] for note in notes]
        has_failed = any(fault.check == "network" for own in self.found for fault in own)
        if not has_failed or not any(note["is_redirected"] for note in notes):
            return None
        _log.info("The route to the master does not carry HCCL, so HCCL's own choice is tried.")
        self.stop_listening()
        distributed.remove_hccl_default(_ADDRESS)
        return asdict(self._listen(sets_default=False))

    def _listen(self, *, sets_default: bool) -> Root:
        try:
            own = network.pick()
        except ConfigError:  # `_own_faults` reports a setting that fits no interface.
            return Root(self.own.host, self.own.network)
        if any(setup.network != self.own.network for setup in self.all):
            self.listener = network.listen(own, self.own.device)
        port = self.listener.getsockname()[1] if self.listener else None
        return Root(self.own.host, self.own.network, sets_default, own.name, own.address, port)

    def _take(self, interface: network.Interface | None) -> None:
        if interface:
            self.is_redirected = interface != network.pick()
            distributed.add_hccl_default(_ADDRESS, interface.address)
            _log.info("Rank %d reaches the other hosts by %s.", self.roll_call.rank, interface)

    def _accept(self) -> None:
        if self.listener:
            network.accept_all(self.listener)

    def _own_faults(self, root: Root) -> Iterator[Fault]:
        if self.table:  # HCCL then heeds neither HCCL_IF_IP nor HCCL_SOCKET_IFNAME.
            if problem := self.table.size_problem(self.roll_call.size):
                yield Fault("rank_table", problem)
            return
        if root.sets_default and root.address and not network.is_chosen():
            self._take(network.route_to(root.address))
        try:
            own = network.pick()
        except ConfigError as error:
            yield Fault("network", str(error))
            return
        if root.address is None or root.port is None or root.network == self.own.network:
            return
        if reason := network.connection_error(own, root.address, root.port):
            yield Fault("network", _unreachable(own, root, reason))

    def _judge(self, notes: list[list[list[str]]]) -> list[str]:
        """Log the faults that may only warn, and return the others with the way round them."""
        self.stop_listening()  # HCCL may need the port as soon as the verdict is out.
        # If both tries have failed, then the first has used the network that the user knows.
        found = self.found if any(notes) else []
        faults = [*setups.merge(found, self.all), *setups.compare(self.all, self.table)]
        lists = [setup.warn_only for setup in self.all if setup.warn_only is not None]
        lenient = {check for checks in lists for check in checks}
        errors = [fault for fault in faults if lists and fault.check not in lenient]
        for fault in faults:
            if fault not in errors:
                _log.warning("HCCL may fail to start. %s", fault.text)
        if not errors:
            return []
        checks = ", ".join(sorted({fault.check for fault in errors}))
        setting = f"`hccl: {{warn_only: [{checks}]}}`"
        way_round = f"If HCCL accepts this set-up, put {setting} in the config."
        return [*(fault.text for fault in errors), way_round]


def default_for_root(all_setups: Sequence[Setup]) -> network.Interface | None:
    """Return the interface by which rank 0 reaches the other hosts, if the routes show one.

    That is its route to the master, unless the master knows itself only as loopback, or is a
    service of Kubernetes, whose address IPVS gives to every host. Then it is its route to a peer.
    """
    own = all_setups[0]
    theirs = [setup.route for setup in all_setups if setup.network != own.network and setup.route]
    if own.route and own.route not in theirs:
        return network.route_to(own.route)
    peer = next((address for address in theirs if address != own.route), None)
    return network.route_to(peer) if peer else None


def _unreachable(own: network.Interface, root: Root, reason: str) -> str:
    route = network.route_to_master()
    hint = f" Here the route to the master leaves by {route.name}." if route else ""
    return (
        f"HCCL would use {own}, which does not reach rank 0 on {root.host}, at {root.interface} "
        f"({root.address}) and port {root.port}: {reason}. On both hosts, set `hccl.interface` or "
        f"HCCL_SOCKET_IFNAME to the interface that joins them, and let that port through any "
        f"firewall.{hint}"
    )
