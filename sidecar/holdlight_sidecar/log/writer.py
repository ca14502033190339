"""Appending to the log. There is no other way to change it."""

import json
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
from google.protobuf.json_format import MessageToDict

from holdlight.v1.events_pb2 import Event, Record
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.log import chain, database
from holdlight_sidecar.log.reader import LogReader
from holdlight_sidecar.log.schema import (
    EVENT_COLUMNS,
    ROW_GROUP_ROWS,
    ROW_TABLE_OF_KIND,
    Entry,
    kind_of,
)

# DuckDB would wait for 16 MiB and then do it inside a commit. Much less makes row groups that waste disk.
COMPACT_BYTES = 5 * 2**20
SHED_EVERY_BYTES = 128 * 2**20


class WriteFailed(Exception):
    """The entries may or may not be in the log. Reopen it to find out."""


class LogWriter(LogReader):
    """One thread appends; any may read."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._seq, self._hash = 0, chain.GENESIS
        self._readers, self._counting = 0, threading.RLock()
        self._written = 0
        self._open()

    def append(self, entries: Sequence[Entry]) -> list[Record]:
        """Returns once all the entries are durable."""
        seq, previous, now = self._seq, self._hash, time.time_ns() // 1000
        records, events = [], []
        carried: dict[str, dict[int, pa.Table]] = defaultdict(dict)
        for entry in entries:
            seq += 1
            event, kind = entry.event, kind_of(entry.event)
            body, rows_hash = event.SerializeToString(deterministic=True), entry.rows_hash
            stored = (seq, now, kind, event.run_id, event.step, _detail(event, kind), body, rows_hash)
            previous = chain.link(previous, *stored)
            events.append((*stored, previous))
            records.append(Record(seq=seq, logged_at_us=now, event=event))
            if entry.rows is not None:
                carried[ROW_TABLE_OF_KIND[kind]][seq] = entry.rows
        tables = {name: _numbered(rows) for name, rows in carried.items()}
        tables["events"] = pa.table(list(zip(*events, strict=True)), schema=EVENT_COLUMNS)
        try:
            self._appender.begin()
            for name, table in tables.items():
                self._appender.from_arrow(table).insert_into(name)
            self._appender.commit()
            self._written += sum(entry.size for entry in entries)
            with self._counting:
                if self._written >= SHED_EVERY_BYTES and not self._readers:
                    database.shed_cache(self._appender)
                    self._written = 0
        except duckdb.Error as error:
            raise WriteFailed(str(error)) from error
        self._seq, self._hash = seq, previous
        return records

    def compact(self) -> None:
        """Compress the write-ahead log into the file, if it is due. Best done while nothing waits."""
        with suppress(FileNotFoundError):
            if self._path.with_name(f"{self._path.name}.wal").stat().st_size >= COMPACT_BYTES:
                try:
                    self._appender.execute("CHECKPOINT")
                except duckdb.Error as error:
                    raise WriteFailed(str(error)) from error

    def reopen(self) -> None:
        self._connection.close()
        try:
            self._open()
        except (duckdb.Error, InputError) as error:
            raise WriteFailed(str(error)) from error

    @contextmanager
    def _cursor(self) -> Iterator[duckdb.DuckDBPyConnection]:
        """Between a failed commit and the reopening, reads fail too."""
        with self._counting:
            self._readers += 1
        try:
            with super()._cursor() as cursor:
                yield cursor
        except duckdb.Error as error:
            raise WriteFailed(str(error)) from error
        finally:
            with self._counting:
                self._readers -= 1

    def _open(self) -> None:
        self._connection = database.open_for_writing(self._path)
        self._appender = self._connection.cursor().execute("USE log")
        head = self._appender.execute("SELECT seq, hash FROM events ORDER BY seq DESC LIMIT 1").fetchall()
        if head:
            self._seq, self._hash = head[0]


def _detail(event: Event, kind: str) -> str:
    fields = MessageToDict(
        getattr(event, kind), always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
    return json.dumps(fields, ensure_ascii=False, separators=(",", ":"))


def _numbered(rows_by_seq: Mapping[int, pa.Table]) -> pa.Table:
    counts = np.array([rows.num_rows for rows in rows_by_seq.values()])
    rows = pa.concat_tables(rows_by_seq.values()).combine_chunks()
    positions = np.arange(rows.num_rows) - np.repeat(counts.cumsum() - counts, counts)
    rows = rows.add_column(0, "position", pa.array(positions.astype(np.int32)))
    rows = rows.add_column(0, "seq", pa.array(np.repeat(list(rows_by_seq), counts)))
    # DuckDB compresses batches of this size side by side, straight into the file and not its WAL.
    return pa.Table.from_batches(rows.to_batches(ROW_GROUP_ROWS), rows.schema)
