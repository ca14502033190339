"""Verdicts on submitted scores, through the public client and a real sidecar."""

import signal

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import holdlight
from holdlight_sidecar.recording import acknowledge
from sidecar_process import eventually
from submitted import CASES, scores_at, submit, submit_all

RISE_THEN_FALL = [0.5, 0.7, 0.7, 0.7, 0.3]


@pytest.fixture
def run(shared_sidecar, request):
    with holdlight.connect(shared_sidecar.address, run=request.node.name) as connected:
        yield connected


def save(folder, value):
    folder.mkdir()
    save_file({"weight": np.full(4, value, np.float32)}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("slope", "diagnosis"), [(1, "reward hacking"), (-1, "collapse"), (0, "stayed near")]
)
def test_a_fall_holds_and_says_what_the_reward_did(run, slope, diagnosis):
    states = []
    for step, level in enumerate(RISE_THEN_FALL):
        run.rollouts(step, prompts=["p"] * 4, completions=["c"] * 4, rewards=slope * step + np.arange(4) / 10)
        states.append(submit(run, step, level).state)
    assert states == ["unresolved", "clear", "clear", "clear", "hold"]
    verdict = run.verdict
    assert run.should_stop()
    assert (verdict.since_step, verdict.gain) == (4, "lost")
    assert verdict.last_good_step in (1, 2, 3)
    assert verdict.versus_reference.low < -0.4 < verdict.versus_reference.high
    assert diagnosis in verdict.summary


def test_a_failure_is_never_clear_and_never_lifts_a_hold(run):
    submit_all(run, [0.7, 0.7])
    run.scores(2, case_ids=range(CASES), scores=scores_at(0.7) * 100)
    assert (run.wait(2).state, run.verdict.reason) == ("unresolved", "out_of_range")
    run.scores(3, case_ids=range(CASES), scores=[score or None for score in scores_at(0.4)])
    assert (run.wait(3).state, run.verdict.reason) == ("unresolved", "unscorable")
    assert submit(run, 4, 0.2).hold
    run.scores(5, case_ids=range(CASES), scores=scores_at(0.7) * 100)
    assert run.wait(5).hold
    run.scores(6, case_ids=range(CASES), scores=[None] * CASES)
    assert run.wait(6).hold


def test_cases_pair_by_id_and_more_may_come_later(run):
    run.scores(0, case_ids=range(300), scores=scores_at(0.6)[:300])
    run.scores(1, case_ids=range(CASES)[::-1], scores=scores_at(0.6)[::-1])
    assert run.wait(1).versus_reference.delta == 0


def test_cases_left_out_of_a_read_leave_no_clear(run):
    submit_all(run, [0.7, 0.7])
    [solved] = np.nonzero(scores_at(0.4))
    run.scores(2, case_ids=solved, scores=[1] * len(solved))
    assert (run.wait(2).state, run.verdict.reason) == ("unresolved", "unscorable")


def test_a_run_may_declare_its_own_scale(shared_sidecar):
    with holdlight.connect(
        shared_sidecar.address, run="loss", score_range=(0, 10), lower_is_better=True
    ) as run:
        for step, level in enumerate([0.5, 0.3, 0.8]):
            run.scores(step, case_ids=range(CASES), scores=10 * scores_at(level, step))
            assert run.wait(step).state == ["unresolved", "clear", "hold"][step]


def test_an_acknowledgement_lifts_the_hold_and_resets_the_reference(shared_sidecar, run):
    submit_all(run, RISE_THEN_FALL)
    acknowledge(shared_sidecar.data, None, run.id, "expected")
    eventually(lambda: run.verdict.reason == "acknowledged")
    assert not run.should_stop()
    assert submit(run, 5, 0.3).state == "clear"


