"""The tables of the log, and the rows that events carry."""

from dataclasses import dataclass, field
from importlib.resources import files

import pyarrow as pa

from holdlight.v1.events_pb2 import Event
from holdlight_sidecar.log.chain import hash_rows

FORMAT_VERSION = 1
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


@dataclass
class Entry:
    """An event on its way into the log, with the rows it carries."""

    event: Event
    rows: pa.Table | None = None
    rows_hash: bytes = field(init=False)
    size: int = field(init=False)

    def __post_init__(self) -> None:
        # Here, so that it is not the one writer's work.
        self.rows_hash = hash_rows(self.rows)
        self.size = 0 if self.rows is None else self.rows.get_total_buffer_size()


def kind_of(event: Event) -> str:
    return event.WhichOneof("kind") or ""
