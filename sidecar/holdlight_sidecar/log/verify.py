"""Checking the hash chain, over any way of querying the log."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from holdlight_sidecar.log import chain
from holdlight_sidecar.log.schema import ROW_COLUMNS, ROW_TABLE_OF_KIND

Query = Callable[[str, Sequence[object]], pa.Table]
EVENTS_AT_ONCE = 128
_EVENTS_SQL = """
    SELECT seq, epoch_us(logged_at), kind, run_id, step, detail, body, rows_hash, hash
    FROM events WHERE seq BETWEEN ? AND ? ORDER BY seq
"""
_LAST_SEQ_SQL = " UNION ALL ".join(f"SELECT max(seq) AS seq FROM {name}" for name in ["events", *ROW_COLUMNS])


class Broken(Exception):
    def __init__(self, seq: int, problem: str) -> None:
        super().__init__(f"event {seq} {problem}")
        self.seq = seq


@dataclass(frozen=True)
class Progress:
    verified: int
    events: int
    head: bytes


def verify(query: Query) -> Iterator[Progress]:
    """Raises `Broken` at the first event that is altered, missing, repeated or out of place."""
    last = max(seq or 0 for seq in query(_LAST_SEQ_SQL, []).column(0).to_pylist())
    previous, expected = chain.GENESIS, 1
    yield Progress(0, last, previous)
    while expected <= last:
        # The first span is open below, so that rows slipped in before the first event are seen.
        span = [expected if expected > 1 else -(2**63), min(expected + EVENTS_AT_ONCE - 1, last)]
        carried = {name: _row_hashes(query, name, span) for name in ROW_COLUMNS}
        for *stored, stored_hash in zip(*query(_EVENTS_SQL, span).to_pydict().values(), strict=True):
            seq, kind, rows_hash = stored[0], stored[2], stored[-1]
            if seq != expected:
                raise Broken(expected, "is missing") if seq > expected else Broken(seq, "is repeated")
            previous = chain.link(previous, *stored)
            if previous != stored_hash:
                raise Broken(seq, f"({kind}) was altered or moved")
            if carried.get(ROW_TABLE_OF_KIND.get(kind, ""), {}).pop(seq, b"") != rows_hash:
                raise Broken(seq, f"({kind}) has rows that were altered, added or removed")
            expected += 1
        if expected <= span[1]:
            raise Broken(expected, "is missing")
        for name, strays in carried.items():
            if strays:
                raise Broken(min(strays), f"has rows in {name} that it never carried")
        yield Progress(expected - 1, last, previous)


def _row_hashes(query: Query, table: str, span: Sequence[int]) -> dict[int, bytes]:
    rows = query(f"SELECT * FROM {table} WHERE seq BETWEEN ? AND ? ORDER BY seq, position", span)
    seqs, starts, counts = np.unique(rows["seq"].to_numpy(), return_index=True, return_counts=True)
    values = rows.select(ROW_COLUMNS[table].names)
    return {
        int(seq): chain.hash_rows(values.slice(start, count))
        for seq, start, count in zip(seqs, starts, counts, strict=True)
    }