def test_a_rollback_fetches_good_weights_and_abandons_the_fall(shared_sidecar, run, tmp_path):
    for step, level in enumerate(RISE_THEN_FALL):
        run.checkpoint(step, save(tmp_path / str(step), step))
        submit(run, step, level)
    good = run.rollback(tmp_path / "back")
    assert good in (1, 2, 3)
    assert load_file(tmp_path / "back/model.safetensors")["weight"][0] == good
    assert not run.should_stop()
    assert submit(run, good + 1, 0.7).state == "clear"
    assert shared_sidecar.status(run.id).attempt == 2


@pytest.mark.parametrize("then", ["acknowledge", "rollback"])
def test_the_last_good_checkpoint_outlives_its_hold_and_its_run(shared_sidecar, run, tmp_path, then):
    for step, level in enumerate(RISE_THEN_FALL):
        run.checkpoint(step, save(tmp_path / str(step), step))
        held = submit(run, step, level)
    if then == "rollback":
        run.rollback(tmp_path / "back")
    run.close()
    if then == "acknowledge":
        acknowledge(shared_sidecar.data, None, run.id, "seen")
    assert shared_sidecar.status(run.id).verdict.last_good.path == held.last_good_path
    kept = "SELECT step FROM events WHERE run_id = ? AND kind = 'checkpoint_released'"
    best = max(range(4), key=lambda step: (scores_at(RISE_THEN_FALL[step], step).mean(), step))
    unwanted = set(range(5)) - {held.last_good_step, best}
    if then == "rollback":  # The run then ends with no verdict on its last attempt, so its spares stay.
        unwanted = set(range(held.last_good_step + 1, 5))
    eventually(lambda: {row["step"] for row in shared_sidecar.sql(kept, run.id)} == unwanted)


def test_resuming_from_a_fallen_step_leaves_the_hold(shared_sidecar, run):
    submit_all(run, [*RISE_THEN_FALL, 0.3])
    with holdlight.connect(shared_sidecar.address, run="ignored", resume=run.id, resume_step=4) as resumed:
        assert resumed.wait(4).hold


def test_few_checkpoints_are_kept_and_a_late_hold_still_has_a_good_one(shared_sidecar, run, tmp_path):
    for step, level in enumerate([0.7] * 12 + [0.7 - 0.004 * fallen for fallen in range(1, 40)]):
        run.checkpoint(step, save(tmp_path / str(step), step))
        if submit(run, step, level).hold:
            break
    assert run.verdict.last_good_step < run.verdict.since_step <= step
    assert run.verdict.last_good_step <= 14
    assert (
        load_file(f"{run.verdict.last_good_path}/model.safetensors")["weight"][0]
        == run.verdict.last_good_step
    )
    counts = "SELECT count_if(kind = 'checkpoint_announced') - count_if(kind = 'checkpoint_released') AS kept"
    assert shared_sidecar.sql(f"{counts} FROM events WHERE run_id = ?", run.id)[0]["kept"] <= 8


def test_a_name_launched_again_is_a_new_run(shared_sidecar):
    for label in ("twice", "twice#2"):
        with holdlight.connect(shared_sidecar.address, run="twice") as run:
            assert submit(run, 0, 0.5).reason == "baseline"
        assert f'holdlight_state{{run="{label}",state="unresolved"}} 1.0' in shared_sidecar.metrics()


@pytest.mark.slow
def test_a_restart_changes_no_state_and_no_later_verdict(sidecar, run):
    levels = [0.5, 0.6, 0.7, 0.7, 0.68, 0.6, 0.5, 0.5, 0.72, 0.72]
    running = sidecar()
    with holdlight.connect(running.address, run="disturbed") as disturbed:
        verdicts = []
        for first, last in [(0, 4), (4, 7), (7, 10)]:
            verdicts += submit_all(disturbed, levels[first:last], first)
            before = running.status(disturbed.id)
            running.stop(signal.SIGKILL)
            assert running.status(disturbed.id) == before
            assert running.start().status(disturbed.id) == before
    assert verdicts == submit_all(run, levels)
    assert {verdict.state for verdict in verdicts} == {"clear", "unresolved", "hold"}
