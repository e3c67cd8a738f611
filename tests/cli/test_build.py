import os
from pathlib import Path

import pytest

from npu_strategy import _sim
from npu_strategy._build import Part, build, is_built
from npu_strategy.fusion import vm


def test_everything_that_the_lane_compiles_on_first_use_is_built(cli):
    parts = [*_sim.choose().parts(distributed=True), vm.part()]
    status, out, _ = cli("build", "--fusion")
    assert status == 0
    assert all(map(is_built, parts))
    listed = {line.rpartition(", in ")[2] for line in out.splitlines()}
    assert listed == {str(build(part)) for part in parts}
    assert "NPU_STRATEGY_CONFIG" not in os.environ


@pytest.mark.no_device
def test_a_missing_part_is_compiled(cli, monkeypatch):
    Path("tiny.cpp").write_text("int answer() { return 42; }")
    part = Part("tiny", "a tiny part", (str(Path("tiny.cpp").absolute()),))
    monkeypatch.setattr("npu_strategy.cli.build._parts", lambda fusion: [part])
    os.environ["NPU_STRATEGY_CACHE"] = "cache"
    status, out, _ = cli("build")
    [library] = Path("cache").absolute().glob("*.so")
    assert (status, out) == (0, f"Built: a tiny part, in {library}\n")
    assert cli("build")[1:] == (f"Already built: a tiny part, in {library}\n", "")


@pytest.mark.no_device
def test_no_compiler_is_a_message(cli):
    os.environ.update(NPU_STRATEGY_CACHE="cache", CXX="no-such-compiler")
    status, out, err = cli("build")
    assert (status, out) == (2, "")
    assert "no-such-compiler" in err
