"""For the terminal, or a text file."""

import io
from collections.abc import Iterator

from rich import table
from rich.console import Console, Group, RenderableType
from rich.segment import Segment, Segments
from rich.style import Style
from rich.text import Text

from holdlight_sidecar.reports.document import SYMBOLS, Block, Column, Command, Document, Paragraph, Table
from holdlight_sidecar.reports.formats.characters import draw
from holdlight_sidecar.text import printable

FILE_WIDTH = 110
_COLOURS = {"clear": "green", "unresolved": "yellow", "hold": "red"}


def render(document: Document) -> str:
    show(document, Console(file=(file := io.StringIO()), width=FILE_WIDTH, color_system=None))
    return file.getvalue()


def show(document: Document, console: Console) -> None:
    parts: list[RenderableType] = [_text(document.title, "bold"), _text(document.subtitle, "dim")]
    for section in document.shown:
        parts += [Text(), _text(section.title, "bold underline")]
        for index, part in enumerate(part for block in section.blocks for part in _block(block)):
            parts += [Text(), part] if index else [part]
    # Uncropped, so that a long command stays whole.
    console.print(Group(*parts), soft_wrap=False, crop=False)


def _text(text: str, style: str = "", *, fold: bool = True) -> Text:
    # A number that a narrow terminal cuts must look cut; words can fold.
    return Text(printable(text), style, overflow="fold" if fold else "ellipsis")


def _block(block: Block) -> Iterator[RenderableType]:
    if isinstance(block, Paragraph):
        state = block.state
        badge = Text(f"{SYMBOLS[state]} {state.upper()}  ", f"bold {_COLOURS[state]}") if state else Text()
        yield Text.assemble(badge, _text(block.lead and f"{block.lead} ", "bold"), _text(block.text))
    elif isinstance(block, Command):
        yield Segments([Segment(f"  {printable(block.text)}", Style(color="cyan")), Segment.line()])
    elif isinstance(block, Table):
        yield from _tables(block)
    else:
        yield Group(_text(block.title), Text("\n".join(draw(block)), no_wrap=True))


def _tables(block: Table) -> Iterator[table.Table]:
    columns, rows = block.cells()
    if block.stacked:
        for row in rows:
            record = table.Table.grid(table.Column(no_wrap=True), table.Column(), padding=(0, 2))
            for column, cell in zip(columns, row, strict=True):
                if cell:
                    record.add_row(_text(column.title, "dim"), _cell(column, cell))
            yield record
    elif rows:
        grid = table.Table(box=None, pad_edge=False, padding=(0, 1))
        for column in columns:
            grid.add_column(
                _text(column.title),
                justify="right" if column.kind == "number" else "left",
                no_wrap=column.kind != "text",
            )
        for row in rows:
            grid.add_row(*map(_cell, columns, row))
        yield grid


def _cell(column: Column, cell: str) -> Text:
    colour = _COLOURS.get(cell, "") if column.kind == "state" else ""
    return _text(cell, colour, fold=column.kind == "text")
