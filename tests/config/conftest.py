from pathlib import Path

import pytest

from tests.config.support import unconfigured


@pytest.fixture(autouse=True)
def _unconfigured(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with unconfigured():
        yield


@pytest.fixture
def write():
    def write(content, name="job.yaml"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return name

    return write
