"""Runs jobs in an installation whose files have been changed, without changing any file.

    python -m tests.patches.damage JOB CASES

Each case maps the end of a path to a replacement in that file, or to null if the file is missing.
The job runs once for each, in a child that is forked after torch has been imported.
"""

import importlib
import json
import os
import sys
from importlib.machinery import SourceFileLoader


def damage(edits):
    stock = SourceFileLoader.get_code

    def get_code(loader, name):
        for ending, edit in edits.items():
            if loader.path.endswith(ending):
                if edit is None:
                    raise ModuleNotFoundError(f"No module named {name!r}", name=name)
                source = loader.get_source(name)
                assert edit[0] in source
                return compile(source.replace(*edit), loader.path, "exec")
        return stock(loader, name)

    SourceFileLoader.get_code = get_code


def outcome(action):
    try:
        return action()
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def lightning_job(package="pytorch_lightning"):
    """Where fits on the CPU ran, before and after asking for NPUs, and what asking gave."""
    from tests.lightning.support import QUIET, classifier, loader

    pl = importlib.import_module(package)

    def fit(**options):
        devices = set()
        model = classifier(pl, seen=lambda logits: devices.add(logits.device.type))
        pl.Trainer(**QUIET, **options).fit(model, loader())
        return f"ran on {devices.pop()}"

    before = [outcome(fit), outcome(lambda: fit(accelerator="cpu"))]
    asked = [outcome(lambda: fit(accelerator="npu")), outcome(lambda: fit(strategy="npu_ddp"))]
    return {"cpu": [*before, outcome(fit)], "npu": asked}


def unified_job():
    return lightning_job("lightning.pytorch")


def accelerate_job():
    """The device of a job that has not asked for us, and then of one that has."""
    import accelerate

    import npu_strategy

    def device():
        accelerate.PartialState._reset_state()
        return accelerate.PartialState().device.type

    return [outcome(device), outcome(lambda: npu_strategy.configure("sim") and device())]


def main(job, cases):
    import torch._dynamo  # noqa: F401 (Optimizers import it, which takes seconds.)

    results = []
    for edits in json.loads(cases):
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            damage(edits)
            os.write(writer, json.dumps(outcome(globals()[job])).encode())
            os._exit(0)
        os.close(writer)
        with os.fdopen(reader) as pipe:
            results.append(json.load(pipe))
        os.waitpid(child, 0)
    print(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
