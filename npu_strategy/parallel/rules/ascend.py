"""Rules for the `torch_npu.npu_*` operators."""

import math
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from npu_strategy.parallel.placement import Decline, even_sizes
from npu_strategy.parallel.rules import attention_dropout, experts, layouts, routing
from npu_strategy.parallel.rules.call import Call, Kind, Rule, for_each_piece, result
from npu_strategy.parallel.rules.elementwise import along, rows
from npu_strategy.parallel.split import Split, use, wrap
from npu_strategy.parallel.torch_internals import schema_of, unwatched_view
from npu_strategy.parallel.transfers import Cut

_ND = 2  # ACL_FORMAT_ND, the ordinary layout.
_each_element = rows(0)
# For each layout of attention's operands, where its batch, heads, sequence and size lie.
_ORDERS = {"BNSD": (0, 1, 2, 3), "BSND": (0, 2, 1, 3), "BSH": (0, 2, 1, 3), "SBH": (1, 2, 0, 3)}
_BEYOND_PLAIN_ATTENTION = ("pse", "padding_mask", "sink", "dropout_mask")
_TRIANGLE = (2048, 2048)
_REPEATS = 8  # The operator repeats each of the softmax's statistics so many times.


def _by_name(call: Call) -> dict[str, Any]:
    """Return all of an operator's arguments by the names in its schema, with their defaults."""
    schema = schema_of(call.func.default).arguments
    given = {a.name: value for a, value in zip(schema, call.args, strict=False)} | call.kwargs
    return {a.name: a.default_value for a in schema if a.has_default_value()} | given


def _format_cast(call: Call) -> Any:
    """Run `npu_format_cast` to the ordinary format. The others tile a tensor across its rows."""
    if (
        isinstance(wanted := call.bind("input acl_format").get("acl_format"), Tensor)
        or wanted != _ND
    ):
        raise Decline
    return _each_element(call)


def _rotary_mul(call: Call) -> Any:
    """Run `npu_rotary_mul`, whose two tables broadcast against its input."""
    x, options = call.input, _by_name(call)
    if x.cut.axis == x.ndim - 1 or options.get("rotate") is not None:
        raise Decline
    if any(options[name].ndim != x.ndim for name in ("r1", "r2")):
        raise Decline
    if call.args and not (options["r1"].requires_grad or options["r2"].requires_grad):
        # Only the tables' gradients read the saved input, so the program may go on to write to it.
        operator = call.func
        call = replace(call, func=lambda x, *a, **k: operator(unwatched_view(x, x.shape), *a, **k))
    return result(call.run(x, lambda table, cut: call.broadcastable(table, cut, cut.axis)), x)


def _cross_entropy_loss(call: Call) -> Any:
    """Run `npu_cross_entropy_loss` for each row, and reduce the rows' losses as asked."""
    options = _by_name(call)
    x, target = call.split(options.pop("input"), [0]), options.pop("target")
    reduction, weight = options.pop("reduction"), options.pop("weight")
    if weight is not None or options["return_zloss"] or reduction not in ("none", "sum", "mean"):
        raise Decline
    pairs = zip(use(x), call.placement.pieces(target, x.cut), strict=True)
    results = [call.func(*pair, reduction="none", **options) for pair in pairs]
    loss, log_prob = result([found[:2] for found in results], x)
    if reduction != "none":
        with call.mode:
            count = (target != options["ignore_index"]).sum() if reduction == "mean" else 1
            loss = (loss.float().sum() / count).to(x.dtype).reshape(1)
    return loss, log_prob, *(unused.to(x.device) for unused in results[0][2:])


