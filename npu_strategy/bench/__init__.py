"""Runs the topics in ``benchmarks/``, and reports on them."""

from npu_strategy.bench.chart import draw
from npu_strategy.bench.report import Report
from npu_strategy.bench.runner import run, topics

__all__ = ["Report", "draw", "run", "topics"]
