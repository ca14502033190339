"""Damage stays where it is, is named, and leaves a way on."""

import errno
import fcntl
import json
import shutil

import numpy as np
import pyarrow as pa
import pytest

from holdlight.v1.events_pb2 import Event
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.log.database import wal_of
from holdlight_sidecar.log.folder import DataFolder
from holdlight_sidecar.log.reader import LogDamaged, LogReader
from holdlight_sidecar.log.schema import Entry
from holdlight_sidecar.log.writer import LogWriter
from written_logs import HEADER_BYTES, flip, flip_in_column, rollouts, started


def scores(name, step, count=1000):
    rows = {"case_id": list(map(str, range(count))), "score": np.random.default_rng(step).random(count)}
    submitted = {"count": count, "scale": {"high": 1}}
    return Entry(Event(run_id=f"id-{name}", step=step, scores_submitted=submitted), pa.table(rows))


@pytest.fixture
def log(tmp_path):
    """Events 1 to 5 are the run `old`, and 6 to 10 are `new`. Each was written by a sidecar of its own."""
    (log := tmp_path / "data" / "log.duckdb").parent.mkdir()
    for name in ("old", "new"):
        with LogWriter(log) as writer:
            writer.append([started(name), *(scores(name, step) for step in range(3)), rollouts(name, 3)])
    return log


@pytest.fixture
def recover(holdlight_says, log):
    """Recovers the log, which must stay as it was, into one that must verify."""

    def run():
        new = log.parents[1] / "new"
        before = {file: file.read_bytes() for file in log.parent.glob("log.*")}
        said = json.loads(holdlight_says("log", "recover", "--data", log.parent, "--to", new, "--json"))
        assert {file: file.read_bytes() for file in log.parent.glob("log.*")} == before
        assert [file.name for file in new.glob("*.duckdb*")] == ["log.duckdb"]
        holdlight_says("status", "--data", new)
        return (
            said
            | json.loads(holdlight_says("log", "verify", "--data", new, "--json"))
            | {"kept": said["events"]}
        )

    return run


@pytest.mark.parametrize(("row_group", "damaged", "spared"), [(0, 2, 7), (1, 7, 2)])
def test_a_flipped_bit_in_one_runs_scores_stops_neither_another_run_nor_writing(
    log, row_group, damaged, spared
):
    flip_in_column(log, "sample_rows", "score", row_group)
    for step in (4, 5):
        with LogWriter(log) as writer:
            with pytest.raises(LogDamaged, match="log verify"):
                writer.samples([damaged], ["score"])
            [record] = writer.append([scores("new", step)])
            assert len(writer.samples([spared, record.seq], ["score"])) == 2000


def test_verify_names_the_run_and_recovery_loses_only_the_read_with_the_wrong_byte(
    log, holdlight_says, recover
):
    flip_in_column(log, "sample_rows", "score")
    (kept := log.parent / "checkpoints" / "one").mkdir(parents=True)
    (kept / "model.safetensors").write_text("weights")
    found = json.loads(holdlight_says("log", "verify", "--data", log.parent, "--json", code=1))
    assert (found["runs"], found["seq"]) == (["old"], 2)
    assert "in the run old, event 2" in holdlight_says("log", "verify", "--data", log.parent, code=1)

    said = recover()
    assert (said["kept"], said["lost_samples"], said["runs_with_gaps"]) == (10, 1000, ["old"])
    new = log.parents[1] / "new"
    assert (new / "checkpoints" / "one" / "model.safetensors").read_text() == "weights"
    with LogReader.open(new / "log.duckdb") as reader:
        assert reader.samples([2, 3], ["score"])["score"].equals(scores("old", 1).rows["score"])


def test_a_whole_log_is_recovered_with_its_head(log, holdlight_says, recover):
    assert recover()["head"] in holdlight_says("log", "verify", "--data", log.parent)


def test_a_damaged_column_of_an_event_is_rebuilt_from_its_body(log, holdlight_says, recover):
    intact = holdlight_says("log", "verify", "--data", log.parent)
    flip(log, log.read_bytes().index(b"run_started"))
    assert "log recover" in holdlight_says("status", "--data", log.parent, code=2)
    assert recover()["head"] in intact


def test_events_that_depend_on_a_lost_one_are_left_out(log, recover):
    with LogWriter(log) as writer:
        writer.append([started("last"), rollouts("last", 0), rollouts("new", 4)])
    flip(log, log.read_bytes().index(started("last").event.SerializeToString()) + 4)
    said = recover()
    assert (said["kept"], said["lost_events"], said["runs_with_gaps"]) == (11, 2, ["old", "new"])


@pytest.fixture
def killed(log):
    """The log as a kill leaves it, with five more commits in the write-ahead log."""
    shutil.copy(log, other := log.with_name("other.duckdb"))
    with LogWriter(other) as writer:
        for step in range(4, 9):
            writer.append([rollouts("new", step)])
        shutil.copy(wal_of(other), wal_of(log))
    return wal_of(log)


def test_a_bad_write_ahead_log_is_named_and_the_commits_after_the_damage_are_saved(
    log, killed, holdlight_says, recover
):
    flip(killed, killed.read_bytes().index(b"prompt 5"))
    before = killed.read_bytes()
    with pytest.raises(InputError, match=r"log.duckdb.wal: .* damaged.* `holdlight log recover"):
        LogWriter(log)
    assert killed.read_bytes() == before
    said = recover()
    assert (said["kept"], said["lost_rollouts"], said["lost_end"]) == (15, 8, False)


def test_a_write_ahead_log_that_stops_making_sense_is_kept_up_to_there(killed, recover):
    content = killed.read_bytes()
    at = content.index(b"prompt 6") - 200
    killed.write_bytes(content[:at] + bytes(4096) + content[at + 4096 :])
    said = recover()
    assert (said["kept"], said["lost_end"], said["runs_with_gaps"]) == (12, True, ["old", "new"])


def test_a_file_without_its_end_is_recovered_as_an_earlier_compaction_left_it(log, holdlight_says, recover):
    size = log.stat().st_size
    with LogWriter(log) as writer:
        writer.append([rollouts("new", 4, count=2000)])
    log.write_bytes(log.read_bytes()[:size])
    said = recover()
    assert said["kept"] >= 10
    assert said["lost_end"] or said["lost_events"] or said["lost_rollouts"]


@pytest.mark.parametrize("size", [0, 100, HEADER_BYTES])
def test_a_file_with_nothing_left_gets_a_plain_message(log, holdlight_says, tmp_path, size):
    log.write_bytes(log.read_bytes()[:size])
    assert "it is cut short" in holdlight_says("status", "--data", log.parent, code=2)
    with pytest.raises(InputError, match="it is cut short"):
        LogWriter(log)
    said = holdlight_says("log", "recover", "--data", log.parent, "--to", tmp_path / "new", code=2)
    assert "no event in it can be read" in said
    assert not list((tmp_path / "new").glob("*.duckdb*"))


def test_recovery_replaces_no_log(log, holdlight_says):
    assert "already has a log" in holdlight_says(
        "log", "recover", "--data", log.parent, "--to", log.parent, code=2
    )


def test_a_file_system_without_locks_is_refused_for_writing_and_can_be_read(log, monkeypatch, holdlight_says):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    with pytest.raises(InputError, match="cannot lock files"), DataFolder(log.parent).claim():
        pass
    assert "intact" in holdlight_says("log", "verify", "--data", log.parent)
