"""Every view agrees with the fold, over random histories in a real log."""

import json
import time
from collections import Counter

import pytest

from holdlight.verdict import STATE_NAMES
from holdlight_sidecar.log.folder import DataFolder
from holdlight_sidecar.log.queries import abridged_records
from holdlight_sidecar.runs.fold import apply, fold
from holdlight_sidecar.runs.state import State
from holdlight_sidecar.runs.status import run_status, set_statuses
from holdlight_sidecar.server.metrics.runs import Tally, run_metrics
from holdlight_sidecar.source import FileSource
from holdlight_sidecar.views import overview as overviews
from holdlight_sidecar.views.read_model import timeline
from holdlight_sidecar.views.wear import wear
from random_history import CASES, SCALE, History

RECENT_READS = 3


class EventfulHistory(History):
    """Reads also fail, the grader changes, warnings come and go, and the run dies and is launched again."""

    protocol = "p"

    def read(self, checkpoint):
        ids = {"protocol": self.protocol, "checkpoint_id": checkpoint, "set": "math"}
        if checkpoint and self.random.random() < 0.1:
            self.log(read_finished={"failure_reason": "engine_failed", "failure": "it crashed", **ids})
        else:
            self.sample(ids)

    def sample(self, ids, step=None, regrades=0):
        read = self.log(step=step, read_started={"regrades": regrades, **ids})
        self.log(self.scores(), step=step, samples_graded={"read_id": read, "count": CASES})
        self.log(step=step, read_finished={"read_id": read, **ids})

    def submit(self, name, step):
        if name == "agent" or step % 5 == 1:  # one set is read far less often than the others
            super().submit(name, step)

    def regrade(self):
        reads = self.journal.snapshot(lambda state: state.runs[self.run_id].tracks["math"].reads)
        self.protocol += "'"
        self.log(protocol_declared={"id": self.protocol, "frozen_set": "f", "scale": SCALE}, run_id="")
        for read in reads:
            ids = {"protocol": self.protocol, "checkpoint_id": read.checkpoint_id, "set": "math"}
            self.sample(ids, read.step, read.read_id)

    def go_on(self, *, may_resume):
        chance, verdict = self.random.random(), self.status().runs[-1].verdict
        rollout = {"prompt": ["p"], "completion": ["c"], "reward": [chance]}
        self.log(rollout, rollouts_logged={"count": 1, "rewarded": 1, "reward_sum": chance})
        if chance < 0.07:
            self.regrade()
        elif chance < 0.14:
            warning = {"kind": self.random.choice(["repetition", "no_signal"]), "text": "It is bad."}
            self.log(warning_changed={"warning": warning, "active": self.random.random() < 0.7})
        elif chance < 0.24 and may_resume:
            self.log(run_ended={"failure": "SIGTERM"})
            earlier, self.run_id = self.run_id, f"{self.run_id}r"
            self.step = max(self.step - self.random.randint(0, 2), 0)
            self.log(run_started={"name": "run"})
            self.log(run_continued={"earlier_run_id": earlier})
        elif may_resume or not verdict.HasField("since_step"):
            self.advance()
        else:
            self.log(hold_acknowledged={})


def last_reads(sets):
    return {own.name: own.read.score.value for own in sets if own.read.HasField("score")}


@pytest.fixture(scope="module", params=range(6))
def history(request, tmp_path_factory):
    """Only a run that never resumed is abridged, so half of the histories have no resume."""
    folder, tally = DataFolder(tmp_path_factory.mktemp("history")), Tally()
    made = EventfulHistory(folder.database, request.param, [tally.observe])
    try:
        for _ in range(22):
            made.go_on(may_resume=request.param % 2)
    finally:
        made.close()
    source = FileSource(folder)
    return source, fold(source.records()), tally


