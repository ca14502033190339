"""Every upload belongs to the launch and attempt in which it was made, whenever it arrives."""

import pickle

import numpy as np
import pytest

import holdlight
from holdlight.v1 import trainer_pb2 as wire
from holdlight_sidecar.runs.admission import Origin
from holdlight_sidecar.server.ingest import run_started
from holdlight_sidecar.views.overview import overview
from holdlight_sidecar.views.read_model import read_scores
from simulated_job import CASES, KeyValueStore, Policy, connect, question

BAD = ("agent", "math")


def steps_read(world, run, name="agent"):
    return [read.step for read in world.run(run.id).tracks[name].reads]


def test_an_old_hosts_spool_stops_nothing_and_ends_nothing(world):
    old = world.train(connect(), [10, 20])
    world.train(old, [30, 40], BAD, deliver=False)
    old._failure = lambda: "SIGTERM"
    old.close()
    new = world.train(connect(resume=old.id, resume_step=20), [30])
    world.deliver(old)
    run = world.run(new.id)
    assert (run.verdict.state, run.ended, run.step) == (wire.STATE_CLEAR, False, 30)
    assert {policy.bad_on for policy in world.kept(new)} == {()}
    assert (new.rollback(world.folder), world.fetched.bad_on) == (30, ())


def test_the_list_of_runs_has_the_present_attempts_step_among_abandoned_uploads_of_it(world):
    old = world.train(connect(), [10])
    old.rollouts(11, prompts=["p"], completions=["before"])
    world.deliver(old)
    old.rollouts(11, prompts=["p"], completions=["after"])
    (new := connect(resume=old.id, resume_step=10)).rollouts(11, prompts=["p"], completions=["c"])
    world.deliver(new, old)
    assert overview(world).runs[new.id].step == world.run(new.id).step == 11


def test_a_requeue_while_the_sidecar_was_down_lacks_history_only_until_the_first_spool_comes(world):
    old = world.train(connect(), [10, 20], deliver=False)
    world.train(old, [30], BAD, deliver=False).close()
    new = world.train(connect(resume=old.id, resume_step=20), [30, 40])
    assert world.run(new.id).verdict.reason == "history_lost"
    world.deliver(old)
    world.train(new, [50])
    assert (world.run(new.id).verdict.state, steps_read(world, new)) == (
        wire.STATE_CLEAR,
        [10, 20, 30, 40, 50],
    )


def test_a_resume_that_arrives_after_a_later_one_changes_nothing(world):
    first = world.train(connect(), [10, 20, 30])
    second = world.train(connect(resume=first.id, resume_step=10), [20], BAD, deliver=False)
    third = world.train(connect(resume=first.id, resume_step=30), [40])
    before = world.run(first.id).verdict
    second.close()
    world.deliver(second)
    assert (world.run(first.id).verdict, world.run(first.id).ended) == (before, False)
    assert steps_read(world, third) == [10, 20, 30, 40]


def test_a_fall_that_an_unheard_resume_may_have_left_behind_holds_but_does_not_stop(world):
    first = world.train(world.train(connect(), [10, 20]), [30], BAD)
    world.train(connect(resume=first.id, resume_step=20), [30, 40, 50], deliver=False)
    world.deliver(third := connect(resume=first.id, resume_step=50))
    assert (bool(world.run(first.id).hold), world.run(first.id).verdict.stop) == (True, False)
    world.train(third, [60])
    assert not world.run(first.id).hold


