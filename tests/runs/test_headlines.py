"""A verdict leads with the action, and a run that nothing is guarding says so."""

import json

import numpy as np
import pytest

from holdlight.integrations.dashboards import latest_figures
from holdlight.verdict import Verdict
from simulated_job import CASES, connect

BAD = ("agent", "math")


def told(world, run):
    verdict = Verdict.from_wire(world.run(run.id).verdict)
    assert all(0 < len(own.headline) <= 200 for own in (verdict, *verdict.sets.values()))
    return verdict


def submit(world, run, step, right, name="agent"):
    run.scores(step, set=name, case_ids=range(500), scores=[case < right for case in range(500)])
    world.deliver(run)
    return told(world, run)


def test_a_run_that_falls_is_told_what_to_do(world):
    run = connect()
    assert submit(world, run, 0, 300).headline == "No fall seen. agent 0.60 is the baseline."
    for step in (1, 2):
        world.save(run, step)
        assert submit(world, run, step, 300).headline.startswith(
            "No fall seen. agent 0.60, at most 0.02 under"
        )
    assert submit(world, run, 3, 250).headline == (
        "Hold. agent 0.60 → 0.50 since step 3. Runs often recover; it is a stop in 5 more such reads."
        " The last good checkpoint is step 2."
    )
    assert "It is climbing back" in submit(world, run, 4, 272).headline
    assert submit(world, run, 5, 50).headline == "Stop. Go back to step 2. agent 0.60 → 0.10."


def test_a_level_run_says_since_when(world):
    run = connect()
    *_, verdict = (submit(world, run, 10 * read, 300) for read in range(12))
    assert (verdict.trend, verdict.headline.endswith("Level since step 20.")) == ("level", True)
    assert "doubling the steps should gain under 0.02" in verdict.summary


def test_many_sets_with_long_names_fit(world):
    run, names = connect(), [f"{number}-{'x' * 50}" for number in range(5)]
    for step, right in enumerate([400, 400, 20]):
        *_, verdict = (submit(world, run, step, right, name) for name in names)
    assert verdict.headline.startswith("Stop. ")
    assert verdict.headline.endswith("0.80 → 0.04 and 3 more.")


def test_refused_checkpoints_leave_a_run_not_guarded_and_with_no_score(engine_world, holdlight_says):
    world, run = engine_world, connect()
    world.deliver(run)
    world.work()
    for step in (1, 2, 3):
        world.save(run, step)
        world.deliver(run)
        world.work(refuses=True)
    verdict = told(world, run)
    assert (verdict.state, verdict.unguarded) == ("unresolved", True)
    assert verdict.headline.startswith("Not guarded: the last 3 checkpoints could not be read (the engine")
    world.stop()
    [said] = json.loads(holdlight_says("status", "--json", "--data", world.data))["runs"]
    assert (said["verdict"]["headline"], said["sets"][0]["score"]) == (verdict.headline, None)
    assert not told(
        world.start(), world.train(connect(resume=run.id, resume_step=3), [4], submits=False)
    ).unguarded


def test_a_hold_stands_first_while_reads_fail(world):
    run = connect()
    for step, right in enumerate([300, 300, 240]):
        submit(world, run, step, right)
    run.scores(3, set="agent", case_ids=range(500), scores=[7] * 500)
    world.deliver(run)
    verdict = told(world, run)
    assert verdict.unguarded
    assert verdict.headline.startswith(
        "Hold. agent 0.60 → 0.48 since step 2. Not guarded since: step 3 could"
    )


def test_scores_that_are_all_missing_guard_nothing(world):
    run = world.train(connect(), [1])
    world.save(run, 2).submit(run, unscorable=CASES)
    world.deliver(run)
    assert told(world, run).headline == "Not guarded: 100% of agent could not be scored."


@pytest.mark.parametrize(("model", "kinds"), [(None, ["other_model"]), ("start", [])])
def test_each_run_that_may_start_from_another_model_is_told(engine_world, model, kinds):
    engine_world.distance = 0.3
    for name in ("one", "another"):
        run = engine_world.train(connect(run=name, model=model), [1, 2], submits=False)
        assert list(engine_world.run(run.id).warnings) == kinds


