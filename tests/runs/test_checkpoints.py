"""A checkpoint goes only on evidence that it cannot be wanted, or for the budget. What is named exists."""

import json
import pickle

import numpy as np
import pytest

from holdlight.v1 import trainer_pb2 as wire
from holdlight.v1.events_pb2 import Event
from holdlight_sidecar.runs.checkpoints import needs
from holdlight_sidecar.runs.choice import fallen_on
from holdlight_sidecar.sets.case import Grade
from simulated_job import CASES, Policy, ScriptedGraders, connect, question

BAD = ("agent", "math")


def kept_steps(world, run):
    return [policy.step for policy in world.kept(run)]


def read_with(run, step, right, unscorable=0, flipped=0):
    scores = [
        None if case >= 400 - unscorable else (case < right) != (abs(case + 0.5 - right) < flipped)
        for case in range(400)
    ]
    run.scores(step, set="agent", case_ids=range(400), scores=scores)


@pytest.mark.parametrize("has_finished", [False, True])
def test_a_new_grader_deletes_nothing_before_it_has_marked_every_read(engine_world, has_finished):
    world = engine_world
    run = world.train(world.train(connect(), [1, 2, 3, 4], submits=False), [5], BAD, submits=False)
    if has_finished:
        run.close()
        world.deliver(run)
    before, world.grader = kept_steps(world, run), "edited"
    world.start().work(2)
    while world.run(run.id).target.regrades:
        assert kept_steps(world, run) == before
        world.work(1)
    assert world.run(run.id).target.protocol == world.sidecar.reader.protocols["math"]
    assert (world.run(run.id).verdict.last_good.step, 4 in kept_steps(world, run)) == (4, True)


def test_closing_deletes_no_checkpoint_that_awaits_its_scores(world):
    run = world.train(connect(), [1])
    jobs = [(world.save(run, step, BAD if step > 25 else ()), pickle.dumps(run)) for step in range(2, 30)]
    run.close()
    world.deliver(run)
    assert kept_steps(world, run) == list(range(1, 30))
    for policy, copy in jobs:
        policy.submit(evaluator := pickle.loads(copy))
        world.deliver(evaluator)
    assert (world.run(run.id).verdict.last_good.step, kept_steps(world, run)) == (25, [25])


@pytest.mark.parametrize("last_read", ["failed", "too noisy"])
def test_a_run_that_ends_unresolved_keeps_its_last_checkpoint_and_its_spares(world, last_read):
    run = connect()
    for step in range(1, 5):
        world.save(run, step)
        read_with(
            run, step, 280, 400 * (step == 4) if last_read == "failed" else 0, flipped=(step == 4) * 120
        )
    world.deliver(run)
    before = kept_steps(world, run)
    run.close()
    world.deliver(run)
    assert world.run(run.id).verdict.state == wire.STATE_UNRESOLVED
    assert kept_steps(world, run) == before
    assert {3, 4} <= set(before)


def test_checkpoints_whose_reads_fail_are_kept(engine_world):
    run = engine_world.train(connect(), [1], submits=False)
    for step in (2, 3, 4):
        engine_world.save(run, step)
        engine_world.deliver(run)
        engine_world.work(refuses=True)
    assert kept_steps(engine_world, run) == [1, 2, 3, 4]


def test_freeing_ended_runs_spares_the_best_and_force_makes_the_verdict_name_another(world, holdlight_says):
    run = connect()
    for step, right in enumerate([200, 300, 300, 298, 296, 296], 1):
        world.save(run, step)
        read_with(run, step, right)
    run._failure = lambda: "SIGTERM"
    run.close()
    world.deliver(run)
    good = world.run(run.id).verdict.last_good.step
    world.stop()
    assert "Kept step 3 of job" in holdlight_says("runs", "free", "--ended", "--data", world.data)
    holdlight_says("runs", "free", "job", "--step", good, "--force", "--data", world.data)
    world.start()
    assert (good != 3, kept_steps(world, run), world.run(run.id).verdict.last_good.step) == (True, [3], 3)


@pytest.mark.parametrize("outcome", ["skipped", "failed", "arrived"])
def test_a_checkpoint_is_named_as_good_only_once_its_files_are_here(world, outcome):
    run = world.train(connect(), [1])
    world.save(run, 2).submit(run)
    world.deliver(run, unseen=True)
    world.train(run, [3], BAD)
    assert world.run(run.id).verdict.last_good.step == 1
    world.end_transfer(run.id, *world.transfers.awaited(run.id), outcome)
    good = 2 if outcome == "arrived" else 1
    assert world.run(run.id).verdict.summary.endswith(
        f"is not coming back. Last good checkpoint: step {good}."
    )
    assert needs(world.state, world.run(run.id))[world.run(run.id).verdict.last_good.checkpoint_id]
    assert (run.rollback(world.folder), world.fetched.step) == (good, good)


