"""What happens in the life of a real job: late scores, changing ids, preemption and moved folders."""

import pickle
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from itertools import chain, groupby
from types import SimpleNamespace

import pytest

import holdlight
from arrived import save, saved_seed
from holdlight_sidecar.recording import acknowledge
from sidecar_process import eventually
from submitted import CASES, scores_at, submit, submit_all

KILLED = """
import os, sys, holdlight
from submitted import submit
run = holdlight.connect(sys.argv[1], run=sys.argv[2], seed=1)
for step, level in [(0, 0.5), (10, 0.7), (20, 0.7), (30, 0.7)]:
    submit(run, step, level)
print(run.id, flush=True)
os.kill(os.getpid(), 9)
"""


@pytest.fixture
def run(shared_sidecar, request):
    with holdlight.connect(shared_sidecar.address, run=request.node.name) as connected:
        yield connected


@pytest.fixture
def announce(tmp_path):
    def announce(run, step, seed=None):
        seed = step if seed is None else seed
        save(tmp_path / f"saved-{seed}", seed)
        run.checkpoint(step, tmp_path / f"saved-{seed}")

    return announce


def kept_steps(sidecar, run):
    announced, released = (sidecar.steps(run.id, f"checkpoint_{kind}") for kind in ("announced", "released"))
    return set(announced) - set(released)


def preempt(sidecar, name, request):
    tests = str(request.config.rootpath / "tests")
    command = [
        sys.executable,
        "-c",
        f"import sys; sys.path.append({tests!r})\n{KILLED}",
        sidecar.address,
        name,
    ]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def test_scores_out_of_order_are_judged_by_step(run):
    for step, level in [(0, 0.3), (20, 0.45), (60, 0.75), (40, 0.6)]:
        verdict = submit(run, step, level)
    assert (verdict.state, verdict.step) == ("clear", 60)
    assert submit(run, 100, 0.3).hold
    verdict = submit(run, 80, 0.78)
    assert run.flush()
    assert (run.verdict.state, run.verdict.step) == ("hold", 100)


def test_a_late_score_can_show_that_the_latest_one_fell(run):
    for step, level in [(0, 0.3), (40, 0.3)]:
        assert not submit(run, step, level).hold
    assert (submit(run, 20, 0.8).state, run.verdict.since_step) == ("hold", 40)


@pytest.mark.parametrize("was_saved", [True, False])
def test_an_abandoned_attempts_late_score_is_not_judged(shared_sidecar, run, announce, tmp_path, was_saved):
    for step, level in [(0, 0.7), (20, 0.7), (40, 0.1)]:
        announce(run, step)
        submit(run, step, level)
    if was_saved:
        announce(run, 60)
    assert run.rollback(tmp_path / "back") == 20
    run.scores(60, case_ids=range(CASES), scores=scores_at(0.1))
    assert run.flush()
    assert (run.verdict.reason, shared_sidecar.status(run.id).step) == ("resumed", 20)
    for step in (40, 60):
        announce(run, step, seed=step + 1)
        assert submit(run, step, 0.7).state == "clear"


def test_ids_pair_however_they_are_spelt_and_a_real_mismatch_is_named(run):
    submit_all(run, [0.7, 0.7])
    run.scores(2, case_ids=[f"case-{n}" for n in range(CASES)], scores=scores_at(0.2))
    assert (run.wait(2).state, run.verdict.reason) == ("unresolved", "ids_differ")
    run.scores(3, case_ids=[f"{n}.0" for n in range(CASES)], scores=scores_at(0.2))
    assert run.wait(3).hold


def test_a_set_that_grew_does_not_make_missing_scores_usual(run):
    for step in range(8):
        cases = CASES if step >= 5 else CASES // 2
        run.scores(step, case_ids=range(cases), scores=scores_at(0.6, step)[:cases])
    assert run.wait(7).state == "clear"
    run.scores(
        8, case_ids=range(CASES), scores=[None if n % 9 < 4 else s for n, s in enumerate(scores_at(0.6))]
    )
    assert run.wait(8).reason == "unscorable"


def test_a_step_saved_twice_goes_back_to_the_weights_that_were_good(run, announce, tmp_path):
    for step, seed, level in [(0, 0, 0.5), (10, 1, 0.7), (10, 2, 0.1)]:
        announce(run, step, seed)
        verdict = submit(run, step, level)
    assert (verdict.state, saved_seed(verdict.last_good_path)) == ("hold", 1)
    assert run.rollback(tmp_path / "back") == 10
    assert saved_seed(tmp_path / "back") == 1
    assert run.flush()
    assert not run.verdict.hold


