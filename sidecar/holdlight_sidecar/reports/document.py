"""A report before it has a format. Every string is plain text: each format does its own escaping."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from holdlight.verdict import State

Row = Mapping[str, Any]
SYMBOLS: dict[State, str] = {"clear": "●", "unresolved": "○", "hold": "■"}


@dataclass(frozen=True)
class Paragraph:
    """A few sentences."""

    text: str
    state: State | None = None
    """Makes it a headline in that state's colour."""
    lead: str = ""
    """Opening words, in bold."""


@dataclass(frozen=True)
class Command:
    """To paste into a shell, so no format wraps it or adds to it."""

    text: str


@dataclass(frozen=True)
class Column:
    """One column of a table, and how to get its text from a row."""

    title: str
    show: Callable[[Row], str]
    kind: Literal["text", "number", "state"] = "text"


@dataclass(frozen=True)
class Table:
    """JSON gets `rows` as they are, under `key`. People get them through `columns`."""

    key: str | None
    """None where the section's facts already say it."""
    rows: Sequence[Row]
    columns: Sequence[Column]
    shown: Sequence[Row] | None = None
    """The rows for people, where all would be too many."""
    stacked: bool = False
    """Each row is a list of titled values, which suits long text."""

    def cells(self) -> tuple[list[Column], list[list[str]]]:
        """The columns that have something to show, and their text by row."""
        rows = self.rows if self.shown is None else self.shown
        used = [column for column in self.columns if any(map(column.show, rows))]
        return used, [[column.show(row) for column in used] for row in rows]


@dataclass(frozen=True)
class Line:
    """One curve of a plot, with its interval if it has one."""

    name: str
    points: Sequence[tuple[int, float]]
    """Step and value, in the order of the steps."""
    band: Sequence[tuple[int, float, float]] = ()
    style: Literal["solid", "dashed", "faint"] = "solid"


@dataclass(frozen=True)
class Panel:
    """The curves that share one scale."""

    title: str
    lines: Sequence[Line]


@dataclass(frozen=True)
class StepPlot:
    """Panels over one step axis. A line's name decides its colour in all of them."""

    title: str
    panels: Sequence[Panel]
    states: Sequence[tuple[int, State]] = ()
    """Each stands from its step to the next."""
    marks: Sequence[tuple[int, str]] = ()

    def steps(self) -> tuple[int, int]:
        steps = [step for panel in self.panels for line in panel.lines for step, _ in line.points]
        steps += [step for step, _ in (*self.states, *self.marks)]
        return min(steps), max(steps)


@dataclass(frozen=True)
class IntervalPlot:
    """Differences against zero, in the order given."""

    title: str
    rows: Sequence[Row]
    """Each has a `name`, a `delta`, and the `low` and `high` of its interval."""

    def extent(self) -> tuple[float, float]:
        ends = [0.0, *(row[end] for row in self.rows for end in ("low", "high"))]
        return min(ends), max(ends)


Block = Paragraph | Command | Table | StepPlot | IntervalPlot


@dataclass(frozen=True)
class Section:
    """A titled part of a report."""

    title: str
    blocks: Sequence[Block]
    facts: Row = field(default_factory=dict)
    """What its sentences say, as top-level keys of the JSON."""


@dataclass(frozen=True)
class Document:
    """A whole report."""

    title: str
    subtitle: str
    sections: Sequence[Section]

    @property
    def shown(self) -> list[Section]:
        """For people, who have no use for a section of facts alone."""
        return [section for section in self.sections if section.blocks]