def test_the_budget_takes_ended_runs_then_unscored_then_spares_and_never_a_live_last_good(world):
    ended = world.train(connect(seed=2), [1, 2, 3])
    ended._failure = lambda: "SIGTERM"
    ended.close()
    world.deliver(ended)
    live = world.train(connect(), [11, 12, 13])
    for step in (14, 15, 16):
        world.save(live, step)
    world.deliver(live)
    size, order = max(files.size for files in world.state.files.values()), []
    for room in range(len(world.state.files) - 1, -1, -1):
        world.settings = {"keep_gb": room * size / 1e9}
        world.start()
        before = kept_steps(world, ended) + kept_steps(world, live)
        world.journal.append(Event(run_id=live.id, checkpoint_secured={}))
        order += set(before) - {*kept_steps(world, ended), *kept_steps(world, live)}
    assert (set(order[:2]), order[2:5], set(order[5:])) == ({1, 2}, [3, 15, 16], {11, 12})
    assert kept_steps(world, live) == [13, 14]
    assert not world.run(ended.id).verdict.HasField("last_good")


def exported_step(world, holdlight_says, name):
    world.stop()
    said = holdlight_says("ship", name, "--owner", "o", "--override", "--json", "--data", world.data)
    return Policy.load(json.loads(said)["path"]).step


def test_the_best_is_never_a_read_that_was_mostly_unscorable(world, holdlight_says):
    run = connect()
    for step, (right, unscorable) in enumerate([(200, 0), (300, 0), (300, 360), (290, 0)], 1):
        world.save(run, step)
        read_with(run, step, right, unscorable)
    world.deliver(run)
    assert exported_step(world, holdlight_says, "job@best") == 2


def test_the_best_is_ranked_without_the_cases_that_have_leaked_since(engine_world, holdlight_says):
    """The early checkpoints score higher only through cases that later leak."""
    world, run = engine_world, connect()
    world.train(run, [1, 2, 3], submits=False)
    leaked = [question("math", number) for number in range(30)]
    run.rollouts(4, prompts=leaked, completions=leaked)
    world.train(run, [4, 5], submits=False).close()
    world.deliver(run)
    first, *_, last = world.run(run.id).target.reads
    assert first.verdict.score.value > last.verdict.score.value
    assert exported_step(world, holdlight_says, "job@best") == 5


def sweep_of_three(world, third):
    """Every seed gains on `agent`. `third` finishes the last seed, which has the highest score there."""
    for seed in (1, 2, 3):
        run = connect(seed=seed, sweep="s")
        for step, right in enumerate([150, 250, 250 + 100 * (seed == 3)]):
            world.save(run, 10 * step)
            read_with(run, 10 * step, right)
            run.scores(10 * step, set="safety", case_ids=range(CASES), scores=np.ones(CASES))
        if seed == 3:
            third(run)
        run.close()
        world.deliver(run)
    world.stop()


@pytest.mark.parametrize(("safety", "proposal"), [(1, "seed-3"), (0, "seed-1"), (None, "seed-3")])
def test_a_nominee_is_judged_from_its_own_reads_on_every_guarding_set(
    world, holdlight_says, safety, proposal
):
    def nominate(run):
        run.checkpoint(15, Policy("nominee", 15).save(world.folder), winner=True)
        read_with(run, 15, 380)
        if safety is not None:
            run.scores(15, set="safety", case_ids=range(CASES), scores=np.full(CASES, safety))

    sweep_of_three(world, nominate)
    assert json.loads(holdlight_says("report", "--json", "--data", world.data))["proposal"] == proposal
    shipped = holdlight_says("ship", "--owner", "o", "--json", "--data", world.data)
    assert json.loads(shipped)["candidate"] == proposal


def test_a_table_proposes_no_seed_that_collapsed_on_its_first_set(tmp_path, holdlight_says):
    curves = {"seed-1": [50, 380, 380, 250], "seed-2": [50, 150, 200, 200], "seed-3": [50, 150, 200, 200]}
    rows = [
        f"{run},{step},{case},{int(case < right)}"
        for run, curve in curves.items()
        for step, right in enumerate(curve)
        for case in range(400)
    ]
    (table := tmp_path / "scores.csv").write_text("\n".join(["run,step,case_id,score", *rows]))
    assert json.loads(holdlight_says("report", "--scores", table, "--json"))["proposal"] == "seed-2"


def test_a_grader_that_fails_every_reply_costs_no_good_checkpoint(engine_world, monkeypatch):
    run = (world := engine_world).train(connect(), range(1, 9), submits=False)
    with monkeypatch.context() as patched:
        patched.setattr(ScriptedGraders, "grade", lambda _, items: [Grade(0.0) for _ in items])
        world.grader = "broken"
        world.start().train(run, range(9, 25), BAD, submits=False)
    world.grader = "mended"
    world.start().work()
    assert (run.rollback(world.folder), world.fetched.bad_on) == (8, ())


