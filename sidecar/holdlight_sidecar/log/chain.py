"""The hash chain. It covers the values as stored, so checking it never re-encodes an event."""

import hashlib
import struct
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

GENESIS = bytes(32)
_STRING, _MAP = pa.string().id, pa.map_(pa.string(), pa.float64()).id


class StoredEvent(NamedTuple):
    """A row of the `events` table, without its hash."""

    seq: int
    logged_at_us: int
    kind: str
    run_id: str
    step: int
    detail: str
    body: bytes
    rows_hash: bytes


def link(previous: bytes, event: StoredEvent) -> bytes:
    """The hash of one event: of the hash before it and of its own columns."""
    digest = hashlib.sha256(previous + struct.pack("<qqq", event.seq, event.logged_at_us, event.step))
    texts = event.kind.encode(), event.run_id.encode(), event.detail.encode()
    for field in (*texts, event.body, event.rows_hash):
        digest.update(struct.pack("<q", len(field)) + field)
    return digest.digest()


def hash_rows(rows: pa.Table, optional: Collection[str]) -> bytes:
    """An optional column counts only where it has a value, so adding one leaves older hashes valid."""
    if not rows.num_rows:
        return b""
    digest = hashlib.sha256(struct.pack("<q", rows.num_rows))
    for name, column in zip(rows.column_names, rows.columns, strict=True):
        if name in optional:
            if column.null_count == rows.num_rows:
                continue
            digest.update(name.encode())
        for piece in _pieces(column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()):
            digest.update(piece)
    return digest.digest()


def _pieces(column: pa.Array) -> Iterator[bytes | memoryview]:
    """A column's nulls, lengths and values, whatever its layout in memory."""
    if column.null_count:
        yield column.is_null().to_numpy(zero_copy_only=False).tobytes()
        column = column.drop_null()
    else:
        yield bytes(len(column))
    if not len(column):
        return
    if column.type.id not in (_STRING, _MAP):
        # Adding zero turns -0.0 into 0.0, which DuckDB's compression does not tell apart.
        yield (column.to_numpy() + 0).tobytes()
        return
    buffers = column.buffers()
    offsets = np.frombuffer(buffers[1], np.int32, len(column) + 1, 4 * column.offset)
    start, end = int(offsets[0]), int(offsets[-1])
    yield (offsets[1:] - offsets[:-1]).tobytes()
    if column.type.id == _STRING:
        yield memoryview(buffers[2] or b"")[start:end]
    elif end > start:
        for side in (column.keys, column.items):
            yield from _pieces(side.slice(start, end - start))
