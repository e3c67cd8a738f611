import pytest

from tests.fusion.graphs import check_random_kernel

GRAPHS_PER_BATCH = 250


@pytest.mark.no_device
@pytest.mark.parametrize("batch", range(8))
def test_cpu_tensors_match_the_reference_exactly(batch):
    for seed in range(batch * GRAPHS_PER_BATCH, (batch + 1) * GRAPHS_PER_BATCH):
        check_random_kernel(seed, "cpu")


@pytest.mark.release
@pytest.mark.no_device
def test_many_more_graphs():
    for seed in range(10_000, 20_000):
        check_random_kernel(seed, "cpu")


@pytest.mark.no_device
@pytest.mark.full
def test_long_graphs_on_wide_rows():
    """Many values are alive at once here, and chains end and restart within a tile."""
    for seed in range(600):
        check_random_kernel(seed, "cpu", shapes=[(5, 64), (2, 9, 285), (3, 1100)], operators=40)