def test_the_list_of_runs(history, monkeypatch):
    source, state, _ = history
    monkeypatch.setattr(overviews, "RECENT_READS", RECENT_READS)
    records = [record for batch in source.records() for record in batch]
    loaded = overviews.overview(source)
    if not any(map(overviews.is_resume, records)):
        assert len(abridged_records(source, len(records), RECENT_READS)) < 0.8 * len(records)
    monkeypatch.setattr(overviews, "head", lambda _: len(records) // 2)
    followed = overviews.overview(source)
    later = records[followed.seq :]
    views = [loaded]
    if not any(map(overviews.is_resume, later)):
        views.append(followed)
        for record in later:
            followed.apply(record)
    for view in views:
        for run in state.runs.values():
            shown, reads = view.runs[run.id], run.target.reads[-RECENT_READS:]
            for name in ("label", "step", "ended", "failure", "hidden", "verdict"):
                assert getattr(shown, name) == getattr(run, name)
            assert (set_statuses(state, shown), shown.warnings) == (set_statuses(state, run), run.warnings)
            assert [read.verdict for read in shown.target.reads[-RECENT_READS:]] == [
                read.verdict for read in reads
            ]


def test_a_timeline_at_each_verdict_of_its_past(history):
    source, final, _ = history
    timelines, state = {run_id: timeline(source, run_id) for run_id in final.runs}, State()
    for record in (record for batch in source.records() for record in batch):
        apply(state, record)
        if record.event.HasField("verdict_issued") and not record.event.verdict_issued.interim:
            run, past = state.runs[record.event.run_id], timelines[record.event.run_id]
            then = {own.name: own for own in past.sets(record.seq)}
            assert list(then) == [track.name for track in final.runs[run.id].sets]
            for track in run.sets:
                reads = [read.issued.read_id for read in past.reads(record.seq, track.name)]
                assert reads == [read.read_id for read in track.reads]
            for own in (own for own in set_statuses(state, run) if own.name in then):
                assert (then[own.name].verdict, then[own.name].read) == (own.verdict, own.read)
                assert then[own.name].leaked_cases == own.leaked_cases
            assert {each.kind for each in past.warnings_at(record.seq)} == run.warnings.keys()
    for run in final.runs.values():
        past = timelines[run.id]
        assert past.verdicts[-1].verdict == run.verdict
        assert {each.step for each in past.rewards if each.stands_at(past.seq)} == run.rewards.keys()


def test_status_the_report_sql_and_the_metrics(history, holdlight_says):
    source, state, tally = history
    run = list(state.runs.values())[-1]
    truth = run_status(state, run)
    expected = {
        "state": STATE_NAMES[truth.verdict.state],
        "stop": truth.verdict.stop,
        "reads": run.reads,
        "sets": {own.name: STATE_NAMES[own.verdict.state] for own in truth.sets},
        "scores": last_reads(truth.sets),
    }
    data = ["--json", "--data", source.folder.path]
    status = json.loads(holdlight_says("status", *data))["runs"][-1]
    for said in (status, json.loads(holdlight_says("report", run.id, *data))):
        sets = {own["set"]: own["state"] for own in said["sets"]}
        scores = {own["set"]: own["score"] for own in said["sets"] if own["score"] is not None}
        assert {key: said[key] for key in ("state", "stop", "reads")} | {
            "sets": sets,
            "scores": scores,
        } == expected

    samples = {
        metric.name.removeprefix("holdlight_"): metric.samples
        for metric in run_metrics(state, tally, time.time())
    }
    assert {each.labels["run"] for each in samples["state"]} == {run.label}
    assert expected == {
        "state": next(each.labels["state"] for each in samples["state"] if each.value),
        "stop": samples["stop"][0].value,
        "reads": samples["reads"][0].value,
        "sets": {each.labels["set"]: each.labels["state"] for each in samples["set_state"] if each.value},
        "scores": {each.labels["set"]: each.value for each in samples["set_score"]},
    }
    assert samples["score"][0].value == expected["scores"]["math"]

    sql = "SELECT run, arg_max(run_state, seq) AS state FROM verdicts GROUP BY run"
    assert {row["run"]: row["state"] for row in source.query(sql).to_pylist()} == {
        each.label: STATE_NAMES[each.verdict.state] for each in state.runs.values()
    }
    chosen = Counter(source.query("SELECT chosen FROM selections")["chosen"].to_pylist())
    assert chosen == Counter(each.chosen for each in state.selections.values())
    assert sorted({name for each in wear(source) for name in each.names}) == sorted(expected["sets"])


def test_a_rollback_by_nomination_reaches_sql_once_through_restarts(tmp_path):
    made = History(tmp_path / "log.duckdb", 0)
    try:
        for made.step, made.level in enumerate([0.8, 0.8, 0.2], 1):
            made.read(made.log(checkpoint_announced={"prompt": f"at {made.step}"}))
        good = made.status().runs[0].verdict.last_good.step
        made.log(step=4, checkpoint_announced={"prompt": f"at {good}", "winner": True})
        made.restart()
    finally:
        made.close()
    source = FileSource(DataFolder(tmp_path))
    assert source.query("SELECT kind, chosen FROM selections").to_pylist() == [
        {"kind": "rollback", "chosen": f"run@{good}"}
    ]
    assert len(fold(source.records()).selections) == wear(source)[0].rollbacks == 1
