"""What `npu-strategy preflight` turns on in each process of a job. Other jobs get none of it."""

import contextlib
from collections.abc import Iterator

from npu_strategy import _build
from npu_strategy._sim.checks import native, operators, records


def parts() -> list[_build.Part]:
    """The operator checks build their own, since a job can go on without them."""
    return [native.part()] if records.directory() else []


@contextlib.contextmanager
def around_registration(kernels: _build.Part, *, vendor: bool) -> Iterator[None]:
    """The simulator registers its operators inside this."""
    if (directory := records.directory()) is None:
        yield
        return
    from npu_strategy._sim.checks import process

    process.start(directory, _build.load(kernels))
    operators.before_kernels(vendor=vendor)
    yield
    operators.after_kernels(vendor=vendor)