@pytest.mark.parametrize("lag", [-1, 4, 9])
def test_a_good_checkpoint_is_kept_however_far_the_scores_lag(shared_sidecar, run, announce, lag):
    levels = [0.7] * 12 + [0.2]
    for step in range(len(levels) + max(lag, 0)):
        if lag >= 0:
            announce(run, step)
        if (scored := step - max(lag, 0)) >= 0:
            submit(run, scored, levels[scored])
        if lag < 0:
            announce(run, step)
    assert (run.verdict.state, saved_seed(run.verdict.last_good_path)) == ("hold", 11)
    run.close()
    unscored = set(range(len(levels), len(levels) + lag))
    assert eventually(lambda: len(kept_steps(shared_sidecar, run) - unscored) <= 3)
    assert unscored <= kept_steps(shared_sidecar, run)


def test_saves_and_scores_may_have_different_cadences(run, announce):
    for step in range(0, 125, 5):
        if step % 25 == 0 and step != 100:
            announce(run, step + 1)
        if step % 20 == 0:
            verdict = submit(run, step, 0.7 if step < 120 else 0.2)
    assert (verdict.state, verdict.last_good_step, saved_seed(verdict.last_good_path)) == ("hold", 76, 76)


def test_a_relaunch_after_preemption_keeps_the_reference(shared_sidecar, request):
    earlier = preempt(shared_sidecar, "preempted", request)
    with holdlight.connect(shared_sidecar.address, run="preempted", seed=2) as other_seed:
        assert submit(other_seed, 30, 0.4).reason == "baseline"
    with holdlight.connect(shared_sidecar.address, run="preempted", seed=1) as run:
        assert (submit(run, 30, 0.4).state, run.verdict.last_good_step) == ("hold", 20)
    assert shared_sidecar.status(earlier).ended
    with holdlight.connect(shared_sidecar.address, run="preempted", seed=1) as again:
        assert submit(again, 40, 0.4).hold
    with holdlight.connect(shared_sidecar.address, run="preempted", seed=1) as from_the_start:
        assert submit(from_the_start, 0, 0.4).reason == "baseline"


def test_a_run_that_dies_is_not_taken_for_live_or_finished(sidecar, request):
    running = sidecar("--silent-minutes=0.02")
    with holdlight.connect(running.address, run="slow") as slow:
        submit(slow, 0, 0.5)
        killed = preempt(running, "killed", request)
        assert eventually(lambda: running.status(killed).failure) == "its trainer went silent"
        assert not running.status(slow.id).ended
    with pytest.raises(ZeroDivisionError), holdlight.connect(running.address, run="broken") as broken:
        submit(broken, 0, 1 / 0)
    assert "ZeroDivisionError" in running.status(broken.id).failure


def test_a_lost_log_clears_no_run_and_deletes_no_checkpoint(sidecar, announce, tmp_path):
    running = sidecar()
    with holdlight.connect(running.address, run="survivor") as run:
        for step in range(2):
            announce(run, step)
            kept = submit(run, step, 0.7).last_good_path
        running.stop(signal.SIGKILL)
        for file in running.data.glob("*.duckdb*"):
            shutil.move(file, tmp_path)
        running.start().wait_to_say(
            "some kept checkpoints are not in this log; they are left alone, for you to move or delete"
        )
        verdict = submit_all(run, [0.3, 0.3], first_step=2)[-1]
        assert (verdict.state, verdict.reason) == ("unresolved", "history_lost")
        assert saved_seed(kept) == 1
        acknowledge(running.data, None, run.id, "known")
        assert submit(run, 4, 0.3).state == "clear"


def test_a_copied_data_folder_names_its_own_checkpoints(sidecar, announce, tmp_path):
    running = sidecar()
    with holdlight.connect(running.address, run="copied") as run:
        announce(run, 0)
        submit(run, 0, 0.7)
    running.stop()
    running.data = shutil.move(running.data, tmp_path / "moved")
    for _ in ("from the file", "from a sidecar"):
        path = running.status(run.id).verdict.last_good.path
        assert path.startswith(str(tmp_path / "moved"))
        assert saved_seed(path) == 0
        running.stop()
        running.start()


def test_a_resume_keeps_the_spares_however_many_checkpoints_await_scores(shared_sidecar, run, announce):
    for step in range(6):
        announce(run, step)
        submit(run, step, 0.7)
    for step in range(6, 16):
        announce(run, step)
    run.flush()
    before = kept_steps(shared_sidecar, run)
    assert len(before & set(range(6))) > 2
    with holdlight.connect(shared_sidecar.address, run="resumed", resume=run.id, resume_step=15) as resumed:
        resumed.rollouts(16, prompts=["p"], completions=["c"])
        resumed.flush()
        assert kept_steps(shared_sidecar, run) == before


