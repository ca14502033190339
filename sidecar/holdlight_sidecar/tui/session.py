"""What the pages show: the overview, the chosen run, and the read that the user has stepped back to."""

import asyncio
from bisect import bisect_right
from collections.abc import Callable, Coroutine, Hashable, Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

from holdlight.v1.events_pb2 import Record
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.log.queries import head
from holdlight_sidecar.runs.state import RunState
from holdlight_sidecar.source import Source
from holdlight_sidecar.tui.link import Link, Presence
from holdlight_sidecar.views.overview import Overview
from holdlight_sidecar.views.read_model import ReadModel
from holdlight_sidecar.views.timeline import Moment, RunVerdict, Timeline

KEPT_TIMELINES = 24
PULSE_SECONDS = 5
Value = TypeVar("Value")


class Session:
    """Used on the UI's thread only. `changed` asks for a redraw, and `spawn` runs a coroutine beside it."""

    def __init__(
        self, link: Link, changed: Callable[[], None], spawn: Callable[[Coroutine[Any, Any, None]], object]
    ) -> None:
        self.link, self.changed, self.spawn = link, changed, spawn
        self.presence = Presence("waiting", "opening the log")
        self.overview = Overview()
        self.attachments = 0
        self.was_live = False
        self.run_id: str | None = None
        self._chosen_set = ""
        self.cursor: int | None = None
        """The seq of the verdict stepped back to. None follows the latest."""
        self.problem = ""
        """Why the last query failed, until one succeeds."""
        self.silent = False
        self._awaiting_pulse = False
        self._models: dict[str, ReadModel] = {}
        self._outdated: set[str] = set()
        self._missed: dict[str, list[Record]] = {}

    def attach(self, presence: Presence) -> None:
        self.presence = presence
        self.was_live |= presence.mode == "live"
        if presence.overview is not None:
            self.overview, self.problem = presence.overview, ""
            self.attachments += 1
            self._outdated, self._missed = set(self._models), {}
            if self.run is None:
                self.choose(None)

    def apply(self, records: Sequence[Record]) -> None:
        current = [model for run_id, model in self._models.items() if run_id not in self._outdated]
        for record in records:
            self.overview.apply(record)
            for model in current:
                model.apply(record)
        for missed in self._missed.values():
            missed.extend(records)

    def choose(self, run_id: str | None) -> None:
        if run_id != self.run_id:
            self.run_id, self.cursor, self._chosen_set = run_id, None, ""

    @property
    def run(self) -> RunState | None:
        return self.overview.runs.get(self.run_id or "")

    @property
    def history(self) -> Timeline | None:
        return self.timeline(self.run_id) if self.run_id else None

    @property
    def set_name(self) -> str:
        """The set on show: the one that the user chose, else the one that holds the run, else the target."""
        if (history := self.history) is None:
            return ""
        names, hold = [track.name for track in history.run.sets], history.run.hold
        wanted = (self._chosen_set, hold.set if hold else "")
        return next((name for name in wanted if name in names), history.run.target.name)

    def choose_set(self, name: str) -> None:
        self._chosen_set = name
        self.changed()

    def next_set(self, direction: int) -> None:
        if (history := self.history) and (names := [track.name for track in history.run.sets]):
            self.choose_set(names[(names.index(self.set_name) + direction) % len(names)])

    @property
    def read(self) -> Moment | None:
        """The latest read of the set on show."""
        return history.latest_read(self.seq, self.set_name) if (history := self.history) else None

    @property
    def seq(self) -> int:
        """How much of the log the pages may show."""
        return self.cursor or self.overview.seq

    @property
    def place(self) -> int:
        """The index of the verdict on show, or -1."""
        history = self.history
        return bisect_right(history.verdicts, self.seq, key=lambda each: each.seq) - 1 if history else -1

    @property
    def verdict(self) -> RunVerdict | None:
        history, place = self.history, self.place
        return history.verdicts[place] if history and place >= 0 else None

    def go_to(self, place: int) -> None:
        """The last verdict, or any place past it, follows the run again."""
        if history := self.history:
            place = max(place, 0)
            self.cursor = history.verdicts[place].seq if place < len(history.verdicts) - 1 else None
            self.changed()

    def go_to_step(self, step: float) -> None:
        """The nearest verdict, and of several at one step the latest."""
        if (history := self.history) and history.verdicts:
            distances = [(abs(each.step - step), -place) for place, each in enumerate(history.verdicts)]
            self.go_to(-min(distances)[1])

    def go_to_turn(self, direction: int) -> None:
        """The nearest change of state in that direction, or else that end."""
        verdicts = history.verdicts if (history := self.history) else []
        states = [(each.state, each.verdict.stop) for each in verdicts]
        place = self.place + direction
        while 0 < place < len(states) and states[place] == states[place - 1]:
            place += direction
        self.go_to(place)

    def timeline(self, run_id: str) -> Timeline | None:
        """None until it has loaded."""
        wanted = run_id not in self._models or run_id in self._outdated
        if wanted and run_id not in self._missed and self.presence.mode != "waiting":
            self._missed[run_id] = []
            self.spawn(self._load(run_id, self._missed[run_id]))
        if run_id in self._models:
            self._models[run_id] = self._models.pop(run_id)
        return self._models[run_id].timelines[run_id] if run_id in self._models else None

    def take_pulse(self) -> None:
        """A stopped process or a cut cable leaves a stream open, and that must not pass for live."""
        if self._awaiting_pulse:
            self.silent = True
            self.changed()
        elif self.presence.mode == "live":
            self._awaiting_pulse = True
            self.spawn(self._await_pulse())

    async def _await_pulse(self) -> None:
        with suppress(InputError):
            await asyncio.to_thread(self.link.ask, head)
        if self.silent:
            self.changed()
        self.silent = self._awaiting_pulse = False

    async def ask(self, question: Callable[[Source], Value]) -> Value | None:
        try:
            value = await asyncio.to_thread(self.link.ask, question)
        except InputError as error:
            self.problem = str(error)
            return None
        finally:
            self.changed()
        self.problem = ""
        return value

    async def _load(self, run_id: str, missed: list[Record]) -> None:
        model = await self.ask(lambda source: ReadModel(source, [run_id], timelines=True))
        if model is None:
            await asyncio.sleep(2)
            self.changed()
        if self._missed.get(run_id) is not missed:
            return
        del self._missed[run_id]
        if model:
            for record in missed:
                model.apply(record)
            self._models[run_id] = model
            self._outdated.discard(run_id)
            if len(self._models) > KEPT_TIMELINES:
                del self._models[next(iter(self._models))]


class Question(Generic[Value]):
    """A query that a page may repeat at every redraw. At most one is under way, off the UI's thread."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._asked: Hashable = None
        self._busy = False
        self._answer: tuple[Hashable, Value] | None = None

    def answer(self, subject: Hashable, version: Hashable, ask: Callable[[Source], Value]) -> Value | None:
        """The last answer about `subject`, even while one for a newer `version` is on its way."""
        session = self._session
        asked = (session.attachments, subject, version)
        if asked != self._asked and not self._busy and session.presence.mode != "waiting":
            self._asked, self._busy = asked, True
            session.spawn(self._ask(subject, ask))
        return self._answer[1] if self._answer and self._answer[0] == subject else None

    async def _ask(self, subject: Hashable, ask: Callable[[Source], Value]) -> None:
        value = await self._session.ask(ask)
        self._busy = False
        if value is not None:
            self._answer = subject, value
