"""Rules for Ascend's operators that sort tokens by expert, and put them back.

The sorted rows are cut evenly, so a device's rows may come from any device's tokens. On the way
there every device gets all the tokens and picks its own rows. On the way back each weighs its own
rows for all the tokens, and those terms are summed. The sorted rows, which are several times as
many as the tokens, never travel.
"""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from npu_strategy.parallel import shard_transfers
from npu_strategy.parallel.placement import Decline, even_sizes
from npu_strategy.parallel.rules.call import Call, for_each_piece
from npu_strategy.parallel.rules.experts import summed
from npu_strategy.parallel.split import copy_to_first, use, wrap
from npu_strategy.parallel.transfers import Cut

# The order depends on the experts alone, so the operator is asked for it with tokens this narrow.
_NARROW = 16


def permute(call: Call) -> Any:
    """Run `npu_moe_token_permute`, if it drops no token."""
    x, given = call.input, call.bind("tokens indices num_out_tokens padded_mode")
    experts, devices = given["indices"], x.cut.devices
    is_plain = x.ndim == 2 and experts.ndim in (1, 2) and experts.shape[0] == x.shape[0]
    if not is_plain or given.get("padded_mode") or x.cut.axis != 0:
        raise Decline
    count = experts.numel()
    if count < len(devices) or given.get("num_out_tokens") not in (None, 0, count):
        raise Decline
    narrow = torch.zeros(x.shape[0], _NARROW, dtype=x.dtype, device=x.device)
    places = call.func(narrow, copy_to_first(experts))[1]
    # `places` has the sorted row of each choice of each token. Its inverse has each row's token.
    tokens = torch.arange(count, device=x.device) // (count // x.shape[0])
    sources = torch.zeros_like(tokens).scatter_(0, places.long(), tokens)

    form = shard_transfers.Form(x.cut, x.shape, x.dtype, [0, 1])
    wholes = shard_transfers.all_gather([form], shard_transfers.in_rows([form], [use(x)]))
    cut = Cut(devices, 0, even_sizes(count, len(devices)))
    columns = [wholes, call.placement.pieces(sources, cut)]
    rows = for_each_piece(cut, lambda whole, own: whole[0].index_select(0, own), columns)
    return wrap(rows, cut), places


def unpermute(call: Call) -> Any:
    """Run `npu_moe_token_unpermute`."""
    x, given = call.input, call.bind("permuted_tokens sorted_indices probs padded_mode")
    places, shares = given["sorted_indices"], given.get("probs")
    if given.get("padded_mode") or len(call.args) > 4 or given.get("restore_shape") is not None:
        raise Decline
    is_plain = x.ndim == 2 and places.shape == x.shape[:1] and places.dtype == torch.int32
    if not is_plain or (x.cut.axis, x.cut.blocks) != (0, 1) or 0 in x.cut.sizes:
        raise Decline
    if shares is not None and (shares.ndim != 2 or shares.numel() != len(places)):
        raise Decline
    if len(places if shares is None else shares) < 2:
        raise Decline

    def own_terms(rows: Tensor, start: int, places: Tensor, shares: Tensor | None) -> Any:
        """Put back one device's rows. A row of zeros stands for all those of the others."""
        own = places - start
        own = own.masked_fill((own < 0) | (own >= len(rows)), len(rows))
        return call.func(functional.pad(rows, (0, 0, 0, 1)), own, shares)

    columns = [use(x), accumulate(x.cut.sizes, initial=0), call.placement.copies(places, x.cut)]
    columns.append(
        [None] * len(x.pieces) if shares is None else call.placement.copies(shares, x.cut)
    )
    return summed(for_each_piece(x.cut, own_terms, columns), x.cut.devices)
