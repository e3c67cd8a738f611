"""The one way in which we change another library: a table of functions to wrap.

A `Patch` names a function, and gives a wrapper that is called in its place. A `Table` holds the
patches to one library, and makes each when its module is imported. docs/architecture.md lists the
tables, and CONTRIBUTING.md has the steps for adding one.
"""

import ctypes
import functools
import gc
import importlib
import inspect
import sys
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from npu_strategy import _triggers
from npu_strategy.errors import NPUUnavailableError

#: The function that a patch replaces.
Stock = Callable[..., Any]

_tables: list["Table"] = []
# Py_TPFLAGS_IMMUTABLETYPE, which most classes that are written in C have.
_IMMUTABLE = 1 << 8


@dataclass(frozen=True)
class Patch:
    """One function of another library, and the wrapper that takes its place."""

    module: str
    #: The function's path within the module, such as ``"Trainer.__init__"``.
    path: str
    #: It is called in the function's place, with that function as its first argument.
    wrapper: Callable[..., Any]
    #: If `path` leads to a dict of functions, the key of this one.
    key: type | None = None

    def __str__(self) -> str:
        return f"{self.module}.{self.path}" + (f"[{self.key.__name__}]" if self.key else "")

    def find(self) -> Any:
        """Return the function as it is now, which may be a wrapper already."""
        found: Any = functools.reduce(getattr, self.path.split("."), sys.modules[self.module])
        return found[self.key] if self.key else found

    def problem(self) -> str | None:
        """Say why the wrapper cannot take the function's place, if so. This imports the module."""
        try:
            if self.module not in sys.modules:
                importlib.import_module(self.module)
            stock = self.find()
        except (ImportError, AttributeError, KeyError):
            return "is missing"
        return None if _fits(self.wrapper, stock) else "takes other arguments"


@dataclass(eq=False)
class Table:
    """The patches to one library. Applying them never raises: `check` says what did not fit."""

    #: The top-level module, whose version an error names.
    library: str
    patches: Sequence[Patch]
    #: Asked at each call. While it is false, the stock function runs and no wrapper is entered.
    when: Callable[[], bool] = lambda: True
    applied: set[Patch] = field(default_factory=set, init=False)
    _watched: set[Patch] = field(default_factory=set, init=False)

    def __post_init__(self) -> None:
        _tables.append(self)

    def apply(self) -> None:
        """Make each patch as soon as its module is loaded, before another imports it by name.

        If Ctrl-C interrupts this, the next call makes the patches that are left.
        """
        for patch in self.patches:
            if patch not in self._watched:
                _triggers.after_import(patch.module, functools.partial(self._wrap, patch))
                self._watched.add(patch)

    def check(self) -> None:
        """Raise unless every patch that is still to be made would fit. This imports the modules."""
        pending = [patch for patch in self.patches if patch not in self.applied]
        if problems := [f"{patch} {problem}" for patch in pending if (problem := patch.problem())]:
            raise incompatible(self.library, "; ".join(problems))

    def require(self) -> None:
        """Make all the patches, or raise and make none."""
        self.check()
        self.apply()

    def _wrap(self, patch: Patch) -> None:
        """Make one patch, whose module is loaded. One that does not fit is left for `check`."""
        if patch.problem():
            return
        stock = patch.find()
        # The function itself lists its patches, so an interrupted call cannot make one twice.
        earlier = getattr(stock, "_npu_strategy_patches", ())
        if patch in earlier:
            self.applied.add(patch)
            return
        *parents, name = patch.path.split(".")
        owner = functools.reduce(getattr, parents, sys.modules[patch.module])
        # A class method written in C must get the class that it is called on, not `owner`.
        unbound = inspect.getattr_static(owner, name, None)
        if is_class_method := isinstance(unbound, types.ClassMethodDescriptorType):
            stock = unbound

        @functools.wraps(stock)
        def patched(*args: Any, **kwargs: Any) -> Any:
            if self.when():
                return patch.wrapper(stock, *args, **kwargs)
            return stock(*args, **kwargs)

        vars(patched)["_npu_strategy_patches"] = (*earlier, patch)
        if patch.key:
            getattr(owner, name)[patch.key] = patched
        else:
            _replace(owner, name, classmethod(patched) if is_class_method else patched)
        self.applied.add(patch)


def report() -> list[dict[str, str]]:
    """Return the state of each patch in the tables that this process has loaded."""
    rows = []
    for table in _tables:
        for patch in table.patches:
            # An optional library may be absent, and is not imported for a report.
            problem = patch.problem() if table.library in sys.modules else None
            state = "applied" if patch in table.applied else problem or "applied when needed"
            rows.append({"library": table.library, "target": str(patch), "state": state})
    return rows


def version_of(library: str) -> str:
    return str(getattr(sys.modules[library], "__version__", "of unknown version"))


def incompatible(library: str, cause: str) -> NPUUnavailableError:
    """Return the error for a release of `library` that we cannot work with."""
    return NPUUnavailableError(
        f"npu_strategy cannot use NPUs with {library} {version_of(library)}: {cause}. Install a "
        f"release of {library} that it supports, or upgrade or reinstall npu-strategy."
    )


def _replace(owner: object, name: str, function: object) -> None:
    """Set an attribute, also of an immutable class.

    C++ makes the instances of such a class, so a subclass could not take its place. The class's
    dict is written directly, and Python is told to forget the lookups that it has cached.
    """
    if isinstance(owner, type) and owner.__flags__ & _IMMUTABLE:
        (attributes,) = gc.get_referents(vars(owner))
        attributes[name] = function
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))
    else:
        setattr(owner, name, function)


def _fits(wrapper: Callable[..., Any], stock: Stock) -> bool:
    """Whether the wrapper accepts a call with all of the stock function's arguments."""
    try:
        spec = inspect.getfullargspec(inspect.unwrap(stock))
    except TypeError:  # A function written in C may have no signature.
        return True
    signature = inspect.signature(wrapper)
    bind = signature.bind_partial if spec.varargs else signature.bind
    try:
        bind(stock, *spec.args, **dict.fromkeys(spec.kwonlyargs))
    except TypeError:
        return False
    return True
