import contextlib
import io
import itertools
import sys
import types

import pytest

from npu_strategy import NPUUnavailableError
from npu_strategy import _applier as applier
from npu_strategy._applier import Patch, Table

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


def test_a_method_of_an_immutable_class_is_patched(library):
    def doubled(stock, *args):
        return 2 * stock(*args)

    library.Text = io.StringIO
    text, stock = io.StringIO("a"), io.StringIO.getvalue
    assert text.getvalue() == "a"  # Python has now cached the lookup.
    try:
        Table("library", [Patch("library", "Text.getvalue", doubled)]).require()
        assert text.getvalue() == "aa"
    finally:
        applier._replace(io.StringIO, "getvalue", stock)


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


def test_no_wrapper_is_entered_while_the_tables_condition_is_false(library):
    on_npus = []
    Table("library", [Patch("library", "scale", plus_one)], when=lambda: bool(on_npus)).apply()
    assert library.scale(5, by=3) == 15
    on_npus.append(True)
    assert library.scale(5, by=3) == 16


@pytest.mark.parametrize("kind", [AttributeError, ImportError, TypeError])
def test_an_error_in_code_that_a_wrapper_calls_reaches_the_user_as_it_is(library, kind):
    calls = []

    def users_closure():
        calls.append(kind)
        raise kind("the user's own")

    Table("library", [Patch("library", "scale", lambda stock, x, by=2: x())]).apply()
    with pytest.raises(kind, match="the user's own"):
        library.scale(users_closure)
    assert calls == [kind]


def test_applying_again_after_ctrl_c_at_any_line_makes_each_patch_once(library):
    stock, lines = library.scale, itertools.count(1)

    def interrupt(frame, event, _):
        nonlocal remaining
        if event == "line" and frame.f_globals is vars(applier):
            remaining -= 1
            if remaining == 0:
                raise KeyboardInterrupt
        return interrupt

    remaining = 0
    while remaining == 0:
        library.scale = library.other = stock
        table = Table("library", [Patch("library", name, plus_one) for name in ("scale", "other")])
        remaining = next(lines)
        sys.settrace(interrupt)
        try:
            with contextlib.suppress(KeyboardInterrupt):
                table.apply()
        finally:
            sys.settrace(None)
        table.require()
        assert (library.scale(1), library.other(1)) == (3, 3)
        assert table.applied == set(table.patches)
    assert next(lines) > 20
