"""Ctrl-C can stop a loader between any two steps, and the batch in hand is then lost."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Guard:
    """Refuses further calls once one has ended by an exception other than the `expected` ones."""

    def __init__(self, *expected: type[BaseException]) -> None:
        self._expected = expected
        self.is_broken = False

    def check(self) -> None:
        if self.is_broken:
            raise RuntimeError(
                "This iterator was interrupted or has failed, and may have lost a batch. Start a "
                "new pass over the loader, or if that fails too, make a new loader."
            )

    def run(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        self.check()
        self.is_broken = True
        try:
            result = function(*args, **kwargs)
        except self._expected:
            self.is_broken = False
            raise
        self.is_broken = False
        return result
