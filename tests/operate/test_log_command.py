import csv
import json
import re
import stat
from pathlib import Path

import duckdb
import pytest
from pyarrow import parquet

import holdlight
from holdlight.v1 import events_pb2 as events
from holdlight_sidecar.cli.log import VIEWS
from holdlight_sidecar.log.schema import Entry
from holdlight_sidecar.log.writer import LogWriter

PAGE = Path(__file__).resolve().parents[2] / "docs" / "log.md"
AWKWARD = ["=1+1", " +x", "-5", "@a", "\t=x", "'quoted", 'a,"b"\r\nc', "\x1b[31m[red]é😀", ""]


@pytest.fixture(scope="module")
def live(sweep):
    with holdlight.connect(sweep.address, run="awkward") as run:
        rewards = [-1.5, None, float("inf"), *[0] * (len(AWKWARD) - 3)]
        run.rollouts(1, prompts=AWKWARD, completions=AWKWARD, rewards=rewards, parts={"=part": rewards})
        assert run.flush()
    return ["--data", sweep.data]


@pytest.fixture
def closed_log(tmp_path):
    with LogWriter(tmp_path / "log.duckdb") as log:
        log.append([Entry(events.Event(run_id=name, run_started={"name": name})) for name in "abc"])
    return tmp_path


def edit(folder, sql):
    with duckdb.connect(folder / "log.duckdb") as database:
        database.execute(sql)


def test_verify_works_beside_the_sidecar(live, holdlight_says):
    assert "The log is intact" in holdlight_says("log", "verify", *live)


def test_verify_names_an_altered_event(closed_log, holdlight_says):
    edit(closed_log, "UPDATE events SET step = 9 WHERE seq = 2")
    outcome = json.loads(holdlight_says("log", "verify", "--data", closed_log, "--json", code=1))
    assert (outcome["intact"], outcome["seq"]) == (False, 2)


def test_only_a_noted_head_shows_a_cut_tail(closed_log, holdlight_says):
    verify = ["log", "verify", "--data", closed_log]
    head = json.loads(holdlight_says(*verify, "--json"))["head"]
    with LogWriter(closed_log / "log.duckdb") as log:
        log.append([Entry(events.Event(run_id="a", run_ended={}))])
    assert "4 events" in holdlight_says(*verify, "--head", head)
    edit(closed_log, "DELETE FROM events WHERE seq >= 3")
    assert "2 events" in holdlight_says(*verify)
    assert "cut short" in holdlight_says(*verify, "--head", head, code=1)


def test_sql_shows_text_as_text(live, holdlight_says):
    shown = holdlight_says("log", "sql", "SELECT completion FROM rollouts WHERE run = 'awkward'", *live)
    assert r"\x1b[31m[red]é😀" in shown
    assert "\x1b" not in shown


@pytest.mark.parametrize("rows", [0, 1, 5000])
def test_sql_gives_every_row_as_json(live, holdlight_says, rows):
    said = holdlight_says("log", "sql", f"SELECT range AS n FROM range({rows})", "--json", *live)
    assert json.loads(said) == [{"n": n} for n in range(rows)]


def test_sql_shows_only_the_first_rows(closed_log, holdlight_says):
    assert len(holdlight_says("log", "sql", "FROM range(10000000000)", "--data", closed_log).split()) == 101


def test_other_types_come_out_as_plain_json(closed_log, holdlight_says):
    sql = "SELECT 'A'::BLOB a, sum(1) b, 1.5 c, TIMESTAMP '2020-01-02' d, INTERVAL 90 SECOND e, {x: [1]} f"
    [row] = json.loads(holdlight_says("log", "sql", sql, "--json", "--data", closed_log))
    assert list(row.values()) == ["41", 1, 1.5, "2020-01-02T00:00:00+00:00", "P0M0DT90.000000S", {"x": [1]}]


