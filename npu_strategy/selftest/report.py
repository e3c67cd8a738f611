"""The result of a self-test, in a form to paste into a bug report."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["passed", "failed", "skipped"]


@dataclass(frozen=True)
class Outcome:
    check: str
    status: Status
    seconds: float
    #: The traceback of a failure, or what a skipped check lacks.
    detail: str = ""


@dataclass(frozen=True)
class Report:
    machine: dict[str, str]
    outcomes: list[Outcome]

    def count(self, status: Status) -> int:
        return sum(outcome.status == status for outcome in self.outcomes)

    def markdown(self) -> str:
        lines = ["## npu-strategy selftest", ""]
        lines += [f"- {name}: {value}" for name, value in self.machine.items()]
        lines += ["", "| Check | Result | Seconds |", "|---|---|---|"]
        for outcome in self.outcomes:
            reason = f": {outcome.detail}" if outcome.status == "skipped" else ""
            lines.append(f"| {outcome.check} | {outcome.status}{reason} | {outcome.seconds:.1f} |")
        for outcome in self.outcomes:
            if outcome.status == "failed":
                lines += ["", f"### {outcome.check}", "", "```", outcome.detail.rstrip(), "```"]
        statuses: tuple[Status, ...] = ("passed", "failed", "skipped")
        totals = ", ".join(f"{self.count(status)} {status}" for status in statuses)
        return "\n".join([*lines, "", f"Checks: {totals}."])
