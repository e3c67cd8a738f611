"""The checks. Each takes the devices, and raises if its part of the contract does not hold."""

import copy
import gc
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import nn

from npu_strategy import _runtime, comm, memory
from npu_strategy.cli.selftest import kernels, models
from npu_strategy.cli.selftest.ordering import wrong_rounds
from npu_strategy.errors import NPUUnavailableError
from npu_strategy.events import Event
from npu_strategy.fusion.dvm_translation import import_dvm
from npu_strategy.parallel import DataParallel

Devices = Sequence[torch.device]
Check = Callable[[Devices], None]

CHECKS: list[Check] = []

# Ascend's matrix units may round float32 inputs, so computed results get more room than copies.
_COMPUTED = 2e-3
_DTYPES = (torch.float32, torch.float16, torch.int64, torch.int32, torch.uint8, torch.bool)


class Unavailable(Exception):
    """The check needs something that this machine lacks."""


def check(function: Check) -> Check:
    CHECKS.append(function)
    return function


def _expect(
    actual: torch.Tensor, expected: torch.Tensor, on: torch.device, tolerance: float = 0.0
) -> None:
    _require(actual.device == on, f"the result is on {actual.device}, not on {on}")
    torch.testing.assert_close(actual.detach().cpu(), expected, rtol=tolerance, atol=tolerance)


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise AssertionError(otherwise)


def _several(devices: Devices) -> Devices:
    if len(devices) < 2:
        raise Unavailable("needs two devices")
    return devices


def _values(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.randint(0, 2 if dtype == torch.bool else 7, shape).to(dtype)


def _train(model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(5):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def _model() -> nn.Module:
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))


@check
def copies_to_and_from_every_device(devices: Devices) -> None:
    for device in devices:
        for dtype in _DTYPES:
            values = _values(dtype, 33, 7)
            _expect(values.to(device), values, device)
            _expect(values.pin_memory().to(device, non_blocking=True).t(), values.t(), device)
            _expect(values.to(devices[0]).to(device), values, device)


@check
def training_matches_the_cpu(devices: Devices) -> None:
    model, batch, device = _model(), torch.randn(10, 16), devices[-1]
    trained = _train(copy.deepcopy(model).to(device), batch.to(device))
    _expect(trained, _train(model, batch), device, _COMPUTED)


@check
def autocast_gives_the_dtype_asked_for(devices: Devices) -> None:
    dtypes = [torch.float16, *([torch.bfloat16] if _runtime.capabilities().bfloat16 else [])]
    values = torch.ones(16, 16, device=devices[0])
    for dtype in dtypes:
        with torch.autocast("npu", dtype):
            _expect(values @ values, torch.full((16, 16), 16, dtype=dtype), devices[0])


@check
def random_state_can_be_restored(devices: Devices) -> None:
    npu, device = _runtime.npu(), devices[-1]
    state = npu.get_rng_state(device)
    first = torch.rand(64, device=device).cpu()
    npu.set_rng_state(state, device)
    _expect(torch.rand(64, device=device), first, device)


@check
def events_order_and_time_work(devices: Devices) -> None:
    npu, device = _runtime.npu(), devices[-1]
    values = torch.randn(1 << 22).pin_memory()
    with npu.device(device):
        side, landed = npu.Stream(), torch.zeros_like(values, device=device)
        side.wait_stream(npu.current_stream())
        start, end = Event(enable_timing=True), Event(enable_timing=True)
        with npu.stream(side):
            start.record()
            landed.copy_(values, non_blocking=True)
            end.record()
        end.wait()
        _expect(landed, values, device)
    _require(start.elapsed_time(end, timeout=60) > 0, "a copy of 16 MiB took no time")


@check
def memory_is_counted_and_running_out_is_recoverable(devices: Devices) -> None:
    device, size = devices[-1], 1 << 24
    gc.collect()
    before = memory.stats(device)["allocated_bytes.all.current"]
    block = torch.empty(size, dtype=torch.uint8, device=device)
    grown = memory.stats(device)["allocated_bytes.all.current"] - before
    _require(grown >= size, f"{size} bytes were counted as {grown}")
    capacity = _runtime.npu().get_device_properties(device).total_memory
    try:
        torch.empty(2 * capacity, dtype=torch.uint8, device=device)
    except RuntimeError as error:  # torch-npu 2.7.1 raises no OutOfMemoryError.
        _require("out of memory" in str(error), str(error))
    else:
        raise AssertionError("twice the device's memory could be allocated")
    _expect(block.fill_(3)[:4], torch.full((4,), 3, dtype=torch.uint8), device)


@check
def collectives_match_the_cpu(devices: Devices) -> None:
    indices = [device.index for device in _several(devices)]
    for transport in ("copy", "auto"):
        with comm.transport(transport):
            values = [_values(dtype, 3 * len(devices), 5) for dtype in _DTYPES]
            rows = comm.broadcast_coalesced([each.to(devices[0]) for each in values], indices)
            for device, row in zip(devices, rows, strict=True):
                for received, sent in zip(row, values, strict=True):
                    _expect(received, sent, device)
            total = comm.reduce_add([row[0] for row in rows], indices[-1])
            _expect(total, values[0] * len(devices), devices[-1])
            pieces = comm.scatter(rows[0][0], indices)
            _expect(comm.gather(pieces, 0, indices[-1]), values[0], devices[-1])


