"""LitGPT as it comes from PyPI: a package that asks CUDA for its devices, and cannot be edited."""

import json
import os
import sys

import pytest

from tests.support.lanes import needs_torch_npu
from tests.support.process import run

pytestmark = [pytest.mark.release, pytest.mark.timeout(1800), needs_torch_npu]

PACKAGES = ("litgpt==0.5.13", "jsonargparse==4.41.0")
# LitGPT's own data sets are downloads. This one also notes the device of the rank that reads it.
DATA = """
import pathlib, torch
from litgpt.data import DataModule

class Tokens(DataModule):
    def train_dataloader(self):
        pathlib.Path(f"{torch.empty(1, device='cuda').device}.used").touch()
        return torch.utils.data.DataLoader(torch.randint(32, (16, 9)), batch_size=1)

    val_dataloader = train_dataloader
"""
MODEL = {"block_size": 8, "padded_vocab_size": 32, "n_layer": 1, "n_head": 2, "n_embd": 16}
TRAIN = {"global_batch_size": 4, "micro_batch_size": 1, "max_tokens": 64, "lr_warmup_steps": 1}


def test_devices_auto_takes_all_the_npus_under_as_cuda(tmp_path):
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path, *PACKAGES)
    (tmp_path / "tokens.py").write_text(DATA)
    options = ["--devices=auto", "--data=tokens.Tokens", "--logger_name=csv", "--eval.max_iters=1"]
    options += [f"--train.{name}={value}" for name, value in TRAIN.items()]
    run(
        *(sys.executable, "-m", "litgpt", "pretrain", "tiny", *options),
        f"--model_config={json.dumps(MODEL)}",
        config="{runtime: sim, as_cuda: true}",
        cwd=tmp_path,
        timeout=1500,
        PYTHONPATH=os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]]),
    )
    assert sorted(file.stem for file in tmp_path.glob("*.used")) == [f"npu:{i}" for i in range(4)]
    assert (tmp_path / "out/pretrain/final/lit_model.pth").exists()
