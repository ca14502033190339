"""Printing for commands. Users' text is never read as markup or as terminal control codes."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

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


def say(*lines: str, style: str = "") -> None:
    console.print(printable("\n".join(lines)), style=style)


def print_result(as_json: bool, facts: Mapping[str, object], *lines: str) -> None:
    """Prints a command's result, as facts for a program or as lines for a person."""
    if as_json:
        print_json(facts)
    else:
        say(*lines)


@contextmanager
def progress_bar(
    title: str, total: int | None = None, *, prints: bool = False
) -> Iterator[Callable[..., None]]:
    """Shows a bar on a terminal. Yields a function that takes the work done and its total, or an advance."""
    from rich.progress import Progress  # Most commands show none, and need not import it.

    # Where the work `prints` to a terminal, its lines are their own progress.
    is_hidden = not progress_console.is_terminal or (prints and console.is_terminal)
    with Progress(console=progress_console, transient=True, redirect_stdout=False, disable=is_hidden) as bar:
        task = bar.add_task(title, total=total)

        def show(done: float | None = None, total: float | None = None, advance: int = 0) -> None:
            bar.update(task, completed=done, total=total, advance=advance)

        yield show


def event_details(event: Mapping[str, object]) -> list[str]:
    """Returns the fields of one of the sidecar's log lines, each as `key=value`."""
    return [f"{key}={value}" for key, value in event.items() if key not in ("event", "level", "timestamp")]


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
