import pytest

from npu_strategy.cli import main
from tests.config.support import unconfigured


@pytest.fixture(autouse=True)
def _unconfigured(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE", "COLUMNS"):
        monkeypatch.delenv(name, raising=False)
    with unconfigured():
        yield


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and gives its exit code, output and errors."""

    def cli(*words):
        return main(list(map(str, words))), *capsys.readouterr()

    return cli
