"""The hash chain. It covers the values as stored, so checking it never re-encodes an event."""

import hashlib
import struct
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

GENESIS = bytes(32)


def link(
    previous: bytes,
    seq: int,
    logged_at_us: int,
    kind: str,
    run_id: str,
    step: int,
    detail: str,
    body: bytes,
    rows_hash: bytes,
) -> bytes:
    digest = hashlib.sha256(previous + struct.pack("<qqq", seq, logged_at_us, step))
    for field in (kind.encode(), run_id.encode(), detail.encode(), body, rows_hash):
        digest.update(struct.pack("<q", len(field)) + field)
    return digest.digest()


def hash_rows(rows: pa.Table | None) -> bytes:
    if rows is None or not rows.num_rows:
        return b""
    digest = hashlib.sha256(struct.pack("<q", rows.num_rows))
    for column in rows.columns:
        for piece in _pieces(column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()):
            digest.update(piece)
    return digest.digest()


def _pieces(column: pa.Array) -> Iterator[bytes | memoryview]:
    """A column's nulls, lengths and values, whatever its layout in memory."""
    yield column.is_null().to_numpy(zero_copy_only=False).tobytes()
    if column.null_count:
        column = column.drop_null()
    if not len(column):
        return
    if pa.types.is_string(column.type):
        offsets = np.frombuffer(column.buffers()[1], np.int32, len(column) + 1, 4 * column.offset)
        yield np.diff(offsets).tobytes()
        yield memoryview(column.buffers()[2] or b"")[offsets[0] : offsets[-1]]
    elif pa.types.is_map(column.type):
        offsets = column.offsets.to_numpy()
        yield np.diff(offsets).tobytes()
        for side in (column.keys, column.items):
            yield from _pieces(side.slice(offsets[0], offsets[-1] - offsets[0]))
    else:
        # Adding zero turns -0.0 into 0.0, which DuckDB's compression does not tell apart.
        yield pc.add(column, pa.scalar(0, column.type)).to_numpy().tobytes()
