"""A restart changes nothing, over random histories in a real log, and holds no other run up."""

import threading
from contextlib import ExitStack

import pytest

from holdlight.v1 import trainer_pb2 as wire
from holdlight_sidecar.runs.evidence import Evidence
from holdlight_sidecar.server.assembly import assemble
from holdlight_sidecar.server.ingest import Sending, run_started
from holdlight_sidecar.settings import Settings
from random_history import History
from submitted import CASES, scores_at


@pytest.mark.parametrize("seed", range(4))
def test_a_restart_changes_no_state_and_no_later_verdict(tmp_path, seed):
    steady, disturbed = History(tmp_path / "steady", seed), History(tmp_path / "disturbed", seed)
    try:
        for turn in range(18):
            steady.advance()
            disturbed.advance()
            if turn % 3 == seed % 3:
                before = disturbed.status()
                disturbed.restart()
                assert disturbed.status() == before
        assert steady.verdicts() == disturbed.verdicts()
        reasons = {event.verdict_issued.verdict.reason for event in steady.verdicts()}
        assert "fell" in reasons
        assert "internal_error" not in reasons
    finally:
        steady.close()
        disturbed.close()


@pytest.mark.parametrize("upset", ["resume", "relaunch", "restart"])
def test_the_writer_never_replays_a_history_while_other_runs_wait(tmp_path, monkeypatch, upset):
    replayed_on, build = [], Evidence.__init__

    def note_thread(self, rows, basis, coming=None):
        if len(basis.looks) > 1:
            replayed_on.append(threading.current_thread().name)
        build(self, rows, basis, coming)

    def upload(parts, run_id, **body):
        run = parts.journal.snapshot(lambda state: Sending.of(state, run_id))
        parts.journal.prepare_evidence(run_id)
        parts.journal.append(*parts.ingest.entries(run, "", wire.Upload(**body)))

    def train(parts, run_id, steps):
        for step in steps:
            upload(parts, run_id, checkpoint={"step": step, "prompt": f"at {step}"})
            for name in ("math", "chat"):
                scores = {"case_ids": map(str, range(CASES)), "scores": scores_at(0.7, step)}
                upload(parts, run_id, scores={"step": step, "set": name, **scores})

    monkeypatch.setattr(Evidence, "__init__", note_thread)
    run_id = "later" if upset == "relaunch" else "r"
    with ExitStack() as stack:
        parts = stack.enter_context(assemble(Settings(data=tmp_path)))
        parts.journal.append(run_started(wire.Hello(run_id="r", run={"name": "run"})))
        train(parts, "r", range(8))
        replayed_on.clear()
        if upset == "resume":
            upload(parts, "r", resume={"step": 5})
        elif upset == "relaunch":
            parts.journal.append(run_started(wire.Hello(run_id=run_id, run={"name": "run"})))
            upload(parts, run_id, rollouts={"step": 8, "rewards": [1]})
        else:
            stack.close()
            parts = stack.enter_context(assemble(Settings(data=tmp_path)))
        train(parts, run_id, [8, 9])
        verdict = parts.journal.snapshot(lambda state: state.runs[run_id].verdict)
    assert (verdict.step, verdict.state) == (9, wire.STATE_CLEAR)
    assert set(replayed_on) == {threading.current_thread().name}