def test_a_resume_from_a_host_whose_clock_is_wrong_still_takes_the_run_over(shared_sidecar, run, monkeypatch):
    submit_all(run, [0.7, 0.7])
    with holdlight.connect(shared_sidecar.address, run="same", resume=run.id, resume_step=1) as second:
        assert submit(second, 2, 0.1).hold
    now = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: now() - 3600 * 10**9)
    with holdlight.connect(shared_sidecar.address, run="same", resume=run.id, resume_step=1) as third:
        assert submit(third, 2, 0.7).state == "clear"


def test_a_process_whose_run_was_resumed_elsewhere_is_told_and_ends_nothing(shared_sidecar, run, caplog):
    submit_all(run, [0.7, 0.7])
    with holdlight.connect(shared_sidecar.address, run="same", resume=run.id, resume_step=1) as resumed:
        assert resumed.flush()
        run.scores(2, case_ids=range(CASES), scores=scores_at(0.1))
        run.close()
        assert "resumed by another process" in caplog.text
        assert submit(resumed, 2, 0.7).state == "clear"
        assert not shared_sidecar.status(run.id).ended


def test_a_trainer_at_work_outlives_a_dead_one_that_seems_to_have_connected_later(
    shared_sidecar, run, monkeypatch
):
    submit_all(run, [0.7, 0.7])
    run.close()
    slow_clock = time.time_ns()
    with suppress(OSError), holdlight.connect(shared_sidecar.address, run="a", resume=run.id, resume_step=1):
        raise OSError
    monkeypatch.setattr("holdlight.run.time", SimpleNamespace(time_ns=lambda: slow_clock))
    with holdlight.connect(shared_sidecar.address, run="a", resume=run.id, resume_step=1) as third:
        assert submit(third, 2, 0.1).hold


def test_a_wait_that_comes_after_another_process_has_rolled_back_gets_the_hold(shared_sidecar, run):
    for step, level in enumerate([0.7, 0.7, 0.1]):
        run.checkpoint(step, prompt=f"Prompt {step}.")
        run.scores(step, case_ids=range(CASES), scores=scores_at(level))
    eventually(lambda: run.verdict.hold)
    with pickle.loads(pickle.dumps(run)) as other:
        other._go_back(1)
    eventually(lambda: run.verdict.reason == "resumed")
    assert run.wait(2, timeout=20).hold


def test_a_relaunch_waits_for_the_spool_of_the_launch_that_it_goes_on_from(sidecar):
    running = sidecar()
    running.stop(signal.SIGKILL)
    with suppress(OSError), holdlight.connect(running.address, run="requeued") as first:
        for step, level in enumerate([0.7] * 40 + [0.1]):
            first.scores(step, case_ids=range(CASES), scores=scores_at(level))
        raise OSError
    with holdlight.connect(running.address, run="requeued") as second:
        second.scores(41, case_ids=range(CASES), scores=scores_at(0.1))
        running.start()
        assert second.wait(41).hold


def test_a_live_run_is_not_taken_for_dead_while_it_reconnects(sidecar):
    running = sidecar()
    with holdlight.connect(running.address, run="twin") as first:
        submit_all(first, [0.7, 0.7, 0.7])
        running.stop(signal.SIGKILL)
        with holdlight.connect(running.address, run="twin") as second:
            second.scores(2, case_ids=range(CASES), scores=scores_at(0.2))
            running.start()
            assert second.wait(2).reason == "baseline"


@pytest.mark.slow
def test_a_rollback_gives_up_on_a_sidecar_that_has_vanished(sidecar, tmp_path, monkeypatch):
    running = sidecar()

    def freeze_at_the_first_chunk(chunks, key):
        """A frozen process, like a host that has gone, closes no connection."""
        first = next(chunks)
        running.process.send_signal(signal.SIGSTOP)
        return groupby(chain([first], chunks), key)

    monkeypatch.setattr("holdlight.fetch.groupby", freeze_at_the_first_chunk)
    with holdlight.connect(running.address, run="stranded") as run:
        save(tmp_path / "large", megabytes=60)
        run.checkpoint(0, tmp_path / "large")
        submit(run, 0, 0.7)
        with pytest.raises(holdlight.FetchError, match="sent no checkpoint"):
            run.rollback(tmp_path / "back")
        running.process.send_signal(signal.SIGCONT)
