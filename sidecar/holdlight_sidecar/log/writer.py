"""Appending to the log, and telling the operator early how large it will get."""

import json
import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import structlog
from google.protobuf.json_format import MessageToDict

from holdlight.v1.events_pb2 import Event, Record
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.log import chain, database
from holdlight_sidecar.log.chain import StoredEvent
from holdlight_sidecar.log.reader import TOO_HEAVY, LogReader
from holdlight_sidecar.log.schema import EVENT_COLUMNS, ROW_GROUP_ROWS, ROW_TABLE_OF_KIND, Entry, kind_of

# DuckDB would wait for 16 MiB and then do it inside a commit. Much less makes row groups that waste disk.
COMPACT_BYTES = 5 * 2**20
# DuckDB keeps the blocks that it wrote until it reaches its limit.
SHED_EVERY_BYTES, SHED_TO = 128 * 2**20, "48MB"
# Queries share DuckDB's memory with the writer. Past this they are ended, so that no commit runs out.
QUERY_BYTES = 10**9
QUERY_CHECK_SECONDS = 0.02
_QUERY_BYTES_SQL = "SELECT sum(memory_usage_bytes) FROM duckdb_memory() WHERE tag <> 'BASE_TABLE'"

# Less would mostly measure the part of the log that is not yet compressed.
FIRST_FORECAST_BYTES = 16 * 2**20
# Each later forecast waits until the log has grown this many times as much.
FORECAST_FACTOR = 4
WARN_DAYS = 14
_DAY_US = 86_400e6

logger = structlog.get_logger()


class WriteFailed(Exception):
    """The entries may or may not be in the log. Reopen it to find out."""


