"""One run: the verdict, the chart and the evidence."""

from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical

from holdlight.v1.operator_pb2 import SetStatus
from holdlight_sidecar.tui import look
from holdlight_sidecar.tui.chart import Chart, Frame, Picture, Series, version_of
from holdlight_sidecar.tui.page import Label, Page, Pane
from holdlight_sidecar.tui.pages import cases, facts
from holdlight_sidecar.tui.session import Question, Session
from holdlight_sidecar.tui.table import Column, Table
from holdlight_sidecar.views.cases import CasePair, Comparison, compare_cases
from holdlight_sidecar.views.figures import lag, life
from holdlight_sidecar.views.overview import RECENT_READS
from holdlight_sidecar.views.timeline import Timeline

PREVIEWED_CASES = 10


class RunPage(Page, can_focus=True):
    """The headline is the run's. The chart, the details and the cases are those of the set on show."""

    NAME = "Run"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "app.page(2)", "cases", show=False),
        Binding("up,k", "move(-1)", show=False),
        Binding("down,j", "move(1)", show=False),
        Binding("d", "details", "details"),
    ]

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._headline, self._activity = Label("headline", "line"), Label("activity")
        self._sentences, self._brief = Label("sentences"), Label("brief")
        self._chart, self._details = Chart("chart"), Pane("details")
        self._flips = Table[CasePair](lambda case: case.case_id, "flips")
        self._flips.can_focus = self._flips.marks_cursor = False
        self._sets, self._cautions = Table[SetStatus](lambda own: own.name, "sets"), Label("cautions")
        self._sets.can_focus = False
        self._comparison = Question[Comparison](session)
        self._drawn: tuple[object, ...] = ()
        self._frame: Frame | None = None

    def compose(self) -> ComposeResult:
        yield Horizontal(self._headline, self._activity, classes="line")
        yield from (self._sentences, self._cautions, self._sets)
        yield Horizontal(Vertical(self._chart, self._flips, id="main"), self._details)
        yield self._brief

    def redraw(self) -> None:
        session = self.session
        history, told, seq = session.history, session.verdict, session.seq
        self._activity.say(self._now())
        self._headline.say(
            facts.state_line(told) if told else Text("No read yet." if history else "Loading…", look.MUTED)
        )
        self._sentences.say(facts.sentences(told) if told else Text())
        failure = history.run.failure if history and not session.cursor else ""
        cautions = facts.cautions(failure, history.warnings_at(seq) if history else ())
        self._cautions.display = bool(cautions)
        self._cautions.say(cautions)
        moment = history.latest_verdict(seq, session.set_name) if history else None
        if history and told and moment:
            self._brief.say(facts.brief(history, moment, seq))
            self._details.say("", facts.details(history, moment, told, seq, self._details.size.width - 1))
        else:
            self._brief.say(Text())
            self._details.say("", Text())
        self._list_sets(history)
        self._draw_chart(history)
        if self._flips.display:
            self._list_flips(history)

    def back(self) -> bool:
        if showing := self.has_class("detailed"):
            self.action_details()
        return showing

    def action_details(self) -> None:
        self.toggle_class("detailed")
        (self._details if self.has_class("detailed") else self).focus()
        self.call_after_refresh(self.redraw)

    def action_move(self, direction: int) -> None:
        self.session.next_set(direction)

    def on_table_moved(self) -> None:
        if own := self._sets.current:
            self.session.choose_set(own.name)

    def on_resize(self) -> None:
        self.call_after_refresh(self.redraw)

    def on_chart_clicked(self, event: Chart.Clicked) -> None:
        if self._frame:
            first, last = self._frame.steps
            self.session.go_to_step(first + event.share * (last - first))

    def _now(self) -> Text:
        session = self.session
        run, reading = session.run, session.overview.progress
        if run is None or session.cursor:
            return Text()
        # A baseline belongs to no run, and any that has no score yet is waiting for it.
        awaited = (run.id,) if run.scored else (run.id, "")
        if reading and reading.run_id in awaited and session.presence.mode == "live":
            return look.progress(reading, 10 if self.size.width < 120 else 30)
        where = f"{life(run) if run.ended else 'trainer'} at step {run.step:,}"
        return Text(where + (f", {lag(run):,} past the last read" if lag(run) else ""), look.MUTED)

    def _list_sets(self, history: Timeline | None) -> None:
        sets = history.sets(self.session.seq) if history else []
        self.set_class(len(sets) > 1, "several")
        if history and len(sets) > 1:
            self._sets.fill(_set_columns(history, self.session.seq, sets), sets, "", self.session.set_name)
            self._sets.styles.height = len(sets) + 1

    def _draw_chart(self, history: Timeline | None) -> None:
        session = self.session
        if history is None:
            self._drawn = ()
            self._chart.paint(lambda width, height: [])
            return
        latest_reward = history.rewards[-1].total if history.rewards else None
        drawn = (session.set_name, session.cursor, session.place, version_of(history), latest_reward)
        if drawn != self._drawn:
            series, told = Series.of(history, session.seq, session.set_name), session.verdict
            self._drawn, self._frame = drawn, Frame.around([series])
            self._chart.paint(
                Picture(series, self._frame, told.step if told and session.cursor else None).lines
            )

    def _list_flips(self, history: Timeline | None) -> None:
        read = self.session.read
        found = None
        if history and read:
            found = self._comparison.answer(
                read.seq, None, lambda source: compare_cases(source, history, read, limit=PREVIEWED_CASES)
            )
        self._flips.border_title = look.heading(
            look.joined("Flipped cases", cases.tally(found) if found else None)
        )
        self._flips.fill(cases.columns(found), found.cases if found else [], "None." if found else "")


