import math
import re
from pathlib import Path

import duckdb
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import holdlight_sidecar
from holdlight.v1 import events_pb2 as events
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.log import writer
from holdlight_sidecar.log.reader import LogReader
from holdlight_sidecar.log.schema import FORMAT_VERSION, ROLLOUT_COLUMNS, ROW_GROUP_ROWS, Entry
from holdlight_sidecar.log.verify import verify
from holdlight_sidecar.log.writer import LogWriter


def rollouts(rows):
    event = events.Event(run_id="run", rollouts_logged=events.RolloutsLogged(count=len(rows)))
    return Entry(event, pa.Table.from_pylist(rows, ROLLOUT_COLUMNS))


def verified(path):
    with LogReader.open(path) as log:
        found = verify(log.query)
    assert found.problems == []
    return found.events


def first_problem(path):
    with LogReader.open(path) as log:
        return str(verify(log.query).problems[0])


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "it's a log.duckdb"
    rows = [
        {"prompt": "ab", "completion": "c", "reward": 1, "parts": {"right": 1}},
        {"prompt": "d", "reward": math.inf},
    ]
    for _ in range(2):
        with LogWriter(path) as log:
            log.append([rollouts(rows), rollouts(rows)])
    return path


def test_large_commits_compaction_and_a_shed_cache_keep_every_row_in_place(path, monkeypatch):
    monkeypatch.setattr(writer, "COMPACT_BYTES", 1)
    monkeypatch.setattr(writer, "SHED_EVERY_BYTES", 1)
    sizes = [ROW_GROUP_ROWS + 1, 0, 3, ROW_GROUP_ROWS]
    with LogWriter(path) as log:
        log.append([rollouts([{"prompt": str(n)} for n in range(size)]) for size in sizes])
        log.compact()
        assert not path.with_name(f"{path.name}.wal").exists()
        sql = (
            "SELECT count(*), current_setting('memory_limit') FROM rollout_rows WHERE prompt = position::TEXT"
        )
        *_, found = log.query(sql)
        assert [column[0].as_py() for column in found.columns] == [sum(sizes), "1.3 GiB"]
    assert verified(path) == 8


def test_the_order_in_which_rows_are_stored_does_not_matter(path):
    with duckdb.connect(path) as database:
        database.execute("CREATE OR REPLACE TABLE rollout_rows AS FROM rollout_rows ORDER BY position DESC")
    assert verified(path) == 4


def test_one_sequence_and_one_chain_span_restarts(path):
    with LogReader.open(path) as log:
        assert [record.seq for batch in log.records(after_seq=1) for record in batch] == [2, 3, 4]
    assert verified(path) == 4


numbers = st.none() | st.floats(allow_nan=False)
row = st.fixed_dictionaries(
    {
        "prompt": st.text(),
        "completion": st.none() | st.text(),
        "reward": numbers,
        "parts": st.dictionaries(st.text(), numbers),
    }
)


@settings(max_examples=5)
@given(batches=st.lists(st.lists(row, max_size=5), min_size=4, max_size=8))
def test_any_rows_hash_the_same_once_stored(tmp_path_factory, batches):
    path = tmp_path_factory.mktemp("log") / "log.duckdb"
    with LogWriter(path) as log:
        log.append(list(map(rollouts, batches)))
    assert verified(path) == len(batches)


@pytest.mark.parametrize(
    ("tampering", "finding"),
    [
        ("UPDATE events SET step = 9 WHERE seq = 2", "event 2 .* altered"),
        ("UPDATE events SET detail = '{}' WHERE seq = 4", "event 4 .* altered"),
        ("UPDATE events SET seq = 5 - seq WHERE seq IN (2, 3)", "event 2 .* moved"),
        ("DELETE FROM events WHERE seq = 3", "event 3 is missing"),
        ("DELETE FROM events WHERE seq = 4", "event 4 is missing"),
        ("INSERT INTO events FROM events WHERE seq = 2", "event 2 .* is repeated"),
        (
            "UPDATE rollout_rows SET prompt = 'a', completion = 'bc' WHERE seq = 3 AND position = 0",
            "event 3 .* rows",
        ),
        (
            "UPDATE rollout_rows SET parts = MAP {'right': 0} WHERE seq = 1 AND position = 0",
            "event 1 .* rows",
        ),
        ("INSERT INTO case_rows (seq, position) VALUES (-1, 0)", "event -1 is out of place"),
        ("INSERT INTO events SELECT * REPLACE (1e15 AS seq) FROM events LIMIT 1", "out of place"),
        ("DELETE FROM rollout_rows WHERE seq = 2", "event 2 .* rows"),
        ("INSERT INTO sample_rows (seq, position) VALUES (2, 0)", "event 2 .* in sample_rows"),
    ],
)
def test_tampering_is_found_and_named(path, tampering, finding):
    with duckdb.connect(path) as database:
        database.execute(tampering)
    assert re.search(finding, first_problem(path))


@pytest.mark.parametrize(
    "change", ["reasoning = NULL", "prompt = reasoning, reasoning = NULL", "found_answer = ''"]
)
def test_columns_left_out_are_null_and_the_chain_covers_the_later_ones(path, change):
    with LogWriter(path) as log:
        log.append([Entry(events.Event(scores_submitted={}), pa.table({"reasoning": ["hm"], "score": [1]}))])
        assert log.samples([5], ["score", "reasoning", "tokens"]).to_pylist() == [
            {"seq": 5, "score": 1.0, "reasoning": "hm", "tokens": None}
        ]
    assert verified(path) == 5
    with duckdb.connect(path) as database:
        database.execute(f"UPDATE sample_rows SET {change}")
    assert re.search(r"event 5 .* rows", first_problem(path))


def test_a_newer_format_is_refused_untouched(path):
    with duckdb.connect(path) as database:
        database.execute("UPDATE log_format SET version = ?", [FORMAT_VERSION + 1])
    before = path.read_bytes()
    with pytest.raises(InputError, match="newer than this release"):
        LogWriter(path)
    assert path.read_bytes() == before


def test_queries_change_nothing_and_reach_no_file(path, tmp_path):
    (secret := tmp_path / "secret.csv").write_text("a\n1\n")
    statements = [
        "DELETE FROM events",
        "SELECT 1; DROP TABLE events",
        "INSTALL httpfs",
        f"FROM read_csv('{secret}')",
    ]
    with LogWriter(path) as log:
        for statement in [*statements, f"COPY events TO '{secret}'", "SET enable_external_access = true"]:
            with pytest.raises(InputError):
                list(log.query(statement))
    assert (verified(path), secret.read_text()) == (4, "a\n1\n")


def test_only_a_migration_changes_what_is_stored():
    files = [
        file for file in Path(holdlight_sidecar.__path__[0]).rglob("*") if file.suffix in (".py", ".sql")
    ]
    assert len(files) > 50
    changing = [
        file
        for file in files
        if re.search(r"\b(UPDATE \w+ SET|DELETE FROM|TRUNCATE|(DROP|ALTER) TABLE)\b", file.read_text())
    ]
    assert [file.name for file in changing] == ["migrate.py"]
