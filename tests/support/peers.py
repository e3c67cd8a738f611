"""Other processes that run a test's functions on request.

They come from multiprocessing's fork server, which has imported torch but not started the device.
Arguments and results go through multiprocessing's pickler, so NPU tensors among them are shared.
"""

import gc
import multiprocessing
import os
import signal
import time
import traceback
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import npu_strategy

context = multiprocessing.get_context("forkserver")

#: In a peer: what it keeps between calls.
kept = {}

_TIMEOUT = 120


def choose_the_fork_servers_imports():
    context.set_forkserver_preload(
        ["pytest", "npu_strategy._sim.libraries", "npu_strategy.data", __name__]
    )


class Peer:
    """`config` is added to the preset `sim`. With `daemon=False` it may start processes."""

    def __init__(self, *arguments, config=None, daemon=True):
        self._older_files = shared_memory_files()
        self._connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, config, arguments))
        self.process.daemon = daemon
        self.process.start()
        theirs.close()

    def __call__(self, function, *arguments):
        self.begin(function, *arguments)
        return self.result()

    def begin(self, function, *arguments):
        self._connection.send((function, arguments))

    def has_answered(self, within):
        return self._connection.poll(within)

    def result(self):
        assert self.has_answered(_TIMEOUT), "the peer does not answer"
        failure, value = self._connection.recv()
        if failure:
            raise value from RuntimeError(f"in the peer:\n{failure}")
        return value

    def exit(self):
        self._connection.close()
        self.process.join(_TIMEOUT)
        assert self.process.exitcode == 0

    def stop(self):
        """Returns once every thread has stopped, which is some time after the signal."""
        os.kill(self.process.pid, signal.SIGSTOP)
        threads = Path(f"/proc/{self.process.pid}/task")
        eventually(lambda: all("(stopped)" in f.read_text() for f in threads.glob("*/status")))

    def kill(self):
        self.process.kill()
        self.process.join()
        self._connection.close()

    def close(self):
        """Removes and returns the files that it left in /dev/shm."""
        self.kill()
        left = shared_memory_files(self.process.pid) - self._older_files
        for path in left:
            path.unlink()
        self.process.close()
        return left

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


def shared_memory_files(maker="*"):
    """torch names them by process id. Those are reused, so subtract the files that were there.

    The OpenMP library of conda's torch has one in every process, which is none of our business.
    """
    return set(Path("/dev/shm").glob(f"*_{maker}_*")) - set(Path("/dev/shm").glob("__KMP_*"))


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def resources():
    """What this process has of all that sharing could leak."""
    import torch

    gc.collect()
    npu_strategy.ipc.collect()
    for device in range(2):
        torch.npu.synchronize(device)
    torch.npu.empty_cache()
    return {
        "free": [torch.npu.mem_get_info(device)[0] for device in range(2)],
        "ledgers": Path("/proc/self/maps").read_text().count("npu-strategy-ipc"),
        "descriptors": len(list(Path("/proc/self/fd").iterdir())),
    }


def _serve(connection, config, arguments):
    gc.freeze()  # Many tests collect garbage, and need not walk torch's objects each time.
    if config:
        npu_strategy.configure({"runtime": "sim", **config})
    kept["arguments"] = arguments
    del arguments
    while True:
        try:
            request = connection.recv_bytes()
        except EOFError:
            return
        connection.send_bytes(_answer(request))


def _answer(request):
    try:
        function, arguments = ForkingPickler.loads(request)
        return ForkingPickler.dumps((None, function(*arguments)))
    except BaseException as error:
        return ForkingPickler.dumps((traceback.format_exc(), error))
