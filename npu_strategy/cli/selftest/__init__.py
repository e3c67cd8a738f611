"""Check the library on this machine's devices, and print a report to paste into a bug."""

import argparse
import sys

from npu_strategy.cli import options

_SECONDS_PER_CHECK = 600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config(parser)
    options.add_json(parser)


def execute(arguments: argparse.Namespace) -> int:
    import contextlib
    import dataclasses
    import faulthandler
    import json

    options.activate(arguments)
    # torch_npu prints to standard output, which is for the report alone.
    with contextlib.redirect_stdout(sys.stderr):
        from npu_strategy.cli.selftest import runner

        try:
            report = runner.run(_announce)
        finally:
            faulthandler.cancel_dump_traceback_later()
    print(json.dumps(dataclasses.asdict(report), indent=2) if arguments.json else report.markdown())
    return 1 if report.count("failed") else 0


def _announce(check: str) -> None:
    import faulthandler

    print(f"checking: {check}", file=sys.stderr, flush=True)
    # A device that hangs ends the run, with every thread's stack.
    faulthandler.dump_traceback_later(_SECONDS_PER_CHECK, exit=True, file=sys.__stderr__ or 2)
