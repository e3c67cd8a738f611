"""Measures one topic, and appends its figures to a file as lines of JSON."""

import dataclasses
import importlib
import json
import sys
from pathlib import Path

from benchmarks.harness import Unavailable


def main(topic: str, destination: str) -> None:
    with Path(destination).open("a") as file:
        try:
            for figure in importlib.import_module(f"benchmarks.{topic}").measure():
                print(json.dumps(dataclasses.asdict(figure)), file=file, flush=True)
        except Unavailable as missing:
            print(json.dumps({"skipped": str(missing)}), file=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
