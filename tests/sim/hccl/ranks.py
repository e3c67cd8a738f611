"""Runs a function as the ranks of a simulated communicator, through the C ABI and without torch."""

import ctypes
import importlib
import json
import multiprocessing
import os
import subprocess
import sys
import threading
import traceback
from pathlib import Path

import numpy as np

import npu_strategy

TYPES = {"int8": 0, "int16": 1, "int32": 2, "float16": 3, "float32": 4, "int64": 5, "uint64": 6}
TYPES |= {"uint8": 7, "uint16": 8, "uint32": 9, "float64": 10, "bfloat16": 11}
SUM, PRODUCT, MAX, MIN = range(4)
ROOT_INFO_BYTES = 4108


class CannError(Exception):
    def __init__(self, code, message):
        super().__init__(message)
        self.code = code


def call(function, *arguments):
    library = ctypes.CDLL(str(Path(npu_strategy.__file__).parent / "_lib/sim/libnpusim.so"))
    words = [ctypes.c_int64(a) if isinstance(a, int) else a for a in arguments]
    if code := getattr(library, function)(*words):
        library.aclGetRecentErrMsg.restype = ctypes.c_char_p
        raise CannError(code, library.aclGetRecentErrMsg().decode())


def create(function, *arguments):
    handle = ctypes.c_void_p()
    call(function, ctypes.byref(handle), *arguments)
    return handle.value


class Rank:
    def __init__(self, index, size, root_info, meet):
        self.index, self.size, self.meet = index, size, meet
        self._root_info = root_info
        call("aclrtSetDevice", index)
        self.stream = create("aclrtCreateStream")
        self.comm = None

    def share_root_info(self):
        self.meet()
        if self.index == 0:
            call("HcclGetRootInfo", self._root_info)
        self.meet()

    def join(self, size=None, index=None):
        comm = ctypes.c_void_p()
        index = self.index if index is None else index
        call("HcclCommInitRootInfo", size or self.size, self._root_info, index, ctypes.byref(comm))
        self.comm = comm.value

    def connect(self):
        self.share_root_info()
        self.join()

    def hccl(self, function, *arguments):
        call("Hccl" + function, *arguments, self.comm, self.stream)

    def synchronize(self):
        call("aclrtSynchronizeStream", self.stream)

    def upload(self, array):
        address = create("aclrtMalloc", array.nbytes, 0)
        call("aclrtMemcpy", address, array.nbytes, array.ctypes.data, array.nbytes, 1)
        return address

    def download(self, address, count, dtype="float32"):
        self.synchronize()
        array = np.empty(count, dtype)
        call("aclrtMemcpy", array.ctypes.data, array.nbytes, address, array.nbytes, 2)
        return array

    def free_memory(self):
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        call("aclrtGetMemInfo", 1, ctypes.byref(free), ctypes.byref(total))
        return free.value


def run(function, size=2, *, layout="processes", **variables):
    """Calls `function(rank)` for every rank, as "processes" or "threads" of a new interpreter."""
    clean = {k: v for k, v in os.environ.items() if not k.startswith(("NPU_", "HCCL_", "ASCEND_"))}
    job = json.dumps([function.__module__, function.__name__, size, layout])
    done = subprocess.run(
        [sys.executable, "-m", __name__, job],
        env=clean | {name: str(value) for name, value in variables.items()},
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def _main(module, name, size, layout):
    function = getattr(importlib.import_module(module), name)
    context = multiprocessing.get_context("fork")
    root_info = context.RawArray("c", ROOT_INFO_BYTES)
    barrier = context.Barrier(size, timeout=60)
    failed = context.RawValue("b")

    def one(index):
        try:
            if layout == "processes":
                call("aclInit", None)
            function(Rank(index, size, root_info, barrier.wait))
        except BaseException:
            traceback.print_exc()
            failed.value = 1
            barrier.abort()

    # A parent that has only counted devices may fork, and its children must not share memory.
    call("aclrtGetDeviceCount", ctypes.byref(ctypes.c_uint32()))
    if layout == "threads":
        call("aclInit", None)
    worker = context.Process if layout == "processes" else threading.Thread
    workers = [worker(target=one, args=(index,)) for index in range(size)]
    for each in workers:
        each.start()
    for each in workers:
        each.join()
    # A test may kill a rank with SIGKILL; any other signal is a crash.
    sys.exit(failed.value or any(getattr(w, "exitcode", 0) not in (0, -9) for w in workers))


if __name__ == "__main__":
    # By its own name, so that this and the test module share one CannError.
    importlib.import_module(__spec__.name)._main(*json.loads(sys.argv[1]))
