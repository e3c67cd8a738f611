"""Which tuning keys the installed torch_npu's caching allocator knows."""

import mmap
from collections.abc import Collection

from npu_strategy._backend.installation import Installation
from npu_strategy.errors import ConfigError


def check_tuning(keys: Collection[str]) -> None:
    """Raise for a key on which torch_npu would fail as it starts.

    It has no list of its keys to ask for, and its post releases add keys, so its version does not
    tell. But its parser cannot accept a key whose name is not in its library.
    """
    if not keys or (package := Installation.find().torch_npu) is None:
        return
    with (
        (package.directory / "lib/libtorch_npu.so").open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as library,
    ):
        unknown = [key for key in keys if library.find(f"{key}\0".encode()) < 0]
    if unknown:
        raise ConfigError(
            f"torch-npu {package.version} does not know {', '.join(unknown)}. Remove "
            f"{'that' if len(unknown) == 1 else 'those'} from the allocator's settings, or "
            "install a newer torch-npu."
        )
