"""What keeps a long log's disk and memory in bounds, and its writer safe from queries."""

import json
from concurrent.futures import ThreadPoolExecutor

import duckdb
import pytest
from pyarrow import parquet
from structlog.testing import capture_logs

from holdlight.v1.events_pb2 import Record
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.log import archive, database, reader, writer
from holdlight_sidecar.log.reader import LogReader, fetch_table
from holdlight_sidecar.log.verify import verify
from holdlight_sidecar.log.writer import LogWriter
from holdlight_sidecar.reports.export import write_parquet
from sidecar_process import eventually
from written_logs import flip_in_column, rollouts, started

ENDLESS = "SELECT max(hash(range)) FROM range(1000000000000)"


@pytest.fixture
def log(tmp_path):
    (log := tmp_path / "data" / "log.duckdb").parent.mkdir()
    with LogWriter(log) as writer:
        writer.append([started("a"), *(rollouts("a", step, count=500) for step in range(8))])
    return log


@pytest.fixture
def says(holdlight_says, log):
    return lambda *words, code=0: holdlight_says("log", *words, "--data", log.parent, code=code)


@pytest.fixture
def archived(says, tmp_path):
    def run():
        return json.loads(says("archive", "--to", tmp_path / "cold", "--keep-hours", 0, "--json"))["file"]

    return run


def all_rollouts(log):
    with LogReader.open(log) as reader:
        return fetch_table(reader.query, "FROM rollouts ORDER BY seq, position")


def test_archiving_frees_the_disk_and_keeps_the_rewards_the_text_and_the_head(log, says, archived, tmp_path):
    before, size, intact = all_rollouts(log), log.stat().st_size, says("verify")
    assert "no rollout text from over 24 hours ago" in says("archive", "--to", tmp_path / "cold")
    file = archived()
    assert log.stat().st_size < size / 8
    assert says("verify") == intact
    assert parquet.read_table(file).to_pylist() == before.to_pylist()
    after = all_rollouts(log)
    assert (after["completion"].null_count, after["reward"]) == (4000, before["reward"])
    assert sorted(each.name for each in log.parent.iterdir()) == ["log.duckdb", "sidecar.lock"]

    with LogWriter(log) as writer:
        writer.append([rollouts("a", 8)])
    assert len(parquet.read_table(archived())) == 8
    assert archived() is None
    assert "10 events" in says("verify")


def test_verify_accounts_for_an_archive_that_is_moved_or_altered(log, says, archived, tmp_path):
    file = archived()
    (tmp_path / "cold").rename(tmp_path / "tape")
    assert f"{file}, which is not there" in says("verify", code=1)
    assert "intact" in says("verify", "--archive", tmp_path / "tape")
    (tmp_path / "tape").rename(tmp_path / "cold")
    rows = parquet.read_table(file)
    parquet.write_table(rows.set_column(2, "prompt", rows["completion"]), file)
    assert "which was altered" in says("verify", code=1)


def test_the_chain_still_covers_the_rewards_of_archived_rollouts(log, says, archived):
    archived()
    with duckdb.connect(log) as edited:
        edited.execute("UPDATE rollout_rows SET reward = 1 WHERE seq = 4 AND position = 7")
    assert "event 4 (rollouts_logged) has rows that were altered" in says("verify", code=1)


def test_a_recovered_log_keeps_its_archives(log, says, archived, holdlight_says, tmp_path):
    archived()
    says("recover", "--to", tmp_path / "new")
    assert holdlight_says("log", "verify", "--data", tmp_path / "new") == says("verify")


def test_a_damaged_log_is_not_archived(log, says, tmp_path):
    flip_in_column(log, "rollout_rows", "reward")
    before = log.read_bytes()
    assert "nothing was moved" in says("archive", "--to", tmp_path / "cold", "--keep-hours", 0, code=2)
    assert (log.read_bytes(), list((tmp_path / "cold").iterdir())) == (before, [])


