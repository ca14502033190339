"""Every run at a glance."""

from collections.abc import Callable
from typing import Any, ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from holdlight.verdict import STATE_NAMES
from holdlight_sidecar.runs.state import RunState
from holdlight_sidecar.runs.track import Track
from holdlight_sidecar.text import counted
from holdlight_sidecar.tui import look
from holdlight_sidecar.tui.page import Label, ListPage
from holdlight_sidecar.tui.session import Session
from holdlight_sidecar.tui.table import Column, Table
from holdlight_sidecar.views.figures import lag, life, state_with_advice
from holdlight_sidecar.views.overview import RECENT_READS

SUMMARISED_SETS = 4
_ORDERS: dict[str, Callable[[RunState], Any]] = {
    "holds first, then newest": lambda run: (run.ended, run.state != "hold", not run.standing.stop),
    "newest first": lambda run: 0,
    "by name": lambda run: run.label,
}
STATE = Column[RunState]("state", 12, lambda run, _: look.run_state(run))
SCORE = Column[RunState]("score", 6, lambda run, _: look.number(_latest_score(run)), right=True)
GAIN = Column[RunState]("gain over the baseline", 23, lambda run, _: look.gain(run.scored))
GAIN_WORD = Column[RunState]("gain", 9, lambda run, _: look.gain_word(run.scored), extra=2)


def name_column(runs: list[RunState]) -> Column[RunState]:
    def name(run: RunState, width: int) -> Text:
        label = look.line(run.label, look.MUTED if run.ended else "bold")
        # Runs of one sweep differ at the end of their names.
        if label.cell_len > width:
            label = Text.assemble(label[: (width - 1) // 2], "…", label[-(width // 2) :])
        return label

    longest = max((len(run.label) for run in runs), default=0)
    return Column("run", min(max(longest, 8), 16), name, most=min(longest, 48))


def step_column(runs: list[RunState]) -> Column[RunState]:
    furthest = max((run.step for run in runs), default=0)
    return Column("step", max(len(f"{furthest:,}"), 4), lambda run, _: f"{run.step:,}", right=True)


class RunsPage(ListPage[RunState]):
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

    def _columns(self, runs: list[RunState]) -> list[Column[RunState]]:
        columns = [
            name_column(runs),
            STATE,
            step_column(runs),
            Column("lag", 4, lambda run, _: f"{lag(run):,}" if run.scored else "–", right=True, extra=1),
            SCORE,
            GAIN,
            GAIN_WORD,
            Column("reads", 7, lambda run, width: look.sparkline(run.target.reads, width), most=RECENT_READS),
            Column(
                "last verdict", 15, lambda run, _: Text(look.clock(run.verdict_at_us), look.MUTED), extra=4
            ),
            Column("now", 18, self._activity, most=40, extra=3),
        ]
        if (most_sets := max((len(run.standing.sets) for run in runs), default=0)) > 1:
            columns.insert(2, Column("sets", 4, _set_states, most=most_sets, extra=1))
        if any(run.info.sweep for run in runs):
            columns.insert(
                1, Column("sweep", 14, lambda run, _: look.line(run.info.sweep, look.MUTED), extra=5)
            )
        return columns

    def _activity(self, run: RunState, width: int) -> Text:
        reading = self.session.overview.progress
        if reading and reading.run_id == run.id and self.session.presence.mode == "live":
            return look.progress(reading, max(width - 30, 0))
        if run.ended:
            return look.line(run.failure or life(run), look.MUTED)
        return look.joined(*(look.warning(each.kind.replace("_", " ")) for each in run.warnings.values()))


def _latest_score(run: RunState) -> float | None:
    return next((read.score for read in reversed(run.target.reads) if read.score is not None), None)


def _set_states(run: RunState, _: int) -> Text:
    states = [STATE_NAMES[track.standing.state] for track in run.sets]
    return Text.assemble(*((look.SYMBOLS[state], look.COLOURS[state]) for state in states if len(states) > 1))


def _summary(run: RunState) -> Text:
    """What is amiss with a run and where its sets stand come first, since the end may be cut off."""
    cut_short = look.line(f"cut short: {run.failure}", look.DOUBT) if run.failure else None
    warnings = (look.warning(each.kind.replace("_", " ")) for each in run.warnings.values())
    scored = [track for track in run.sets if track.reads and track.reads[-1].score is not None]
    scored[1:] = sorted(scored[1:], key=lambda track: not track.hold)
    sets = list(map(_set_score, scored[:SUMMARISED_SETS]))
    if len(scored) > SUMMARISED_SETS:
        sets.append(Text(counted(len(scored) - SUMMARISED_SETS, "more set"), look.MUTED))
    label = look.line(run.label, f"bold {look.COLOURS[run.state]}")
    opening = look.joined(label, cut_short, *warnings, *(sets if len(run.sets) > 1 else ()))
    return Text.assemble(opening, "\n" if len(run.sets) > 1 else "  ", look.line(run.standing.headline))


def _set_score(track: Track) -> Text:
    read, name = (
        track.reads[-1].verdict,
        look.line(track.name, look.COLOURS[STATE_NAMES[track.standing.state]]),
    )
    change = f" {look.number(read.versus_baseline.delta, '+')}" if read.HasField("versus_baseline") else ""
    return Text.assemble(name, f" {look.number(read.score.value)}", (change, look.MUTED))


def _searchable(run: RunState) -> str:
    words = [
        run.label,
        run.info.sweep,
        state_with_advice(run.standing),
        life(run),
        "ended" if run.ended else "open",
    ]
    return " ".join([*words, "warning" if run.warnings else ""]).lower()
