"""What `npu-strategy preflight` turns on in each process of a job. Other jobs get none of it."""

import contextlib
from collections.abc import Iterator

from npu_strategy import _build
from npu_strategy._sim.checks import native, records


def parts(*, vendor: bool) -> list[_build.Part]:
    return [native.part()] if records.directory() else []


@contextlib.contextmanager
def around_registration(kernels: _build.Part, *, vendor: bool) -> Iterator[None]:
    """The simulator registers its operators inside this."""
    if (directory := records.directory()) is None:
        yield
        return
    from npu_strategy._sim.checks import process

    yield
    process.start(directory, _build.load(kernels))
