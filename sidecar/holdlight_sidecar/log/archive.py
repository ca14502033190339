"""Moving the text of old rollouts to Parquet, in two steps: write the file, then copy the log without it."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path

import pyarrow as pa
from pyarrow import parquet

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.log import database
from holdlight_sidecar.log.reader import Select, fetch_table, in_groups
from holdlight_sidecar.log.schema import ROLLOUT_COLUMNS, ROW_COLUMNS, ROW_GROUP_ROWS, Archive
from holdlight_sidecar.log.verify import archives, check_events, run_labels
from holdlight_sidecar.log.writer import LogWriter

COPY_BYTES = 16 * 2**20
# The copy follows a live log until it is this many events behind. Only the rest holds up the writer.
CATCH_UP_EVENTS, CATCH_UP_ROUNDS = 16, 8
# Those of the `rollouts` view.
ARCHIVE_COLUMNS = pa.schema(
    [
        ("run", pa.string()),
        ("step", pa.int64()),
        *ROLLOUT_COLUMNS,
        ("logged_at", pa.timestamp("us")),
        ("run_id", pa.string()),
        ("seq", pa.int64()),
        ("position", pa.int32()),
    ]
)
_copying = threading.Lock()


def plan_archive(select: Select, folder: Path, before_us: int) -> Archive | None:
    """The file in `folder` for the rollouts that were logged before that time and still have their text."""
    first = max((each.last_seq for each in archives(select)), default=0) + 1
    sql = """SELECT seq, lower(hex(hash))[:8] AS hash FROM events
        WHERE kind = 'rollouts_logged' AND seq >= ? AND epoch_us(logged_at) < ? ORDER BY seq DESC LIMIT 1"""
    for last in fetch_table(select, sql, first, before_us).to_pylist():
        # The hash keeps apart the files of logs that share a folder.
        name = f"rollouts-{first}-{last['seq']}-{last['hash']}.parquet"
        return Archive(first, last["seq"], str(folder.resolve() / name))
    return None


def archive_rows(select: Select, archive: Archive, on_event: Callable[[], None]) -> Iterator[pa.RecordBatch]:
    """The rows for the file, each checked against the chain. The first batch is empty."""
    labels = run_labels(select)
    yield pa.RecordBatch.from_pylist([], ARCHIVE_COLUMNS)
    for checked in check_events(select, archive.first_seq, archive.last_seq):
        on_event()
        event, rows = checked.event, checked.rows
        if checked.problem or not event:
            raise InputError(
                f"nothing was moved: event {checked.seq} {checked.problem}; run `holdlight log verify`"
            )
        if rows and event.kind == "rollouts_logged":
            shared = {"run": labels.get(event.run_id), "step": event.step, "logged_at": event.logged_at_us}
            shared |= {"run_id": event.run_id, "seq": event.seq}
            columns = {
                name: pa.repeat(pa.scalar(value, ARCHIVE_COLUMNS.field(name).type), len(rows))
                for name, value in shared.items()
            }
            columns |= dict(zip(rows.column_names, rows.columns, strict=True), position=range(len(rows)))
            yield from pa.table(columns, ARCHIVE_COLUMNS).to_batches()


def drop_archived_text(log: LogWriter, archive: Archive) -> int:
    """Replace the log's file with a copy that lacks the text, since DuckDB never gives back a file's space.

    A kill leaves the old file or the new. Another thread may go on appending meanwhile. Returns the
    new file's size.
    """
    with _copying:
        _check_archive(log, archive)
        database.make_durable(Path(archive.path).parent)
        path = log.path.with_suffix(".smaller.duckdb")
        database.remove(path)
        try:
            with LogWriter(path) as copy:
                listed = [asdict(each) for each in (*archives(log.query), archive)]
                copy.insert({"archives": pa.Table.from_pylist(listed)})
                copied = _copy(log, copy, 0, archive.last_seq, with_text=False)
                for _ in range(CATCH_UP_ROUNDS):
                    if log.last_seq - copied > CATCH_UP_EVENTS:
                        copied = _copy(log, copy, copied, log.last_seq)

                def finish() -> Path:
                    _copy(log, copy, copied, log.last_seq)
                    copy.close()
                    return path

                log.replace_file(finish)
        finally:
            database.remove(path)
        return log.path.stat().st_size


def _check_archive(log: LogWriter, archive: Archive) -> None:
    """The text is about to be dropped, so the file must follow the last one and have every row."""
    first = max((each.last_seq for each in archives(log.query)), default=0) + 1
    sql = "SELECT count(*) FROM rollout_rows WHERE seq BETWEEN ? AND ?"
    rows = fetch_table(log.query, sql, archive.first_seq, archive.last_seq).column(0)[0].as_py()
    try:
        found = parquet.read_metadata(archive.path).num_rows
    except (OSError, pa.ArrowException):
        raise InputError(
            f"{archive.path}: the sidecar cannot read it; give --to a folder that it can see"
        ) from None
    if not first == archive.first_seq <= archive.last_seq <= log.last_seq or found != rows:
        raise InputError(
            f"{archive.path}: it does not match the log, which keeps its text; run the command again"
        )


def _copy(log: LogWriter, copy: LogWriter, after: int, last: int, *, with_text: bool = True) -> int:
    for table in ("events", *ROW_COLUMNS):
        dropped = table == "rollout_rows" and not with_text
        columns = "* REPLACE (NULL::VARCHAR AS prompt, NULL::VARCHAR AS completion)" if dropped else "*"
        batches = log.query(f"SELECT {columns} FROM {table} WHERE seq > ? AND seq <= ?", [after, last])
        for group in in_groups(batches, COPY_BYTES, 32 * ROW_GROUP_ROWS):
            copy.insert({table: pa.Table.from_batches(group)})
            copy.compact()
    return last
