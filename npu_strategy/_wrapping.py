"""How the patches to other libraries replace a function."""

import functools
from collections.abc import Callable
from typing import Any


def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a function with `wrapper`, which gets the original as its first argument."""
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    setattr(owner, name, wrapped)


def wrap_if_present(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """For a function that not every supported release has."""
    if hasattr(owner, name):
        wrap(owner, name, wrapper)
