"""Switches for Ascend's compiler and matrix units, which scripts set in their first lines.

They are remembered and, as under torch_npu on the simulator, change no result.
"""

from types import SimpleNamespace

__all__ = ["config", "conv", "is_jit_compile_false", "matmul", "set_compile_mode", "set_option"]

config = SimpleNamespace()
conv = SimpleNamespace(allow_hf32=True)
matmul = SimpleNamespace(allow_hf32=False)

_options = {"jitCompile": "disable"}


def set_option(option: dict[str, object]) -> None:
    if not isinstance(option, dict):
        raise TypeError(f"Options are given as a dict, not as {type(option).__name__}.")
    _options.update({name: str(value) for name, value in option.items()})


def set_compile_mode(jit_compile: bool = False) -> None:
    set_option({"jitCompile": "enable" if jit_compile else "disable"})


def is_jit_compile_false() -> bool:
    return _options["jitCompile"] == "disable"
