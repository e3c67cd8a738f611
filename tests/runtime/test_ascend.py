"""The production branch: runtime `ascend`, on a directory laid out as a CANN toolkit."""

import os

import pytest

from tests.support.lanes import needs_torch_npu
from tests.support.process import last_json, run_python

pytestmark = needs_torch_npu

TRAIN = """
import json, pathlib, torch
import pytorch_lightning as pl
from npu_strategy import runtime
from npu_strategy.runtime import vendor

assert runtime.is_available() and not runtime.capabilities().host_kernels
vendor.install_simulated_kernels()  # What a chip would bring.

class Line(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
    def training_step(self, batch):
        product = self.weight * batch
        devices.update(str(piece.device) for piece in product.pieces)
        return (product - 3).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.4)

devices, model = set(), Line()
trainer = pl.Trainer(accelerator="npu", strategy="npu_dp", devices=2, max_epochs=1, barebones=True)
trainer.fit(model, torch.utils.data.DataLoader(torch.ones(40), batch_size=4))
maps = pathlib.Path("/proc/self/maps").read_text().split()
loaded = sorted({word for word in maps if word.endswith("libnpusim.so")})
print(json.dumps([runtime.describe(), sorted(devices), round(model.weight.item(), 3), loaded]))
"""


def toolkit(home, *, sourced=True):
    path = os.pathsep.join([f"{home}/lib64", os.environ.get("LD_LIBRARY_PATH", "")])
    variables = {"ASCEND_HOME_PATH": home, "ASCEND_OPP_PATH": home / "opp"}
    return variables | {"LD_LIBRARY_PATH": path} if sourced else variables


@pytest.mark.parametrize(("config", "sourced"), [(None, True), ("{runtime: ascend}", False)])
def test_npu_dp_trains_on_the_installed_toolkit(install_cann, config, sourced):
    home = install_cann()
    assert last_json(run_python(TRAIN, config=config, **toolkit(home, sourced=sourced))) == [
        "Ascend NPU (torch_npu on CANN)",
        ["npu:0", "npu:1"],
        3.0,
        [f"{home}/lib64/libnpusim.so"],
    ]


def test_no_visible_device_names_the_mask(install_cann):
    script = (
        "from npu_strategy import runtime; assert not runtime.is_available(); runtime.require()"
    )
    variables = toolkit(install_cann()) | {"ASCEND_RT_VISIBLE_DEVICES": "1,0"}
    said = run_python(script, config=None, check=False, **variables).stderr.splitlines()
    assert any("VISIBLE_DEVICES='1,0'" in line and "ascending" in line for line in said)
