import getpass
import json

import pytest

import holdlight
from sidecar_process import eventually
from synthetic_runs import HACKS, play, read

NOTES = "SELECT detail ->> 'note' AS note, detail ->> 'by' AS user FROM events WHERE kind = ? AND run_id = ?"


def test_a_live_acknowledgement_reaches_the_trainer(shared_sidecar, holdlight_says):
    with play(shared_sidecar, "to-ack", HACKS, end=False) as run:
        assert run.should_stop()
        said = holdlight_says("ack", "to-ack", "--connect", shared_sidecar.address, "-m", "new rubric")
        assert said.startswith("to-ack: The hold was acknowledged")
        eventually(lambda: not run.should_stop())
    notes = shared_sidecar.sql(NOTES, "hold_acknowledged", run.id)
    assert notes == [{"note": "new rubric", "user": getpass.getuser()}]
    assert "not on hold" in holdlight_says("ack", "to-ack", "--data", shared_sidecar.data, code=2)


@pytest.mark.slow
def test_with_no_sidecar_it_is_logged_and_releases_nothing(sidecar, holdlight_says):
    running = sidecar()
    with holdlight.connect(running.address, run="hack") as run:
        for step, level in enumerate(HACKS):
            run.checkpoint(step, prompt=f"prompt {step}")
            read(run, step, level)
    running.stop()
    [before] = running.sql("SELECT max(seq) AS seq FROM events")

    said = holdlight_says("ack", "hack", "--data", running.data, "--json")
    assert json.loads(said) == {"run": "hack", "id": run.id, "step": 5, "state": "unresolved"}
    added = running.sql("SELECT kind FROM events WHERE seq > ? ORDER BY seq", before["seq"])
    assert [event["kind"] for event in added] == ["hold_acknowledged", "verdict_issued"]

    running.start()
    with holdlight.connect(running.address, run="hack", resume=run.id, resume_step=5) as resumed:
        assert read(resumed, 6, HACKS[-1]).state != "hold"


def test_bad_input_changes_nothing(tmp_path, holdlight_says):
    missing = tmp_path / "typo"
    assert "no log here" in holdlight_says("ack", "run", "--data", missing, code=2)
    assert "keep it to" in holdlight_says("ack", "run", "--data", missing, "-m", "x" * 5000, code=2)
    assert "UTF-8" in holdlight_says("ack", "run", "--data", missing, "-m", "\udcff", code=2)
    assert not missing.exists()
