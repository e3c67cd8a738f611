import dataclasses
from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from types import MappingProxyType, SimpleNamespace

import pytest
import torch

from npu_strategy._tree import leaves, map_tensors

pytestmark = pytest.mark.no_device

Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Record:
    first: object
    second: object


class Encoding(UserDict):
    """Like transformers' BatchEncoding, whose shallow copy shares its items."""

    def __copy__(self):
        copied = Encoding()
        copied.data = self.data
        return copied


MAPPINGS = (dict, OrderedDict, UserDict, Encoding, MappingProxyType, lambda d: defaultdict(list, d))
CONTAINERS = [
    *(lambda a, b, kind=kind: kind([a, b]) for kind in (list, tuple, deque)),
    *(lambda a, b, kind=kind: kind({"a": a, "b": b}) for kind in MAPPINGS),
    lambda a, b: SimpleNamespace(a=a, b=b),
    Pair,
    Record,
]


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_container_is_rebuilt_only_if_a_member_changes(container):
    one, untouched = torch.tensor(1), ["text"]
    batch = container([one], untouched)
    mapped = map_tensors(torch.neg, batch)
    assert type(mapped) is type(batch)
    assert (list(leaves(mapped)), list(leaves(batch))) == ([-1, "text"], [1, "text"])
    assert map_tensors(lambda tensor: tensor, batch) is batch


def test_what_is_no_container_is_a_leaf():
    values = [torch.Size([2]), "text", b"bytes", Record, None, object()]
    assert list(leaves(values)) == values


def test_torchs_named_results_keep_their_names():
    assert map_tensors(torch.neg, torch.ones(2).max(0)).values == -1


def test_a_container_that_holds_itself_ends():
    shared = [1]
    loop = [shared, shared]
    loop.append(loop)
    assert list(leaves(loop)) == [1, 1]
