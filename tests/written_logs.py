"""Logs that are written without a sidecar, and ways to damage them."""

import duckdb
import numpy as np
import pyarrow as pa

from holdlight.v1.events_pb2 import Event
from holdlight_sidecar.log.database import BLOCK_BYTES
from holdlight_sidecar.log.schema import Entry

HEADER_BYTES = 3 * 4096


def started(name):
    return Entry(Event(run_id=f"id-{name}", run_started={"name": name}))


def rollouts(name, step, count=8, characters=2000):
    """Their text is random, so that it takes disk."""
    chance = np.random.default_rng(step)
    rows = {
        "prompt": [f"prompt {step}"] * count,
        "completion": [chance.bytes(characters // 2).hex() for _ in range(count)],
        "reward": chance.random(count),
    }
    return Entry(Event(run_id=f"id-{name}", step=step, rollouts_logged={"count": count}), pa.table(rows))


def flip(file, at):
    content = bytearray(file.read_bytes())
    content[at] ^= 0x10
    file.write_bytes(content)


def flip_in_column(log, table, column, row_group=0, offset=200):
    """Flip one bit among a column's stored values."""
    sql = f"""SELECT block_id, block_offset FROM pragma_storage_info('{table}')
        WHERE column_name = ? AND row_group_id = ? AND block_id >= 0 AND segment_type <> 'VALIDITY'"""
    with duckdb.connect(log, read_only=True) as database:
        block, start = database.execute(sql, [column, row_group]).fetchone()
    flip(log, HEADER_BYTES + block * BLOCK_BYTES + start + offset)