def test_text_is_dropped_beside_a_writer_and_only_once_it_is_in_the_file(log, tmp_path):
    with LogWriter(log) as writer, ThreadPoolExecutor(1) as thread:
        plan = archive.plan_archive(writer.query, tmp_path, 2**62)
        with pytest.raises(InputError, match="cannot read it"):
            archive.drop_archived_text(writer, plan)
        with open(plan.path, "wb") as file:
            write_parquet(archive.archive_rows(writer.query, plan, lambda: None), file)
        dropping, steps = thread.submit(archive.drop_archived_text, writer, plan), 8
        while not dropping.done() or steps < 12:
            writer.append([rollouts("a", steps)])
            steps += 1
        dropping.result()
        with pytest.raises(InputError, match="does not match"):
            archive.drop_archived_text(writer, plan)
        found = verify(writer.query)
    assert (found.events, found.problems) == (steps + 1, [])
    assert all_rollouts(log)["completion"].null_count == 4000


def test_a_scan_goes_on_through_its_own_reopening(says, monkeypatch):
    intact = says("verify")
    monkeypatch.setattr(database, "REOPEN_EVERY_BYTES", 1)
    assert says("verify") == intact


def test_batches_are_cut_by_bytes(log):
    with LogReader.open(log) as opened:
        sizes = [each.nbytes for each in opened.query("SELECT repeat(completion, 10) FROM rollouts")]
    assert sum(sizes) > 20 * max(sizes) > 20 * reader.BATCH_BYTES


def test_the_writer_goes_on_through_its_own_reopening(log, monkeypatch):
    monkeypatch.setattr(database, "REOPEN_EVERY_BYTES", 1)
    with LogWriter(log) as opened:
        next(unfinished := opened.query("FROM rollouts"))
        opened.append([rollouts("a", 8)])
        assert database.wal_of(log).exists()
        assert sum(map(len, unfinished)) == 4000
        for step in (9, 10):
            opened.append([rollouts("a", step)])
        found = verify(opened.query)
    assert (found.events, found.problems) == (12, [])


@pytest.mark.parametrize("closing_the_log", [False, True])
def test_another_thread_can_end_a_query(log, closing_the_log):
    with ThreadPoolExecutor(1) as thread, LogWriter(log) as opened:
        rows = thread.submit(list, query := opened.query(ENDLESS))
        eventually(lambda: opened._open_cursors)
        (opened if closing_the_log else query).close()
        with pytest.raises(InputError, match=r"cancelled|closed"):
            rows.result(30)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT position % 7, list(range) FROM range(1000000), rollouts GROUP BY 1",
        "SELECT length(string_agg(completion || range)) FROM rollouts, range(1000)",
    ],
)
def test_a_query_that_takes_all_the_memory_fails_and_commits_do_not(log, monkeypatch, sql):
    monkeypatch.setattr(database, "MEMORY_LIMIT", "600MB")
    monkeypatch.setattr(writer, "QUERY_BYTES", 100e6)
    monkeypatch.setattr(writer, "COMPACT_BYTES", 1)
    entry = rollouts("a", 8, count=100, characters=100_000)
    with ThreadPoolExecutor(1) as thread, LogWriter(log) as opened:
        rows = thread.submit(list, opened.query(sql))
        while not rows.done():
            opened.append([entry])
            opened.compact()
        with pytest.raises(InputError, match="memory"):
            rows.result()


def test_the_size_is_projected_from_whole_steps(tmp_path):
    (file := tmp_path / "log.duckdb").touch()
    forecast = writer.GrowthForecast(file)
    with capture_logs() as said, file.open("wb") as growing:
        # Every ten minutes, a step of 10 MB comes in two uploads.
        for step in range(10):
            for second in (0, 1):
                event = {"run_id": "a", "step": step, "rollouts_logged": {}}
                forecast.note([Record(logged_at_us=(600 * step + second) * 10**6, event=event)])
                growing.truncate((2 * step + second + 1) * 5_000_000)
    assert [(each["gb_now"], each["gb_in_a_week"]) for each in said] == [(0.02, 10.1), (0.08, 10.2)]
