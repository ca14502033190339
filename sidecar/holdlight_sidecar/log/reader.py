"""Reading the log."""

import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Self
from weakref import WeakSet

import duckdb
import pyarrow as pa

from holdlight.v1.events_pb2 import Record
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.log import database
from holdlight_sidecar.log.database import LogDamaged as LogDamaged

BATCH_ROWS = 2048
BATCH_BYTES = 2 * 2**20
# DuckDB cuts results by rows alone, and one row can be a whole transcript.
_FETCH_ROWS = 64
TOO_HEAVY = "it takes too much memory; narrow it, or export the rows and query that file"

Select = Callable[[str, Sequence[object]], Iterator[pa.RecordBatch]]
"""Runs a statement with its parameters, on a file or through a sidecar."""
_Cursor = duckdb.DuckDBPyConnection


class Query(Iterator[pa.RecordBatch]):
    """The batches of one read-only statement. The first is empty, so that the columns are always known."""

    def __init__(
        self, cursor: AbstractContextManager[_Cursor], sql: str, parameters: Sequence[object]
    ) -> None:
        self._cursors: list[_Cursor] = []
        self._batches = _run(cursor, sql, parameters, self._cursors.append)
        self._fetching = threading.Lock()
        self._closed_because = ""

    def __next__(self) -> pa.RecordBatch:
        with self._fetching:
            try:
                if not self._closed_because:
                    return next(self._batches)
            except InputError:
                if not self._closed_because:
                    raise
            raise InputError(f"the query failed: {self._closed_because}")

    @property
    def is_working(self) -> bool:
        return self._fetching.locked()

    def close(self, reason: str = "it was cancelled") -> None:
        """End the statement's work and free its memory. Any thread may call this."""
        self._closed_because = reason
        # Repeated, because DuckDB forgets an interrupt that comes just before the statement starts.
        while not self._fetching.acquire(timeout=0.01):
            with suppress(duckdb.ConnectionException):
                for cursor in self._cursors:
                    cursor.interrupt()
        try:
            self._batches.close()
        finally:
            self._fetching.release()


class LogReader:
    """An open log. It is safe to share between threads: each query has its own cursor and snapshot."""

    def __init__(self, connection: duckdb.DuckDBPyConnection) -> None:
        self._connection = connection
        self._queries: WeakSet[Query] = WeakSet()
        self._lock = threading.RLock()

    @classmethod
    def open(cls, path: Path, *, scanning: bool = False) -> Self:
        """`scanning` is for statements that only stream rows, which need little memory."""
        return cls(database.open_for_reading(path, scanning=scanning))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._end_queries("the log was closed")
        self._connection.close()

    def records(self, after_seq: int = 0) -> Iterator[list[Record]]:
        """The events past `after_seq`, in order and in batches. No snapshot is held between batches."""
        sql = "SELECT seq, epoch_us(logged_at), body FROM events WHERE seq > ? AND seq <= ? ORDER BY seq"
        with self._cursor() as cursor:
            [(last,)] = cursor.execute("SELECT coalesce(max(seq), 0) FROM events").fetchall()
        for start in range(after_seq, last, 4 * BATCH_ROWS):
            with self._cursor() as cursor:
                rows = cursor.execute(sql, [start, min(start + 4 * BATCH_ROWS, last)]).fetchall()
            for first in range(0, len(rows), BATCH_ROWS):
                yield [record_of(*row) for row in rows[first : first + BATCH_ROWS]]

    def query(self, sql: str, parameters: Sequence[object] = ()) -> Query:
        query = Query(self._query_cursor(), sql, parameters)
        with self._lock:
            self._queries.add(query)
        return query

    def samples(self, sample_seqs: Sequence[int], columns: Sequence[str]) -> pa.Table:
        """The rows that these events carry, in order. Raises `LogDamaged` if some cannot be read."""
        return self._rows(*samples_query(sample_seqs, columns))

    def cases(self, stored_seq: int, columns: Sequence[str]) -> pa.Table:
        return self._rows(*cases_query(stored_seq, columns))

    def _rows(self, sql: str, parameters: Sequence[object]) -> pa.Table:
        with self._cursor() as cursor:
            return cursor.sql(sql, params=parameters).to_arrow_table()

    def _end_queries(self, reason: str) -> None:
        with self._lock:
            queries = list(self._queries)
        for query in queries:
            query.close(reason)

    def _query_cursor(self) -> AbstractContextManager[_Cursor]:
        return self._cursor()

    @contextmanager
    def _cursor(self) -> Iterator[_Cursor]:
        with database.reporting_damage(), self._connection.cursor() as cursor:
            cursor.execute(f"{database.SEARCH_PATH}; BEGIN TRANSACTION READ ONLY")
            yield cursor