class LogWriter(LogReader):
    """The log, open for appending. One thread appends, and any may read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        super().__init__(database.open_for_writing(path))
        self._writing = threading.RLock()
        self._open_cursors = 0
        self._bytes_since_shed = self._bytes_since_open = 0
        self.last_seq, self._head = 0, chain.GENESIS
        self._growth = GrowthForecast(path)
        self._find_head()

    def append(self, entries: Sequence[Entry]) -> list[Record]:
        """Returns once all the entries are durable."""
        now = time.time_ns() // 1000
        records = [
            Record(seq=seq, logged_at_us=now, event=entry.event)
            for seq, entry in enumerate(entries, self.last_seq + 1)
        ]
        with suppress(OSError):
            self._growth.note(records)
        self.store(
            [
                (stored_form(record, entry.rows_hash), entry.rows)
                for record, entry in zip(records, entries, strict=True)
            ]
        )
        return records

    def store(self, events: Sequence[tuple[StoredEvent, pa.Table | None]]) -> None:
        """Chain events that already have their numbers and times, and commit them with their rows."""
        head, linked = self._head, []
        carried: dict[str, dict[int, pa.Table]] = defaultdict(dict)
        for event, rows in events:
            head = chain.link(head, event)
            linked.append((*event, head))
            if rows is not None:
                carried[ROW_TABLE_OF_KIND[event.kind]][event.seq] = rows
        tables = {name: _numbered(rows) for name, rows in carried.items()}
        tables["events"] = pa.table(list(zip(*linked, strict=True)), schema=EVENT_COLUMNS)
        with self._writing:
            self.insert(tables)
            self.last_seq, self._head = events[-1][0].seq, head

    def insert(self, tables: Mapping[str, pa.Table]) -> None:
        """Commit rows to these tables as they are."""
        with self._writing, _as_write_failed():
            self._appender.begin()
            for name, table in tables.items():
                # A table would be scanned through pyarrow.dataset, which costs more than a small insert does.
                self._appender.from_arrow(table.to_reader()).insert_into(name)
            self._appender.commit()
            self._free_memory(sum(table.get_total_buffer_size() for table in tables.values()))

    def compact(self) -> None:
        """Compress the write-ahead log into the file, if it is due. Best done while nothing waits."""
        with suppress(FileNotFoundError), self._writing, _as_write_failed():
            if database.wal_of(self.path).stat().st_size >= COMPACT_BYTES:
                self._appender.execute("CHECKPOINT")

    def close(self) -> None:
        with self._closed("the log was closed"):
            pass

    def reopen(self) -> None:
        """After a failed write, find out what the log really holds."""
        with self._closed("the sidecar could not write to its log"):
            self._open_again()

    def replace_file(self, finish_copy: Callable[[], Path]) -> None:
        """Go on in another file. Nothing is appended from before `finish_copy` is called until then."""
        with self._writing, _as_write_failed():
            copy = finish_copy()
            with self._closed("old rollout text was moved out of the log meanwhile; run it again", grace=2):
                try:
                    database.move(copy, self.path)
                finally:
                    self._open_again()

    def _open_again(self) -> None:
        if not self.path.exists():
            raise WriteFailed(f"{self.path} was moved or deleted; put it back")
        try:
            self._connection = database.open_for_writing(self.path)
            self._find_head()
        except (duckdb.Error, InputError) as error:
            raise WriteFailed(str(error)) from error
        self._bytes_since_shed = self._bytes_since_open = 0

    def _find_head(self) -> None:
        self._appender = self._connection.cursor().execute("USE log")
        with database.reporting_damage():
            head = self._appender.execute("SELECT seq, hash FROM events ORDER BY seq DESC LIMIT 1").fetchall()
        if head:
            self.last_seq, self._head = head[0]

    def _free_memory(self, written: int) -> None:
        self._bytes_since_shed += written
        self._bytes_since_open += written
        with self._lock:
            if self._open_cursors:
                return
            if self._bytes_since_open >= database.REOPEN_EVERY_BYTES:
                self._connection.close()
                self._open_again()
            elif self._bytes_since_shed >= SHED_EVERY_BYTES:
                with suppress(duckdb.OutOfMemoryException):
                    self._appender.execute(f"SET memory_limit = '{SHED_TO}'")
                self._appender.execute(f"SET memory_limit = '{database.MEMORY_LIMIT}'")
                self._bytes_since_shed = 0

    @contextmanager
    def _query_cursor(self) -> Iterator[duckdb.DuckDBPyConnection]:
        finished = threading.Event()
        threading.Thread(target=self._watch_memory, args=[finished], name="query", daemon=True).start()
        try:
            with self._cursor() as cursor:
                yield cursor
        finally:
            finished.set()

    def _watch_memory(self, finished: threading.Event) -> None:
        with suppress(WriteFailed):
            while not finished.wait(QUERY_CHECK_SECONDS):
                with self._lock:
                    if not any(query.is_working for query in self._queries):
                        continue
                with self._cursor() as cursor:
                    [(used,)] = cursor.execute(_QUERY_BYTES_SQL).fetchall()
                if used > QUERY_BYTES:
                    self._end_queries(TOO_HEAVY)

    @contextmanager
    def _closed(self, reason: str, grace: float = 0) -> Iterator[None]:
        """Close the file once no cursor is open, and keep readers waiting. Queries get `grace` seconds."""
        deadline = time.monotonic() + grace
        while True:
            with self._writing, self._lock:
                if not self._open_cursors:
                    self._connection.close()
                    yield
                    return
            if time.monotonic() >= deadline:
                self._end_queries(reason)
            time.sleep(0.001)

    @contextmanager
    def _cursor(self) -> Iterator[duckdb.DuckDBPyConnection]:
        """Between a failed commit and the reopening, reads fail too."""
        with self._lock:
            self._open_cursors += 1
        try:
            with _as_write_failed(), super()._cursor() as cursor:
                yield cursor
        finally:
            with self._lock:
                self._open_cursors -= 1


def stored_form(record: Record, rows_hash: bytes) -> StoredEvent:
    event, kind = record.event, kind_of(record.event)
    body = event.SerializeToString(deterministic=True)
    detail = json.dumps(_fields(event, kind), ensure_ascii=False, separators=(",", ":"))
    return StoredEvent(
        record.seq, record.logged_at_us, kind, event.run_id, event.step, detail, body, rows_hash
    )


def _fields(event: Event, kind: str) -> dict[str, object]:
    if not kind:  # It stands in for an event that was lost.
        return {}
    return MessageToDict(
        getattr(event, kind), always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )


@contextmanager
def _as_write_failed() -> Iterator[None]:
    try:
        yield
    except duckdb.Error as error:
        raise WriteFailed(str(error)) from error


def _numbered(rows_by_seq: Mapping[int, pa.Table]) -> pa.Table:
    counts = np.array([rows.num_rows for rows in rows_by_seq.values()])
    rows = pa.concat_tables(rows_by_seq.values()).combine_chunks()
    positions = np.arange(rows.num_rows) - np.repeat(counts.cumsum() - counts, counts)
    rows = rows.add_column(0, "position", pa.array(positions.astype(np.int32)))
    rows = rows.add_column(0, "seq", pa.array(np.repeat(list(rows_by_seq), counts)))
    # DuckDB compresses batches of this size side by side, straight into the file and not its WAL.
    return pa.Table.from_batches(rows.to_batches(ROW_GROUP_ROWS), rows.schema)


class GrowthForecast:
    """Projects the log's size from its growth since the first rollouts that this sidecar took."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._latest_steps: dict[str, int] = {}
        self._start: tuple[int, int] | None = None
        self._due_bytes = FIRST_FORECAST_BYTES

    def note(self, records: Sequence[Record]) -> None:
        """Call this before the records are written."""
        steps = {
            each.event.run_id: each.event.step for each in records if each.event.HasField("rollouts_logged")
        }
        # Rollouts come in bursts, so the rate is measured from the start of one step to the start of another.
        if steps.items() <= self._latest_steps.items():
            return
        self._latest_steps |= steps
        now, size = records[0].logged_at_us, self._path.stat().st_size
        if self._start is None or size < self._start[1]:
            self._start, self._due_bytes = (now, size), FIRST_FORECAST_BYTES
        elapsed_us, grown = now - self._start[0], size - self._start[1]
        if grown >= self._due_bytes and elapsed_us > 0:
            self._due_bytes = grown * FORECAST_FACTOR
            self._announce(size, grown * _DAY_US / elapsed_us)

    def _announce(self, size: int, bytes_a_day: float) -> None:
        days_left = shutil.disk_usage(self._path).free / bytes_a_day
        figures = {
            "gb_now": round(size / 1e9, 2),
            "gb_in_a_week": round((size + 7 * bytes_a_day) / 1e9, 1),
            "disk_full_in_days": round(days_left, 1),
        }
        if days_left < WARN_DAYS:
            cure = "move old text with `holdlight log archive`, or lower --rollout-text-share"
            logger.warning("at this rate the log will fill its disk", **figures, cure=cure)
        else:
            logger.info("the log's projected size", **figures)
