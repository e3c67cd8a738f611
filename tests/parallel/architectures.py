"""Runs a step of an architecture on four devices, and says whether it is exact and shared evenly.

To look at some of them, or at all with none named, and to resume from the file if it exists:

    NPU_STRATEGY_CONFIG=sim python -m tests.parallel.architectures results.jsonl [name | task ...]
"""

import contextlib
import copy
import dataclasses
import gc
import json
import logging
import math
import sys
import traceback
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import npu_strategy
from npu_strategy import DataParallel, comm
from npu_strategy.parallel.step import name_of
from tests.parallel.support import DEVICES, FIRST, Flops
from tests.support import architectures

MOST_FLOPS = 0.3
"""Of a step's products, convolutions and attention, the share that one device of four may do."""
MOST_GATHERED = 0.05
"""The bytes that the forward pass may gather, for each that its operators write."""
TOLERANCE = 2e-3
_ENGINE = tuple(f"{Path(module.__file__).parent}/" for module in (torch, npu_strategy))


@dataclasses.dataclass
class Outcome:
    name: str
    verdict: str
    """One of "even", "uneven", "wrong", and "unbuilt" if it does not run on one device either."""
    cause: str = ""
    is_compared: bool = False
    busiest: float = 0.0
    gathered: float = 0.0

    def __str__(self):
        figures = f"{self.busiest:.2f} {self.gathered:.3f}" if self.busiest else ""
        return f"{self.verdict:8}{self.name:32}{figures} {self.cause}"


class WithLoss(nn.Module):
    """Returns a model's own loss, or one that is made of all its outputs."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, batch):
        output = self.model(**batch)
        if getattr(output, "loss", None) is not None:
            return output.loss.mean()
        tensors = [t for t in tree_leaves(output) if torch.is_tensor(t) and t.requires_grad]
        return sum((t - 0.1).square().mean() for t in tensors)


def _copy_to(device, batch):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, copy=True), batch)


def step(model, batch, device, **options):
    """Return a step's loss, gradients and running statistics. `options` are `DataParallel`'s."""
    net = WithLoss(copy.deepcopy(model)).train().to(device)
    torch.manual_seed(1)
    np.random.seed(1)  # Speech models draw their masks with NumPy.
    loss = (DataParallel(net, **options) if options else net)(_copy_to(device, batch))
    assert loss.device == torch.device(device)
    loss.backward()
    found = {name: p.grad for name, p in net.named_parameters() if p.grad is not None}
    found |= {name: buffer for name, buffer in net.named_buffers() if "running" in name}
    return {name: t.detach().cpu().float() for name, t in (found | {"loss": loss}).items()}


def error(found, expected):
    """Return the worst error, relative to its tensor's size plus a thousandth of the largest's."""
    if found.keys() != expected.keys():
        return math.inf
    sizes = {name: tensor.abs().max() for name, tensor in expected.items() if tensor.numel()}
    floor = 1e-3 * max((size for name, size in sizes.items() if name != "loss"), default=0) + 1e-12
    errors = [(found[n] - expected[n]).abs().max() / (size + floor) for n, size in sizes.items()]
    return torch.stack(errors).nan_to_num(math.inf).max().item()


class Work(Flops):
    """Also counts the bytes that operators write on the devices."""

    written = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if types:  # The operators on a wrapper's pieces are counted instead.
            return func(*args, **(kwargs or {}))
        output = super().__torch_dispatch__(func, types, args, kwargs)
        if type(output) is torch.Tensor and output.device.type == "npu" and not func.is_view:
            self.written += output.nbytes
        return output


def _cause_of_a_gather():
    """Name the function and the model's line. Return None for a reduction's partial results."""
    name = None
    for frame, line in traceback.walk_stack(sys._getframe(2)):
        code, variables = frame.f_code, frame.f_locals
        if not code.co_filename.startswith(_ENGINE):
            return name and f"{name} at {Path(code.co_filename).name}:{line}"
        if code.co_name in ("partials", "batch_norm") and "/rules/" in code.co_filename:
            return None
        if name is None and code.co_name == "__torch_function__":
            name = name_of(variables["func"])
        elif name is None and code.co_name == "_apply" and "cls" in variables:
            name = f"{variables['cls'].__name__}.apply"
    return None


@contextlib.contextmanager
def _counting_gathers():
    """Count the bytes of each gather by its cause, also those that are only to be cut anew."""
    counts, stock = Counter(), comm.gather

    def gather(pieces, *args, **kwargs):
        if cause := _cause_of_a_gather():
            counts[cause] += sum(piece.nbytes for piece in pieces)
        return stock(pieces, *args, **kwargs)

    with mock.patch.object(comm, "gather", gather):
        yield counts


def measure(model, batch):
    """Return the busiest device's share of a step, and the share that each cause gathers."""
    torch.manual_seed(1)
    parallel, batch = DataParallel(WithLoss(model).train(), DEVICES), _copy_to(FIRST, batch)
    with Work() as work:
        with _counting_gathers() as gathers:
            loss = parallel(batch)
        written = work.written
        loss.backward()
    return max(work.shares()), {cause: size / written for cause, size in gathers.most_common()}


