"""The part of ``doctor`` that shows the interface and the rank table that HCCL would use."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from npu_strategy._runtime import network, rank_table
from npu_strategy.errors import ConfigError


def examine() -> dict[str, Any]:
    """Return what HCCL would find under the present variables. This sends nothing to any host."""
    route = network.route_to_master()
    facts: dict[str, Any] = {
        "interface": None,
        "interface_error": None,
        "chosen_by": network.setting(),
        "is_default": not network.is_chosen(),
        "route_to_master": route and asdict(route),
        "rank_table": None,
        "rank_table_error": None,
    }
    try:
        facts["interface"] = asdict(network.pick())
    except ConfigError as error:
        facts["interface_error"] = str(error)
    try:
        if table := rank_table.read():
            facts["rank_table"] = asdict(table) | {"path": str(table.path)}
    except rank_table.UnusableError as error:
        facts["rank_table_error"] = str(error)
    return facts


def rows(facts: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield what `examine` has found, as the rows of a table."""
    table = facts["rank_table"]
    if table:
        yield "interface", "not used with a rank table"
    elif facts["interface"]:
        reason = facts["chosen_by"] or "HCCL's default order"
        yield "interface", f"{network.Interface(**facts['interface'])}, by {reason}"
    else:
        yield "interface", f"none: {facts['interface_error']}"
    if facts["is_default"] and not table:
        route = facts["route_to_master"]
        known = f"{network.Interface(**route)}, " if route else ""
        yield "on several hosts", f"{known}the interface that leads to the master"
    yield "rank table", _describe_table(facts)


def _describe_table(facts: dict[str, Any]) -> str:
    if facts["rank_table_error"]:
        return f"none: {facts['rank_table_error']}, so torch_npu goes on without it"
    if not (table := facts["rank_table"]):
        return "none"
    if table["checksum"] is None:
        return f"{table['path']}, which is not completed yet"
    ranks = "a layout that is not checked" if table["size"] is None else f"{table['size']} ranks"
    servers = f" on {len(table['servers'])} servers" if table["servers"] else ""
    return f"{table['path']}: {ranks}{servers}, checksum {table['checksum']}"
