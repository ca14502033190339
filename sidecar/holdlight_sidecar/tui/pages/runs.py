"""Every run at a glance."""

from collections.abc import Callable
from typing import Any, ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from holdlight.verdict import STATE_NAMES
from holdlight_sidecar.tui import look
from holdlight_sidecar.tui.page import Label, ListPage
from holdlight_sidecar.tui.session import Session
from holdlight_sidecar.tui.table import Column, Table
from holdlight_sidecar.views.figures import state_with_advice
from holdlight_sidecar.views.overview import RECENT_READS, RunSummary

SUMMARISED_SETS = 4
_ORDERS: dict[str, Callable[[RunSummary], Any]] = {
    "holds first, then newest": lambda run: (run.ended, run.state != "hold", not run.verdict.stop),
    "newest first": lambda run: 0,
    "by name": lambda run: run.label,
}
STATE = Column[RunSummary]("state", 12, lambda run, _: look.run_state(run))
SCORE = Column[RunSummary](
    "score", 6, lambda run, _: look.number(points[-1].score if (points := run.recent) else None), right=True
)
GAIN = Column[RunSummary]("gain over the baseline", 23, lambda run, _: look.gain(run.scored))
GAIN_WORD = Column[RunSummary]("gain", 9, lambda run, _: look.gain_word(run.scored), extra=2)


def name_column(runs: list[RunSummary]) -> Column[RunSummary]:
    def name(run: RunSummary, width: int) -> Text:
        label = look.line(run.label, look.MUTED if run.ended else "bold")
        # Runs of one sweep differ at the end of their names.
        if label.cell_len > width:
            label = Text.assemble(label[: (width - 1) // 2], "…", label[-(width // 2) :])
        return label

    longest = max((len(run.label) for run in runs), default=0)
    return Column("run", min(max(longest, 8), 16), name, most=min(longest, 48))


def step_column(runs: list[RunSummary]) -> Column[RunSummary]:
    furthest = max((run.step for run in runs), default=0)
    return Column("step", max(len(f"{furthest:,}"), 4), lambda run, _: f"{run.step:,}", right=True)


class RunsPage(ListPage[RunSummary]):
    """A row for each run that is not hidden, with its target set's score."""

    NAME = "Runs"
    OF_ONE_RUN = False
    BINDINGS: ClassVar[list[BindingType]] = [Binding("s", "sort", "sort")]

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.table, self._summary = Table(lambda run: run.id), Label(id="summary")
        self._orders = list(_ORDERS)

    def compose(self) -> ComposeResult:
        yield from (self.search_box, self.table, self._summary)

    def redraw(self) -> None:
        session, words = self.session, self.search.lower().split()
        everything = session.overview.shown[::-1]
        runs = [run for run in everything if all(word in _searchable(run) for word in words)]
        runs.sort(key=_ORDERS[self._orders[0]])
        empty = "No run matches." if everything else "Every run is hidden; `holdlight runs show` undoes that."
        self.table.fill(self._columns(runs), runs, empty, session.run_id)
        if run := self.table.current:
            session.choose(run.id)
        self._summary.say(_summary(run) if run else Text())

    def on_table_moved(self) -> None:
        if run := self.table.current:
            self.session.choose(run.id)
            self.redraw()

    def action_sort(self) -> None:
        self._orders.append(self._orders.pop(0))
        self.notify(f"Sorted {self._orders[0]}.", timeout=2)
        self.redraw()

    def _columns(self, runs: list[RunSummary]) -> list[Column[RunSummary]]:
        columns = [
            name_column(runs),
            STATE,
            step_column(runs),
            Column(
                "lag",
                4,
                lambda run, _: look.number(None) if run.lag is None else f"{run.lag:,}",
                right=True,
                extra=1,
            ),
            SCORE,
            GAIN,
            GAIN_WORD,
            Column(
                "reads",
                7,
                lambda run, width: look.sparkline(run.recent, run.scored, width),
                most=RECENT_READS,
            ),
            Column(
                "last verdict", 15, lambda run, _: Text(look.clock(run.verdict_at_us), look.MUTED), extra=4
            ),
            Column("now", 18, self._activity, most=40, extra=3),
        ]
        if (most_sets := max((len(run.verdict.sets) for run in runs), default=0)) > 1:
            columns.insert(2, Column("sets", 4, _set_states, most=most_sets, extra=1))
        if any(run.info.sweep for run in runs):
            columns.insert(
                1, Column("sweep", 14, lambda run, _: look.line(run.info.sweep, look.MUTED), extra=5)
            )
        return columns

    def _activity(self, run: RunSummary, width: int) -> Text:
        reading = self.session.overview.progress
        if reading and reading.run_id == run.id and self.session.presence.mode == "live":
            return look.progress(reading, max(width - 30, 0))
        if run.ended:
            return look.line(run.failure or run.life, look.MUTED)
        return look.joined(*(look.warning(each.kind.replace("_", " ")) for each in run.warnings))


def _set_states(run: RunSummary, _: int) -> Text:
    states = [STATE_NAMES[own.verdict.state] for own in run.sets]
    return Text.assemble(*((look.SYMBOLS[state], look.COLOURS[state]) for state in states if len(states) > 1))


def _summary(run: RunSummary) -> Text:
    """What is amiss with a run and where its sets stand come first, since the end may be cut off."""
    cut_short = look.line(f"cut short: {run.failure}", look.DOUBT) if run.failure else None
    warnings = (look.warning(each.kind.replace("_", " ")) for each in run.warnings)
    scored = [own for own in run.sets if own.read.HasField("score")]
    scored[1:] = sorted(scored[1:], key=lambda own: STATE_NAMES[own.verdict.state] != "hold")
    sets = [
        Text.assemble(
            look.line(own.name, look.COLOURS[STATE_NAMES[own.verdict.state]]),
            f" {look.number(own.read.score.value)}",
            (
                f" {look.number(own.read.versus_baseline.delta, '+')}"
                if own.read.HasField("versus_baseline")
                else "",
                look.MUTED,
            ),
        )
        for own in scored[:SUMMARISED_SETS]
    ]
    if len(scored) > SUMMARISED_SETS:
        sets.append(Text(look.count(len(scored) - SUMMARISED_SETS, "more set"), look.MUTED))
    label = look.line(run.label, f"bold {look.COLOURS[run.state]}")
    opening = look.joined(label, cut_short, *warnings, *(sets if len(run.sets) > 1 else ()))
    return Text.assemble(opening, "\n" if len(run.sets) > 1 else "  ", look.block(run.verdict.summary))


def _searchable(run: RunSummary) -> str:
    words = [
        run.label,
        run.info.sweep,
        state_with_advice(run.verdict),
        run.life,
        "ended" if run.ended else "open",
    ]
    return " ".join([*words, "warning" if run.warnings else ""]).lower()
