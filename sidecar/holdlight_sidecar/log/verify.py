"""Checking each event and its rows against the hash chain, over any way of querying the log."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.log import chain
from holdlight_sidecar.log.chain import StoredEvent
from holdlight_sidecar.log.reader import LogDamaged, Select, fetch_table
from holdlight_sidecar.log.schema import (
    ROLLOUT_COLUMNS,
    ROW_COLUMNS,
    ROW_TABLE_OF_KIND,
    Archive,
    hash_of_rows,
    without_text,
)

EVENTS_AT_ONCE = 1024
# A seq this far past the number of events is a wrong value, not a sign of that many missing ones.
MAX_MISSING_EVENTS = 100_000
# Text is fetched as bytes, since damage can leave it invalid.
_EVENTS_SQL = """
    SELECT seq, epoch_us(logged_at), encode(kind), encode(run_id), step, encode(detail), body, rows_hash, hash
    FROM events WHERE seq BETWEEN ? AND ?
"""


@dataclass
class CheckedEvent:
    """One place in the log: what is stored there, and what is wrong with it, as the end of a sentence."""

    seq: int
    event: StoredEvent | None = None
    hash: bytes = b""
    previous_hash: bytes = b""
    rows: pa.Table | None = None
    event_problem: str = ""
    rows_problem: str = ""
    archive_problem: str = ""

    @property
    def problem(self) -> str:
        return self.event_problem or self.rows_problem or self.archive_problem


@dataclass
class Problem:
    """One thing that is wrong with one or more events of a run, or of no known run."""

    run: str
    text: str
    first_seq: int
    of_archive: bool = False
    events: int = 0

    def __str__(self) -> str:
        run = f"in the run {self.run}, " if self.run else ""
        others = f" (and so with {self.events - 1:,} later events)" if self.events > 1 else ""
        return f"{run}event {self.first_seq} {self.text}{others}"


@dataclass(frozen=True)
class Verification:
    """The outcome of checking a log. `head` is the last event's hash."""

    events: int
    head: bytes
    problems: list[Problem]


def verify(
    select: Select, archive_folder: Path | None = None, on_event: Callable[[int, int], None] = lambda *_: None
) -> Verification:
    """Find every event that is altered, unreadable, missing, repeated or out of place, or whose rows are."""
    last, head, labels = last_seq(select), chain.GENESIS, run_labels(select)
    problems: dict[tuple[str, str], Problem] = {}
    for checked in check_events(select, 1, last, archive_folder):
        on_event(checked.seq, last)
        head, run, text = checked.hash, "", checked.problem
        if not text:
            continue
        if event := checked.event:
            run, text = labels.get(event.run_id, event.run_id), f"({event.kind}) {text}"
        of_archive = checked.problem == checked.archive_problem
        problems.setdefault((run, text), Problem(run, text, checked.seq, of_archive)).events += 1
    for table in ("events", *ROW_COLUMNS):
        sql = f"SELECT min(seq) FROM {table} WHERE seq < 1 OR seq > ?"
        if (stray := _number(select, sql, last + MAX_MISSING_EVENTS)) is not None:
            problems["", table] = Problem("", f"is out of place in {table}", stray)
    return Verification(last, head, list(problems.values()))


def has_hash(select: Select, hexadecimal: str, last: int) -> bool:
    """Whether an event up to `last` has this hash."""
    return bool(
        fetch_table(select, "SELECT seq FROM events WHERE hash = unhex(?) AND seq <= ?", hexadecimal, last)
    )


def run_labels(select: Select) -> dict[str, str]:
    """Each run's label by its id. Damaged or altered events can leave it empty."""
    try:
        return {
            row["run_id"]: row["run"]
            for row in fetch_table(select, "SELECT run_id, run FROM runs").to_pylist()
        }
    except InputError:
        return {}


def last_seq(select: Select) -> int:
    """The highest seq that an event or a row has."""
    count = _number(select, "SELECT count(*) FROM events") or 0
    highest = [
        _number(select, f"SELECT max(seq) FROM {table} WHERE seq <= ?", count + MAX_MISSING_EVENTS)
        for table in ("events", *ROW_COLUMNS)
    ]
    return max(highest[0] or count, *(each or 0 for each in highest))


def archives(select: Select) -> list[Archive]:
    return [Archive(**row) for row in fetch_table(select, "FROM archives ORDER BY first_seq").to_pylist()]


def check_events(
    select: Select, first: int, last: int, archive_folder: Path | None = None
) -> Iterator[CheckedEvent]:
    """Each seq in turn. Only one event's rows are in memory at a time, and damage does not end the walk."""
    archived = _ArchivedText(select, archive_folder)
    before = _stored_events(select, first - 1, first - 1).get(first - 1)
    # Either may be the damaged one, the hash stored with the event before or its other columns.
    previous = [before[0][1] if before else chain.GENESIS]
    for start in range(first, last + 1, EVENTS_AT_ONCE):
        end = min(start + EVENTS_AT_ONCE - 1, last)
        events = _stored_events(select, start, end)
        tables = {name: _SpanOfRows(select, name, start, end) for name in ROW_COLUMNS}
        for seq in range(start, end + 1):
            if not (copies := events.get(seq)):
                yield CheckedEvent(seq, event_problem="cannot be read" if seq in events else "is missing")
                previous = []
                continue
            event, stored_hash = copies[0]
            checked = CheckedEvent(seq, event, stored_hash, previous[0] if previous else b"")
            links = [chain.link(each, event) for each in previous]
            if len(copies) > 1:
                checked.event_problem = "is repeated"
            elif stored_hash not in links:
                checked.event_problem = (
                    "was altered or moved" if links else "follows a gap and cannot be checked"
                )
            previous = [stored_hash] if stored_hash in links else [stored_hash, *links[:1]]
            _check_rows(checked, event, tables, archived)
            yield checked


