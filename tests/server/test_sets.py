"""Several submitted sets in one run, through the public client and a real sidecar."""

import signal

import numpy as np
import pytest

import holdlight
from arrived import save, saved_seed
from holdlight_sidecar.recording import acknowledge
from sidecar_process import Sidecar, eventually
from submitted import CASES, scores_at

CONFIG = """
[sets.math]
[sets.hard]
role = "watch"
pass_at = [4]
"""
OWN_SETTINGS = """
[sets.loss]
score_high = 10
lower_is_better = true
[sets.touchy]
patience = 1
"""


@pytest.fixture(scope="module")
def with_sets(tmp_path_factory, private_state):
    folder = tmp_path_factory.mktemp("sets")
    (folder / "holdlight.toml").write_text(CONFIG)
    running = Sidecar(folder).start()
    yield running
    running.stop(signal.SIGKILL)


@pytest.fixture
def run(with_sets, request):
    with holdlight.connect(with_sets.address, run=request.node.name) as connected:
        yield connected


def submit(run, step, **levels):
    for name, level in levels.items():
        run.scores(step, case_ids=range(CASES), scores=scores_at(level, step), set=name)
    assert run.flush()
    return run.wait(step, timeout=60)


def test_a_forgotten_set_holds_the_run_while_its_target_gains(run, tmp_path):
    for step, (math, code) in enumerate([(0.4, 0.7), (0.5, 0.7), (0.6, 0.7), (0.7, 0.55)]):
        save(tmp_path / str(step), step)
        run.checkpoint(step, tmp_path / str(step))
        verdict = submit(run, step, code=code, math=math)
        assert verdict.state == ["unresolved", "clear", "clear", "hold"][step]
    assert list(verdict.sets) == ["math", "code"]
    assert (verdict.set, verdict.since_step, verdict.gain) == ("code", 3, "shown")
    assert verdict.score == verdict.sets["math"].score == pytest.approx(0.7, abs=0.02)
    assert (verdict.sets["math"].state, verdict.sets["code"].state) == ("clear", "hold")
    assert verdict.summary.startswith(
        "On code: The frozen score fell from step 3 on while the target set gained"
    )
    assert run.rollback(tmp_path / "back") == saved_seed(tmp_path / "back") == 2
    assert not run.verdict.hold
    assert submit(run, 3, math=0.7, code=0.7).state == "clear"


def test_the_last_good_checkpoint_is_good_on_a_set_that_is_read_less_often(run, tmp_path):
    for step, agent in enumerate([0.7, None, 0.7, None, None, 0.3]):
        save(tmp_path / str(step), step)
        run.checkpoint(step, tmp_path / str(step))
        verdict = submit(run, step, math=0.4 + 0.05 * step, **({"agent": agent} if agent else {}))
    assert (verdict.set, verdict.last_good_step) == ("agent", 2)
    assert saved_seed(verdict.last_good_path) == 2


def test_a_watched_set_is_shown_and_never_holds_the_run(run):
    for step, hard in enumerate([0.7, 0.7, 0.1]):
        verdict = submit(run, step, math=0.6, hard=hard)
    assert (verdict.state, verdict.sets["hard"].state, verdict.sets["hard"].role) == (
        "clear",
        "hold",
        "watch",
    )
    assert not run.should_stop()


def test_each_set_has_its_own_scale_and_patience(sidecar, tmp_path):
    (tmp_path / "sidecar-0").mkdir()
    (tmp_path / "sidecar-0/holdlight.toml").write_text(OWN_SETTINGS)
    run = holdlight.connect(sidecar().address, run="own settings")
    for step, (loss, touchy) in enumerate([(0.5, 0.7), (0.3, 0.7), (0.3, 0.58)]):
        run.scores(step, case_ids=range(CASES), scores=10 * scores_at(loss, step), set="loss")
        verdict = submit(run, step, touchy=touchy)
    assert (verdict.sets["loss"].state, verdict.sets["loss"].gain) == ("clear", "shown")
    assert (verdict.set, verdict.stop) == ("touchy", True)
    run.close()


def test_a_gain_in_the_mean_with_a_loss_in_pass_at_k_is_seen(run):
    spread = np.tile([1, 0, 0, 0], (100, 1))
    sharpened = np.repeat([[1], [0]], 50, axis=0) * np.ones(4)
    for step, scores in enumerate([spread, sharpened]):
        run.scores(step, case_ids=np.repeat(range(100), 4), scores=scores.ravel(), set="hard")
    hard = run.wait(1).sets["hard"]
    assert hard.versus_baseline.low > 0
    assert hard.pass_at[4].score == 0.5
    assert hard.pass_at[4].versus_baseline.high < -0.3


def test_a_small_fall_shared_by_many_sets_holds_until_it_is_acknowledged(with_sets, run):
    random = np.random.default_rng(0)
    chances = random.uniform(0.3, 0.9, (12, 150))

    def read_all(step, drop):
        for number, own in enumerate(chances):
            run.scores(step, case_ids=range(150), scores=random.random(150) < own - drop, set=f"s{number}")
        return submit(run, step)

    verdicts = [read_all(step, drop) for step, drop in enumerate([0, 0, 0, 0.09])]
    assert [each.hold for each in verdicts] == [False, False, False, True]
    assert (verdicts[-1].set, verdicts[-1].since_step) == ("*", 3)
    assert not any(each.hold for each in verdicts[-1].sets.values())
    assert verdicts[-1].last_good_step < 3
    acknowledge(with_sets.data, None, run.id, "accepted")
    eventually(lambda: not run.verdict.hold)
    assert not read_all(4, 0.09).hold


def test_a_hold_on_a_slice_names_it_in_every_verdict(run):
    slices = ["algebra"] * 100 + ["other"] * (CASES - 100)
    for step, algebra in enumerate([0.7, 0.7, 0.2, 0.2, 0.2]):
        scores = np.concatenate(
            [scores_at(algebra, step)[:100], scores_at(0.5 + 0.17 * (step > 1), step)[100:]]
        )
        run.scores(step, case_ids=range(CASES), scores=scores, slices=slices)
        verdict = run.wait(step)
        assert (verdict.slice == "algebra") == ("algebra" in verdict.summary) == (step > 1)


def test_a_score_at_the_floor_is_never_clear(run):
    verdicts = [submit(run, step, math=-1) for step in range(3)]
    assert [each.reason for each in verdicts] == ["baseline", "at_floor", "at_floor"]
