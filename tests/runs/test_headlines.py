"""A verdict leads with the action, and a run that nothing is guarding says so."""

import json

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
