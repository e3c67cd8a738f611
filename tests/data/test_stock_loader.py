"""torch's own loader, with workers that return NPU tensors."""

import gc

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from tests.data.support import Numbered, number_of
from tests.ipc.support import messages_out
from tests.support.peers import context, eventually


@pytest.mark.parametrize(
    "start",
    [context, pytest.param("spawn", marks=[pytest.mark.full, pytest.mark.one_lane])],
    ids=["forkserver", "spawn"],
)
def test_its_batches_outlive_its_workers(start):
    loader = DataLoader(Numbered(12, device="npu:1"), num_workers=2, multiprocessing_context=start)
    batches = list(loader)
    assert {batch.device for batch in batches} == {torch.device("npu:1")}
    assert [number_of(batch) for batch in batches] == list(range(12))


@pytest.mark.parametrize("batch_size", [None, 2])
def test_a_dataset_on_the_device_comes_back_when_the_workers_exit(batch_size):
    gc.collect()  # What earlier tests have left in cycles would be counted too.
    rows = torch.arange(24.0, device="npu:0").view(8, 3)
    loader = DataLoader(
        TensorDataset(rows), batch_size, num_workers=2, multiprocessing_context=context
    )
    batches = [batch for (batch,) in loader]
    assert torch.equal(torch.cat(batches).view(8, 3), rows)
    assert batches[0].untyped_storage().nbytes() == batches[0].nbytes
    eventually(lambda: messages_out() == 0)
