"""The application: keys, pages, and redrawing when the log moves."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

from rich.text import Text
from textual import work
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.message import Message
from textual.timer import Timer
from textual.widgets import Footer

from holdlight.v1.events_pb2 import Record
from holdlight.v1.trainer_pb2 import STATE_HOLD
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.text import printable
from holdlight_sidecar.tui import bars, look
from holdlight_sidecar.tui.dialogs import Ask, Help
from holdlight_sidecar.tui.link import Link, News, Presence
from holdlight_sidecar.tui.page import Label, Page
from holdlight_sidecar.tui.pages.cases import CasesPage
from holdlight_sidecar.tui.pages.run import RunPage
from holdlight_sidecar.tui.pages.runs import RunsPage
from holdlight_sidecar.tui.pages.streams import EventsPage, RolloutsPage
from holdlight_sidecar.tui.pages.sweeps import SweepsPage
from holdlight_sidecar.tui.session import Session
from holdlight_sidecar.views.records import head

PAGES: list[type[Page]] = [RunsPage, RunPage, CasesPage, RolloutsPage, EventsPage, SweepsPage]
RUNS, RUN, EVENTS = 0, 1, 4
# Verdicts are drawn at once. Rollouts and samples can arrive by the hundred, and wait to be drawn together.
BULK_SECONDS = 0.5
PULSE_SECONDS = 5
_BULK = ("rollouts_logged", "samples_graded", "scores_submitted", "checkpoint_released")


class Heard(Message):
    def __init__(self, news: News) -> None:
        super().__init__()
        self.news = news


class Redraw(Message):
    pass


class Watch(App[None]):
    TITLE = "Holdlight"
    CSS_PATH = "watch.tcss"
    AUTO_FOCUS = "Ask Input, #help"
    ENABLE_COMMAND_PALETTE = False
    HORIZONTAL_BREAKPOINTS: ClassVar[list[tuple[int, str]]] = [(0, "-narrow"), (130, "-wide")]
    VERTICAL_BREAKPOINTS: ClassVar[list[tuple[int, str]]] = [(0, "-short"), (44, "-tall")]
    BINDINGS: ClassVar[list[BindingType]] = [
        *(Binding(str(index + 1), f"page({index})", show=False) for index in range(len(PAGES))),
        Binding("left", "step(-1)", "reads", key_display="←→"),
        Binding("h", "step(-1)", show=False),
        Binding("right,l", "step(1)", show=False),
        Binding("home", "step(-1_000_000_000)", show=False),
        Binding("end", "step(1_000_000_000)", show=False),
        Binding("left_square_bracket", "turn(-1)", "turns", key_display="[]"),
        Binding("right_square_bracket", "turn(1)", show=False),
        Binding("t", "to_step", show=False),
        Binding("n", "other_run(1)", show=False),
        Binding("p", "other_run(-1)", show=False),
        Binding("a", "acknowledge", "acknowledge"),
        Binding("escape", "go_back", "back", show=False),
        Binding("question_mark", "help", "help"),
        Binding("q", "quit", "quit"),
        Binding("ctrl+c", "quit", show=False),
    ]

    def __init__(self, data: Path, address: str | None = None, run: str | None = None) -> None:
        super().__init__()
        self.register_theme(look.THEME)
        self.theme = look.THEME.name
        link = Link(data, address, lambda news: self.post_message(Heard(news)))
        self.session = Session(link, self.redraw_soon, self.run_worker)
        self._wanted, self._opened = run, None
        self._pages = [page(self.session) for page in PAGES]
        self._shown = RUNS
        self._status, self._tabs = Label("status", "line"), Label("tabs", "line")
        self._notice, self._vacancy = Label("notice", "line"), Label("vacancy")
        self._redraw_due = False
        self._bulk_timer: Timer | None = None
        self._pulse_sent: float | None = None
        self._keys: tuple[object, ...] = ()

    @property
    def page(self) -> Page:
        return self._pages[self._shown]

    def compose(self) -> ComposeResult:
        yield from (self._status, self._tabs, self._notice, self._vacancy, self.page, Footer(compact=True))

    def on_load(self) -> None:
        self.session.link.start()

    def on_mount(self) -> None:
        self.set_interval(PULSE_SECONDS, self._pulse)

    def on_unmount(self) -> None:
        self.session.link.stop()

    def on_resize(self) -> None:
        self.redraw_soon()

    async def on_heard(self, heard: Heard) -> None:
        session, news = self.session, heard.news
        if isinstance(news, Presence):
            if news.overview is None and news == session.presence:
                return
            session.attach(news)
        else:
            self._announce_holds(news)
            session.apply(news)
            if all(record.event.WhichOneof("kind") in _BULK for record in news):
                self._bulk_timer = self._bulk_timer or self.set_timer(BULK_SECONDS, self._bulk_is_due)
                return
        # A name follows its newest launch, until the user picks another run.
        found = session.overview.find(self._wanted) if self._wanted else None
        if found and found.id != self._opened and self._opened in (None, session.run_id):
            self._opened = found.id
            session.choose(found.id)
            await self.action_page(RUN)
        self.redraw_soon()

    def redraw_soon(self) -> None:
        if not self._redraw_due:
            self._redraw_due = self.post_message(Redraw())

    def on_redraw(self) -> None:
        self._redraw_due = False
        session, page, width = self.session, self.page, self.size.width
        vacant = not session.overview.runs and not (self._shown == EVENTS and session.attachments)
        self._vacancy.display, page.display = vacant, not vacant
        if vacant:
            self._vacancy.say(bars.vacancy(session, self._wanted))
        elif page.is_mounted:
            page.redraw()
            if self.screen_stack[0].focused is None:
                page.take_focus()
        silent = self._pulse_sent is not None and time.monotonic() - self._pulse_sent > PULSE_SECONDS
        self._status.say(bars.status(session, width, silent=silent))
        self._tabs.say(bars.tabs(session, [each.NAME for each in PAGES], self._shown, page.OF_ONE_RUN, width))
        notice = bars.notice(session, page.OF_ONE_RUN)
        if self._wanted and not (self._opened or vacant or notice):
            notice = look.line(f" Waiting for the run {self._wanted}")
        self._notice.display = bool(notice)
        self._notice.say(notice)
        if (keys := (self.check_action("acknowledge", ()), self.check_action("step", ()))) != self._keys:
            self._keys = keys
            self.refresh_bindings()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        run = self.session.run
        if action == "acknowledge":
            return run is not None and run.state == "hold"
        return action not in ("step", "turn", "to_step") or (run is not None and self.page.OF_ONE_RUN)

    async def action_page(self, index: int) -> None:
        self.page.display = False
        self._shown = index
        if not self.page.is_attached:
            await self.screen_stack[0].mount(self.page)
        self.page.display = True
        self.page.take_focus()
        self.redraw_soon()

    async def on_table_picked(self) -> None:
        if not self.page.OF_ONE_RUN:
            await self.action_page(RUN)

    async def action_go_back(self) -> None:
        if not self.page.back():
            await self.action_page(RUN if self._shown > RUN and self.page.OF_ONE_RUN else RUNS)

    def action_step(self, verdicts: int) -> None:
        self.session.go_to(self.session.place + verdicts)

    def action_turn(self, direction: int) -> None:
        self.session.go_to_turn(direction)

    def action_other_run(self, direction: int) -> None:
        if (run := self.session.run) is not None:
            ids = list(self.session.overview.runs)
            self.session.choose(ids[(ids.index(run.id) + direction) % len(ids)])
            self.redraw_soon()

    def action_help(self) -> None:
        self.push_screen(Help())

    @work
    async def action_to_step(self) -> None:
        typed = await self.push_screen_wait(Ask("Go to a step", Text("Shows the nearest read."), "step"))
        if typed and (digits := typed.replace(",", "")).isdecimal() and len(digits) < 20:
            self.session.go_to_step(int(digits))
        elif typed:
            self.notify(printable(f"{typed} is not a step."), severity="warning", markup=False)

    @work
    async def action_acknowledge(self) -> None:
        if (run := self.session.run) is None:
            return
        effect = (
            "\n\nThis lifts the hold, and the reference starts again from the present level. It is logged."
        )
        explanation = Text.assemble(look.block(run.verdict.summary, look.MUTED), effect)
        note: str | None = ""
        title = f"Acknowledge the hold on {run.label}"
        # A refusal brings the dialog back, so that the note is not lost.
        while (
            note := await self.push_screen_wait(Ask(title, explanation, "a note: why?", note or ""))
        ) is not None:
            try:
                await asyncio.to_thread(self.session.link.acknowledge, run.id, note)
            except InputError as error:
                explanation = look.block(f"Not acknowledged: {error}", look.BAD)
            else:
                return

    def _bulk_is_due(self) -> None:
        self._bulk_timer = None
        self.redraw_soon()

    def _announce_holds(self, records: Sequence[Record]) -> None:
        runs = self.session.overview.runs
        held = {
            each.event.run_id for each in records if each.event.verdict_issued.verdict.state == STATE_HOLD
        }
        for run in (runs[each] for each in held if each in runs and runs[each].state != "hold"):
            self.bell()
            if run is not self.session.run or self._shown != RUN:
                self.notify(printable(f"■ {run.label} is on hold"), severity="error", markup=False)

    @work
    async def _pulse(self) -> None:
        """A stopped process or a cut cable leaves a stream open, and the screen must not go on saying live."""
        if self._pulse_sent is not None:
            self.redraw_soon()
        elif self.session.presence.mode == "live":
            self._pulse_sent = sent = time.monotonic()
            with suppress(InputError):
                await asyncio.to_thread(self.session.link.ask, head)
            self._pulse_sent = None
            if time.monotonic() - sent > PULSE_SECONDS:
                self.redraw_soon()
