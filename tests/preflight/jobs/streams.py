"""Programs with and without races. The line that is to be blamed says so."""

import contextlib
import gc
import threading
import time

import torch
import torch.distributed as dist
import torch_npu
from torch import nn

side = torch.npu.Stream()


def fresh(*shape):
    tensor = torch.ones(*shape, device="npu")
    torch.npu.synchronize()
    return tensor


def on_another_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


def race_after_an_operator():
    a = fresh(16)
    with torch.npu.stream(side):
        a.mul_(2)  # earlier
    a.sum()  # blamed


def race_through_a_slice():
    a = fresh(16)
    with torch.npu.stream(side):
        a.mul_(2)  # earlier
    a[8:].sum()  # blamed


def race_between_overlapping_columns():
    a = fresh(64, 8)
    with torch.npu.stream(side):
        a[:, :5].mul_(2)  # earlier
    a[:, 4:].mul_(2)  # blamed


def race_with_another_thread():
    a = fresh(16)

    def write():
        with torch.npu.stream(side):
            a.mul_(2)  # earlier

    on_another_thread(write)
    a.sum()  # blamed


def race_with_a_collective():
    a = fresh(16)
    work = dist.all_reduce(a, async_op=True)  # earlier
    time.sleep(2.5)  # torch_npu's watchdog sees it finish, which tells the program nothing.
    a.sum()  # blamed
    work.wait()


def race_with_an_all_gather():
    whole, part = fresh(16), fresh(16)
    work = dist.all_gather_into_tensor(whole, part, async_op=True)  # earlier
    whole.sum()  # blamed
    work.wait()


def race_with_a_reduce_scatter():
    whole, part = fresh(16), fresh(16)
    work = dist.reduce_scatter_tensor(part, whole, async_op=True)  # earlier
    part.sum()  # blamed
    work.wait()


def race_with_a_broadcast():
    a = fresh(16)
    work = dist.broadcast(a, 0, async_op=True)  # earlier
    a.zero_()  # blamed
    work.wait()


def race_with_a_gathered_table():
    table, part, rows = fresh(4, 4), fresh(4, 4), torch.arange(2).npu()
    work = dist.all_gather_into_tensor(table, part, async_op=True)  # earlier
    nn.functional.embedding(rows, table)  # blamed
    work.wait()


def race_on_what_indices_have_picked():
    a, rows = fresh(4, 4), torch.arange(2).npu()
    with torch.npu.stream(side):
        picked = a.index_select(0, rows)  # earlier
    picked[:1].sum()  # blamed


def race_with_a_copy():
    a, host = fresh(16), torch.ones(16).pin_memory()
    with torch.npu.stream(side):
        a.copy_(host, non_blocking=True)  # earlier
    a.sum()  # blamed


def race_with_a_copy_to_the_host():
    a = fresh(16)
    with torch.npu.stream(side):
        a.mul_(2)  # earlier
    a.cpu()  # blamed


def race_of_a_write_after_a_read():
    a = fresh(16)
    with torch.npu.stream(side):
        a.sum()  # earlier
    a.zero_()  # blamed


def race_with_a_tensor_that_grows():
    a = fresh(16)
    with torch.npu.stream(side):
        a.mul_(2)  # earlier
    a.resize_(4096)  # blamed


def clean_growth_after_a_wait():
    a = fresh(16)
    with torch.npu.stream(side):
        a.mul_(2)
    torch.npu.current_stream().wait_stream(side)
    a.resize_(4096)


def race_after_an_early_event():
    a = fresh(16)
    with torch.npu.stream(side):
        event = side.record_event()
        a.mul_(2)  # earlier
    event.wait()
    a.sum()  # blamed


def race_after_an_ascend_operator():
    a = fresh(4, 16)
    with torch.npu.stream(side):
        b = torch_npu.npu_swiglu(a)  # earlier
    b.sum()  # blamed


def race_on_a_reused_block():
    a = fresh(4096)
    with torch.npu.stream(side):
        a.sum()  # earlier
    del a
    return [torch.zeros(4096, device="npu") for _ in range(64)]  # blamed


def race_in_backward():
    weight, scale = fresh(16).requires_grad_(), fresh(16)
    loss = (weight * scale).sum()  # blamed
    torch.npu.synchronize()
    with torch.npu.stream(side):
        scale.data.mul_(2)  # earlier
    loss.backward()


