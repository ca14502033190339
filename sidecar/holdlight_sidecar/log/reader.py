"""Reading the log."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import duckdb
import pyarrow as pa

from holdlight.v1.events_pb2 import Record
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.log import database

BATCH_ROWS = 2048


class LogDamaged(InputError):
    """Some of the log's stored rows cannot be read back. The rest can, and it can still be written."""


class LogReader:
    """Safe to share between threads: each query has its own cursor and snapshot."""

    def __init__(self, connection: duckdb.DuckDBPyConnection) -> None:
        self._connection = connection

    @classmethod
    def open(cls, path: Path) -> Self:
        return cls(database.open_for_reading(path))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()

    def records(self, after_seq: int = 0) -> Iterator[list[Record]]:
        """The events past `after_seq`, in order and in batches."""
        sql = "SELECT seq, epoch_us(logged_at), body FROM events WHERE seq > ? ORDER BY seq"
        with self._cursor() as cursor:
            cursor.execute(sql, [after_seq])
            while rows := cursor.fetchmany(BATCH_ROWS):
                yield [_record(*row) for row in rows]

    def query(self, sql: str, parameters: Sequence[object] = ()) -> Iterator[pa.RecordBatch]:
        """The rows of one read-only statement. There is always a batch, so that the columns are known."""
        with self._cursor() as cursor:
            try:
                statements = cursor.extract_statements(sql)
                if [statement.type for statement in statements] != [duckdb.StatementType.SELECT]:
                    raise InputError("the log is read-only: give one SELECT statement")
                batches = cursor.sql(sql, params=parameters).to_arrow_reader(BATCH_ROWS)
                yield pa.RecordBatch.from_pylist([], batches.schema)
                yield from batches
            except (duckdb.Error, OSError) as error:  # Arrow reports an error in a later batch as OSError
                raise InputError(f"the query failed: {error}") from None

    def samples(self, sample_seqs: Sequence[int], columns: Sequence[str]) -> pa.Table:
        """The rows that these events carry, in order."""
        sql = (
            f"SELECT seq, {', '.join(columns)} FROM sample_rows"
            " WHERE seq BETWEEN ? AND ? AND seq IN (SELECT unnest(?::BIGINT[])) ORDER BY seq, position"
        )
        span = [min(sample_seqs, default=0), max(sample_seqs, default=0), list(sample_seqs)]
        return self._rows(sql, span)

    def cases(self, stored_seq: int, columns: Sequence[str]) -> pa.Table:
        sql = f"SELECT {', '.join(columns)} FROM case_rows WHERE seq = ? ORDER BY position"
        return self._rows(sql, [stored_seq])

    def _rows(self, sql: str, parameters: Sequence[object]) -> pa.Table:
        with self._cursor() as cursor:
            try:
                return cursor.sql(sql, params=parameters).to_arrow_table()
            except (duckdb.IOException, OSError) as error:
                raise LogDamaged("part of the log is damaged; run `holdlight log verify`") from error

    @contextmanager
    def _cursor(self) -> Iterator[duckdb.DuckDBPyConnection]:
        with self._connection.cursor() as cursor:
            cursor.execute(f"{database.SEARCH_PATH}; BEGIN TRANSACTION READ ONLY")
            yield cursor


def _record(seq: int, logged_at_us: int, body: bytes) -> Record:
    record = Record(seq=seq, logged_at_us=logged_at_us)
    record.event.ParseFromString(body)
    return record
