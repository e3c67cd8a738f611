"""Our own collectives, npu_dp, loaders and IPC.

At the end they run with one wait taken out at a time, and print how many races that adds.
"""

import contextlib
import gc
import itertools
import json
from unittest import mock

import torch
import torch.multiprocessing
from torch import nn

from npu_strategy import DataParallel, comm, events
from npu_strategy._sim.checks import entries
from npu_strategy.cli.selftest.ordering import wrong_rounds
from npu_strategy.data import DataLoader

DEVICES = [0, 1, 2, 3]


def settle():
    for device in DEVICES:
        torch.npu.synchronize(device)
    gc.collect()


def scatter_to_two_streams():
    tensor = torch.ones(3, 256, device="npu:0")
    streams = [torch.npu.current_stream(0), torch.npu.Stream(1), torch.npu.Stream(1)]
    targets = [torch.empty(1, 256, device=stream.device) for stream in streams]
    settle()
    with torch.npu.stream(streams[2]):
        targets[2].zero_()
    comm.scatter(tensor, streams=streams, out=targets)
    with torch.npu.stream(streams[2]):
        targets[2].sum()


def plan_on_two_streams():
    tensors = [torch.ones(256, device="npu:0")]
    plan = comm.Plan(tensors, [0, 1])
    for side in (torch.npu.Stream(1), torch.npu.Stream(1)):
        with torch.npu.stream(side):
            plan.broadcast(tensors)[1][0].sum()


def collectives():
    assert list(wrong_rounds(DEVICES, rounds=60, seed=1)) == []
    for transport in ("hccl", "copy"):
        with comm.transport(transport):
            scatter_to_two_streams()
            plan_on_two_streams()


def data_parallel():
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Dropout(), nn.Linear(16, 2)]
    model = DataParallel(nn.Sequential(*layers).to("npu:0"))
    optimizer = torch.optim.AdamW(model.parameters())
    for transport, on_side_streams in itertools.product(("hccl", "copy"), (False, True)):
        settle()
        with contextlib.ExitStack() as stack:
            stack.enter_context(comm.transport(transport))
            for device in DEVICES if on_side_streams else ():
                stack.enter_context(torch.npu.stream(torch.npu.Stream(device)))
            for _ in range(3):
                optimizer.zero_grad()
                model(torch.randn(8, 3, 4, 4)).sum().backward()
                optimizer.step()


def gathering():
    class Flipped(nn.Linear):
        def forward(self, x):
            return super().forward(x).flip(0)

    DataParallel(Flipped(4, 4).to("npu:0"))(torch.ones(8, 4))


def loader():
    side = torch.npu.Stream(0)
    for batch in DataLoader(torch.ones(64, 256), batch_size=4, num_workers=1, device="npu:0"):
        assert batch.device == torch.device("npu:0")
        side.wait_stream(torch.npu.current_stream(0))
        with torch.npu.stream(side):
            batch.sum()
        batch.record_stream(side)


def echo(inbox, outbox):
    while (tensor := inbox.get()) is not None:
        outbox.put(tensor * 2)


def sharing():
    context = torch.multiprocessing.get_context("spawn")
    there, back = context.Queue(), context.Queue()
    peer = context.Process(target=echo, args=(there, back))
    peer.start()
    for _ in range(8):
        with torch.npu.stream(torch.npu.Stream(0)):
            there.put(torch.ones(256, device="npu:0"))
            assert back.get().sum().item() == 512
    there.put(None)
    peer.join()


def races():
    return sum(entry.count for entry in entries.collect()[0] if entry.kind == "race")


def races_without(nth, program):
    """How many races the program has if that call of `events.wait_stream` is left out."""
    stock, calls, before = events.wait_stream, itertools.count(), races()
    with mock.patch.object(events, "wait_stream", lambda *a: next(calls) == nth or stock(*a)):
        program()
    settle()
    return races() - before


if __name__ == "__main__":
    for case in (collectives, data_parallel, gathering, loader, sharing):
        case()
        settle()
    counts = {
        "none": races(),
        "before a scatter": races_without(0, scatter_to_two_streams),
        "after a scatter": races_without(1, scatter_to_two_streams),
        "of a plan": races_without(1, plan_on_two_streams),
    }
    print("races:", json.dumps(counts))
