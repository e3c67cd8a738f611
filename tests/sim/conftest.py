import ctypes
import os
import shutil

import pytest

from npu_strategy._sim import libraries


class Acl:
    """A private copy of the simulator, so that a test may break it or leave it uninitialised."""

    def __init__(self, path):
        self.library = ctypes.CDLL(str(path))
        self.library.npusimLastError.restype = ctypes.c_char_p

    def __getattr__(self, name):
        """The function, taking integers at full width and returning its status."""
        function = getattr(self.library, name)
        return lambda *arguments: function(
            *(ctypes.c_int64(value) if isinstance(value, int) else value for value in arguments)
        )

    def get(self, name, *arguments, kind=ctypes.c_uint64, at=0):
        """Call a function that must succeed, and return its output parameter."""
        output = kind()
        status = getattr(self, name)(*arguments[:at], ctypes.byref(output), *arguments[at:])
        assert status == 0, self.error()
        return output.value

    def error(self):
        return self.library.npusimLastError().decode()

    def malloc(self, size):
        return self.get("aclrtMalloc", size, 0)

    def pinned(self, content):
        address = self.get("aclrtMallocHost", len(content))
        ctypes.memmove(address, content, len(content))
        return address

    def stream(self):
        return self.get("aclrtCreateStream")

    def read(self, address, size):
        buffer = ctypes.create_string_buffer(size)
        assert self.aclrtMemcpy(buffer, size, address, size, 2) == 0, self.error()
        return buffer.raw

    def hold(self, stream):
        """Block the stream until the returned function is called."""
        gate, opener = self.get("aclrtCreateEventWithFlag", 0x1), self.stream()
        assert self.aclrtStreamWaitEvent(stream, gate) == 0
        return lambda: self.aclrtRecordEvent(gate, opener)


@pytest.fixture
def cold(tmp_path, monkeypatch):
    """A runtime on which nothing has been called. It reads the environment at the first call."""
    for name in [name for name in os.environ if name.startswith(("NPU_SIM_", "ASCEND_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("NPU_SIM_MEMORY", str(64 << 20))
    return Acl(shutil.copy(libraries.SIMULATOR, tmp_path / "private.so"))


@pytest.fixture
def acl(cold):
    """An initialised runtime, with this thread on device 0."""
    assert (cold.aclInit(None), cold.aclrtSetDevice(0)) == (0, 0)
    return cold
