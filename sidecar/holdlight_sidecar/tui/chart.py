"""A timeline as arrays, and their chart: the frozen score above the training reward, on one step axis."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from rich.text import Text
from textual import events
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget

from holdlight.verdict import State
from holdlight_sidecar.text import ticks
from holdlight_sidecar.tui import look
from holdlight_sidecar.tui.canvas import Canvas, Floats, Span
from holdlight_sidecar.views.timeline import Moment, PartCurves, Timeline

GUTTER = 7
BAND, HELD, CURSOR = "#1f3857", "#2c191f", "#39404f"
_GRAVITY: list[State] = ["clear", "unresolved", "hold"]
States = dict[int, list[State]]
"""The verdicts in each column that has any, in order."""
STEP, VALUE, LOW, HIGH, REFERENCE = range(5)


@dataclass(frozen=True)
class Curves:
    """Each array has a row for each point, by rising step."""

    counted: Floats
    others: list[Floats]
    """Abandoned by a resume, read under another protocol, or still to come."""

    @classmethod
    def split(cls, points: Floats, counted: Sequence[bool], branches: Sequence[Hashable]) -> "Curves":
        """A stretch that does not count starts from the point before it, if that is of its branch."""
        counts = np.array(counted, bool)
        turns = np.array([one != other for one, other in pairwise(branches)], bool)
        cuts = [0, *np.flatnonzero(turns | np.diff(counts)) + 1, len(points)]
        others = [
            _by_step(points[start - bool(start and not turns[start - 1]) : end])
            for start, end in pairwise(cuts)
            if not counts[start:end].all()
        ]
        return cls(_by_step(points[counts]), others)

    @property
    def everything(self) -> Floats:
        return np.concatenate([self.counted, *self.others])


@dataclass(frozen=True)
class Series:
    """What a chart draws of one run on one set."""

    title: str
    scores: Curves
    rewards: Curves
    verdicts: list[Moment]
    """Those that counted."""
    resumes: list[int]
    acknowledgements: list[int]
    last_good: int | None
    """The step of the last good checkpoint, while the run is on hold."""

    @classmethod
    def of(cls, history: Timeline, seq: int, name: str | None = None) -> "Series":
        """The series of a set, by default the target, as things stood at `seq`."""
        moments = history.of_set(name)
        # A read that was judged again under its protocol is one point, and not a line back to itself.
        judged_last = {(each.issued.read_id, each.protocol): each for each in moments if each.seq <= seq}
        scored = [
            each
            for each in moments
            if each.score is not None and judged_last.get((each.issued.read_id, each.protocol), each) is each
        ]
        scores = Curves.split(
            np.array(list(map(_score_row, scored)), float).reshape(-1, 5),
            [each.stands_at(seq) for each in scored],
            [(each.protocol, each.resumes) for each in scored],
        )
        rewards = history.rewards
        told = next((each for each in reversed(history.verdicts) if each.seq <= seq), None)
        held = told.verdict if told and told.state == "hold" else None
        return cls(
            title=(name or history.run.target.name) if len(history.run.sets) > 1 else "frozen score",
            scores=scores,
            rewards=Curves.split(
                np.array([[each.step for each in rewards], [each.mean for each in rewards]], float).T,
                [each.stands_at(seq) for each in rewards],
                [each.resumes for each in rewards],
            ),
            verdicts=[each for each in moments if each.stands_at(seq)],
            resumes=[each.step for each in history.resumes if each.seq <= seq],
            acknowledgements=[each.step for each in history.acknowledgements if each.seq <= seq],
            last_good=held.last_good.step if held and held.HasField("last_good") else None,
        )


@dataclass(frozen=True)
class Frame:
    """The ranges of the axes. Charts side by side share one."""

    steps: Span
    scores: Span
    rewards: Span | None

    @classmethod
    def around(cls, runs: Sequence[Series]) -> "Frame":
        scores = np.concatenate([run.scores.everything for run in runs])
        rewards = np.concatenate([run.rewards.everything for run in runs])
        steps = np.r_[scores[:, STEP], rewards[:, STEP], [each.step for run in runs for each in run.verdicts]]
        first, last = (steps.min(), steps.max()) if len(steps) else (0, 0)
        return cls(
            steps=(first, max(last, first + 1)),
            scores=padded(scores[:, VALUE:]) if len(scores) else (0, 1),
            rewards=padded(rewards[:, VALUE]) if len(rewards) else None,
        )


def version_of(history: Timeline) -> Hashable:
    """Returns a value that changes whenever the run's chart gains a point."""
    return id(history), len(history.moments), len(history.rewards)


def _score_row(moment: Moment) -> tuple[float, ...]:
    verdict = moment.verdict
    reference = verdict.reference.level if verdict.HasField("reference") else np.nan
    return moment.step, (score := verdict.score).value, score.low, score.high, reference


