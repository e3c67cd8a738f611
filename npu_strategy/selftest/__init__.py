"""Checks, on whatever devices there are, what the library assumes of them."""

from npu_strategy.selftest.report import Outcome, Report
from npu_strategy.selftest.runner import run

__all__ = ["Outcome", "Report", "run"]
