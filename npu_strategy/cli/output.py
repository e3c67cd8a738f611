"""Tables for people and JSON for scripts."""

import json
import shutil
import sys
from collections.abc import Iterable, Sequence


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2))


def print_table(
    title: str, rows: Iterable[Sequence[str]], styles: Sequence[str] = ("cyan", "", "dim")
) -> None:
    """Prints nothing if there are no rows. Cells are literal text, and in a pipe never wrap."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 2))
    for row in rows:
        table.add_row(*map(Text, row))
    if not table.row_count:
        return
    for column, style in zip(table.columns, styles, strict=False):
        column.style, column.overflow = style, "fold"
    width = shutil.get_terminal_size().columns - 2 if sys.stdout.isatty() else 100_000
    console = Console(width=width)
    with console.capture() as captured:
        console.print(Text(title, style="bold"), table)
    text = "\n  ".join(line.rstrip() for line in captured.get().splitlines())
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="\n\n")
