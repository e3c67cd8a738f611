"""PyTorch's operator samples, in float32, forward and backward."""

import pytest

from tests.device import opinfo

_DOUBLE = "a cast to float64 gives float32, as on Ascend"
_COMPRESSED = "takes CSR tensors, and the device has dense and COO ones only"
EXCEPTIONS = {
    "double": _DOUBLE,
    "float_power": _DOUBLE,
    "to": _DOUBLE,
    "nn.functional.max_unpool2d.grad": "a sample is channels-last, which Ascend refuses",
    "sparse.mm.reduce": _COMPRESSED,
    "sparse.sampled_addmm": _COMPRESSED,
}


@pytest.mark.release
def test_every_operator_matches_the_cpu_but_for_the_listed_ones():
    operators = opinfo.operators()
    differing = {name: why for name, op in operators.items() if (why := opinfo.mismatch(op))}
    print(f"{len(operators) - len(differing)} of {len(operators)} operators match the CPU")
    assert differing.keys() == EXCEPTIONS.keys(), differing
    assert len(differing) <= 0.01 * len(operators)


@pytest.mark.full
def test_a_tenth_of_the_operators_match_the_cpu():
    sampled = [op for name, op in opinfo.operators().items() if name not in EXCEPTIONS][::10]
    assert {op.full_name: why for op in sampled if (why := opinfo.mismatch(op))} == {}
