"""The tables of the log, and the rows that events carry."""

from dataclasses import dataclass, field
from importlib.resources import files

import pyarrow as pa

from holdlight.v1.events_pb2 import Event
from holdlight_sidecar.log.chain import hash_rows

FORMAT_VERSION = 2
# Pinned, so that a DuckDB upgrade never rewrites a log into a form that its readers cannot open.
STORAGE_VERSION = "v1.4.0"
# Small row groups keep DuckDB's own checkpoints, which stall acknowledgements, short.
ROW_GROUP_ROWS = 4096
TABLES_SQL = files(__package__).joinpath("tables.sql").read_text()
VIEWS_SQL = files(__package__).joinpath("views.sql").read_text()

EVENT_COLUMNS = pa.schema(
    {
        "seq": pa.int64(),
        "logged_at": pa.timestamp("us"),
        "kind": pa.string(),
        "run_id": pa.string(),
        "step": pa.int64(),
        "detail": pa.string(),
        "body": pa.binary(),
        "rows_hash": pa.binary(),
        "hash": pa.binary(),
    }
)
ROLLOUT_COLUMNS = pa.schema(
    {
        "prompt": pa.string(),
        "completion": pa.string(),
        "reward": pa.float64(),
        "parts": pa.map_(pa.string(), pa.float64()),
    }
)
SAMPLE_COLUMNS = pa.schema(
    {
        "case_id": pa.string(),
        "sample": pa.int32(),
        "completion": pa.string(),
        "finish_reason": pa.string(),
        "prompt_tokens": pa.int32(),
        "tokens": pa.int32(),
        "score": pa.float64(),
        "fault": pa.string(),
        "slice": pa.string(),
        "cluster": pa.string(),
        "reasoning": pa.string(),
        "found_answer": pa.string(),
        "prompt": pa.string(),
    }
)
CASE_COLUMNS = pa.schema(
    dict.fromkeys(["case_id", "prompt", "answer", "slice", "cluster", "extra"], pa.string())
)

ROW_COLUMNS = {"rollout_rows": ROLLOUT_COLUMNS, "sample_rows": SAMPLE_COLUMNS, "case_rows": CASE_COLUMNS}
ROW_TABLE_OF_KIND = {
    "rollouts_logged": "rollout_rows",
    "samples_graded": "sample_rows",
    "scores_submitted": "sample_rows",
    "frozen_set_stored": "case_rows",
}
# The columns that format 1 did not have, by table.
LATER_COLUMNS = {"sample_rows": ("reasoning", "found_answer", "prompt")}


@dataclass
class Entry:
    """An event on its way into the log, with the rows that it carries. Columns left out are null."""

    event: Event
    rows: pa.Table | None = None
    rows_hash: bytes = field(init=False, default=b"")
    size: int = field(init=False, default=0)

    def __post_init__(self) -> None:
        # Done here, so that it is not the one writer's work.
        if self.rows is not None:
            table = ROW_TABLE_OF_KIND[kind_of(self.event)]
            self.rows = _with_all_columns(self.rows, ROW_COLUMNS[table])
            self.rows_hash = hash_of_rows(table, self.rows)
            self.size = self.rows.get_total_buffer_size()


@dataclass(frozen=True)
class Archive:
    """A Parquet file that holds the rollouts of a span of events, whose text the log has dropped."""

    first_seq: int
    last_seq: int
    path: str


def without_text(rollouts: pa.Table) -> pa.Table:
    return _with_all_columns(rollouts.drop_columns(["prompt", "completion"]), ROLLOUT_COLUMNS)


def kind_of(event: Event) -> str:
    return event.WhichOneof("kind") or ""


def hash_of_rows(table: str, rows: pa.Table) -> bytes:
    """The `rows_hash` of an event that carries these rows of that table."""
    return hash_rows(rows, optional=LATER_COLUMNS.get(table, ()))


def _with_all_columns(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    if rows.schema == schema:
        return rows
    given = dict(zip(rows.column_names, rows.columns, strict=True))
    columns = [given.pop(each.name, pa.nulls(rows.num_rows, each.type)) for each in schema]
    if given:
        raise KeyError(f"the log has no column called {', '.join(given)}")
    return pa.table(columns, schema=schema)
