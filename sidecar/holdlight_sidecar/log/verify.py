"""Checking the hash chain, over any way of querying the log."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from holdlight_sidecar.log import chain
from holdlight_sidecar.log.schema import ROW_COLUMNS, ROW_TABLE_OF_KIND, hash_of_rows

Query = Callable[[str, Sequence[object]], pa.Table]
_Span = tuple[int, pa.Table, dict[str, dict[int, bytes]]]
"""Its last seq, its events, and the hashes of rows by table and seq."""
EVENTS_AT_ONCE = 128
SPANS_AT_ONCE = 2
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
    yield Progress(0, last, chain.GENESIS)
    # Closed before an error leaves, so that no thread is still querying.
    with closing(_spans(query, last)) as spans:
        yield from _follow_chain(spans, last)


def _follow_chain(spans: Iterator[_Span], last: int) -> Iterator[Progress]:
    previous, expected = chain.GENESIS, 1
    for end, events, carried in spans:
        for *stored, stored_hash in zip(*events.to_pydict().values(), strict=True):
            seq, kind, rows_hash = stored[0], stored[2], stored[-1]
            if seq != expected:
                raise Broken(expected, "is missing") if seq > expected else Broken(seq, "is repeated")
            previous = chain.link(previous, *stored)
            if previous != stored_hash:
                raise Broken(seq, f"({kind}) was altered or moved")
            if carried.get(ROW_TABLE_OF_KIND.get(kind, ""), {}).pop(seq, b"") != rows_hash:
                raise Broken(seq, f"({kind}) has rows that were altered, added or removed")
            expected += 1
        if expected <= end:
            raise Broken(expected, "is missing")
        for name, strays in carried.items():
            if strays:
                raise Broken(min(strays), f"has rows in {name} that it never carried")
        yield Progress(expected - 1, last, previous)


def _spans(query: Query, last: int) -> Generator[_Span]:
    """Read ahead on threads: decompressing and hashing both let go of the interpreter."""

    def read(first: int) -> _Span:
        # The first span is open below, so that rows slipped in before the first event are seen.
        span = [first if first > 1 else -(2**63), min(first + EVENTS_AT_ONCE - 1, last)]
        return (
            span[1],
            query(_EVENTS_SQL, span),
            {name: _row_hashes(query, name, span) for name in ROW_COLUMNS},
        )

    with ThreadPoolExecutor(SPANS_AT_ONCE) as threads:
        ahead: deque[Future[_Span]] = deque()
        for first in range(1, last + 1, EVENTS_AT_ONCE):
            ahead.append(threads.submit(read, first))
            if len(ahead) > SPANS_AT_ONCE:
                yield ahead.popleft().result()
        yield from (each.result() for each in ahead)


def _row_hashes(query: Query, table: str, span: Sequence[int]) -> dict[int, bytes]:
    rows = query(f"SELECT * FROM {table} WHERE seq BETWEEN ? AND ?", span)
    order = np.lexsort([rows["position"].to_numpy(), rows["seq"].to_numpy()])
    # They are nearly always in order already, and sorting in SQL would move all their text.
    if (order != np.arange(len(order))).any():
        rows = rows.take(order)
    seqs, starts, counts = np.unique(rows["seq"].to_numpy(), return_index=True, return_counts=True)
    values = rows.select(ROW_COLUMNS[table].names)
    return {
        int(seq): hash_of_rows(table, values.slice(start, count))
        for seq, start, count in zip(seqs, starts, counts, strict=True)
    }
