"""How a first-use build links torch, and the one such build that runs on Ascend."""

import sys
from pathlib import Path

from npu_strategy._backend.installation import Installation
from npu_strategy._build import LIBRARIES, Part

CORE = LIBRARIES / "libnpucore.so"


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
    torch = installed.torch
    assert torch is not None  # A backend's problems include a missing torch.
    roots = [torch.directory / "include"]
    if not (roots[0] / "ATen").exists():  # conda keeps torch's headers with all the others.
        roots.append(Path(sys.base_prefix, "include"))
    includes = [*roots, roots[-1] / "torch/csrc/api/include"]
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


def allocator_shim() -> Part:
    return torch_part(
        "allocator-shim",
        "the allocators under torch_npu",
        ("torch_npu/shim.cpp",),
        links=(CORE,),
        with_torch_npu=True,
    )