@pytest.mark.parametrize("upset", ["a straggling rank", "a second resume"])
@pytest.mark.parametrize("evaluator_is", ["made for the job", "long-lived", "another program"])
def test_an_abandoned_checkpoints_scores_never_count(world, upset, evaluator_is):
    store, ranks = KeyValueStore(), []
    for rank in range(2):
        with world.as_rank(rank, store):
            ranks.append(connect())
    lead, other = ranks
    evaluator = pickle.loads(pickle.dumps(lead))
    for step, bad_on in [(10, ()), (20, ()), (30, BAD), (40, BAD)]:
        policy = world.save(lead, step, bad_on)
        other.rollouts(step - 1, prompts=["p"], completions=["c"])
        if step < 40:
            policy.submit(evaluator)
        world.deliver(lead, other, evaluator)
    if evaluator_is == "made for the job":
        evaluator = pickle.loads(pickle.dumps(lead))
    elif evaluator_is == "another program":
        evaluator = holdlight.Run("127.0.0.1:0", lead.id, lead._info.SerializeToString(), owner=False)
    assert lead.rollback(world.folder) == 20
    if upset == "a straggling rank":
        other.rollouts(40, prompts=["p"], completions=["c"], rewards=[0])
    else:
        ranks.append(connect(resume=lead.id, resume_step=20))
    policy.submit(evaluator)
    world.deliver(*ranks, evaluator)
    assert (steps_read(world, lead), world.run(lead.id).hold, world.run(lead.id).step) == ([10, 20], None, 20)


@pytest.mark.parametrize("goes_back_by", ["rollback", "resume"])
def test_the_trainers_own_scores_count_though_they_precede_their_checkpoint(world, goes_back_by):
    run = world.train(world.train(connect(), [10, 20]), [30], BAD)
    world.save(run, 40, BAD)
    world.deliver(run)
    if goes_back_by == "rollback":
        run.rollback(world.folder)
    else:
        run = connect(resume=run.id, resume_step=20)
    for step in (30, 40):
        (policy := Policy(f"new-{step}", step)).submit(run)
        run.checkpoint(step, policy.save(world.folder))
    world.deliver(run)
    assert (steps_read(world, run), world.run(run.id).verdict.state) == ([10, 20, 30, 40], wire.STATE_CLEAR)


def test_a_client_that_names_no_attempt_stays_in_the_one_that_it_trained_in(world):
    def send(sender, number, **body):
        hello = wire.Hello(sender=sender, run_id="raw", run={"name": "raw"})
        world.journal.append(run_started(hello))
        world.sidecar.ingest.submit(world.journal, hello, wire.Upload(number=number, **body), Origin())[
            0
        ].result()

    def scores(step, right):
        return {"step": step, "case_ids": map(str, range(CASES)), "scores": np.arange(CASES) < right}

    send("old", 1, scores=scores(0, 100))
    send("new", 1, resume={"step": 0})
    send("old", 2, scores=scores(1, 2))
    send("old", 3, end={"failure": "SIGTERM"})
    assert (world.run("raw").hold, world.run("raw").ended) == (None, False)
    send("an evaluator", 1, scores=scores(1, 2))
    assert world.run("raw").hold


@pytest.mark.parametrize(
    ("earlier_is", "declares", "first_step", "goes_on"),
    [
        ("dead", {}, 21, True),
        ("dead", {"config": {"lr": 1, "output_dir": "elsewhere", "job_id": 7}}, 21, True),
        ("live", {}, 21, False),
        ("dead", {"config": {"lr": 2}}, 21, False),
        ("dead", {"config": None}, 21, False),
        ("dead", {"prompt": "Be brief."}, 21, False),
        ("dead", {"lower_is_better": True}, 21, False),
        ("dead", {}, 25, False),
        ("dead", {}, 1, False),
    ],
)
def test_a_launch_goes_on_only_from_a_dead_twins_checkpoint_and_takes_nothing(
    world, earlier_is, declares, first_step, goes_on
):
    earlier = world.train(world.train(connect(config={"lr": 1}), [10, 20]), [30], BAD)
    earlier._sender.connected = earlier_is == "live"
    before = world.run(earlier.id).verdict, world.kept(earlier)
    later = connect(**{"config": {"lr": 1}} | declares)
    later.rollouts(first_step, prompts=["p"], completions=["c"])
    world.train(later, range(30, 200, 10)).close()
    world.deliver(later)
    assert (steps_read(world, later)[0] == 10) == goes_on
    assert (world.run(earlier.id).verdict, world.kept(earlier)) == before
    assert world.run(earlier.id).ended == goes_on