def test_scores_that_come_newest_first_find_the_fall_and_the_last_good_checkpoint(world):
    Policy("start", 0).submit(run := connect())
    policies = [world.save(run, step, BAD if step > 3 else ()) for step in range(1, 25)]
    for policy in reversed(policies):
        policy.submit(run)
        world.deliver(run)
    assert fallen_on(world.run(run.id).sets, 4) == ["agent"]
    assert (run.rollback(world.folder), world.fetched.bad_on) == (3, ())


def test_the_best_is_not_from_between_a_guards_good_read_and_its_fallen_one(engine_world, holdlight_says):
    (world := engine_world).settings = {"sets": {"code": {"frozen": "code", "every": 4}}}
    run = world.start().train(connect(), [1, 2, 3, 4], submits=False)
    world.train(run, [5, 6, 7, 8], ("code",), submits=False)
    world.stop()
    assert "job@4 ships" in holdlight_says("ship", "job@best", "--owner", "me", "--data", world.data)


@pytest.mark.parametrize("guard_is_read_at", [[], [0, 1], [0, 1, 2, 3]])
def test_a_seed_is_proposed_only_with_its_own_read_on_each_of_its_sweeps_guards(
    world, holdlight_says, guard_is_read_at
):
    for seed, right, guarded in [(1, 90, range(4)), (2, 120, guard_is_read_at)]:
        run = connect(run=f"job-{seed}", seed=seed, sweep="both")
        for step in range(4):
            policy = world.save(run, step)
            scores = [number < (right if step else 50) for number in range(CASES)]
            run.scores(step, set="agent", case_ids=range(CASES), scores=scores)
            if step in guarded:
                policy.submit(run, "safety")
        run.close()
        world.deliver(run)
    world.stop()
    said = holdlight_says("ship", "--sweep", "both", "--owner", "me", "--data", world.data)
    assert f"job-{2 if 3 in guard_is_read_at else 1} ships" in said


def test_a_checkpoint_is_the_last_good_one_no_longer_once_its_late_scores_show_a_dip(world):
    Policy("start", 0).submit(run := connect())
    dipped = world.save(run, 1, BAD)
    Policy("unsaved", 2).submit(run)
    world.train(run, [3], BAD)
    assert world.run(run.id).verdict.last_good.step == 1
    dipped.submit(run)
    world.deliver(run)
    verdict = world.run(run.id).verdict
    assert (verdict.stop, verdict.HasField("last_good")) == (True, False)


def test_a_save_that_scores_passed_over_long_ago_stays_and_is_the_first_to_go_for_the_budget(world):
    (ended := world.train(connect(seed=2), [1, 2])).close()
    live = world.train(connect(), [10])
    for step in range(11, 41):
        world.save(live, step)
    world.deliver(ended, live)
    before = kept_steps(world, ended)
    assert set(range(11, 41)) <= set(kept_steps(world, world.train(live, [41, 42])))
    sizes = [files.size for files in world.state.files.values()]
    world.settings = {"keep_gb": (sum(sizes) - 1.5 * max(sizes)) / 1e9}
    world.start().journal.append(Event(run_id=live.id, checkpoint_secured={}))
    assert set(range(11, 41)) - set(kept_steps(world, live)) == {11, 12}
    assert kept_steps(world, ended) == before != []


def test_one_live_runs_passed_over_saves_make_room_for_another_runs_unscored_ones(world):
    dense, lagging = world.train(connect(), [10]), world.train(connect(run="other"), [10])
    for step in range(11, 21):
        world.save(dense, step)
    world.train(dense, [21])
    sizes = [files.size for files in world.state.files.values()]
    world.settings = {"keep_gb": (sum(sizes) + max(sizes) / 2) / 1e9}
    world.start()
    for step in (11, 12, 13):
        world.save(lagging, step)
    world.deliver(lagging)
    assert kept_steps(world, lagging) == [10, 11, 12, 13]
    assert set(range(11, 21)) - set(kept_steps(world, dense)) == {11, 12, 13}


def test_the_budget_goes_by_the_strongest_reason_of_the_launches_that_share_a_save(world):
    first = world.train(connect(), [10])
    saves = [world.save(first, step) for step in (11, 12, 13)]
    world.deliver(first)
    first._sender.connected = False
    (second := connect()).rollouts(14, prompts=["p"], completions=["c"])
    world.train(second, [14, 15])
    saves[0].submit(first)
    first.close()
    world.deliver(first)
    sizes = [files.size for files in world.state.files.values()]
    world.settings = {"keep_gb": (sum(sizes) + max(sizes) / 2) / 1e9}
    world.start().save(second, 16)
    world.deliver(second)
    assert len(world.state.files) == len(sizes)
    assert world.run(first.id).verdict.last_good.step == 11