class LogScanner:
    """Runs the many statements of one pass over a log's file, in the same memory however long that is."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.reopen()

    def select(self, sql: str, parameters: Sequence[object]) -> Iterator[pa.RecordBatch]:
        if self._bytes_read >= database.REOPEN_EVERY_BYTES:
            self.reopen()
        for batch in self._reader.query(sql, parameters):
            self._bytes_read += batch.get_total_buffer_size()
            yield batch

    def reopen(self) -> None:
        # The last one closes by itself once the statements that it is running have ended.
        self._reader, self._bytes_read = LogReader.open(self._path, scanning=True), 0

    def close(self) -> None:
        self._reader.close()


def samples_query(seqs: Sequence[int], columns: Sequence[str]) -> tuple[str, list[object]]:
    sql = f"""SELECT seq, {", ".join(columns)} FROM sample_rows
        WHERE seq BETWEEN ? AND ? AND seq IN (SELECT unnest(?::BIGINT[])) ORDER BY seq, position"""
    return sql, [min(seqs, default=0), max(seqs, default=0), list(seqs)]


def cases_query(stored_seq: int, columns: Sequence[str]) -> tuple[str, list[object]]:
    return f"SELECT {', '.join(columns)} FROM case_rows WHERE seq = ? ORDER BY position", [stored_seq]


def fetch_table(select: Select, sql: str, *parameters: object) -> pa.Table:
    return pa.Table.from_batches(list(select(sql, parameters)))


def in_groups(
    batches: Iterable[pa.RecordBatch], max_bytes: int, max_rows: float = float("inf")
) -> Iterator[list[pa.RecordBatch]]:
    """Consecutive batches, gathered until they reach either limit."""
    group, size, rows = [], 0, 0
    for batch in batches:
        group.append(batch)
        size, rows = size + batch.get_total_buffer_size(), rows + batch.num_rows
        if size >= max_bytes or rows >= max_rows:
            yield group
            group, size, rows = [], 0, 0
    if group:
        yield group


def _run(
    opening: AbstractContextManager[_Cursor],
    sql: str,
    parameters: Sequence[object],
    on_start: Callable[[_Cursor], None],
) -> Generator[pa.RecordBatch]:
    with opening as cursor:
        on_start(cursor)
        try:
            with database.reporting_damage():
                statements = cursor.extract_statements(sql)
                if [statement.type for statement in statements] != [duckdb.StatementType.SELECT]:
                    raise InputError("the log is read-only: give one SELECT statement")
                with cursor.sql(sql, params=parameters).to_arrow_reader(_FETCH_ROWS) as pieces:
                    yield pa.RecordBatch.from_pylist([], pieces.schema)
                    yield from map(pa.concat_batches, in_groups(pieces, BATCH_BYTES, BATCH_ROWS))
        except duckdb.OutOfMemoryException:
            raise InputError(f"the query failed: {TOO_HEAVY}") from None
        except (duckdb.Error, OSError) as error:  # Arrow reports an error in a later batch as OSError.
            raise InputError(f"the query failed: {error}") from None


def record_of(seq: int, logged_at_us: int, body: bytes) -> Record:
    record = Record(seq=seq, logged_at_us=logged_at_us)
    record.event.ParseFromString(body)
    return record