def test_a_launch_that_another_goes_on_from_ends_with_its_late_files_taken_in(world):
    earlier = world.train(world.train(connect(), [1]), [2], deliver=False)
    world.deliver(earlier, unseen=True)
    world.end_transfer(earlier.id, *world.transfers.awaited(earlier.id), "arrived")
    earlier._sender.connected = False
    (later := connect()).rollouts(3, prompts=["p"], completions=["c"])
    world.deliver(later)
    assert (world.run(earlier.id).ended, world.run(earlier.id).verdict.last_good.step) == (True, 2)


def test_a_relaunch_from_the_last_good_step_leaves_the_hold_though_every_step_is_saved(world):
    earlier = world.train(world.train(connect(), [4, 5]), [6], BAD)
    earlier._sender.connected = False
    (later := connect()).rollouts(6, prompts=["p"], completions=["c"])
    world.deliver(later)
    assert (steps_read(world, later), world.run(later.id).hold) == ([4, 5], None)


def test_a_resume_from_inside_a_fall_of_all_sets_together_leaves_the_hold(world):
    random, run = np.random.default_rng(3), connect()
    chances = random.uniform(0.3, 0.9, (8, 150))

    def read_all(run, step, drop):
        for number, own in enumerate(chances):
            run.scores(step, case_ids=range(150), scores=random.random(150) < own - drop, set=f"s{number}")
        world.deliver(run)
        return world.run(run.id).hold

    hold = next(filter(None, (read_all(run, step, 0.05 * (step > 3)) for step in range(12))))
    assert hold.set == "*"
    assert hold.since_step < hold.step
    world.deliver(resumed := connect(resume=run.id, resume_step=hold.since_step))
    assert world.run(run.id).hold.since_step == hold.since_step
    assert read_all(resumed, hold.since_step + 1, 0.05).since_step == hold.since_step
    world.deliver(connect(resume=run.id, resume_step=hold.since_step - 1))
    assert not world.run(run.id).hold


def test_a_resume_may_correct_the_score_range(world):
    first = connect()
    resumed = connect(resume=first.id, resume_step=0, score_range=(0, CASES))
    for step, (run, reason) in enumerate([(first, "out_of_range"), (resumed, "baseline")]):
        run.scores(step, case_ids=range(CASES), scores=np.arange(CASES))
        world.deliver(run)
        assert world.run(run.id).verdict.reason == reason


def test_a_resume_from_another_model_is_refused(engine_world):
    run = engine_world.train(connect(), [10], submits=False)
    engine_world.train(connect(resume=run.id, resume_step=10, model="another"), [20], submits=False)
    assert engine_world.run(run.id).verdict.reason == "wrong_model"


def test_a_nominee_stands_until_a_resume_trains_past_it(world):
    run = world.train(connect(), [10, 20])
    run.checkpoint(10, Policy("nominee", 10).save(world.folder), winner=True)
    world.train(run, [30])
    world.deliver(resumed := connect(resume=run.id, resume_step=30))
    assert world.run(run.id).winner.step == 10
    world.train(resumed, [40])
    assert world.run(run.id).winner.step == 40


@pytest.mark.parametrize("noise", [0, 0.01])
def test_eight_ranks_that_submit_one_dip_do_not_stop_the_run(world, noise):
    lead, random = connect(), np.random.default_rng(0)
    ranks, difficulty = [pickle.loads(pickle.dumps(lead)) for _ in range(8)], random.random(400)
    for step, level in enumerate([0.7, 0.7, 0.58]):
        for rank in ranks:
            rank.scores(step, case_ids=range(400), scores=difficulty + random.normal(0, noise, 400) < level)
        world.deliver(*ranks)
    verdict = world.run(lead.id).verdict
    assert (verdict.state, verdict.stop, steps_read(world, lead, "scores")) == (
        wire.STATE_HOLD,
        False,
        [0, 1, 2],
    )


