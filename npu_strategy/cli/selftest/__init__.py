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

    from npu_strategy.cli.selftest import launchers

    options.activate(arguments)
    launchers.start_ranks_on_a_platform(as_json=arguments.json)
    output = sys.stdout
    with contextlib.ExitStack() as stack:
        # torch_npu prints to standard output, which is for the report alone.
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        stack.callback(faulthandler.cancel_dump_traceback_later)
        from npu_strategy.cli.selftest import ranks, runner

        place = launchers.find_place()
        report = (
            stack.enter_context(ranks.run(place, _announce)) if place else runner.run(_announce)
        )
        if place is None or place.rank == 0:
            as_json = json.dumps(dataclasses.asdict(report), indent=2)
            print(as_json if arguments.json else report.markdown(), file=output, flush=True)
    return 1 if report.count("failed") else 0


def _announce(check: str) -> None:
    import faulthandler

    print(f"checking: {check}", file=sys.stderr, flush=True)
    # A device that hangs ends the run, with every thread's stack.
    faulthandler.dump_traceback_later(_SECONDS_PER_CHECK, exit=True, file=sys.__stderr__ or 2)
