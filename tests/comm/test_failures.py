"""Each case has a process of its own, since a failure after the launch is for good."""

import functools
import itertools
import os
import warnings

import pytest
import torch

from npu_strategy import _C, comm, memory
from tests.comm.support import ALL, assert_holds
from tests.support import simulator
from tests.support.lanes import needs_built_in_device
from tests.support.ranks import launch

INTERNAL_ERROR = 507000
AT_ONCE = 8
PAIR = [0, 1]


def attempt(call):
    try:
        call()
    except RuntimeError as error:
        return str(error)
    return None


def fail_one_call(first, transport):
    """Fail one call of the process's first broadcast, and then try another broadcast."""
    values = [torch.arange(5.0), torch.ones(3)]
    tensors = [tensor.to("npu:0") for tensor in values]
    # torch_npu's queue threads make calls as they start, which would upset the numbering.
    pinned = values[0].pin_memory()
    for device in PAIR:
        pinned.to(f"npu:{device}", non_blocking=True)
        torch.npu.synchronize(device)
    rows = []

    def broadcast():
        with comm.transport(transport):
            rows[:] = comm.broadcast_coalesced(tensors, PAIR)

    with simulator.fault("*", nth=first + int(os.environ["RANK"]), code=INTERNAL_ERROR) as hits:
        outcome = {"first": attempt(broadcast), "hit": hits() > 0}
    with simulator.counted_calls() as counts:
        outcome["second"] = attempt(broadcast)
    outcome["relaunched"] = "HcclBroadcast" in counts
    outcome["copies"] = counts.get("aclrtMemcpyAsync")
    if outcome["second"] is None:
        for row, device in zip(rows, PAIR, strict=True):
            assert_holds(row[0], values[0], device)
            assert_holds(row[1], values[1], device)
    else:
        for device in PAIR:
            attempt(functools.partial(torch.npu.synchronize, device))  # It must not hang.
    return outcome | {
        "census": simulator.census(),
        "free": [torch.npu.mem_get_info(device)[0] for device in PAIR],
        "device": torch.npu.current_device(),
    }


def test_each_call_of_a_broadcast_can_fail(transport):
    outcomes = []
    for first in itertools.count(1, AT_ONCE):
        outcomes += launch(fail_one_call, first, transport, size=AT_ONCE)
        if not outcomes[-1]["hit"]:
            break
    clean = outcomes[-1]
    assert (clean["first"], clean["second"]) == (None, None)

    errors = [outcome["first"] for outcome in outcomes if outcome["first"]]
    poisoned = [error for error in errors if "restart the process" in error]
    for outcome in outcomes:
        # Unless it was torch_npu's own switch of device that failed.
        assert outcome["device"] == 0 or "SetDevice(" in outcome["first"]
        if outcome["first"] in poisoned:
            assert (outcome["second"], outcome["relaunched"]) == (outcome["first"], False)
            assert all(outcome["census"][kind] <= n for kind, n in clean["census"].items())
            assert all(map(int.__ge__, outcome["free"], clean["free"]))
        else:
            assert outcome["second"] is None, outcome
            assert outcome["free"] == clean["free"]
            # Devices whose peer access has failed keep a buffer on the host.
            assert outcome["census"] == clean["census"] or outcome["copies"] != clean["copies"]
    if transport == "hccl":
        assert any("HcclBroadcast" in error for error in poisoned)
        assert not any("HcclBroadcast" in error for error in set(errors) - set(poisoned))
        assert any("Cannot create an HCCL communicator" in error for error in errors)
    else:
        assert any("aclrtMemcpyAsync" in error for error in errors)
        assert not poisoned


def fail_a_later_sum():
    tensors = [torch.ones(4, device=f"npu:{device}") for device in (0, 1)]
    spared = torch.ones(4, device="npu:2")
    comm.reduce_add(tensors, 0)
    with simulator.fault("HcclReduce", code=4), pytest.raises(RuntimeError, match="HcclReduce"):
        comm.reduce_add(tensors, 0)
    with comm.transport("copy"), pytest.raises(RuntimeError, match="restart the process"):
        comm.gather(tensors)
    assert_holds(comm.broadcast(spared, [2, 3])[1], torch.ones(4), 3)


