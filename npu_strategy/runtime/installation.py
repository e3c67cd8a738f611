"""Which torch and torch_npu are installed, found without importing either."""

import importlib.metadata
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from npu_strategy.errors import NPUUnavailableError


@dataclass(frozen=True)
class Package:
    version: str
    directory: Path

    @property
    def series(self) -> tuple[int, ...]:
        """Major and minor version."""
        return tuple(int(number) for number in re.findall(r"\d+", self.version)[:2])

    def fingerprint(self) -> str:
        """Differs between builds of one version: torch records its commit and toolkits there."""
        return f"{self.version}\n{self._version_file()}"

    def toolkit(self) -> str | None:
        """The other accelerator that this torch was built for, if any."""
        found = re.search(r"^(cuda|hip|xpu)\b.*= *['\"]", self._version_file(), re.MULTILINE)
        return found[1].upper() if found else None

    def _version_file(self) -> str:
        file = self.directory / "version.py"
        return file.read_text() if file.exists() else ""


@dataclass(frozen=True)
class Installation:
    torch: Package | None
    torch_npu: Package | None

    @staticmethod
    @cache
    def find() -> "Installation":
        return Installation(_package("torch"), _package("torch_npu"))

    def require_torch(self) -> Package:
        if self.torch is None:
            raise NPUUnavailableError("torch is not installed. Run `pip install torch`.")
        return self.torch


def _package(name: str) -> Package | None:
    try:
        distribution = importlib.metadata.distribution(name)
    except importlib.metadata.PackageNotFoundError:
        return None
    return Package(distribution.version, Path(str(distribution.locate_file(name))))
