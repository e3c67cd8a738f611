"""Keeps pickles loading that name a class by a module that it has since left."""

import sys


def keep_names(package: str, **moves: str) -> None:
    """Make each old name of a submodule lead to the loaded submodule that holds its classes now."""
    for old, new in moves.items():
        sys.modules[f"{package}.{old}"] = sys.modules[f"{package}.{new}"]