def test_an_abandoned_attempts_rollouts_leak_nothing_and_count_in_no_reward(engine_world):
    world = engine_world
    old = world.train(connect(), [10], submits=False)
    old.rollouts(11, prompts=[question("math", 3)], completions=["c"], rewards=[1])
    (new := connect(resume=old.id, resume_step=10)).rollouts(
        11, prompts=["p"], completions=["c"], rewards=[0]
    )
    world.deliver(new, old)
    rewards = {step: (sums.rewarded, sums.total) for step, sums in world.run(old.id).rewards.items()}
    assert (world.run(old.id).leaked, rewards) == ({}, {11: (1, 0)})
    rewards = world.query("SELECT attempt, reward FROM rewards ORDER BY attempt").to_pydict()
    assert rewards == {"attempt": [1, 2], "reward": [1, 0]}


def test_compare_takes_inherited_reads_and_no_abandoned_one(world):
    earlier = world.train(world.train(connect(), [10, 20]), [30], BAD)
    earlier._sender.connected = False
    (later := connect()).rollouts(21, prompts=["p"], completions=["c"])
    world.deliver(later)
    world.deliver(connect(resume=earlier.id, resume_step=10))
    for name, which, step in [
        ("job#2", None, 20),
        ("job#2", "10", 10),
        ("job#2", "best", 20),
        ("job#1", None, 10),
    ]:
        assert read_scores(world, name, which)["agent"].name.endswith(f"@{step}")
    with pytest.raises(ValueError, match="no read at that step"):
        read_scores(world, "job#1", "30")


def copy_of(run):
    return pickle.loads(pickle.dumps(run))


def test_a_job_that_is_pickled_only_after_the_rollback_is_still_the_old_attempts(world):
    run = world.train(world.train(connect(), [1, 2]), [3], BAD)
    fallen = world.save(run, 4, BAD)
    world.deliver(run)
    run.rollback(world.folder)
    fallen.submit(evaluator := copy_of(run))
    world.deliver(run, evaluator)
    assert (steps_read(world, run), world.run(run.id).hold) == ([1, 2], None)


def test_an_evaluators_first_job_may_come_after_a_rollback(world):
    evaluator = copy_of(run := connect())
    world.train(world.train(run, [1, 2]), [3], BAD).rollback(world.folder)
    world.save(run, 3, BAD).submit(evaluator)
    world.deliver(run, evaluator)
    assert world.run(run.id).hold.since_step == 3


@pytest.mark.parametrize("sent_by", ["a retry", "the old job's evaluator"])
def test_an_evaluators_scores_of_what_the_new_attempt_never_saved_stop_nothing(world, sent_by):
    evaluator = copy_of(run := connect())
    world.train(run, [1, 2])
    if sent_by == "a retry":
        world.train(run, [3, 4], BAD).rollback(world.folder)
        world.deliver(run)
    else:
        world.train(connect(resume=run.id, resume_step=2), [3, 4], submits=False)
    Policy("fallen", 4, BAD).submit(evaluator)
    world.deliver(evaluator)
    assert (steps_read(world, run), world.run(run.id).hold) == ([1, 2], None)


def test_the_trainer_joins_a_rollback_that_a_copy_made(world):
    run = world.train(world.train(connect(), [1, 2]), [3, 4], BAD)
    (copy := copy_of(run)).rollback(world.folder)
    world.deliver(copy)
    world.train(run, [3]).close()
    world.deliver(run)
    assert (steps_read(world, run), world.run(run.id).ended) == ([1, 2, 3], True)


