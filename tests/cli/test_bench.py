"""The command and its report. The figures here are made up: no test depends on a time."""

import json
import sys
from xml.etree import ElementTree

import pytest

from npu_strategy.cli.bench import chart, runner
from npu_strategy.cli.bench.report import Figure, Report
from tests.support.lanes import needs_stock_transfers
from tests.support.process import ROOT, run

COMMAND = (sys.executable, "-m", "npu_strategy", "bench")

REPORT = Report(
    "a <made-up> machine",
    [
        Figure("copy", "small", "memcpy", ours=0.002, theirs=0.001, target=0.7, unit="s"),
        Figure("copy", "peak", "R&D's", ours=2**20, theirs=2**30, target=None, unit="B"),
    ],
    skipped={"copy": "needs 16 devices"},
)


@pytest.mark.no_device
def test_the_table_data_and_chart_agree():
    rows = [[cell.strip() for cell in line.split("|")] for line in REPORT.markdown().splitlines()]
    assert rows[4][1:-1] == ["copy", "small", "2 ms", "memcpy", "1 ms", "0.50", "0.7, missed"]
    assert rows[-1] == ["- Skipped in copy: needs 16 devices"]
    figures = REPORT.data()["figures"]
    assert [(each["ratio"], each["missed"]) for each in figures] == [(0.5, True), (1024, False)]
    labels = set(ElementTree.fromstring(chart.draw(REPORT)).itertext())
    assert {"a <made-up> machine", "copy: peak, beside R&D's", "0.50x", "1024.00x"} <= labels


@pytest.mark.no_device
def test_a_topic_that_fails_reports_no_figure_and_the_next_still_runs(tmp_path, monkeypatch):
    (topics := tmp_path / "benchmarks").mkdir()
    (topics / "__main__.py").write_text((ROOT / "benchmarks/__main__.py").read_text())
    (topics / "__init__.py").touch()
    (topics / "harness.py").write_text(
        "from dataclasses import make_dataclass\n"
        "Figure = make_dataclass('Figure', 'case peer ours theirs target unit'.split())\n"
        "class Unavailable(Exception): pass"
    )
    start = (
        "from benchmarks.harness import *\ndef measure():\n yield Figure('a', 'b', 1, 2, 1, 's')"
    )
    (topics / "broken.py").write_text(f"{start}\n assert False")
    (topics / "partial.py").write_text(f"{start}\n raise Unavailable('needs more')")
    monkeypatch.setattr(runner, "_HOME", tmp_path)
    report = runner.run(runner.topics(), lambda topic: None)
    assert report.figures == [Figure("partial", "a", "b", 1, 2, 1, "s")]
    assert (list(report.failed), report.skipped) == (["broken"], {"partial": "needs more"})


@pytest.mark.no_device
def test_an_unknown_topic_is_refused():
    result = run(*COMMAND, "brodcast", check=False)
    assert result.returncode == 2
    assert "no topic 'brodcast'; choose from all_reduce, broadcast," in result.stderr


@needs_stock_transfers
@pytest.mark.parametrize(
    "topics",
    [
        pytest.param(["broadcast"], marks=[pytest.mark.full, pytest.mark.one_lane]),
        pytest.param([], marks=[pytest.mark.release, pytest.mark.timeout(3600)]),
    ],
)
def test_the_command_writes_its_three_files(tmp_path, topics):
    result = run(
        *COMMAND,
        "-c",
        "sim",
        "--set",
        "sim.devices=16",
        *topics,
        config=None,
        cwd=tmp_path,
        timeout=3600,
    )
    files = {file.name: file.read_text() for file in (tmp_path / "bench-results").iterdir()}
    assert sorted(files) == ["bench.json", "bench.md", "bench.svg"]
    assert result.stdout == files["bench.md"]
    data = json.loads(files["bench.json"])
    assert all("torch-npu" in reason for reason in data["skipped"].values())
    assert data["machine"].startswith("simulated ")
    assert {figure["topic"] for figure in data["figures"]} == set(topics or runner.topics())
