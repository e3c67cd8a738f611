"""The vendor lane: the unmodified torch_npu, with the simulator's operators under it."""

from npu_strategy import _build
from npu_strategy._sim import decompositions, libraries, operators


def install_simulated_kernels() -> None:
    libraries.register(_build.load(libraries.vendor_kernels()))
    decompositions.register()
    operators.register_under_torch_npu()