def test_a_dashboard_gets_the_first_sets_score_under_its_own_step(world):
    run = connect()
    for name in ("first", "second"):
        submit(world, run, 0, 400, name)
    figures = latest_figures(submit(world, run, 10, 20, "second"))
    assert (figures["holdlight/state"], figures["holdlight/read_step"]) == (-1, 0)


@pytest.mark.parametrize("others_go_on", [False, True])
def test_a_set_whose_scores_stop_coming_leaves_the_run_not_guarded(world, others_go_on):
    run, flags = connect(), []
    for step in range(0, 100, 10):
        if others_go_on:
            submit(world, run, step, 300, "other")
        elif step:
            world.save(run, step)
        if step <= 20:
            submit(world, run, step, 300)
        world.deliver(run)
        flags.append(told(world, run).unguarded)
    assert flags == [False] * 7 + [True] * 3
    verdict = told(world, run)
    assert verdict.state == "unresolved"
    assert verdict.headline == "Not guarded: no scores have come for agent since step 20."
    assert not submit(world, run, 90, 300).unguarded


def test_a_set_that_is_scored_at_every_eighth_checkpoint_is_not_missed(world):
    run = connect()
    for step in range(30):
        if step:
            world.save(run, step)
        if step % 8 == 0:
            submit(world, run, step, 300)
        world.deliver(run)
        assert not told(world, run).unguarded


def test_checkpoints_with_no_model_and_no_scores_are_not_guarded(world):
    run = connect()
    for step in (1, 2, 3):
        world.save(run, step)
        world.deliver(run)
    assert told(world, run).headline.startswith("Not guarded: the sidecar has no --model")
    assert not submit(world, run, 3, 300).unguarded


def test_a_restart_without_the_model_leaves_a_sampled_run_not_guarded(engine_world):
    world = engine_world
    run = world.train(connect(), [1, 2], submits=False)
    world.frozen = {}
    world.start().train(run, [3], submits=False)
    assert (told(world, run).state, told(world, run).unguarded) == ("unresolved", True)


def test_neither_a_resume_nor_a_new_grader_mends_refused_checkpoints(engine_world):
    world = engine_world
    run = world.train(connect(), [1], submits=False)
    world.save(run, 2)
    world.deliver(run)
    world.work(refuses=True)
    world.deliver(connect(resume=run.id, resume_step=2))
    assert told(world, run).unguarded
    world.grader = "second"
    world.start().work()
    assert (told(world, run).state, told(world, run).unguarded) == ("unresolved", True)


def test_a_hold_does_not_hide_that_nothing_can_be_scored(world):
    run = connect()
    for step, right in enumerate([300, 300, 240]):
        submit(world, run, step, right)
    run.scores(3, set="agent", case_ids=range(500), scores=[None] * 500)
    world.deliver(run)
    assert told(world, run).headline.startswith("Hold. agent 0.60 → 0.48 since step 2. Not guarded since")


def test_a_fall_on_a_watched_set_is_named(world):
    world.settings = {"sets": {"aime": {"role": "watch"}, "agent": {}}}
    world.start()
    run = connect()
    for step, right in enumerate([400, 400, 50]):
        submit(world, run, step, right, "aime")
        verdict = submit(world, run, step, 300)
    assert verdict.headline.endswith("aime 0.80 → 0.10 since step 2, but it is only watched.")
    assert not verdict.hold


def test_a_stop_outlasts_a_lucky_read_and_not_a_recovery(world):
    run = connect()
    rights = [300] * 4 + [250] * 6 + [270, 280, 300]
    stops = [submit(world, run, step, right).stop for step, right in enumerate(rights)]
    assert stops[8:12] == [False, True, True, True]
    assert not stops[-1]


def test_a_small_fall_on_many_noisy_sets_always_leaves_a_checkpoint_to_go_back_to(world):
    run, rng = connect(), np.random.default_rng(1)
    for step, level in enumerate([0.6] * 5 + [0.53] * 8):
        if step:
            world.save(run, step)
        for number in range(6):
            run.scores(step, set=f"s{number}", case_ids=range(200), scores=rng.random(200) < level)
        world.deliver(run)
    assert told(world, run).stop
    assert told(world, run).last_good_step in range(1, 5)
