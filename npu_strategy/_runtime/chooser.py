"""Chooses the backend. No other code that runs on Ascend imports the simulator."""

from npu_strategy import _env
from npu_strategy._backend import Backend
from npu_strategy._runtime.ascend import Ascend
from npu_strategy.errors import NPUUnavailableError

USE_THE_SIMULATOR = (
    f"To run on simulated devices instead, set {_env.CONFIG}=sim or call "
    'npu_strategy.configure("sim") first. `npu-strategy doctor` shows the whole picture.'
)


def choose(runtime: str) -> Backend:
    """The backend for a configuration's `runtime`, whether or not this machine can run it."""
    if runtime == "ascend":
        return Ascend()
    from npu_strategy import _sim

    return _sim.choose()


def check(backend: Backend) -> None:
    """Raise unless this machine can run the backend."""
    check_enabled()
    if problems := backend.problems():
        lines = [f"No NPU can be used with {backend.title}:"]
        lines += [f"- {problem.cause} {problem.fix}" for problem in problems]
        lines += [USE_THE_SIMULATOR] if isinstance(backend, Ascend) else []
        raise NPUUnavailableError("\n".join(lines))


def check_enabled() -> None:
    if _env.is_on(_env.DISABLE):
        raise NPUUnavailableError(f"{_env.DISABLE} has turned npu_strategy off. Unset it.")
