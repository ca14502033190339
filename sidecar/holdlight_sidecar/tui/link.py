"""Staying attached to a log while its sidecar starts, stops or moves to another port."""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, TypeVar

from holdlight.v1.events_pb2 import Record
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.log.folder import DataFolder
from holdlight_sidecar.source import LiveSource, Source, Unreachable, open_source
from holdlight_sidecar.views.overview import Overview, is_resume, overview

POLL_SECONDS = 0.25
RETRY_SECONDS = 1.0
Result = TypeVar("Result")


@dataclass(frozen=True)
class Presence:
    """Whether there is a sidecar or a log to watch, and where."""

    mode: Literal["live", "log", "waiting"]
    detail: str
    overview: Overview | None = None
    """Comes with each fresh attachment. Records that follow continue it."""


News = Presence | Sequence[Record] | Exception
"""An exception is a fault of ours, which has ended the link."""


class Link:
    """The TUI's connection to a log. `tell` is called from a thread of the link's own."""

    def __init__(self, data: Path, address: str | None, tell: Callable[[News], object]) -> None:
        self._folder, self._address, self._tell = DataFolder(data), address, tell
        self._source: Source | None = None
        self._attachment = ExitStack()
        self._stopped = threading.Event()
        # File locks belong to the process, so one thread closing the log would unlock it for another.
        self._file = threading.Lock()
        self._thread = threading.Thread(target=self._follow, name="link", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._attachment.close()
        self._thread.join(timeout=2)

    def ask(self, question: Callable[[Source], Result]) -> Result:
        if (source := self._source) is None:
            raise Unreachable("waiting for the sidecar")
        with nullcontext() if isinstance(source, LiveSource) else self._file:
            try:
                return question(source)
            except ValueError as error:
                if source is self._source or isinstance(error, InputError):
                    raise
                # gRPC's word for a channel that closed between two queries.
                raise Unreachable("waiting for the sidecar") from None

    def acknowledge(self, run_id: str, note: str) -> None:
        # Imported here, to keep the log's writer out of the first paint.
        from holdlight_sidecar.recording import acknowledge

        with self._file:
            acknowledge(self._folder.path, self._address, run_id, note)

    def _follow(self) -> None:
        while not self._stopped.is_set():
            try:
                if obstacle := self._obstacle():
                    self._wait(obstacle)
                else:
                    self._attach()
            except Unreachable:
                self._wait(
                    f"no sidecar answers at {self._address}" if self._address else "the sidecar stopped"
                )
            except InputError as error:
                self._wait(str(error), RETRY_SECONDS)
            except Exception as fault:
                self._tell(fault)
                return

    def _obstacle(self) -> str | None:
        writer = self._address or self._folder.live_address()
        if writer is None and not self._folder.database.exists():
            return f"no sidecar or log yet in {self._folder.path}"
        return "the sidecar is starting" if writer == "" else None

    def _attach(self) -> None:
        with self._attachment:
            seen = self._file_marks()
            self._source = source = self._attachment.enter_context(
                open_source(self._folder.path, self._address)
            )
            self._attachment.callback(setattr, self, "_source", None)
            while isinstance(source, LiveSource) and not self._stopped.is_set():
                summary = self.ask(overview)
                news = source.records(summary.seq, follow=True)
                self._tell(Presence("live", source.address, summary))
                if not self.ask(partial(self._relay, news)):
                    return
            if not self._stopped.is_set():
                self._tell(Presence("log", str(self._folder.path), self.ask(overview)))
            while not self._stopped.wait(POLL_SECONDS):
                if self._folder.live_address() is not None or self._file_marks() != seen:
                    return

    def _relay(self, news: Iterable[Sequence[Record]], _: Source) -> bool:
        """Returns whether the views must be loaded again. Otherwise the stream has ended."""
        for records in news:
            if any(map(is_resume, records)):
                return True
            self._tell(records)
        return False

    def _file_marks(self) -> list[tuple[int, int] | None]:
        """These change when `holdlight ack`, or a short-lived sidecar, writes to a finished log."""
        marks: list[tuple[int, int] | None] = []
        for path in (self._folder.database, Path(f"{self._folder.database}.wal")):
            try:
                marks.append(((found := path.stat()).st_size, found.st_mtime_ns))
            except OSError:
                marks.append(None)
        return marks

    def _wait(self, why: str, seconds: float = POLL_SECONDS) -> None:
        if not self._stopped.is_set():
            self._tell(Presence("waiting", why))
        self._stopped.wait(seconds)
