"""The SQL views, over events that are written straight into a log."""

from itertools import permutations

import pyarrow as pa
import pytest

from holdlight.v1.events_pb2 import Event
from holdlight_sidecar.log.schema import Entry
from holdlight_sidecar.log.writer import LogWriter
from holdlight_sidecar.runs.fold import fold


@pytest.fixture
def log(tmp_path):
    with LogWriter(tmp_path / "log.duckdb") as log:
        yield log


def add(log, rows=None, run_id="id", **fields):
    return log.append([Entry(Event(run_id=run_id, **fields), rows and pa.table(rows))])[0].seq


def select(log, sql):
    return [tuple(row.values()) for batch in log.query(sql) for row in batch.to_pylist()]


def test_labels_are_distinct_and_the_same_as_the_folds(log):
    for order, suffixes in enumerate(permutations(["", "", "#2", "#2#1"])):
        names = [f"a{order}{suffix}" for suffix in suffixes]
        log.append(
            [Entry(Event(run_id=f"{order}/{n}", run_started={"name": x})) for n, x in enumerate(names)]
        )
    labels = dict(select(log, "SELECT run_id, run FROM runs"))
    assert labels == {run.id: run.label for run in fold(log.records()).runs.values()}
    assert len(set(labels.values())) == 96


def test_a_run_has_its_group_and_config(log):
    add(log, run_started={"name": "a", "group": "dapo", "config": {"lr": "1e-6", 'a"b': "{c}"}})
    assert select(log, """SELECT "group", config['lr'], config['a"b'] FROM runs""") == [
        ("dapo", "1e-6", "{c}")
    ]


def test_each_set_has_a_row_and_the_runs_state_comes_with_the_last(log):
    add(log, run_started={"name": "a"})
    math = {"set": "math", "role": "guard", "state": "STATE_CLEAR", "texture": {"no_answer_share": 0.25}}
    aime = {"set": "aime", "role": "watch", "state": "STATE_HOLD", "stop": True}
    add(log, verdict_issued={"verdict": math, "interim": True})
    add(log, verdict_issued={"verdict": aime, "run_verdict": {"state": "STATE_UNRESOLVED"}})
    add(log, verdict_issued={"verdict": {"set": "*", "state": "STATE_HOLD"}})
    assert select(
        log, "SELECT set, role, state, stop, run_state, no_answer_share FROM verdicts ORDER BY seq"
    ) == [
        ("math", "guard", "clear", False, None, 0.25),
        ("aime", "watch", "hold", True, "unresolved", None),
        ("*", "guard", "hold", False, "hold", None),
    ]


def test_a_sample_is_there_once_for_each_run_however_often_it_was_judged(log):
    for name in "ab":
        add(log, run_id=name, run_started={"name": name})
    read_id = add(log, {"case_id": ["c"], "found_answer": [""]}, run_id="a", scores_submitted={})
    for run, name in [("a", "math"), ("a", "*"), ("a", "math"), ("b", "math")]:
        add(log, run_id=run, verdict_issued={"verdict": {"set": name}, "read_id": read_id})
    assert select(log, "SELECT run, set, case_id, found_answer FROM samples ORDER BY run") == [
        ("a", "math", "c", ""),
        ("b", "math", "c", ""),
    ]


def test_a_warning_has_a_row_when_it_begins_and_when_it_ends(log):
    add(log, run_started={"name": "a"})
    warning = {"kind": "empty", "text": "Most completions are empty.", "since_step": 3}
    for step, active in [(5, True), (9, False)]:
        add(log, step=step, warning_changed={"warning": warning, "active": active})
    assert select(log, "SELECT run, step, active, kind, text, since_step FROM warnings ORDER BY seq") == [
        ("a", 5, True, *warning.values()),
        ("a", 9, False, *warning.values()),
    ]
