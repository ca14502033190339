"""A log of each released format opens whole.

The logs under formats/ were written by a real sidecar and client, and are never regenerated. The JSON beside
each is what the release that wrote it said of it.
"""

import gzip
import json
import resource
import subprocess
import sys
from pathlib import Path

import duckdb
import pytest

import holdlight
from holdlight.v1.events_pb2 import Event
from holdlight.verdict import STATE_NAMES
from holdlight_sidecar.log.schema import FORMAT_VERSION, Entry
from holdlight_sidecar.log.writer import LogWriter
from holdlight_sidecar.source import open_source
from sidecar_process import Sidecar
from submitted import submit

FORMATS = Path(__file__).with_name("formats")


def unpack(name, data):
    """Put a released log in a data folder, and return what its release said of it."""
    data.mkdir(exist_ok=True)
    (data / "log.duckdb").write_bytes(gzip.decompress((FORMATS / f"{name}.duckdb.gz").read_bytes()))
    return json.loads((FORMATS / f"{name}.json").read_text())


def like(found, expected):
    """What was found, without the keys that later releases added."""
    if isinstance(expected, dict):
        return {key: like(found[key], each) for key, each in expected.items()}
    if isinstance(expected, list):
        return [like(*pair) for pair in zip(found, expected, strict=True)]
    return found


def stored(data, sql):
    with duckdb.connect(data / "log.duckdb", read_only=True) as database:
        return database.execute(sql).fetchall()


@pytest.mark.slow
def test_the_runs_of_a_released_log_go_on(tmp_path, holdlight_says):
    sidecar = Sidecar(tmp_path)
    expected = unpack("1", sidecar.data)
    with open_source(sidecar.data) as source:
        runs = {run.label: run for run in source.status().runs}
    summary = {
        label: [STATE_NAMES[run.verdict.state], run.rollouts, run.reads] for label, run in runs.items()
    }
    assert summary == expected["runs"]

    sidecar.start()
    try:
        assert {view: len(sidecar.sql(f"FROM {view}")) for view in expected["rows"]} == expected["rows"]
        with holdlight.connect(
            sidecar.address, run="submitted", resume=runs["submitted"].id, resume_step=1
        ) as run:
            assert submit(run, 2, 0.3).hold
        holdlight_says("log", "verify", "--data", sidecar.data, "--head", expected["head"])
    finally:
        sidecar.stop()


@pytest.mark.parametrize(
    ("version", "upgraded"),
    [(each, False) for each in range(1, FORMAT_VERSION + 1)]
    + [(each, True) for each in range(1, FORMAT_VERSION)],
)
def test_a_log_with_a_sweep_a_shipment_and_a_rollback_says_what_its_release_said(
    tmp_path, holdlight_says, version, upgraded
):
    expected, log = unpack(f"{version}-sweep", tmp_path), tmp_path / "log.duckdb"
    if upgraded:
        with LogWriter(log):
            pass
    before = log.read_bytes()

    def says(*words):
        return json.loads(holdlight_says(*words, "--json", "--data", tmp_path))

    found = {
        "head": says("log", "verify")["head"],
        "rows": {view: len(says("log", "sql", f"FROM {view}")) for view in expected["rows"]},
        "report": says("report"),
        "status": says("status")["runs"],
        "verdicts": says("log", "sql", "FROM verdicts ORDER BY seq"),
    }
    assert like(found, expected) == expected
    for run in found["status"][:2]:
        assert run["label"] in holdlight_says("report", run["id"], "--data", tmp_path)
    assert log.read_bytes() == before
    assert stored(tmp_path, "FROM log_format") == [(FORMAT_VERSION if upgraded else version,)]


