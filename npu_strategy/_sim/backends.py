"""The simulated runtime, under the real torch_npu if that is installed, else under our device."""

import importlib.util
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path

from npu_strategy import _build, _config
from npu_strategy._backend import Backend, Installation, Problem, series
from npu_strategy._backend.parts import allocator_shim
from npu_strategy._sim import cann_check, libraries, preflight, recorder, shapes

# The built-in device compiles against torch's private C++ interfaces.
_OLDEST = "2.13"


def choose() -> "_Simulated":
    """Return the simulated backend that suits this installation."""
    if recorder.is_asked_for():
        return Recorded()
    if shapes.is_asked_for():
        return VendorShapes() if Installation.find().torch_npu else BuiltInShapes()
    return Vendor() if Installation.find().torch_npu else BuiltIn()


class _Simulated(Backend):
    """What all the backends over the simulator's stand-ins for CANN share."""

    runtime = "sim"

    def parts(self, *, distributed: bool = False) -> list[_build.Part]:
        """Return what is compiled on first use, with the process group if `distributed`."""
        raise NotImplementedError

    def problems(self) -> list[Problem]:
        return Installation.find().problems()

    def prepare(self) -> None:
        # A failure in the middle of `import torch` could not be retried, so build before it.
        for part in self.parts():
            _build.build(part)
        libraries.load_simulator()
        cann_check.skip()

    def libraries(self) -> tuple[Path, Path]:
        directory = libraries.SIMULATOR_DIRECTORY
        return directory / "libacl_rt.so", directory / "libhccl.so"

    def patch_libraries(self) -> None:
        from npu_strategy._sim import toolkit

        toolkit.install()

    def describe(self) -> str:
        return f"simulated {_config.current().sim.chip} ({self.title})"

    def has_read_settings(self) -> bool:
        return bool(libraries.load_simulator().npusimSettingsRead())


class Vendor(_Simulated):
    """The vendor lane: the real torch_npu, whose operators are computed by the CPU's kernels."""

    title = "torch_npu on the simulator"

    def parts(self, *, distributed: bool = False) -> list[_build.Part]:
        return [libraries.vendor_kernels(), *_allocator_parts(), *preflight.parts()]

    def attach(self, on_start: Callable[[], None], *, late: bool) -> None:
        from npu_strategy._sim import vendor

        with preflight.around_registration(libraries.vendor_kernels(), vendor=True):
            vendor.install_simulated_kernels()
        super().attach(on_start, late=late)


class Recorded(_Simulated):
    """For tests and benchmarks. It shows what Ascend would launch, and computes nothing."""

    title = "torch_npu's own kernels, recorded and not computed"

    def parts(self, *, distributed: bool = False) -> list[_build.Part]:
        return [libraries.recorder(), *_allocator_parts()]

    def problems(self) -> list[Problem]:
        unset = f"unset {recorder.VARIABLE}."
        if not Installation.find().torch_npu:
            return [Problem("Recorded kernels need torch-npu.", f"Install it, or {unset}")]
        if preflight.parts():
            return [Problem("Preflight's checks need computed kernels.", f"To run them, {unset}")]
        return super().problems()

    def attach(self, on_start: Callable[[], None], *, late: bool) -> None:
        recorder.start()
        super().attach(on_start, late=late)


def _allocator_parts() -> list[_build.Part]:
    return [] if _config.current().allocator.kind == "caching" else [allocator_shim()]


class BuiltIn(_Simulated):
    """The built-in lane: our own ``npu`` device, for when torch_npu is not installed."""

    title = "the built-in device on the simulator"

    def parts(self, *, distributed: bool = False) -> list[_build.Part]:
        group = [libraries.process_group()] if distributed else []
        return [libraries.builtin_device(), *group, *preflight.parts()]

    def problems(self) -> list[Problem]:
        torch = Installation.find().torch
        if torch is None or torch.series >= series(_OLDEST):
            return super().problems()
        cause = f"The built-in device needs torch {_OLDEST} or newer, and this is {torch.version}."
        fix = "Upgrade torch, or install the matching torch-npu, which runs on the simulator too."
        return [Problem(cause, fix)]

    def attach(self, on_start: Callable[[], None], *, late: bool) -> None:
        from npu_strategy._sim import builtin

        with preflight.around_registration(libraries.builtin_device(), vendor=False):
            builtin.register(on_start, after_other_work=late)

    def patch_libraries(self) -> None:
        from npu_strategy._sim.builtin import patches

        patches.install()
        super().patch_libraries()

    def finish(self) -> None:
        from npu_strategy._sim.builtin import distributed

        distributed.finish_queued_work()

    def stand_in(self) -> ModuleSpec | None:
        source = Path(__file__).parent / "builtin" / "torch_npu_stand_in.py"
        return importlib.util.spec_from_file_location("torch_npu", source)


class VendorShapes(_Simulated):
    """`--shapes-only` under torch_npu, whose own kernels allocate as recorded kernels do."""

    title = "torch_npu's own kernels, with shapes only"

    def parts(self, *, distributed: bool = False) -> list[_build.Part]:
        kernels = [libraries.dry_run(), libraries.shapes_only(vendor=True)]
        return [*kernels, *_allocator_parts(), *preflight.parts()]

    def prepare(self) -> None:
        super().prepare()
        shapes.prepare()

    def attach(self, on_start: Callable[[], None], *, late: bool) -> None:
        with preflight.around_registration(libraries.shapes_only(vendor=True), vendor=True):
            recorder.start_for_shapes()
            shapes.install(vendor=True)
        super().attach(on_start, late=late)


class BuiltInShapes(BuiltIn):
    """`--shapes-only` on the built-in device, where torch's shape functions allocate."""

    title = "the built-in device, with shapes only"

    def parts(self, *, distributed: bool = False) -> list[_build.Part]:
        return [*super().parts(distributed=distributed), libraries.shapes_only(vendor=False)]

    def prepare(self) -> None:
        super().prepare()
        shapes.prepare()

    def attach(self, on_start: Callable[[], None], *, late: bool) -> None:
        from npu_strategy._sim import builtin

        with preflight.around_registration(libraries.shapes_only(vendor=False), vendor=False):
            builtin.register(on_start, after_other_work=late)
            shapes.install(vendor=False)