@check
def hccl_carries_a_broadcast(devices: Devices) -> None:
    if not _runtime.capabilities().hccl:
        raise Unavailable("needs HCCL")
    values = torch.randn(1 << 20)
    with comm.transport("hccl"):
        copies = comm.broadcast(values.to(devices[-1]), [each.index for each in _several(devices)])
    for device, received in zip(devices, copies, strict=True):
        _expect(received, values, device)


@check
def collectives_keep_the_order_of_streams(devices: Devices) -> None:
    wrong = next(wrong_rounds([each.index for each in _several(devices)], rounds=300), "")
    _require(not wrong, wrong)


@check
def data_parallel_training_matches_the_cpu(devices: Devices) -> None:
    model, batch = _model(), torch.randn(4 * len(_several(devices)) + 1, 16)
    parallel = DataParallel(copy.deepcopy(model).to(devices[0]), [each.index for each in devices])
    _expect(_train(parallel, batch), _train(model, batch), devices[0], _COMPUTED)


def _train_with_verification(model: nn.Module, devices: Devices) -> None:
    """Train under `verify=True`, and compare the weights and buffers with one device's."""
    batch = torch.randn(4 * len(_several(devices)) + 1, models.WIDTH, models.WIDTH)
    alone, shared = (copy.deepcopy(model).to(devices[0]) for _ in range(2))
    parallel = DataParallel(shared, [each.index for each in devices], verify=True)
    for each in (alone, parallel):
        torch.manual_seed(1)
        _train(each, batch.to(devices[0]))
    expected = alone.state_dict()
    for name, tensor in shared.state_dict().items():
        _expect(tensor, expected[name].cpu(), devices[0], _COMPUTED)


@check
def data_parallel_convolution_with_batch_norm(devices: Devices) -> None:
    _train_with_verification(models.convolution(), devices)


@check
def data_parallel_attention(devices: Devices) -> None:
    _train_with_verification(models.Attention(), devices)


@check
def data_parallel_dropout(devices: Devices) -> None:
    _train_with_verification(models.dropout(), devices)


@check
def data_parallel_lstm(devices: Devices) -> None:
    _train_with_verification(models.Recurrent(), devices)


@check
def data_parallel_checkpointing(devices: Devices) -> None:
    _train_with_verification(models.Checkpointed(), devices)


@check
def fused_kernels_on_dvm(devices: Devices) -> None:
    if _runtime.capabilities().host_kernels:
        raise Unavailable("needs a real NPU")
    try:
        import_dvm()
    except NPUUnavailableError:
        raise Unavailable("needs a torch-npu that has DVM") from None
    if not _runtime.capabilities().bfloat16:  # The chips that lack it are those that DVM refuses.
        raise Unavailable("needs an A2, A3 or 950 chip")
    for kernel, inputs in kernels.cases():
        expected = kernel.using("torch")(*inputs)
        for device in (devices[0], devices[-1]):
            results = kernel(*(x.to(device) if isinstance(x, torch.Tensor) else x for x in inputs))
            # A stage that came out wrong has been computed again by torch.
            stages = kernel.explain(*inputs)
            _require("torch" not in stages, f"{kernel.__name__} on {device}:\n{stages}")
            for result, wanted in zip(results, expected, strict=True):
                _expect(result, wanted, device, _COMPUTED if wanted.itemsize == 4 else 2e-2)


def collectives_between_ranks_match_the_cpu(devices: Devices) -> None:
    (device,), rank, size = devices, dist.get_rank(), dist.get_world_size()
    results = []
    # The longer one takes 16 MiB, and so crosses the network in many packets.
    for length in (3, (1 << 22) // size):
        base = _values(torch.float32, size, length)
        total = base * size + sum(range(size))
        reduced, shared = (base + rank).to(device), (base + rank).to(device)
        dist.all_reduce(reduced)
        dist.broadcast(shared, size - 1)
        part, gathered = torch.empty(length, device=device), torch.empty_like(reduced).view(-1)
        dist.reduce_scatter_tensor(part, (base + rank).view(-1).to(device))
        dist.all_gather_into_tensor(gathered, base[rank].to(device))
        results += [(reduced, total), (shared, base + size - 1)]
        results += [(part, total[rank]), (gathered, base.view(-1))]
    # No rank compares before it has made every call, or a failure would leave the others waiting.
    for actual, expected in results:
        _expect(actual, expected, device)


def training_over_all_ranks_matches_the_cpu(devices: Devices) -> None:
    (device,), rank, size = devices, dist.get_rank(), dist.get_world_size()
    model, batch = _model(), torch.randn(4 * size, 16)
    parallel = nn.parallel.DistributedDataParallel(copy.deepcopy(model).to(device), [device])
    trained = _train(parallel, batch[rank::size].to(device))
    _expect(trained, _train(model, batch), device, _COMPUTED)


#: The checks that every rank of a launcher's job makes together, each on its one device.
GROUP_CHECKS: list[Check] = [
    collectives_between_ranks_match_the_cpu,
    training_over_all_ranks_matches_the_cpu,
]
