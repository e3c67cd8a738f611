import os
from pathlib import Path

import pytest

from npu_strategy import runtime
from npu_strategy._build import Part, build


def test_what_is_built_is_not_built_again(cli):
    libraries = [build(part) for part in runtime.parts()]
    status, out, err = cli("build")
    assert (status, err) == (0, "")
    assert [line.rpartition(", in ")[2] for line in out.splitlines()] == list(map(str, libraries))
    assert out.startswith("Already built: ")


@pytest.mark.no_device
def test_a_missing_part_is_compiled(cli, monkeypatch):
    Path("tiny.cpp").write_text("int answer() { return 42; }")
    part = Part("tiny", "a tiny part", (str(Path("tiny.cpp").absolute()),))
    monkeypatch.setattr(runtime, "parts", lambda: [part])
    os.environ["NPU_STRATEGY_CACHE"] = "cache"
    status, out, _ = cli("build")
    [library] = Path("cache").absolute().glob("*.so")
    assert (status, out) == (0, f"Built: a tiny part, in {library}\n")


@pytest.mark.no_device
def test_no_compiler_is_a_message(cli):
    os.environ.update(NPU_STRATEGY_CACHE="cache", CXX="no-such-compiler")
    status, out, err = cli("build")
    assert (status, out) == (2, "")
    assert "no-such-compiler" in err
