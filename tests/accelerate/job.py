"""A script for launchers: trains, checks the result, and leaves a report of where it ran."""

import json
import os
import sys
from pathlib import Path

import torch
from accelerate import Accelerator

from tests.support import placement, regression

accelerator = Accelerator()
model = regression.network()
optimizer = regression.optimizer_for(model.parameters())
loader = regression.loader(accelerator.num_processes)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for _ in range(regression.EPOCHS):
    for batch in loader:
        optimizer.zero_grad()
        loss = regression.loss_of(model, batch)
        accelerator.backward(loss)
        optimizer.step()
regression.assert_matches_one_cpu(regression.whole(model.state_dict()))

report = {
    "type": accelerator.distributed_type.value,
    "backend": torch.distributed.get_backend() if accelerator.use_distributed else None,
    "size": accelerator.num_processes,
    "device": str(loss.device),
    "mask": os.environ.get("ASCEND_RT_VISIBLE_DEVICES"),
    "place": placement.observe(loss.device),
    "arguments": sys.argv[2:],
}
Path(sys.argv[1], f"{accelerator.process_index}.json").write_text(json.dumps(report))
accelerator.end_training()