def test_a_slow_ranks_scores_of_the_fall_do_not_follow_it_into_the_new_attempt(world):
    store, ranks = KeyValueStore(), []
    for rank in range(2):
        with world.as_rank(rank, store):
            ranks.append(connect())
    lead, slow = ranks
    for step, bad_on in [(1, ()), (2, ()), (3, BAD)]:
        (policy := world.save(lead, step, bad_on)).submit(lead)
        slow.checkpoint(step, world.folder / policy.name)
    world.deliver(lead)
    lead.rollback(world.folder)
    policy.submit(slow)
    slow.checkpoint(3, world.folder / world.save(lead, 3).name)
    world.deliver(lead, slow)
    assert (steps_read(world, lead), world.run(lead.id).hold) == ([1, 2], None)


@pytest.mark.parametrize("first_fell", [False, True])
def test_an_attempt_that_is_heard_of_late_takes_its_place_in_the_history(world, first_fell):
    first = world.train(world.train(connect(), [1, 2]), [3, 4] if first_fell else [], BAD)
    second = world.train(connect(resume=first.id, resume_step=2), [3, 4, 5], deliver=False)
    third = connect(resume=first.id, resume_step=4)
    world.deliver(third, second)
    assert (steps_read(world, first), world.run(first.id).hold) == ([1, 2, 3, 4], None)
    world.train(third, [5], BAD)
    assert (third.rollback(world.folder), world.fetched.bad_on) == (4, ())


@pytest.mark.parametrize(
    ("saves", "scored", "first_upload", "goes_on_from"),
    [
        ([10, 20, 30], [5, 10, 15, 20, 25, 30, 35], ("scores", 35), 30),
        ([10, 20, 30], [10, 20, 30], ("scores", 20), 20),
        ([10, 20, 23], [10, 20], ("checkpoint", 30), 23),
        ([10, 20, 30], [10, 20, 30], ("checkpoint", 10), 0),
        ([10, 20, 30], [10, 20, 30], ("checkpoint", 25), 0),
        ([10, 20, 30], [10, 20, 30], ("checkpoint", 100), 0),
    ],
)
def test_where_a_relaunch_with_no_rollouts_begins(world, saves, scored, first_upload, goes_on_from):
    earlier = connect()
    for step in sorted({*saves, *scored}):
        policy = world.save(earlier, step) if step in saves else Policy("unsaved", step)
        if step in scored:
            policy.submit(earlier)
    world.deliver(earlier)
    earlier._sender.connected, later, (kind, step) = False, connect(), first_upload
    if kind == "scores":
        Policy("restored", step).submit(later)
    else:
        world.save(later, step)
    world.deliver(later)
    assert world.run(later.id).current.name.step == goes_on_from


@pytest.mark.parametrize(("seed", "first_step"), [(1, 1), (2, 3)])
def test_a_rerun_from_the_start_or_with_another_seed_setting_is_a_new_run(world, seed, first_step):
    Policy("start", 0).submit(earlier := connect(config={"seed": 1}))
    for step in (1, 2, 3):
        earlier.rollouts(step, prompts=["p"], completions=["c"])
        world.train(earlier, [step])
    earlier._sender.connected, later = False, connect(config={"seed": seed})
    later.rollouts(first_step, prompts=["p"], completions=["c"])
    world.deliver(later)
    assert not world.run(earlier.id).continued_as


def test_another_score_range_does_not_lift_a_hold(world):
    first = world.train(world.train(connect(), [1, 2]), [3], BAD)
    world.train(connect(resume=first.id, resume_step=3, score_range=(0, 1.1)), [4, 5, 6, 7], BAD)
    assert world.run(first.id).hold.last_good.step == 2


def test_an_evaluator_that_names_no_attempt_is_not_tied_to_the_first_by_speaking_first(world):
    run = connect()
    evaluator = holdlight.Run("127.0.0.1:0", run.id, run._info.SerializeToString(), owner=False)
    Policy("start", 0).submit(evaluator)
    world.deliver(evaluator)
    world.train(world.train(run, [1, 2]), [3], BAD).rollback(world.folder)
    world.save(run, 3, BAD).submit(evaluator)
    world.deliver(run, evaluator)
    assert world.run(run.id).hold