def race_on_indices_that_fail():
    table, rows = fresh(4, 4), fresh(2).long()
    torch.npu.synchronize()
    with torch.npu.stream(side):
        rows.fill_(99)  # earlier
    with contextlib.suppress(IndexError):
        nn.functional.embedding(rows, table)  # blamed


def race_on_running_statistics():
    batch, mean, variance = fresh(4, 3), fresh(3), fresh(3)
    with torch.npu.stream(side):
        nn.functional.batch_norm(batch, mean, variance, training=True)  # earlier
    mean.sum()  # blamed


def clean_with_frozen_statistics():
    batch, mean, variance = fresh(4, 3), fresh(3), fresh(3)
    with torch.npu.stream(side):
        nn.functional.batch_norm(batch, mean, variance)
    mean.sum()


def clean_across_devices():
    weight = fresh(16).requires_grad_()
    for non_blocking in (False, True):
        ((weight * 2).to("npu:1", non_blocking=non_blocking) + 1).sum().backward()


def clean_with_wait_stream():
    a = fresh(16)
    with torch.npu.stream(side):
        a.mul_(2)
    torch.npu.current_stream().wait_stream(side)
    a.sum()


def clean_through_a_third_stream():
    a, third = fresh(16), torch.npu.Stream()
    with torch.npu.stream(side):
        a.mul_(2)
    third.wait_stream(side)
    torch.npu.current_stream().wait_stream(third)
    a.sum()


def clean_with_a_polled_event():
    a = fresh(16)
    with torch.npu.stream(side):
        a.mul_(2)
    event = side.record_event()
    while not event.query():
        pass
    a.sum()


def clean_after_item():
    a = fresh(16)
    with torch.npu.stream(side):
        a.mul_(2).sum().item()
    a.sum()


def clean_after_another_threads_wait():
    a = fresh(16)
    with torch.npu.stream(side):
        a.mul_(2)
    on_another_thread(side.synchronize)
    a.sum()


def clean_with_separate_columns():
    a = fresh(64, 8)
    with torch.npu.stream(side):
        a[:, :4].mul_(2)
    a[:, 4:].mul_(2)


def clean_with_two_readers():
    a = fresh(16)
    with torch.npu.stream(side):
        a.sum()
    a.sum()


def clean_when_only_viewed():
    a = fresh(4, 4)
    with torch.npu.stream(side):
        a.mul_(2)
    return a.t(), a.view(-1), a.unfold(0, 2, 1), torch.zeros_like(a)


def clean_with_record_stream():
    a = fresh(4096)
    with torch.npu.stream(side):
        a.sum()
    a.record_stream(side)
    del a
    return [torch.zeros(4096, device="npu") for _ in range(64)]


def clean_with_a_waited_collective():
    a = fresh(16)
    dist.all_reduce(a, async_op=True).wait()
    a.sum()


def clean_training_on_a_side_stream():
    model, batch = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1)).npu(), fresh(4, 8)
    optimizer = torch.optim.AdamW(model.parameters())
    with torch.npu.stream(side):
        for _ in range(3):
            optimizer.zero_grad()
            model(batch).sum().backward()
            optimizer.step()


def doubt_about_indices():
    a, rows = fresh(4, 4), torch.arange(4).npu()
    with torch.npu.stream(side):
        a.index_fill_(0, rows[:2], 0)
    a.index_fill_(0, rows[2:], 0)


def doubt_about_indices_and_a_slice():
    a, rows = fresh(4, 4), torch.arange(2).npu()
    with torch.npu.stream(side):
        a[2:].zero_()
    a.index_select(0, rows)


def counted():
    a, host = fresh(256), torch.ones(256)
    for _ in range(3):
        a.sum().item()
        a[a > 0]
        a.cpu()
        host.npu()
        side.synchronize()
        dist.all_reduce(a)
        a[torch.zeros(2, dtype=torch.long, device="npu")]


def shapes():
    weight = nn.Parameter(fresh(1))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    for length in range(8):
        torch.ones(length + 1, device="npu")
        torch.ones(length % 2 + 1, device="npu")
        optimizer.step()


if __name__ == "__main__":
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(fresh(1))
    for name, case in list(globals().items()):
        if name.startswith(("race", "clean", "doubt", "counted", "shapes")):
            case()
            torch.npu.synchronize()
            gc.collect()
    dist.destroy_process_group()
