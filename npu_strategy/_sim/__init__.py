"""The simulator's two backends. Nothing in this package runs on Ascend."""

from npu_strategy._sim.backends import BuiltIn, Vendor, choose
