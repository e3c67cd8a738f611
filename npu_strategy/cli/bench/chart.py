"""A report as an SVG bar chart, on a logarithmic axis about the peer's cost."""

import math
from html import escape

from npu_strategy.cli.bench.report import Figure, Report

_WIDTH, _TOP, _ROW = 1040, 64, 18
_EVEN, _PER_DOUBLING = 690, 56
_TICKS = (0.25, 0.5, 1, 2, 4, 8, 16, 32)
_MET, _MISSED, _NO_TARGET = "#2a7ab9", "#d9622b", "#a0a7ae"


def draw(report: Report) -> str:
    bottom = _TOP + _ROW * len(report.figures)
    shapes = [
        '<rect width="100%" height="100%" fill="white"/>',
        _text(10, 20, "The peer's cost over ours. A black mark is a target; orange misses it."),
        _text(10, 38, report.machine),
    ]
    for tick in _TICKS:
        shapes.append(_box(_x(tick), _TOP, 1, bottom - _TOP, "#ddd"))
        shapes.append(_text(_x(tick), _TOP - 6, f"{tick:g}x", "middle"))
    for number, figure in enumerate(report.figures):
        shapes += _bar(figure, _TOP + _ROW * number)
    size = f'viewBox="0 0 {_WIDTH} {bottom + 10}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *shapes, "</svg>\n"])


def _bar(figure: Figure, top: int) -> list[str]:
    left, right = sorted((_x(1), _x(figure.ratio)))
    colour = _NO_TARGET if figure.target is None else _MISSED if figure.missed else _MET
    label = f"{figure.topic}: {figure.case}, beside {figure.peer}"
    return [
        _text(_x(_TICKS[0]) - 16, top + 13, label, "end"),
        _box(left, top + 3, right - left, _ROW - 6, colour),
        *([_box(_x(figure.target) - 1, top + 1, 2, _ROW - 2, "black")] if figure.target else []),
        _text(_WIDTH - 10, top + 13, f"{figure.ratio:.2f}x", "end"),
    ]


def _x(ratio: float) -> float:
    return _EVEN + _PER_DOUBLING * math.log2(min(max(ratio, _TICKS[0]), _TICKS[-1]))


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}" fill="{colour}"/>'


def _text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'
