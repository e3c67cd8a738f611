"""The first-use builds that link torch."""

import ctypes
from pathlib import Path

from npu_strategy._build import Part, build
from npu_strategy.errors import NPUUnavailableError
from npu_strategy.runtime import libraries
from npu_strategy.runtime.installation import Installation

_KERNEL_SOURCES = ("sim/torch/kernel/all.cpp", "sim/torch/kernel/host_memory.cpp")


def torch_part(
    name: str,
    title: str,
    sources: tuple[str, ...],
    *,
    links: tuple[Path, ...] = (),
    with_torch_npu: bool = False,
) -> Part:
    """Describe a library for the installed torch, without importing it."""
    installed = Installation.find()
    torch = installed.require_torch()
    includes = [torch.directory / "include", torch.directory / "include/torch/csrc/api/include"]
    linked = [torch.directory / "lib" / name for name in ("libc10.so", "libtorch_cpu.so")]
    abi = [torch.fingerprint()]
    if with_torch_npu and (torch_npu := installed.torch_npu):
        headers = torch_npu.directory / "include"
        includes += [headers, headers / "third_party/acl/inc"]
        linked.append(torch_npu.directory / "lib/libtorch_npu.so")
        abi.append(torch_npu.fingerprint())
    return Part(
        name,
        f"{title} for torch {torch.version}",
        sources,
        flags=("-DNDEBUG",),
        include_dirs=tuple(includes),
        libraries=(*linked, *links),
        abi=tuple(abi),
    )


def builtin_device() -> Part:
    sources = ("sim/torch/builtin/autocast.cpp", "sim/torch/builtin/all.cpp", *_KERNEL_SOURCES)
    links = (libraries.CORE, libraries.SIMULATOR)
    return torch_part("device", "the simulated npu device", sources, links=links)


def process_group() -> Part:
    sources = ("sim/torch/process_group/all.cpp",)
    return torch_part("process-group", "the hccl process group", sources, links=(libraries.CORE,))


def vendor_kernels() -> Part:
    return torch_part(
        "vendor-kernels",
        "the simulator's operators under torch_npu",
        ("sim/torch/vendor/lane.cpp", *_KERNEL_SOURCES),
        links=(libraries.SIMULATOR,),
        with_torch_npu=True,
    )


def allocator_shim() -> Part:
    return torch_part(
        "allocator-shim",
        "the allocators under torch_npu",
        ("torch_npu/shim.cpp",),
        links=(libraries.CORE,),
        with_torch_npu=True,
    )


def every_part() -> list[Part]:
    """Those of both lanes, for the linter."""
    return [builtin_device(), process_group(), vendor_kernels(), allocator_shim()]


def load(part: Part) -> ctypes.CDLL:
    return ctypes.CDLL(str(build(part)))


def register(library: ctypes.CDLL) -> None:
    """Have one of the two libraries above register its kernels with torch."""
    library.npu_strategy_register.restype = ctypes.c_char_p
    if failure := library.npu_strategy_register():
        raise NPUUnavailableError(f"torch refused the simulated device: {failure.decode()}")
