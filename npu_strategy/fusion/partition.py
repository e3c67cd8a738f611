"""Cuts a graph into fused stages, at barriers and at the reductions that a tile cannot hold."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from npu_strategy.fusion.graph import BARRIERS, REDUCTIONS, Graph, Node, Shape

# The longest row, in elements, that stays in cache while it is reduced and used again.
LONGEST_FUSED_ROW = 16384


class _Loop(NamedTuple):
    shape: Shape
    reduced: tuple[int, ...] | None


@dataclass
class Stage:
    """One pass over memory. It holds no sizes, so it serves all shapes of one pattern."""

    domain: int  # a node that has the shape it loops over
    reduced: tuple[int, ...] | None  # the axes of its reductions
    whole_rows: bool
    full_outputs: list[int] = field(default_factory=list)
    reduced_outputs: list[int] = field(default_factory=list)
    inputs: list[int] = field(default_factory=list)
    body: list[int] = field(default_factory=list)


def pattern(graph: Graph, reductions: Sequence[int], shapes: Sequence[Shape]) -> Hashable:
    """All that `partition` reads from the shapes: which are equal, have ones, or fit a tile."""
    distinct: dict[Shape, int] = {}
    return (
        tuple([distinct.setdefault(shape, len(distinct)) for shape in shapes]),
        tuple([size == 1 for shape in distinct for size in shape]),
        tuple([_fits_tile(graph.nodes[index], shapes) for index in reductions]),
    )


def partition(graph: Graph, shapes: Sequence[Shape]) -> list[Stage | int]:
    """Return the steps in order: stages, and barrier nodes."""
    order = graph.live_nodes()
    in_memory, anchors = _find_cuts(graph, order, shapes)
    barriers = [index for index in order if graph.nodes[index].op in BARRIERS]
    wanted = in_memory.union(graph.outputs, *(graph.nodes[index].inputs for index in barriers))

    # A wave's stages read only earlier waves. Its barriers run after its stages.
    waves: dict[int, int] = {}
    for index in order:
        node = graph.nodes[index]
        if node.op in BARRIERS:
            waves[index] = max(waves[source] for source in node.inputs)
        else:
            ready = (waves[source] + (source in in_memory) for source in node.inputs)
            waves[index] = max(ready, default=-1 if node.op == "load" else 0)

    stages: dict[tuple[int, _Loop], Stage] = {}
    roots = [i for i in order if i in wanted and graph.nodes[i].op not in (*BARRIERS, "load")]
    for index in sorted(roots, key=lambda root: root not in anchors):
        wave, shape = waves[index], shapes[index]
        if index in anchors:
            anchor = graph.nodes[anchors[index]]
            fresh = Stage(anchor.inputs[0], anchor.dims, _fits_tile(anchor, shapes))
            stage = stages.setdefault((wave, _loop_of(anchor, shapes)), fresh)
        else:
            # Any stage of this shape will do, and sharing one shares its loads.
            loops = (loop for when, loop in stages if when == wave and loop.shape == shape)
            loop = next(loops, _Loop(shape, None))
            stage = stages.setdefault((wave, loop), Stage(index, None, False))
        is_full = shape == shapes[stage.domain] and graph.nodes[index].op not in REDUCTIONS
        (stage.full_outputs if is_full else stage.reduced_outputs).append(index)

    for stage in stages.values():
        _fill_in(stage, graph, in_memory)
    steps: list[tuple[int, Stage | int]] = [(wave, stage) for (wave, _), stage in stages.items()]
    steps += [(waves[index], index) for index in barriers]
    return [step for _, step in sorted(steps, key=lambda entry: entry[0])]


def _find_cuts(
    graph: Graph, order: Sequence[int], shapes: Sequence[Shape]
) -> tuple[set[int], dict[int, int]]:
    """Return the nodes that are read from memory, and a reduction whose loop each node needs."""
    in_memory: set[int] = set()
    anchors: dict[int, int] = {}
    for index in order:
        node = graph.nodes[index]
        if node.op == "load" or node.op in BARRIERS:
            in_memory.add(index)
            continue
        if node.op in REDUCTIONS:
            anchors[index] = index
            if not (node.keepdims and _fits_tile(node, shapes)):
                in_memory.add(index)
        for source in node.inputs:
            if source in in_memory or source not in anchors:
                continue
            anchor = anchors[source]
            loop = _loop_of(graph.nodes[anchor], shapes)
            if index in anchors:
                joins = loop == _loop_of(graph.nodes[anchors[index]], shapes)
            else:
                joins = shapes[index] in (loop.shape, shapes[anchor])
            if joins:
                anchors.setdefault(index, anchor)
            else:
                in_memory.add(source)
    return in_memory, anchors


def _fill_in(stage: Stage, graph: Graph, in_memory: set[int]) -> None:
    body = {*stage.full_outputs, *stage.reduced_outputs}
    inputs = set()
    pending = list(body)
    while pending:
        for source in graph.nodes[pending.pop()].inputs:
            if source in in_memory:
                inputs.add(source)
            elif source not in body:
                body.add(source)
                pending.append(source)
    stage.inputs, stage.body = sorted(inputs), sorted(body)


def _loop_of(reduction: Node, shapes: Sequence[Shape]) -> _Loop:
    return _Loop(shapes[reduction.inputs[0]], reduction.dims)


def _fits_tile(reduction: Node, shapes: Sequence[Shape]) -> bool:
    """Whether what it reduces is short, and includes the innermost axis."""
    shape, dims = shapes[reduction.inputs[0]], reduction.dims
    length = math.prod([shape[axis] for axis in dims])
    if length <= 1:
        return length == 1
    innermost = len(shape) - 1
    while shape[innermost] == 1:
        innermost -= 1
    return length <= LONGEST_FUSED_ROW and innermost in dims