def reference(name, model):
    """Return the first batch that the model takes, the device that ran it, and the result."""
    failures = []
    for batch in architectures.batches(name, model):
        for device in ("cpu", FIRST):
            try:
                expected = step(model, batch, device)
            except Exception as failure:
                failures.append(failure)
                if "'npu::" in str(failure):  # diffusers calls these whenever torch_npu imports.
                    continue
                break
            if not all(tensor.isfinite().all() for tensor in expected.values()):
                raise ArithmeticError("its gradients are not finite")
            return batch, device, expected
    raise failures[0]


def _is_ill_conditioned(model, batch, device, expected, observed):
    """Say whether rounding the weights differently gives a tenth of the observed error."""
    nudged = copy.deepcopy(model)
    with torch.no_grad():
        for weight in nudged.parameters():
            weight *= 1 + 2e-7 * torch.randn_like(weight)
    return error(step(nudged, batch, device), expected) > observed / 10


def _brief(failure):
    frame = traceback.extract_tb(failure.__traceback__)[-1]
    words = " ".join(str(failure).split())[:200]
    return f"{type(failure).__name__} at {Path(frame.filename).name}:{frame.lineno}: {words}"


def examine(name):
    """Compare a step without dropout with one device's, and measure a step with dropout."""
    try:
        model = architectures.build(name)
        batch, device, expected = reference(name, model)
    except Exception as failure:
        return Outcome(name, "unbuilt", _brief(failure))
    try:
        found = step(model, batch, FIRST, device_ids=DEVICES)
        busiest, gathers = measure(architectures.build(name, has_dropout=True), batch)
    except Exception as failure:
        try:
            step(architectures.build(name, has_dropout=True), batch, FIRST)
        except Exception as on_one:
            return Outcome(name, "unbuilt", f"on one NPU, {_brief(on_one)}")
        return Outcome(name, "wrong", _brief(failure))
    if error(found, expected) > TOLERANCE:
        # A model that still draws random numbers gets other ones on the CPU.
        device, expected = FIRST, step(model, batch, FIRST)
    is_exact = (observed := error(found, expected)) <= TOLERANCE
    if not (is_exact or _is_ill_conditioned(model, batch, device, expected, observed)):
        return Outcome(name, "wrong", f"off by {observed:.1e}", is_compared=True)
    gathered = sum(gathers.values())
    is_even = busiest <= MOST_FLOPS and gathered <= MOST_GATHERED
    causes = "" if is_even else ", ".join(f"{c} {n:.3f}" for c, n in [*gathers.items()][:5])
    return Outcome(name, "even" if is_even else "uneven", causes, is_exact, busiest, gathered)


def tally(outcomes):
    verdicts = Counter(outcome.verdict for outcome in outcomes)
    built = len(outcomes) - verdicts["unbuilt"]
    compared = sum(outcome.is_compared for outcome in outcomes)
    return (
        f"{len(outcomes)} tried, {built} built, {compared} compared, {verdicts['even']} even"
        f" ({verdicts['even'] / max(built, 1):.1%}), {verdicts['wrong']} wrong"
    )


def sweep(names, file):
    """Examine those architectures that `file` does not have yet, and return all their outcomes."""
    lines = file.read_text().splitlines() if file.exists() else []
    known = {fields["name"]: Outcome(**fields) for fields in map(json.loads, lines)}
    for name in names:
        if name not in known:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                known[name] = outcome = examine(name)
            print(outcome, flush=True)
            with file.open("a") as opened:
                print(json.dumps(dataclasses.asdict(outcome)), file=opened)
            # Each model imports modules that stay, which the collector need not look at again.
            gc.collect()
            gc.freeze()
    return [known[name] for name in names]


if __name__ == "__main__":
    transformers.logging.set_verbosity(logging.CRITICAL)
    logging.getLogger("npu_strategy.parallel").setLevel(logging.ERROR)
    wanted = set(sys.argv[2:])
    chosen = [
        name
        for name in architectures.names()
        if not wanted or wanted & {name, architectures.task_of(name)}
    ]
    print(tally(sweep(chosen, Path(sys.argv[1]))))