def _attention(call: Call) -> Any:
    """Run `npu_fusion_attention`, split along the batch or between packed sequences."""
    options = _by_name(call)
    if options["prefix"] is not None or options["sparse_mode"] > 4:
        raise Decline
    if options["keep_prob"] != 1:
        return _attention_with_dropout(call, options)
    query, key, value = map(options.pop, ("query", "key", "value"))
    layout = options["input_layout"].upper()
    if layout == "TND":
        cut, key_cut, lengths = _cut_between_sequences(call, query, key, options)
        queries = call.placement.pieces(query, cut)
    else:
        x = call.split(query, [int(layout == "SBH")])
        cut = key_cut = x.cut
        queries, lengths = use(x), [{}] * len(x.pieces)

    def place(tensor: Tensor) -> Any:
        return call.broadcastable(tensor, cut, 0 if tensor.ndim == 4 else -1)

    columns = {name: place(t) for name, t in options.items() if isinstance(t, Tensor)}
    columns |= {"key": call.placement.pieces(key, key_cut), "query": queries}
    columns["value"] = call.placement.pieces(value, key_cut)
    results = [
        call.func(**options | own | {name: column[rank] for name, column in columns.items()})
        for rank, own in enumerate(lengths)
    ]
    output, top, total, unused, seed, offset, count = map(list, zip(*results, strict=True))
    statistics = wrap(top, cut.along(0)), wrap(total, cut.along(0))
    empty = unused[0].to(query.device)
    return wrap(output, cut), *statistics, empty, seed[0], offset[0], sum(count)


def _attention_with_dropout(call: Call, options: dict[str, Any]) -> Any:
    """Run `npu_fusion_attention` with dropout along the batch. See `attention_dropout.py`.

    Its results suit a caller that hands them to the backward operator itself.
    """
    layout, rate = options["input_layout"].upper(), 1 - options["keep_prob"]
    is_plain = all(options.get(name) is None for name in _BEYOND_PLAIN_ATTENTION)
    given = [options[name] for name in ("query", "key", "value")]
    if not is_plain or options.get("seed") or layout not in _ORDERS:
        raise Decline
    with call.mode:
        operands = _with_heads_second(given, layout, options["head_num"])
    attention_dropout.require_plain([each.shape for each in operands], rate)
    query, key, value = operands
    mask, ahead = _what_is_hidden(options, (*query.shape[:3], key.shape[2]))

    def on_one_device(query: Tensor, key: Tensor, value: Tensor, rate: float) -> Any:
        return call.func(query, key, value, query.shape[1], "BNSD", keep_prob=1 - rate)[0]

    x = call.split(query, [0])
    dtype = attention_dropout.result_dtype("Ascend", on_one_device, operands, fused=True)
    problem = attention_dropout.Problem(options["scale"], rate, dtype, ahead)
    columns = [use(x), *(call.placement.pieces(each, x.cut) for each in (key, value))]
    hidden = attention_dropout.place_mask(call, mask, x.cut)
    columns.append(hidden if mask is None else for_each_piece(x.cut, torch.logical_not, [hidden]))
    generator = torch.get_device_module("npu").default_generators[x.cut.devices[0]]
    seed, offset = (generator.initial_seed() + 2**63) % 2**64 - 2**63, generator.get_offset()
    pieces = attention_dropout.attend(problem, x.cut, columns, fused=True)
    pieces = [piece.movedim((0, 1, 2, 3), _ORDERS[layout]) for piece in pieces]
    pieces = [piece.flatten(2) if "H" in layout else piece for piece in pieces]
    output = layouts.in_order(pieces, x.cut.along(layout.index("B")), [*range(len(layout))])
    statistics = for_each_piece(x.cut, problem.statistics, [*columns[:2], columns[3]])
    top, total = (
        layouts.in_order([s.expand(-1, -1, -1, _REPEATS) for s in each], x.cut, [0, 1, 2, 3])
        for each in zip(*statistics, strict=True)
    )
    empty = torch.empty(0, dtype=dtype, device=x.device)
    return output, top, total, empty, seed, offset, math.prod(query.shape[:3]) * key.shape[2]


