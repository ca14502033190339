"""Picking events out of the log with SQL, so that no view has to fold all of it."""

from collections.abc import Sequence
from typing import Protocol

import pyarrow as pa

from holdlight.v1.events_pb2 import Record


class Queries(Protocol):
    """The part of a `Source` that views need."""

    def query(self, sql: str, parameters: Sequence[object] = ()) -> pa.Table: ...


def head(source: Queries) -> int:
    """The seq of the last event."""
    seq: int = source.query("SELECT coalesce(max(seq), 0) AS seq FROM events")["seq"][0].as_py()
    return seq


def select(source: Queries, condition: str, parameters: Sequence[object] = ()) -> list[Record]:
    """The events that meet an SQL condition, in order."""
    sql = f"SELECT seq, epoch_us(logged_at) AS logged_at_us, body FROM events WHERE {condition} ORDER BY seq"
    records = []
    for seq, logged_at_us, body in zip(*source.query(sql, parameters).to_pydict().values(), strict=True):
        records.append(record := Record(seq=seq, logged_at_us=logged_at_us))
        record.event.ParseFromString(body)
    return records
