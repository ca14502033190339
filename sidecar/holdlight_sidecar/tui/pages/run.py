"""One run: the verdict, the chart and the evidence."""

from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical

from holdlight_sidecar.tui import look
from holdlight_sidecar.tui.chart import Chart, Picture
from holdlight_sidecar.tui.page import Label, Page, Pane
from holdlight_sidecar.tui.pages import cases, facts
from holdlight_sidecar.tui.series import Frame, Series
from holdlight_sidecar.tui.session import Question, Session
from holdlight_sidecar.tui.table import Table
from holdlight_sidecar.views.cases import CasePair, Comparison, compare_cases
from holdlight_sidecar.views.timeline import Timeline

PREVIEWED_CASES = 10


class RunPage(Page, can_focus=True):
    NAME = "Run"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "app.page(2)", "cases", show=False),
        Binding("d", "details", "details"),
    ]

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._headline, self._activity = Label("headline", "line"), Label("activity")
        self._sentences, self._brief = Label("sentences"), Label("brief")
        self._chart, self._details = Chart("chart"), Pane("details")
        self._flips = Table[CasePair](lambda case: case.case_id, "flips")
        self._flips.can_focus = False
        self._comparison = Question[Comparison](session)
        self._drawn: tuple[object, ...] = ()
        self._frame: Frame | None = None

    def compose(self) -> ComposeResult:
        yield Horizontal(self._headline, self._activity, classes="line")
        yield self._sentences
        yield Horizontal(Vertical(self._chart, self._flips, id="main"), self._details)
        yield self._brief

    def redraw(self) -> None:
        session = self.session
        history, moment = session.history, session.moment
        self._activity.say(self._now())
        if history and moment:
            self._headline.say(facts.headline(moment))
            self._sentences.say(facts.sentences(moment))
            self._brief.say(facts.brief(history, moment))
            self._details.say("", facts.details(history, moment, self._details.size.width - 1))
        else:
            self._headline.say(Text("No read yet." if history else "Loading…", look.MUTED))
            for label in (self._sentences, self._brief):
                label.say(Text())
            self._details.say("", Text())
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
        awaited = (run.id,) if run.recent else (run.id, "")
        if reading and reading.run_id in awaited and session.presence.mode == "live":
            return look.progress(reading, 10 if self.size.width < 120 else 30)
        where = f"{'ended' if run.ended else 'trainer'} at step {run.step:,}"
        return Text(where + (f", {run.lag:,} past the last read" if run.lag else ""), look.MUTED)

    def _draw_chart(self, history: Timeline | None) -> None:
        session = self.session
        if history is None:
            self._drawn = ()
            self._chart.paint(lambda width, height: [])
            return
        latest_reward = history.rewards[-1].total if history.rewards else None
        drawn = (
            id(history),
            session.cursor,
            session.place,
            len(history.moments),
            len(history.rewards),
            latest_reward,
        )
        if drawn != self._drawn:
            series, moment = Series.of(history, session.seq), session.moment
            self._drawn, self._frame = drawn, Frame.around([series])
            self._chart.paint(
                Picture(series, self._frame, moment.step if moment and session.cursor else None).lines
            )

    def _list_flips(self, history: Timeline | None) -> None:
        read = history.latest_read(self.session.seq) if history else None
        found = None
        if history and read:
            found = self._comparison.answer(
                read.seq, None, lambda source: compare_cases(source, history, read, limit=PREVIEWED_CASES)
            )
        self._flips.border_title = look.heading(
            look.joined("Flipped cases", cases.tally(found) if found else None)
        )
        self._flips.fill(cases.columns(found), found.cases if found else [], "None." if found else "")
