"""Lets rank 0 stand for all ranks, so that a job of any size needs one process.

The ranks that a launcher starts have ended before they imported anything (`_hook.py`). Rank 0 gets
a store of its own, and the simulator's HCCL acts as if each peer held what it holds.
"""

import os
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist
from torch._C._distributed_c10d import FakeProcessGroup

from npu_strategy._applier import Patch, Stock, Table
from npu_strategy._sim.preflight.full_size import facts

_ONLY_RANK_0 = "only rank 0 runs. Run preflight without that option, on a smaller model."
# The rank and the size that each Gloo backend was asked for. From torch 2.16, a group can tell
# them only once it has its backend.
_asked: weakref.WeakKeyDictionary[Any, tuple[int, int]] = weakref.WeakKeyDictionary()


def install() -> None:
    TABLE.require()


def _meet_nobody(
    stock: Stock, url: str, rank: int = -1, world_size: int = -1, **kwargs: Any
) -> Iterator[tuple[dist.Store, int, int]]:
    """The address may be another host's, and is never contacted."""
    query = dict(parse_qsl(urlparse(url).query))

    def setting(given: int, name: str) -> int:
        value = given if given >= 0 else query.get(name) or os.environ.get(name.upper())
        if value is None:
            raise ValueError(f"init_process_group needs `{name}`, or the variable {name.upper()}.")
        return int(value)

    # A spawned process is first known to be a rank here.
    if setting(rank, "rank") != 0:
        os._exit(0)
    facts().ranks = setting(world_size, "world_size")
    yield dist.HashStore(), 0, facts().ranks


def _gloo_of_one(
    stock: Stock, group: Any, store: dist.Store, rank: int, size: int, *args: Any, **kwargs: Any
) -> None:
    """Gloo would wait for its peers. `_register_backend` then puts another in its place."""
    stock(group, store, 0, 1, *args, **kwargs)
    if size > 1:
        _asked[group] = rank, size


def _register_backend(
    stock: Stock, group: dist.ProcessGroup, device: Any, kind: Any, backend: Any = None
) -> None:
    if isinstance(backend, dist.ProcessGroupGloo) and backend in _asked:
        # Newer releases of torch refuse its constructor.
        create = getattr(FakeProcessGroup, "_create_internal", FakeProcessGroup)
        backend = create(*_asked[backend])
    stock(group, device, kind, backend)


def _pass_barrier(stock: Stock, *args: Any, **kwargs: Any) -> None:
    return


def _refuse_message(stock: Stock, *args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        f"--shapes-only cannot follow a send or a receive, as in a pipeline: {_ONLY_RANK_0}"
    )


def _refuse_shared_store(stock: Stock, store: Any, *args: Any, **kwargs: Any) -> None:
    size = args[2] if len(args) > 2 else kwargs.get("world_size")
    if size is not None and size > 1:
        raise NotImplementedError(
            f"--shapes-only cannot follow a TCPStore of {size} processes: {_ONLY_RANK_0}"
        )
    stock(store, *args, **kwargs)


_C10D = "torch.distributed.distributed_c10d"
TABLE = Table(
    "torch",
    [
        Patch(_C10D, "rendezvous", _meet_nobody),
        Patch(_C10D, "ProcessGroupGloo.__init__", _gloo_of_one),
        Patch(_C10D, "ProcessGroup._register_backend", _register_backend),
        Patch(_C10D, "ProcessGroup.monitored_barrier", _pass_barrier),
        Patch("torch.distributed", "TCPStore.__init__", _refuse_shared_store),
        *(
            Patch(_C10D, f"ProcessGroup.{name}", _refuse_message)
            for name in ("send", "recv", "recv_anysource")
        ),
    ],
)