def test_a_failure_poisons_only_the_devices_that_took_part():
    launch(fail_a_later_sum, hosts=0)


def copy_without_peer_access(function, code):
    values = torch.arange(5e6)
    tensor = values.to("npu:0")
    with comm.transport("copy"), simulator.fault(function, count=0, code=code):
        copy = comm.Plan([tensor], [0, 3]).broadcast([tensor])[1][0]
    assert_holds(copy, values, 3)


@pytest.mark.parametrize(
    ("function", "code"),
    [("aclrtDeviceCanAccessPeer", 207000), ("aclrtDeviceEnablePeerAccess", INTERNAL_ERROR)],
)
def test_devices_without_peer_access_copy_through_the_host(function, code):
    launch(copy_without_peer_access, function, code, hosts=0)


def communicate_while_hccl_cannot_start(first):
    ones = torch.ones(4)
    tensors = [ones.to(f"npu:{device}") for device in PAIR]
    calls = {
        "broadcast": lambda: assert_holds(comm.broadcast(tensors[0], PAIR)[1], ones, 1),
        "scatter": lambda: assert_holds(comm.scatter(tensors[0], PAIR)[1], ones[2:], 1),
        "sum": lambda: assert_holds(comm.reduce_add(tensors, 0), 2 * ones, 0),
        "plan": lambda: assert_holds(
            comm.Plan(tensors[:1], PAIR).reduce_add([[tensor] for tensor in tensors])[0],
            2 * ones,
            0,
        ),
    }
    with simulator.fault("HcclCommInitAll", count=0, code=19) as attempts:
        with pytest.warns(UserWarning, match="HCCL_NPU_SOCKET_PORT_RANGE") as caught:
            calls[first]()
        for call in calls.values():
            call()
        assert (attempts(), len(caught)) == (1, 1)
        with comm.transport("hccl"), pytest.raises(RuntimeError, match="Cannot create an HCCL"):
            calls[first]()


@pytest.mark.parametrize("first", ["broadcast", "scatter", "sum", "plan"])
def test_auto_uses_copies_if_hccl_cannot_start(first):
    launch(communicate_while_hccl_cannot_start, first, hosts=0)


def use_the_first_generation():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_holds(comm.broadcast(torch.ones(2).npu(), [0, 1, 2])[2], torch.ones(2), 2)
    assert ["HCCL joins 8 devices" in str(warning.message) for warning in caught] == [True]
    tensors = [torch.ones(2, dtype=torch.int16).to(f"npu:{device}") for device in (0, 1)]
    assert_holds(comm.reduce_add(tensors), torch.full((2,), 2, dtype=torch.int16), 0)
    comm.broadcast(tensors[0], [0, 1])
    assert _C.communicator_devices() == [[0, 1]]


@needs_built_in_device
def test_hccl_is_used_only_as_the_chip_allows():
    launch(use_the_first_generation, hosts=0, config={"sim": {"chip": "Ascend910A"}})


def touch_other_devices_and_run_backward():
    comm.broadcast(torch.empty(0), [1])
    comm.scatter(torch.empty(0), [2])
    memory.Pool(3)
    weight = torch.ones(1, device="npu:0", requires_grad=True)
    weight.sum().backward()
    assert_holds(weight.grad, torch.ones(1), 0)


def test_no_device_is_left_half_open_for_autograd_to_abort_on():
    launch(touch_other_devices_and_run_backward, hosts=0)


def broadcast_as_configured():
    assert_holds(comm.broadcast(torch.ones(2).npu(), ALL)[3], torch.ones(2), 3)
    return _C.communicator_devices()


def test_the_config_can_force_copies():
    assert launch(broadcast_as_configured, hosts=0, config={"comm": "copy"}) == [[]]
