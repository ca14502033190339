"""A table that formats only the rows on screen, and drops its lesser columns when the terminal is narrow."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

from rich.text import Text
from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip

from holdlight_sidecar.tui import look

GAP = 2
Row = TypeVar("Row")


@dataclass(frozen=True)
class Column(Generic[Row]):
    """One column of a table, and how to get its cell from a row."""

    title: str
    width: int
    cell: Callable[[Row, int], Text | str]
    """From the row and the width that the column was given. A string is escaped."""
    right: bool = False
    most: int = 0
    """It takes its share of any spare room, up to this width."""
    extra: int = 0
    """Columns with the highest value are the first to go; those with zero stay."""


class Table(ScrollView, Generic[Row], can_focus=True, inherit_bindings=False):
    """Rows under a header, with a cursor."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "move(-1)", show=False),
        Binding("down,j", "move(1)", show=False),
        Binding("pageup", "leap(-1)", show=False),
        Binding("pagedown", "leap(1)", show=False),
        Binding("g", "move(-1_000_000)", show=False),
        Binding("G", "move(1_000_000)", show=False),
        Binding("enter", "pick", "open"),
    ]

    class Moved(Message):
        pass

    class Picked(Message):
        pass

    def __init__(self, key: Callable[[Row], Hashable], id: str | None = None) -> None:
        super().__init__(id=id)
        self.rows: Sequence[Row] = []
        self.cursor, self.marks_cursor = 0, True
        self._key = key
        self._columns: Sequence[Column[Row]] = []
        self._empty = ""

    @property
    def current(self) -> Row | None:
        return self.rows[self.cursor] if self.rows else None

    def fill(
        self, columns: Sequence[Column[Row]], rows: Sequence[Row], empty: str, select: Hashable = None
    ) -> None:
        """The cursor goes to the row whose key is `select`, or else the first."""
        self._columns, self.rows, self._empty = columns, rows, empty
        self.virtual_size = Size(0, len(rows) + 1)
        cursor = next((index for index, row in enumerate(rows) if self._key(row) == select), 0)
        if cursor != self.cursor:
            self.cursor = cursor
            self.call_after_refresh(self._reveal)
        self.refresh()

    def action_move(self, rows: int) -> None:
        self.cursor = max(min(self.cursor + rows, len(self.rows) - 1), 0)
        self._reveal()
        self.refresh()
        self.post_message(self.Moved())

    def action_leap(self, pages: int) -> None:
        self.action_move(pages * max(self.size.height - 2, 1))

    def action_pick(self) -> None:
        if self.rows:
            self.post_message(self.Picked())

    def on_click(self, event: events.Click) -> None:
        if (spot := event.get_content_offset(self)) and spot.y:
            self.action_move(self.scroll_offset.y + spot.y - 1 - self.cursor)
            if event.chain > 1:
                self.action_pick()

    def on_resize(self) -> None:
        self._reveal()

    def render_line(self, y: int) -> Strip:
        width, index = self.scrollable_content_region.width, self.scroll_offset.y + y - 1
        if y == 0:
            text = self._line(None, width)
            text.style = f"bold {look.MUTED}"
        elif index < len(self.rows):
            text = self._line(self.rows[index], width)
            if index == self.cursor and self.marks_cursor:
                text = Text.assemble(("▌", look.SCORE), text[1:], style=f"on {look.SELECTED}")
        else:
            text = look.line(f" {self._empty}" if index == 0 else "", look.MUTED)
        text.truncate(width, overflow="ellipsis", pad=True)
        text = Text.assemble(text)
        return Strip(text.render(self.app.console)).apply_style(self.rich_style)

    def _reveal(self) -> None:
        lowest = self.cursor - max(self.size.height - 2, 0)
        self.scroll_to(y=min(max(self.scroll_offset.y, lowest), self.cursor), animate=False, immediate=True)

    def _line(self, row: Row | None, room: int) -> Text:
        cells = []
        for column, width in _fit(self._columns, room - 1):
            cell = column.title if row is None else column.cell(row, width)
            cell = look.line(cell) if isinstance(cell, str) else cell
            cell.truncate(width, overflow="ellipsis")
            cell.align("right" if column.right else "left", width)
            cells.append(cell)
        return Text.assemble(" ", Text(" " * GAP).join(cells))


def _fit(columns: Sequence[Column[Row]], room: int) -> list[tuple[Column[Row], int]]:
    kept = list(columns)
    while (spare := room + GAP - sum(each.width + GAP for each in kept)) < 0 and any(c.extra for c in kept):
        kept.remove(max(kept, key=lambda each: each.extra))
    widths = [each.width for each in kept]
    growing = sorted((each.most - each.width, at) for at, each in enumerate(kept) if each.most > each.width)
    for done, (wanted, at) in enumerate(growing):
        share = min(wanted, max(spare, 0) // (len(growing) - done))
        widths[at], spare = widths[at] + share, spare - share
    return list(zip(kept, widths, strict=True))