def _with_heads_second(given: list[Tensor], layout: str, heads: int) -> list[Tensor]:
    """View a query, a key and a value as `[batch, heads, sequence, size]`."""
    if heads < 1 or any(each.ndim != len(layout) or not each.numel() for each in given):
        raise Decline
    if "H" in layout:
        key_heads = given[1].shape[2] * heads // given[0].shape[2]
        pairs = list(zip(given, (heads, key_heads, key_heads), strict=True))
        if not key_heads or any(each.shape[2] % count for each, count in pairs):
            raise Decline
        given = [each.unflatten(2, (count, -1)) for each, count in pairs]
    operands = [each.permute(_ORDERS[layout]) for each in given]
    if operands[0].shape[1] != heads:
        raise Decline
    return operands


def _what_is_hidden(
    options: dict[str, Any], scores: tuple[int, ...]
) -> tuple[Tensor | None, int | None]:
    """Return the mask that hides scores, or else how far ahead causal attention sees."""
    mask, mode = options["atten_mask"], options["sparse_mode"]
    batch, _, queries, keys = scores
    if mask is None:
        return None, None
    if mask.dtype not in (torch.bool, torch.uint8):
        raise Decline
    if mode in (2, 3) and mask.shape == _TRIANGLE:
        return None, 0 if mode == 2 else keys - queries
    has_no_band = (
        mode == 0 and options["pre_tockens"] >= queries and options["next_tockens"] >= keys
    )
    shapes = scores, scores[2:], (batch, 1, queries, keys), (1, 1, queries, keys)
    if (has_no_band or mode == 1) and mask.shape in shapes:
        return mask, None
    raise Decline


def _cut_between_sequences(
    call: Call, query: Tensor, key: Tensor, options: dict[str, Any]
) -> tuple[Cut, Cut, list[dict[str, list[int]]]]:
    """Cut a packed batch so that each device gets whole sequences.

    Return the cut of the queries, the cut of the keys, and for each piece the arguments that say
    where its own sequences end.
    """
    is_split = type(query) is Split
    devices = query.cut.devices if type(query) is Split else call.placement.devices
    totals = {name: [0, *(options[name] or ())] for name in ("actual_seq_qlen", "actual_seq_kvlen")}
    # A mask that is not the fixed triangle has the size of the whole batch's longest sequence.
    has_own_mask = options["atten_mask"] is not None and options["sparse_mode"] < 2
    if not (is_split or call.placement.may_cut) or has_own_mask or options["pse"] is not None:
        raise Decline
    count = len(totals["actual_seq_qlen"]) - 1
    for ends, tensor in zip(totals.values(), (query, key), strict=True):
        is_regular = ends[-1] == len(tensor) and all(a < b for a, b in pairwise(ends))
        if count < 2 or len(ends) != count + 1 or not is_regular:
            raise Decline
    spans = list(pairwise([0, *accumulate(even_sizes(count, len(devices)))]))
    cut, key_cut = (Cut(devices, 0, tuple(e[b] - e[a] for a, b in spans)) for e in totals.values())
    lengths = [
        {name: [end - ends[a] for end in ends[a + 1 : b + 1]] for name, ends in totals.items()}
        for a, b in spans
        if a < b
    ]
    return cut, key_cut, lengths


_TABLE = [
    (Rule(_each_element), "npu_gelu npu_dtype_cast"),
    (Rule(_format_cast), "npu_format_cast"),
    (Rule(along(default=-1)), "npu_swiglu npu_geglu"),
    (Rule(rows(lambda call: call.bind("input gamma")["gamma"].ndim), Kind.LIGHT), "npu_rms_norm"),
    (Rule(_rotary_mul), "npu_rotary_mul"),
    (Rule(_cross_entropy_loss), "npu_cross_entropy_loss"),
    (Rule(_attention, Kind.HEAVY), "npu_fusion_attention"),
    (Rule(experts.npu_grouped_matmul, Kind.HEAVY), "npu_grouped_matmul"),
    (Rule(routing.permute), "npu_moe_token_permute"),
    (Rule(routing.unpermute), "npu_moe_token_unpermute"),
]


def rules() -> dict[Any, Rule]:
    """Return the rules for those of the operators that this process has."""
    found = (
        (getattr(torch.ops.npu, n, None), rule) for rule, names in _TABLE for n in names.split()
    )
    return {operator: rule for operator, rule in found if operator is not None}
