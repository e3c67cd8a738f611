import platform
import shutil

import pytest

from npu_strategy._sim import libraries


@pytest.fixture
def install_cann(tmp_path):
    """Lays the simulator's libraries out as the CANN toolkit is, and returns its home."""

    def install(version="8.5.0", home="Ascend/cann"):
        home = tmp_path / home
        shutil.copytree(libraries.SIMULATOR_DIRECTORY, home / "lib64")
        records = home / f"{platform.machine()}-linux"
        for directory in (records, home / "runtime", home / "compiler", home / "opp"):
            directory.mkdir()
        (records / "ascend_toolkit_install.info").write_text(
            f"package_name=Ascend-cann-toolkit\nversion={version}\ninnerversion=V100\n"
        )
        (home / "set_env.sh").touch()
        return home

    return install