def test_each_format_keeps_the_rows(live, holdlight_says, tmp_path):
    for name in ("a.parquet", "a.jsonl", "a.CSV"):
        holdlight_says("log", "export", "rollouts", "--run", "awkward", "-o", tmp_path / name, *live)
        assert stat.S_IMODE((tmp_path / name).stat().st_mode) == 0o600
    # Rollouts are exported in no promised order.
    table = parquet.read_table(tmp_path / "a.parquet").sort_by("position")
    assert table["completion"].to_pylist() == AWKWARD
    assert table["reward"].to_pylist()[:3] == [-1.5, None, float("inf")]

    lines = [
        json.loads(line, parse_constant=pytest.fail)
        for line in (tmp_path / "a.jsonl").read_text().splitlines()
    ]
    lines.sort(key=lambda line: line["position"])
    assert [line["completion"] for line in lines] == AWKWARD
    assert [line["parts"]["=part"] for line in lines[:3]] == [-1.5, None, "Infinity"]

    with (tmp_path / "a.CSV").open(newline="") as file:
        rows = sorted(csv.DictReader(file), key=lambda row: int(row["position"]))
    assert [row["completion"][0] for row in rows[:6]] == ["'"] * 6
    assert [row["completion"].removeprefix("'") for row in rows] == AWKWARD
    assert rows[0]["reward"] == "-1.5"


def test_an_empty_csv_has_its_header_and_that_is_text_too(closed_log, holdlight_says):
    sql = 'SELECT 1 AS "=a" LIMIT 0'
    assert holdlight_says("log", "export", sql, "--format", "csv", "--data", closed_log) == '"\'=a"\n'


def test_an_export_replaces_a_file_only_whole_and_when_told(live, holdlight_says, tmp_path):
    file = tmp_path / "out.csv"
    file.write_text("mine")
    assert "--force" in holdlight_says("log", "export", "runs", "-o", file, *live, code=2)
    fails_late = "SELECT CASE WHEN range < 300000 THEN range ELSE error('late') END FROM range(300001)"
    assert "late" in holdlight_says("log", "export", fails_late, "-o", file, "--force", *live, code=2)
    assert (list(tmp_path.iterdir()), file.read_text()) == ([file], "mine")
    holdlight_says("log", "export", "runs", "-o", file, "--force", *live)
    assert "seed-29" in file.read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["sql", "DELETE FROM events"], "read-only"),
        (["sql", "SELECT nonsense"], "the query failed"),
        (["sql", "SELECT 1 a, 2 a", "--json"], "rename them"),
        (["export", "verdict"], "the views are"),
        (["export", "cases", "--run", "a"], "run_id column"),
        (["export", "runs", "--run", "z"], "no run is called"),
        (["export", "runs", "-o", "runs.xlsx"], "--format"),
        (["export", "runs", "-o", "missing/runs.csv"], "No such file"),
        (["export", "runs", "-o", ".", "--format", "csv", "--force"], "not a plain file"),
        (["export", "SELECT INTERVAL 1 DAY", "-o", "a.parquet"], "cast it"),
        (["verify", "--head", "abc"], "64 hexadecimal"),
    ],
)
def test_bad_input_gets_a_cure(closed_log, holdlight_says, monkeypatch, words, message):
    monkeypatch.chdir(closed_log)
    assert message in holdlight_says("log", *words, "--data", ".", code=2)
    assert [file.name for file in closed_log.iterdir()] == ["log.duckdb"]


def test_the_page_lists_every_column(live, holdlight_says):
    columns = json.loads(holdlight_says("log", "sql", "--json", *live))
    rows = {line.split("`")[1]: line for line in PAGE.read_text().splitlines() if line.startswith("| `")}
    assert [(view, name) for view in VIEWS for name in columns[view] if f"`{name}`" not in rows[view]] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "sql", re.findall(r"```sql\n(.*?)```", PAGE.read_text(), re.S), ids=lambda sql: sql[3:30]
)
def test_the_pages_queries_find_rows(live, engine_run, holdlight_says, sql):
    sql = sql.replace("'math-grpo'", "'seed-29'")
    answers = (
        holdlight_says("log", "sql", sql, "--json", *log) for log in (live, ["--data", engine_run.data])
    )
    assert any(map(json.loads, answers))