class _RowStream:
    """Batches of rows in the log's order, taken a given number at a time."""

    def __init__(self, batches: Iterator[pa.RecordBatch]) -> None:
        self._batches = batches
        self._batch: pa.RecordBatch | None = None

    def take(self, seq: int, count: int) -> pa.Table | None:
        """None unless the next rows, apart from any of earlier events, are this event's, in order."""
        pieces, wanted = [], count
        while wanted:
            self._batch = self._batch or next(self._batches, None)
            if self._batch is None:
                return None
            earlier = int(np.searchsorted(np.asarray(self._batch["seq"]), seq))
            pieces.append(piece := self._batch.slice(earlier, wanted))
            self._batch, wanted = self._batch.slice(earlier + len(piece)), wanted - len(piece)
        rows = pa.Table.from_batches(pieces)
        in_place = (rows["seq"].to_numpy() == seq) & (rows["position"].to_numpy() == np.arange(count))
        return rows if in_place.all() else None


class _SpanOfRows:
    """One table's rows for a span of events. After disorder or damage, each event's are fetched alone."""

    def __init__(self, select: Select, table: str, first: int, last: int) -> None:
        self._select, self._table = select, table
        self.counts: dict[int, int] = {}
        self._stream = None
        with suppress(LogDamaged):
            where = f"FROM {table} WHERE seq BETWEEN {first} AND {last}"
            counts = fetch_table(select, f"SELECT seq, count(*) {where} GROUP BY seq")
            self.counts = dict(zip(*counts.to_pydict().values(), strict=True))
            self._stream = _RowStream(select(where, []))

    def rows(self, seq: int) -> pa.Table | None:
        if self._stream:
            if seq not in self.counts:
                return None
            with suppress(LogDamaged):
                if rows := self._stream.take(seq, self.counts[seq]):
                    return rows
            self._stream = None
        return fetch_table(self._select, f"FROM {self._table} WHERE seq = ?", seq).sort_by("position") or None


class _ArchivedText:
    """The Parquet files of a log, read in step with its events."""

    def __init__(self, select: Select, folder: Path | None) -> None:
        self._archives: list[Archive] = []
        with suppress(LogDamaged):
            self._archives = archives(select)
        self._folder = folder
        self._file: Path | None = None

    def file_of(self, seq: int) -> Path | None:
        for archive in self._archives:
            if archive.first_seq <= seq <= archive.last_seq:
                moved = self._folder and self._folder / Path(archive.path).name
                return moved if moved and moved.exists() else Path(archive.path)
        return None

    def rows(self, file: Path, seq: int, count: int) -> pa.Table | None:
        if file != self._file:
            self._file, self._stream = file, _RowStream(_read_archive(file))
        with suppress(OSError, KeyError, pa.ArrowException):
            if rows := self._stream.take(seq, count):
                return rows.select(ROLLOUT_COLUMNS.names).cast(ROLLOUT_COLUMNS)
        return None


def _read_archive(file: Path) -> Iterator[pa.RecordBatch]:
    with parquet.ParquetFile(file) as rows:
        for group in range(rows.num_row_groups):
            yield from rows.read_row_group(group, ["seq", "position", *ROLLOUT_COLUMNS.names]).to_batches()


def _check_rows(
    checked: CheckedEvent, event: StoredEvent, tables: dict[str, _SpanOfRows], archived: _ArchivedText
) -> None:
    name, found, expected = ROW_TABLE_OF_KIND.get(event.kind), b"", event.rows_hash
    try:
        if name and (rows := tables[name].rows(event.seq)):
            checked.rows = rows.select(ROW_COLUMNS[name].names)
            found = hash_of_rows(name, checked.rows)
    except LogDamaged:
        checked.rows_problem = "has rows that cannot be read"
        return
    if name == "rollout_rows" and checked.rows and (file := archived.file_of(event.seq)):
        whole = archived.rows(file, event.seq, len(checked.rows))
        if whole is None or hash_of_rows(name, whole) != expected:
            state = "was altered" if file.exists() else "is not there; give its folder with --archive"
            checked.archive_problem = f"has its text in {file}, which {state}"
            return
        expected = hash_of_rows(name, without_text(whole))
    if found != expected:
        checked.rows_problem = "has rows that were altered, added or removed"
    for other, span in tables.items():
        if other != name and event.seq in span.counts:
            checked.rows_problem = f"has rows in {other} that it never carried"


def _stored_events(select: Select, first: int, last: int) -> dict[int, list[tuple[StoredEvent, bytes]]]:
    """The copies of each event, with their hashes. One that cannot be read has an empty list."""
    events: dict[int, list[tuple[StoredEvent, bytes]]] = defaultdict(list)
    try:
        columns = [each.to_pylist() for each in fetch_table(select, _EVENTS_SQL, first, last).columns]
    except LogDamaged:
        if first == last:
            return {first: []}
        middle = (first + last) // 2
        return _stored_events(select, first, middle) | _stored_events(select, middle + 1, last)
    for row in zip(*columns, strict=True):
        if None not in row:
            seq, logged_at_us, kind, run_id, step, detail, body, rows_hash, stored_hash = row
            kind, run_id, detail = (each.decode(errors="replace") for each in (kind, run_id, detail))
            event = StoredEvent(seq, logged_at_us, kind, run_id, step, detail, body, rows_hash)
            events[seq].append((event, stored_hash))
    return dict(events)


def _number(select: Select, sql: str, *parameters: object) -> int | None:
    """None where damage hides it, which the walk over the events then reports."""
    with suppress(LogDamaged):
        number: int | None = fetch_table(select, sql, *parameters).column(0)[0].as_py()
        return number
    return None