def _by_step(points: Floats) -> Floats:
    return points[np.argsort(points[:, STEP], kind="stable")]


def padded(values: Floats) -> Span:
    """The range of an axis for these values."""
    low, high = float(np.nanmin(values)), float(np.nanmax(values))
    size = max(abs(low), abs(high))
    margin = (high - low) / 25 if high - low > 1e-9 * size else size / 2 or 0.5
    return low - margin, high + margin


@dataclass(frozen=True)
class Picture:
    """The chart of one series, which can be drawn at any size."""

    series: Series
    frame: Frame
    cursor: int | None = None
    """A step to pick out."""

    def lines(self, width: int, height: int) -> list[Text]:
        series, frame, room = self.series, self.frame, width - GUTTER - 1
        with_rewards = frame.rewards is not None and height >= 8
        rows = height - 4 - with_rewards
        if room < 4 or rows < 1:
            return []
        reward_rows = rows * 2 // 5 * with_rewards
        scores = Canvas(room, rows - reward_rows, frame.steps, frame.scores)
        states = self._states(scores)
        self._tint(scores, states)
        self._draw_scores(scores)
        lines = [self._score_title(width), *_with_scale(scores)]
        if frame.rewards and with_rewards:
            rewards = Canvas(room, reward_rows, frame.steps, frame.rewards)
            rewards.grounds = scores.grounds
            for points in series.rewards.others:
                rewards.line(points[:, STEP], points[:, VALUE], look.FAINT)
            points = series.rewards.counted
            rewards.line(points[:, STEP], points[:, VALUE], look.REWARD)
            latest = look.number(points[-1, VALUE] if len(points) else None)
            lines += [Text(f" training reward {latest}", f"bold {look.REWARD}"), *_with_scale(rewards)]
        return [*lines, self._axis(scores), _ribbon(states), _step_labels(scores)]

    def _draw_scores(self, canvas: Canvas) -> None:
        for points in self.series.scores.others:
            canvas.line(points[:, STEP], points[:, VALUE], look.FAINT)
        points = self.series.scores.counted
        # A read's reference is a level, drawn from just after the read before it.
        dot = (canvas.steps[1] - canvas.steps[0]) / (2 * canvas.width)
        known = np.flatnonzero(~np.isnan(points[:, REFERENCE]))
        ends = points[known, STEP]
        starts = np.minimum(points[np.maximum(known - 1, 0), STEP] + dot, ends)
        canvas.band(points[:, STEP], points[:, LOW], points[:, HIGH], BAND)
        canvas.line(np.c_[starts, ends].ravel(), points[known, REFERENCE].repeat(2), look.INK, dotted=True)
        canvas.line(points[:, STEP], points[:, VALUE], look.SCORE)

    def _states(self, canvas: Canvas) -> States:
        verdicts, states = self.series.verdicts, defaultdict(list)
        columns = canvas.columns(np.array([each.step for each in verdicts], float)).tolist()
        for column, verdict in zip(columns, verdicts, strict=True):
            states[column].append(verdict.state)
        return dict(states)

    def _tint(self, canvas: Canvas, states: States) -> None:
        """From the read before a hold, since the fall lies between the two, to whatever lifts it."""
        end = canvas.width if self.cursor is None else canvas.column(self.cursor) + 1
        for column, following in pairwise([*sorted(states), end]):
            if "hold" in states[column]:
                canvas.grounds[column] = HELD
            if states[column][-1] == "hold" or "hold" in states.get(following, ()):
                for between in range(column + 1, following):
                    canvas.grounds[between] = HELD
        if self.cursor is not None:
            canvas.grounds[canvas.column(self.cursor)] = CURSOR

    def _score_title(self, width: int) -> Text:
        points, verdicts = self.series.scores.counted, self.series.verdicts
        latest = look.number(points[-1, VALUE] if len(points) else None)
        title = Text.assemble(look.line(f" {self.series.title} {latest}", f"bold {look.SCORE}"))
        keys = [
            ("", "lower is better", look.MUTED, verdicts and verdicts[-1].scale.lower_is_better),
            ("██", "95% band", BAND, True),
            ("⠂⠂", "reference", look.INK, True),
            ("▲", "last good", look.GOOD, self.series.last_good is not None),
            ("↺", "resumed", look.INK, self.series.resumes),
            ("◆", "acknowledged", look.INK, self.series.acknowledgements),
        ]
        for symbol, meaning, colour, used in keys:
            key = Text.assemble("  ", (symbol, colour), (f" {meaning}", look.MUTED))
            if used and title.cell_len + key.cell_len <= width:
                title += key
        return title

    def _axis(self, canvas: Canvas) -> Text:
        cells = [("─", look.FAINT)] * canvas.width
        for steps, mark in (
            (_step_ticks(canvas), ("┬", look.FAINT)),
            (self.series.resumes, ("↺", look.INK)),
            (self.series.acknowledgements, ("◆", look.INK)),
            ([self.series.last_good], ("▲", look.GOOD)),
            ([self.cursor], ("╨", f"bold {look.INK}")),
        ):
            for step in steps:
                if step is not None:
                    cells[canvas.column(step)] = mark
        return Text.assemble(("└".rjust(GUTTER), look.FAINT), *cells)


