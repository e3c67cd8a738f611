"""Compile now what would otherwise be compiled on first use."""

import argparse

from npu_strategy.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config(parser)


def execute(arguments: argparse.Namespace) -> int:
    from npu_strategy import runtime
    from npu_strategy._build import build, is_built

    options.activate(arguments)
    for part in runtime.parts():
        outcome = "Already built" if is_built(part) else "Built"
        print(f"{outcome}: {part.title}, in {build(part)}")
    return 0
