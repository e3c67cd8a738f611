import sys
import types

import pytest

from npu_strategy import NPUUnavailableError
from npu_strategy._patches import applier
from npu_strategy._patches.applier import Patch, Table

pytestmark = pytest.mark.no_device


@pytest.fixture
def library(monkeypatch):
    module = types.ModuleType("library")
    exec("__version__ = '3.1'\ndef scale(x, by=2): return x * by", vars(module))
    monkeypatch.setitem(sys.modules, "library", module)
    monkeypatch.setattr(applier, "_tables", [])
    monkeypatch.setattr("npu_strategy._triggers._after", {})
    return module


def plus_one(stock, x, by=2):
    return stock(x, by) + 1


def test_a_patch_is_made_once_and_is_reported(library):
    table = Table("library", [Patch("library", "scale", plus_one)])
    assert applier.report()[0]["state"] == "applied when needed"
    table.require()
    table.require()
    assert library.scale(5, by=3) == 16
    assert applier.report() == [
        {"library": "library", "target": "library.scale", "state": "applied"}
    ]


def test_a_patch_waits_for_its_module(library, tmp_path, monkeypatch):
    (tmp_path / "later.py").write_text("def scale(x, by=2): return x * by")
    monkeypatch.syspath_prepend(tmp_path)
    Table("library", [Patch("later", "scale", plus_one)]).apply()
    assert "later" not in sys.modules
    assert __import__("later").scale(1) == 3
    del sys.modules["later"]


@pytest.mark.parametrize(
    ("patch", "problem"),
    [
        (Patch("library", "renamed", plus_one), "library.renamed is missing"),
        (Patch("library.moved", "scale", plus_one), "library.moved.scale is missing"),
        (Patch("library", "scale", lambda stock, x: 0), "library.scale takes other arguments"),
        (
            Patch("library", "scale", lambda stock, x, y, z: 0),
            "library.scale takes other arguments",
        ),
    ],
)
def test_a_patch_that_does_not_fit_is_left_out_and_named(library, patch, problem):
    table = Table("library", [patch, Patch("library", "scale", plus_one)])
    with pytest.raises(NPUUnavailableError, match=f"with library 3.1: {problem}"):
        table.require()
    assert library.scale(1) == 2
    table.apply()
    assert library.scale(1) == 3


@pytest.mark.parametrize("wrapper", [lambda stock, x, by: x.renamed, lambda stock, y, by: 0])
def test_a_misfit_that_shows_in_a_call_is_an_error_only_if_we_were_asked_for(library, wrapper):
    asked = []
    Table("library", [Patch("library", "scale", wrapper)], lambda: bool(asked)).apply()
    assert library.scale(x=5, by=3) == 15
    asked.append(True)
    with pytest.raises(NPUUnavailableError, match=r"library 3\.1: our patch to library\.scale"):
        library.scale(x=5, by=3)


def test_the_librarys_own_errors_pass_through(library):
    Table("library", [Patch("library", "scale", plus_one)], is_asked_for=lambda: False).apply()

    class Odd:
        def __mul__(self, other):
            calls.append(other)
            raise AttributeError("the library's own")

    calls = []
    with pytest.raises(AttributeError, match="the library's own"):
        library.scale(Odd())
    assert calls == [2]