def reward_parts_chart(parts: PartCurves, width: int, height: int) -> list[Text]:
    """The first few parts of the reward on one scale, each under its name and latest mean."""
    curves = dict(zip(look.PARTS, parts.items(), strict=False))
    names = [
        look.line(f" {name} {look.number(points[-1][1])} ", ink) for ink, (name, points) in curves.items()
    ]
    legend = [Text(" reward parts ", "bold")]
    for name in names:
        if legend[-1].cell_len + name.cell_len > width:
            legend.append(Text())
        legend[-1] = Text.assemble(legend[-1], name)
    room, rows = width - GUTTER - 1, height - len(legend) - 1
    if room < 4 or rows < 2:
        return legend
    every = np.array([point for _, points in curves.values() for point in points], float)
    first, last = every[:, STEP].min(), every[:, STEP].max()
    canvas = Canvas(room, rows, (first, max(last, first + 1)), padded(every[:, VALUE]))
    for ink, (_, points) in curves.items():
        steps, means = np.array(points, float).T
        canvas.line(steps, means, ink)
    return [*legend, *_with_scale(canvas), _step_labels(canvas)]


def _with_scale(canvas: Canvas) -> list[Text]:
    marked = ticks(canvas.values, min(canvas.height, max(canvas.height // 3, 5)))
    if len(marked) < 2:
        low, high = canvas.values
        marked = [low + (high - low) * (row + 0.5) / canvas.height for row in (0, canvas.height - 1)]
        marked = [round(value, 1 - math.floor(math.log10(high - low))) for value in marked]
    labels = {canvas.row(value): _short(value) for value in marked}
    return [
        Text.assemble(
            (labels.get(at, "").rjust(GUTTER - 1), look.MUTED), ("│┤"[at in labels], look.FAINT), row
        )
        for at, row in enumerate(canvas.rows())
    ]


def _short(value: float) -> str:
    forms = (f"{value:.{digits}g}".replace("e+0", "e").replace("e-0", "e-") for digits in (6, 4, 3, 2, 1))
    return next((form for form in forms if len(form) < GUTTER), "")


def _ribbon(states: States) -> Text:
    """Each column shows its gravest verdict, and the line goes on in the colour of its latest."""
    ribbon, colour = Text.assemble(("state ".rjust(GUTTER), look.MUTED)), ""
    for column in range(max(states, default=-1) + 1):
        if column in states:
            gravest = max(states[column], key=_GRAVITY.index)
            ribbon.append(look.SYMBOLS[gravest], look.COLOURS[gravest])
            colour = look.COLOURS[states[column][-1]]
        else:
            ribbon.append("─" if colour else " ", colour)
    return ribbon


def _step_ticks(canvas: Canvas) -> list[float]:
    return ticks(canvas.steps, canvas.width // (len(f"{canvas.steps[1]:,.0f}") + 5), smallest_gap=1)


def _step_labels(canvas: Canvas) -> Text:
    labels = ""
    for step in _step_ticks(canvas):
        label = f"{step:,.0f}"
        start = min(max(canvas.column(step) - len(label) // 2, 0), canvas.width + 1 - len(label))
        if start > len(labels) or not labels:
            labels = labels.ljust(start) + label
    return Text("step ".rjust(GUTTER) + labels, look.MUTED)


class Chart(Widget):
    """Shows whatever lines a painter gives for its size."""

    @dataclass
    class Clicked(Message):
        share: float
        """How far along the step axis."""

    def __init__(self, id: str | None = None) -> None:
        super().__init__(id=id)
        self._painter: Callable[[int, int], Sequence[Text]] = lambda width, height: []
        self._strips: list[Strip] | None = None

    def paint(self, painter: Callable[[int, int], Sequence[Text]]) -> None:
        self._painter, self._strips = painter, None
        self.refresh()

    def on_resize(self) -> None:
        self.paint(self._painter)

    def on_click(self, event: events.Click) -> None:
        self.post_message(self.Clicked((event.x - GUTTER + 0.5) / max(self.size.width - GUTTER - 1, 1)))

    def render_line(self, y: int) -> Strip:
        if self._strips is None:
            lines = self._painter(*self.size)
            self._strips = [Strip(Text.assemble(line).render(self.app.console)) for line in lines]
        strip = self._strips[y] if y < len(self._strips) else Strip.blank(0)
        return strip.adjust_cell_length(self.size.width).apply_style(self.rich_style)
