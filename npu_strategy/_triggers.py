"""Runs steps when a module is imported, the process is attached to its NPUs, or `npu_dp` gathers.

Every Python process imports this, so it imports nothing that Python has not loaded already.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    Step = Callable[[], object]

#: The last phase of attaching runs these. If one fails, the next attempt runs them all again.
on_attach: "list[Step]" = []
#: These run at the end of attaching, and again whenever `configure` is called after that.
on_settings: "list[Step]" = []
#: `npu_dp` calls these when a function that it cannot split gathers its arguments on the first
#: device. They get the function's name and the number of bytes. Preflight listens here.
on_gather: "list[Callable[[str, int], object]]" = []
#: These get the name of a class that `optimize` would swap, and the number of its modules.
#: Only a job in which something listens, as preflight does, looks for such classes.
on_unfused: "list[Callable[[str, int], object]]" = []
#: For a module that is not installed, what may find another in its place.
stand_ins: "dict[str, Callable[[], ModuleSpec | None]]" = {}
#: For a module that has steps, what may return advice to add to its ImportError.
advisers: "dict[str, Callable[[], str | None]]" = {}

_before: "dict[str, list[Step]]" = {}
_after: "dict[str, list[Step]]" = {}


def before_import(module: str, step: "Step") -> None:
    """Run `step` before the module's body, or at once if the module is loaded."""
    _before.setdefault(module, []).append(step)
    if module in sys.modules:
        step()


def after_import(module: str, step: "Step") -> None:
    """Run `step` after the module's body, or at once if the module is loaded."""
    _after.setdefault(module, []).append(step)
    if module in sys.modules:
        step()


class Finder:
    """Sits first in `sys.meta_path`. Merely looking for a module runs no step."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        """Let the other finders find a module that has steps, and wrap the loader they return."""
        if name not in _before and name not in _after:
            return None
        # Another hook may delegate to sys.meta_path as we do, so ask only those behind us.
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return stand_ins[name]() if name in stand_ins else None


class _Loader:
    """Runs a module's steps around its body, and otherwise behaves as the real loader."""

    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: "ModuleType") -> None:
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        # Copies, because a step that is added meanwhile has run already.
        before, after = (list(steps.get(module.__name__, ())) for steps in (_before, _after))
        for step in before:
            step()
        try:
            self._loader.exec_module(module)
        except ImportError as error:
            if module.__name__ in advisers and (advice := advisers[module.__name__]()):
                error.msg = f"{error}\n{advice}"
                vars(error)["advice"] = advice
            raise
        except RuntimeError as error:
            # torch raises this from a plug-in's ImportError, and users read only the last error.
            advice = getattr(error.__cause__, "advice", None)
            if advice and advice not in str(error):
                error.args = (f"{error}\n{advice}",)
            raise
        for step in after:
            step()
