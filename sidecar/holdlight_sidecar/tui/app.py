"""The application: keys, pages, and redrawing when the log moves."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.message import Message
from textual.widgets import Footer

from holdlight.v1.events_pb2 import Record
from holdlight_sidecar.runs.names import matching_runs
from holdlight_sidecar.runs.state import RunState
from holdlight_sidecar.text import printable
from holdlight_sidecar.tui import dialogs, look
from holdlight_sidecar.tui.link import Link, News, Presence
from holdlight_sidecar.tui.page import Label, Page
from holdlight_sidecar.tui.pages.cases import CasesPage
from holdlight_sidecar.tui.pages.run import RunPage
from holdlight_sidecar.tui.pages.runs import RunsPage
from holdlight_sidecar.tui.pages.streams import EventsPage, RolloutsPage
from holdlight_sidecar.tui.pages.sweeps import SweepsPage
from holdlight_sidecar.tui.pages.why import WhyPage
from holdlight_sidecar.tui.session import PULSE_SECONDS, Session

GAP_SECONDS = 0.1
BULK_SECONDS = 0.5
# These can arrive by the hundred, and wait to be drawn together.
_BULK = ("rollouts_logged", "samples_graded", "scores_submitted", "checkpoint_released")
PAGES: list[type[Page]] = [RunsPage, RunPage, CasesPage, RolloutsPage, EventsPage, SweepsPage, WhyPage]
RUNS, RUN, EVENTS = 0, 1, 4


class Pace:
    """A timer that gathers requests to redraw into one."""

    def __init__(self, redraw: Callable[[], object]) -> None:
        self._redraw = redraw
        self._timer: asyncio.TimerHandle | None = None
        self._due = self._last = 0.0

    def now(self) -> None:
        self._within(0)

    def after(self, records: Sequence[Record]) -> None:
        bulk = all(record.event.WhichOneof("kind") in _BULK for record in records)
        self._within(BULK_SECONDS if bulk else max(self._last + GAP_SECONDS - time.monotonic(), 0))

    def _within(self, seconds: float) -> None:
        due = time.monotonic() + seconds
        if self._timer and self._due <= due:
            return
        if self._timer:
            self._timer.cancel()
        self._due, self._timer = due, asyncio.get_running_loop().call_later(seconds, self._fire)

    def _fire(self) -> None:
        self._timer, self._last = None, time.monotonic()
        self._redraw()


def _status_line(session: Session, width: int) -> Text:
    presence, sidecar = session.presence, session.overview.sidecar
    marks = {
        "live": ("● live", look.GOOD),
        "log": ("○ finished log", look.INK),
        "waiting": ("◌ waiting", look.DOUBT),
    }
    mark = ("◌ not answering", look.BAD) if session.silent else marks[presence.mode]
    about = [look.line(presence.detail, look.DOUBT if presence.mode == "waiting" else look.MUTED)]
    if sidecar.model and presence.mode != "waiting":
        about.append(look.line(f"{sidecar.engine} {sidecar.model}", look.MUTED))
    runs = session.overview.shown
    counts = Counter(run.state for run in runs if run.state == "hold" or not run.failure)
    marked = [
        ("✗", len(runs) - counts.total(), "cut short", look.DOUBT),
        *((look.SYMBOLS[state], counts[state], state, look.COLOURS[state]) for state in look.SYMBOLS),
    ]
    tally = [
        Text(f"{symbol} {count} {name}" if width >= 110 else f"{symbol} {count}", colour)
        for symbol, count, name, colour in reversed(marked)
        if count
    ]
    left = Text.assemble((" Holdlight  ", "bold"), mark, "  ", look.joined(*about))
    return _spread(left, Text("  ").join(tally), width)


def _tabs_line(session: Session, shown: int, width: int) -> Text:
    left = Text()
    for index, page in enumerate(PAGES):
        style = f"bold {look.BACKGROUND} on {look.SCORE}" if index == shown else look.MUTED
        tab = Text(f" {index + 1} {page.NAME} ", style)
        if index != shown:
            tab.apply_meta({"@click": f"app.page({index})"})
        left += tab
    run = session.run
    label = look.line(run.label, "bold") if run and PAGES[shown].OF_ONE_RUN else Text()
    label.truncate(max(width - left.cell_len - 2, 1), overflow="ellipsis")
    return _spread(left, label, width)


def _notice_line(session: Session, of_one_run: bool) -> Text:
    """Whatever makes the page something other than the present truth."""
    history, told = session.history if of_one_run else None, session.verdict if of_one_run else None
    if session.problem and session.presence.mode != "waiting":
        return look.line(f" {session.problem}")
    if not (session.cursor and history and told and session.run):
        lost = session.silent or (session.was_live and session.presence.mode != "live")
        unwatched = lost and not all(run.ended for run in session.overview.shown)
        return Text(" Out of touch with the sidecar. Runs may have moved on since this." if unwatched else "")
    where = f"verdict {session.place + 1:,} of {len(history.verdicts):,}"
    then = f" ◀ As of {look.clock(told.logged_at_us)}, {where}"
    return Text(f"{then}. Now: {session.run.state}; end returns.")


def _vacancy_line(session: Session, wanted: str | None) -> Text:
    presence = session.presence
    if presence.mode == "waiting":
        return look.block(f"Waiting: {presence.detail}")
    if wanted:
        return look.block(f"Waiting for the run {wanted}")
    if presence.mode == "log":
        return Text("This log has no runs.")
    return look.block(
        f'No runs yet. A trainer starts one with\n\nholdlight.connect("{presence.detail}", run="NAME")'
    )


def _alarms_of(run: RunState) -> Iterator[tuple[str, bool]]:
    """Yields each thing that is amiss with a run, and whether it is a hold."""
    if run.state == "hold":
        yield "should stop" if run.standing.stop else "is on hold", True
    for warning in run.warnings.values():
        yield f"has a warning: {warning.kind.replace('_', ' ')}", False


def _spread(left: Text, right: Text, width: int) -> Text:
    left.truncate(max(width - right.cell_len - 2, 1), overflow="ellipsis", pad=True)
    return Text.assemble(left, " ", right)


@dataclass
class Heard(Message):
    """News from the link's thread, on its way to the UI's."""

    news: News


class Watch(App[None]):
    """The application that `holdlight watch` runs."""

    TITLE = "Holdlight"
    CSS_PATH = "watch.tcss"
    AUTO_FOCUS = "Ask Input, #help"
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [
        *(Binding(str(index + 1), f"page({index})", show=False) for index in range(len(PAGES))),
        Binding("left", "step(-1)", "reads", key_display="← →"),
        Binding("h", "step(-1)", show=False),
        Binding("right,l", "step(1)", show=False),
        Binding("home", "step(-1_000_000_000)", show=False),
        Binding("end", "step(1_000_000_000)", show=False),
        Binding("left_square_bracket", "turn(-1)", "changes", key_display="[ ]"),
        Binding("right_square_bracket", "turn(1)", show=False),
        Binding("t", "to_step", show=False),
        Binding("n", "other_run(1)", show=False),
        Binding("p", "other_run(-1)", show=False),
        Binding("s", "next_set", "set"),
        Binding("a", "acknowledge", "ack"),
        Binding("escape", "go_back", "back", show=False),
        Binding("question_mark", "help", "help"),
        Binding("q", "quit", "quit"),
        Binding("ctrl+c", "quit", show=False),
    ]

    def __init__(self, data: Path, address: str | None = None, run: str | None = None) -> None:
        super().__init__()
        self.HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (130, "-wide")]
        self.VERTICAL_BREAKPOINTS = [(0, "-short"), (44, "-tall")]
        self.register_theme(look.THEME)
        self.theme = look.THEME.name
        link = Link(data, address, lambda news: self.post_message(Heard(news)))
        self._pace = Pace(lambda: self.call_later(self._redraw))
        self.session = Session(link, self._pace.now, self.run_worker)
        self._wanted = run
        self._opened: str | None = None
        self._pages = [page(self.session) for page in PAGES]
        self._shown = RUNS
        self._status, self._tabs = Label("status", "line"), Label("tabs", "line")
        self._notice, self._vacancy = Label("notice", "line"), Label("vacancy")
        self._keys: tuple[object, ...] = ()
        self._alarms: set[tuple[str, str, bool]] | None = None

    @property
    def page(self) -> Page:
        return self._pages[self._shown]

    def compose(self) -> ComposeResult:
        yield from (self._status, self._tabs, self._notice, self._vacancy, self.page, Footer())

    def on_load(self) -> None:
        self.session.link.start()

    def on_mount(self) -> None:
        self.set_interval(PULSE_SECONDS, self.session.take_pulse)

    def on_unmount(self) -> None:
        self.session.link.stop()

    def on_resize(self) -> None:
        self._pace.now()

    async def on_heard(self, heard: Heard) -> None:
        session, news = self.session, heard.news
        if isinstance(news, Exception):
            raise news
        if isinstance(news, Presence):
            if news.overview is None and news == session.presence:
                return
            session.attach(news)
            self._pace.now()
        else:
            session.apply(news)
            self._pace.after(news)
        self._announce_alarms()
        # A name follows its newest launch, until the user picks another run.
        named = matching_runs(session.overview.runs.values(), self._wanted) if self._wanted else []
        found = named[-1] if named else None
        if found and found.id != self._opened and self._opened in (None, session.run_id):
            self._opened = found.id
            session.choose(found.id)
            await self.action_page(RUN)

    def _redraw(self) -> None:
        session, page, width = self.session, self.page, self.size.width
        vacant = not session.overview.runs and not (self._shown == EVENTS and session.attachments)
        self._vacancy.display, page.display = vacant, not vacant
        if vacant:
            self._vacancy.say(_vacancy_line(session, self._wanted))
        elif page.is_mounted:
            page.redraw()
            if self.screen_stack[0].focused is None:
                page.take_focus()
        self._status.say(_status_line(session, width))
        self._tabs.say(_tabs_line(session, self._shown, width))
        notice = _notice_line(session, page.OF_ONE_RUN)
        if self._wanted and not (self._opened or vacant or notice):
            notice = look.line(f" Waiting for the run {self._wanted}")
        self._notice.display = bool(notice)
        self._notice.say(notice)
        keys = tuple(self.check_action(action, ()) for action in ("acknowledge", "step", "next_set"))
        if keys != self._keys:
            self._keys = keys
            self.refresh_bindings()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        run = self.session.run
        if action == "acknowledge":
            return run is not None and run.state == "hold"
        if action == "next_set":
            return isinstance(self.page, RunPage | CasesPage) and run is not None and len(run.sets) > 1
        return action not in ("step", "turn", "to_step", "other_run") or (
            run is not None and self.page.OF_ONE_RUN
        )

    async def action_page(self, index: int) -> None:
        self.page.display = False
        self._shown = index
        if not self.page.is_attached:
            await self.screen_stack[0].mount(self.page)
        self.page.display = True
        self.page.take_focus()
        self._pace.now()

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
            ids = [each.id for each in self.session.overview.runs.values() if each is run or not each.hidden]
            self.session.choose(ids[(ids.index(run.id) + direction) % len(ids)])
            self._pace.now()

    def action_next_set(self) -> None:
        self.session.next_set(1)

    def action_help(self) -> None:
        self.push_screen(dialogs.Help())

    def action_to_step(self) -> None:
        self.run_worker(dialogs.go_to_step(self, self.session))

    def action_acknowledge(self) -> None:
        if run := self.session.run:
            self.run_worker(dialogs.acknowledge(self, self.session, run))

    def _announce_alarms(self) -> None:
        """Tell of each hold, stop and warning that has begun since the log was first shown."""
        session, runs = self.session, self.session.overview.shown
        alarms = {(run.id, what, is_hold) for run in runs for what, is_hold in _alarms_of(run)}
        for run_id, what, is_hold in alarms - self._alarms if self._alarms is not None else ():
            run = session.overview.runs[run_id]
            if is_hold:
                self.bell()
            if run is not session.run or self._shown != RUN:
                message = printable(f"{run.label} {what}")
                self.notify(message, severity="error" if is_hold else "warning", markup=False)
        self._alarms = alarms if session.attachments else None