@pytest.mark.parametrize("name", ["1", "1-sweep", "2-sweep"])
@pytest.mark.parametrize("sets", [[], ["sums"], ["sums", "v2"]], ids=["as it was", "served", "served again"])
def test_every_command_works_on_a_released_log_whatever_set_it_was_then_served_with(
    tmp_path, holdlight_says, name, sets
):
    unpack(name, data := tmp_path / "data")
    for served in sets:
        started = {"engine": "vllm", "sets": [{"name": served, "source": "frozen", "frozen_set": served}]}
        with LogWriter(data / "log.duckdb") as log:
            log.append([Entry(Event(sidecar_started=started))])
    runs = json.loads(holdlight_says("status", "--json", "--data", data))["runs"]
    commands = [["report"], ["runs", "disk"], ["log", "recover", "--to", tmp_path / "recovered"]]
    commands += [[command, run["id"]] for run in runs for command in ("report", "why")]
    commands += [["compare", run["id"], run["id"]] for run in runs if run["reads"] > 1]
    for command in commands:
        holdlight_says(*command, "--data", data)
    assert (
        json.loads(holdlight_says("status", "--json", "--data", tmp_path / "recovered"))["runs"][0]["state"]
        == runs[0]["state"]
    )


def test_a_full_disk_during_the_upgrade_is_said_plainly_and_loses_nothing(tmp_path, holdlight_says):
    expected = unpack("1-sweep", tmp_path)
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "holdlight_sidecar",
            "serve",
            "--data",
            tmp_path,
            "--listen=127.0.0.1:0",
            "--metrics=off",
        ],
        # Writes past this size fail, as they do on a full disk.
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)),
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, "free some disk" in done.stderr, "Traceback" in done.stderr) == (2, True, False)
    holdlight_says("log", "verify", "--data", tmp_path, "--head", expected["head"])


def test_a_log_of_format_1_has_the_present_views_without_an_upgrade(tmp_path):
    unpack("1-sweep", tmp_path)
    with open_source(tmp_path) as source:
        holds = source.query("SELECT run, set FROM verdicts WHERE run_state = 'hold' ORDER BY seq")
        assert holds.to_pydict() == {
            "run": ["sampled", "submitted", "submitted#2"],
            "set": ["frozen", "scores", "scores"],
        }
        assert source.query("SELECT DISTINCT found_answer FROM samples").to_pylist() == [
            {"found_answer": None}
        ]


def test_an_upgraded_log_has_the_tables_of_a_new_one_and_its_rollouts_stay_where_they_were(tmp_path):
    unpack("1-sweep", old := tmp_path / "old")
    places = "SELECT column_name, block_id, block_offset FROM pragma_storage_info('rollout_rows')"
    before = stored(old, places)
    for folder in (old, tmp_path):
        with LogWriter(folder / "log.duckdb"):
            pass
    tables = "SELECT sql FROM duckdb_tables() ORDER BY table_name"
    assert stored(old, tables) == stored(tmp_path, tables)
    assert stored(old, places) == before


def test_a_kill_during_the_upgrade_leaves_the_old_format_or_the_new(tmp_path, holdlight_says):
    expected, log, wal = unpack("1-sweep", tmp_path), tmp_path / "log.duckdb", tmp_path / "log.duckdb.wal"
    program = """if True:
        import os, pathlib, sys
        from holdlight_sidecar.log import migrate, writer
        upgrade = migrate.upgrade_file
        migrate.upgrade_file = lambda *arguments: (upgrade(*arguments), os.kill(os.getpid(), 9))
        writer.LogWriter(pathlib.Path(sys.argv[1]))"""
    assert subprocess.run([sys.executable, "-c", program, log]).returncode == -9
    database, upgrade = log.read_bytes(), wal.read_bytes()
    versions = set()
    # An earlier kill would have left only the start of the write-ahead log.
    for written in (0, 150, len(upgrade) // 2, len(upgrade) - 1, len(upgrade)):
        log.write_bytes(database)
        wal.write_bytes(upgrade[:written])
        versions.update(stored(tmp_path, "FROM log_format"))
        holdlight_says("log", "verify", "--data", tmp_path, "--head", expected["head"])
        with LogWriter(log):
            pass
        holdlight_says("log", "verify", "--data", tmp_path, "--head", expected["head"])
    assert versions == {(1,), (FORMAT_VERSION,)}