def _set_columns(history: Timeline, seq: int, sets: list[SetStatus]) -> list[Column[SetStatus]]:
    def name(own: SetStatus, _: int) -> Text:
        return Text.assemble(
            look.line(own.name, "bold"), (" watched" if own.role == "watch" else "", look.MUTED)
        )

    def course(own: SetStatus, width: int) -> Text:
        return look.sparkline(history.reads(seq, own.name), width)

    def change(own: SetStatus, _: int) -> Text:
        moved = own.read.versus_baseline
        is_worse = moved.low > 0 if own.scale.lower_is_better else moved.high < 0
        return look.interval(moved, look.BAD) if is_worse else look.gain(own.read)

    def no_answer(own: SetStatus, _: int) -> str:
        output = own.read.texture
        return f"{output.no_answer_share:.0%}" if output.HasField("no_answer_share") else ""

    def step(own: SetStatus, _: int) -> str:
        return f"{own.read.step:,}" if own.HasField("read") else ""

    def score(own: SetStatus, _: int) -> str:
        return look.number(own.read.score.value if own.read.HasField("score") else None)

    def pass_at(own: SetStatus, _: int) -> Text:
        said = (Text.assemble(f"@{at.k} ", look.score(at), " ", look.gain(at)) for at in own.read.pass_at)
        return look.joined(*said)

    widest = max(name(own, 0).cell_len for own in sets)
    columns = [
        Column("set", min(max(widest, 3), 12), name, most=min(widest, 32)),
        Column[SetStatus]("state", 12, lambda own, _: look.advice(own.verdict)),
        Column("step", 6, step, right=True, extra=2),
        Column("score", 6, score, right=True),
    ]
    if any(no_answer(own, 0) for own in sets):
        columns.append(Column("no answer", 9, no_answer, right=True, extra=1))
    reads = min(max(len(history.of_set(own.name)) for own in sets), RECENT_READS)
    columns += [Column("against the baseline", 23, change), Column("reads", 7, course, most=reads)]
    if any(own.read.pass_at for own in sets):
        columns.append(Column("pass@k, and against the baseline", 48, pass_at, most=150, extra=3))
    return columns
