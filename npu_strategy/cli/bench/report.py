"""The figures of one run, as a table and as data."""

from dataclasses import asdict, dataclass, field


@dataclass(frozen=True)
class Figure:
    topic: str
    case: str
    peer: str
    ours: float
    theirs: float
    target: float | None
    unit: str

    @property
    def ratio(self) -> float:
        """Above 1, we cost less than the peer."""
        return self.theirs / self.ours

    @property
    def missed(self) -> bool:
        return self.target is not None and self.ratio < self.target


@dataclass
class Report:
    machine: str
    figures: list[Figure] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)

    def data(self) -> dict[str, object]:
        figures = [{**asdict(f), "ratio": f.ratio, "missed": f.missed} for f in self.figures]
        return {**asdict(self), "figures": figures}

    def markdown(self) -> str:
        header = ("Topic", "Case", "Ours", "Peer", "Peer's", "Peer's / ours", "Target")
        rows = [header, ("---",) * len(header), *map(_row, self.figures)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]
        notes = [
            f"- {outcome} in {topic}: {reason}"
            for outcome, reasons in (("Skipped", self.skipped), ("Failed", self.failed))
            for topic, reason in reasons.items()
        ]
        return "\n".join([f"Ran on: {self.machine}", "", *table, "", *notes]).rstrip() + "\n"


def _row(figure: Figure) -> tuple[str, ...]:
    target = "" if figure.target is None else f"{figure.target:.3g}"
    return (
        figure.topic,
        figure.case,
        _amount(figure.ours, figure.unit),
        figure.peer,
        _amount(figure.theirs, figure.unit),
        f"{figure.ratio:.2f}",
        f"{target}, missed" if figure.missed else target,
    )


def _amount(value: float, unit: str) -> str:
    if unit == "B":
        return f"{value / 2**20:.1f} MiB" if value >= 2**20 else f"{value / 2**10:.0f} KiB"
    return f"{value:.3g} s" if value >= 0.9995 else f"{value * 1e3:.3g} ms"
