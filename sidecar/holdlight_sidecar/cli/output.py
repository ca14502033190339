"""Printing for commands. Users' text is never read as markup or as terminal control codes."""

import json
from collections.abc import Iterable, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from holdlight_sidecar.text import printable

PIPE_WIDTH = 100_000

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
progress_console = Console(stderr=True, markup=False, highlight=False, emoji=False)


def print_json(value: object) -> None:
    print(json.dumps(value, allow_nan=False, default=str))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for title in header:
        table.add_column(Text(printable(title)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    # A pipe has no width, and the program that reads it needs each row whole on one line.
    wide = Console(markup=False, highlight=False, emoji=False, width=PIPE_WIDTH)
    (console if console.is_terminal else wide).print(table, soft_wrap=False)


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Rows as lines with their columns aligned. No cell is ever cut or wrapped."""
    cells = [[printable(cell).replace("\n", "\\n").replace("\t", " ") for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)
        ).rstrip()
        for row in cells
    ]
