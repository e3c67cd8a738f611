"""Tables for people and JSON for scripts."""

import json
import shutil
import sys
from collections.abc import Iterable, Sequence


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2))


def print_table(title: str, rows: Iterable[Sequence[str]], style: str = "cyan") -> None:
    """Cells are literal text, and in a pipe never wrap. ``style`` is that of the first column."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 2))
    for row in rows:
        table.add_row(*map(Text, row))
    if not table.row_count:
        return
    table.columns[0].style = style
    for column in table.columns:
        column.overflow = "fold"
    width = shutil.get_terminal_size().columns - 2 if sys.stdout.isatty() else 100_000
    console = Console(width=width)
    with console.capture() as captured:
        console.print(Text(title, style="bold"), table)
    text = "\n  ".join(line.rstrip() for line in captured.get().splitlines())
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="\n\n")
