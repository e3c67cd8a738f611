"""Fails one ACL or HCCL call of a short `npu_dp` fit that the device loader feeds."""

import contextlib
import faulthandler
import functools
import os
import random
import re
from multiprocessing import forkserver

import pytest
import pytorch_lightning as pl
import torch

from npu_strategy.data import DataLoader
from tests.lightning.support import classifier, loader, make_trainer
from tests.support import simulator
from tests.support.lanes import needs_torch_npu
from tests.support.peers import Peer
from tests.support.ranks import launch

pytestmark = needs_torch_npu

ACL_ERROR, HCCL_ERROR = 507899, 4
# Nothing can catch an error of `aclrtSetDevice` in a destructor of torch_npu's, or where a thread
# of autograd's selects its device. It ends the process with the error's text.
ABORTS = re.compile(r"NPUGuardImpl::uncheckedSetDevice|frame #4: \S+::Engine::thread_main")
AT_ONCE = 4
SAMPLES, BATCH = 24, 6
# What a worker calls until it has written two batches, and some more.
WORKER_CALLS = 24


def fit(server, nth_in_worker=None):
    # A fork server for each case would import torch each time, so borrow the test's.
    own = forkserver._forkserver
    own._forkserver_address, own._forkserver_alive_fd = server, os.pipe()[1]
    own.ensure_running = lambda: None
    arm = nth_in_worker and functools.partial(simulator.fail_call, nth_in_worker, ACL_ERROR)
    dataset = loader(SAMPLES).dataset
    batches = DataLoader(dataset, BATCH, num_workers=1, prefetch_factor=1, worker_init_fn=arm)
    model = classifier(pl)
    make_trainer(pl, strategy="npu_dp", devices=2, limit_val_batches=0).fit(model, batches)
    return model.state_dict()


def count_calls(server):
    torch.npu.init()
    with simulator.counted_calls() as counts:
        weights = fit(server)
    return counts, weights


def fail_one_call(server, cases):
    faulthandler.dump_traceback_later(90, exit=True)
    function, nth = cases[int(os.environ.pop("RANK"))]
    for name in ("LOCAL_RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID"):
        del os.environ[name]
    torch.npu.init()
    code = HCCL_ERROR if function.startswith("Hccl") else ACL_ERROR
    with contextlib.suppress(RuntimeError):
        if function == "in the worker":
            return fit(server, nth)
        with simulator.fault(function, nth=nth, code=code):
            return fit(server)
    return None


def sweep(calls_of_each):
    with Peer():
        server = forkserver._forkserver._forkserver_address
    reference = classifier(pl)
    make_trainer(pl, accelerator="cpu").fit(reference, loader(SAMPLES, BATCH))
    [(counts, weights)] = launch(count_calls, server, hosts=0)
    torch.testing.assert_close(weights, reference.state_dict())
    assert {"HcclBroadcast", "HcclReduce", "aclrtIpcMemGetExportKey"} <= counts.keys()

    choose = random.Random(0).sample
    cases = [
        (function, nth)
        for function, count in (counts | {"in the worker": WORKER_CALLS}).items()
        for nth in sorted(choose(range(1, count + 1), min(count, calls_of_each)))
    ]
    raised, wrong = set(), []
    for start in range(0, len(cases), AT_ONCE):
        some = cases[start : start + AT_ONCE]
        outcomes = launch(fail_one_call, server, some, size=len(some), check=False)
        for case, outcome in zip(some, outcomes, strict=True):
            if case[0] == "aclrtSetDevice" and outcome.error and ABORTS.search(outcome.output):
                raised.add(case[0])
            elif outcome.error:
                wrong.append(f"{case}: {outcome.error}\n{outcome.output[-3000:]}")
            elif outcome.value is None:
                raised.add(case[0])
            elif not all(map(torch.equal, outcome.value.values(), weights.values())):
                wrong.append(f"{case}: other weights\n{outcome.output[-3000:]}")
    assert not wrong, "\n".join(wrong)
    assert {"HcclBroadcast", "HcclReduce", "aclrtMemcpyAsync"} <= raised


def test_a_call_of_each_function_gives_an_exception_or_the_right_weights():
    sweep(calls_of_each=1)


@pytest.mark.release
@pytest.mark.timeout(3600)
def test_each_call_gives_an_exception_or_the_right_weights():
    sweep(calls_of_each=10**6)
