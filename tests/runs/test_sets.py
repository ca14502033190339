"""A run's sets follow each start of the sidecar, and `clear` needs evidence from every one that guards it."""

import json

import duckdb
import pytest

from holdlight.v1 import trainer_pb2 as wire
from holdlight.v1.events_pb2 import Event, Record
from holdlight_sidecar.journal import CannotFold
from holdlight_sidecar.log.schema import Entry
from holdlight_sidecar.runs.fold import fold
from holdlight_sidecar.views.read_model import ReadModel
from simulated_job import CASES, connect, question

BAD = ("agent", "math")


def test_a_restart_with_another_frozen_file_leaves_the_hold_and_the_checkpoints(engine_world):
    world = engine_world
    run = world.train(world.train(connect(), [1, 2], submits=False), [3], BAD, submits=False)
    world.frozen = {"v2": "math-1"}
    world.start()
    world.train(run, [4], BAD, submits=False)
    verdict = world.run(run.id).verdict
    assert ([own.set for own in verdict.sets], verdict.state) == (["v2"], wire.STATE_HOLD)
    assert (run.rollback(world.folder), world.fetched.bad_on) == (2, ())


def test_adding_cases_to_a_frozen_file_forgets_no_leak(engine_world):
    world, run = engine_world, connect()
    run.rollouts(1, prompts=[question("math", 5)], completions=["c"])
    world.train(run, [1], submits=False)
    world.frozen = {"math": "math-2"}
    world.start()
    world.train(run, [2], submits=False)
    assert (world.run(run.id).leaked["math-2"], world.run(run.id).verdict.leaked_cases) == ({"007"}, 1)


def test_a_declared_guarding_set_with_no_scores_leaves_no_run_clear(world):
    run = world.train(connect(), [1, 2])
    assert world.run(run.id).verdict.state == wire.STATE_CLEAR
    world.settings = {"sets": {"safety": {}, "shown": {"role": "watch"}}}
    world.start()
    for _ in ("at once", "and after the next read"):
        verdict = world.run(run.id).verdict
        assert (verdict.state, verdict.reason, verdict.set) == (wire.STATE_UNRESOLVED, "no_scores", "safety")
        world.train(run, [world.run(run.id).step + 1])
    for step in (3, 4):
        world.save(run, step + 2).submit(run, "safety")
    world.deliver(run)
    assert world.run(run.id).verdict.state == wire.STATE_CLEAR


def test_scores_with_no_set_do_not_turn_the_engine_off(engine_world):
    run = connect()
    for step in (0, 1):
        run.scores(step, case_ids=range(CASES), scores=[1] * CASES)
    engine_world.train(run, [1], BAD, submits=False)
    assert engine_world.run(run.id).hold.set == "math"


def test_a_recovered_log_that_lost_a_hold_is_not_clear(world, holdlight_says):
    run = world.train(world.train(connect(), [1, 2]), [3], BAD)
    hold_seq = world.run(run.id).verdicts[-1].seq
    world.stop()
    with duckdb.connect(world.data / "log.duckdb") as log:
        log.execute("UPDATE events SET body = 'x', detail = '{}' WHERE seq = ?", [hold_seq])
    holdlight_says("log", "recover", "--data", world.data, "--to", recovered := world.folder / "recovered")
    [said] = json.loads(holdlight_says("status", "--json", "--data", recovered))["runs"]
    assert (said["state"], said["verdict"]["reason"]) == ("unresolved", "history_lost")
    holdlight_says("ack", "job", "--data", recovered)


def test_an_event_that_cannot_be_folded_is_not_stored_and_costs_its_neighbours_nothing(world):
    run = world.train(connect(), [1])
    broken = Entry(Event(run_id=run.id, samples_graded={"read_id": 999}))
    hidden = [Entry(Event(run_id=run.id, run_hidden={"hidden": flag})) for flag in (True, False)]
    before, refused, after = (
        world.journal.submit(entries) for entries in ([hidden[0]], [hidden[1], broken], [hidden[0]])
    )
    with pytest.raises(CannotFold):
        refused.result()
    assert after.result()[0].seq == before.result()[0].seq + 1
    world.train(run, [2])
    assert world.start().run(run.id).verdict.state == wire.STATE_CLEAR


@pytest.fixture
def two_sets(engine_world):
    engine_world.frozen = {"math": "math", "code": "code"}
    return engine_world.start()


def fall_on_code(world):
    return world.train(world.train(connect(), [1, 2, 3], submits=False), [4, 5], ("code",), submits=False)


def test_a_new_grader_does_not_bring_back_a_hold_that_was_acknowledged(two_sets, holdlight_says):
    run = fall_on_code(two_sets)
    two_sets.stop()
    holdlight_says("ack", "job", "--data", two_sets.data)
    two_sets.grader = "second"
    before = two_sets.start().run(run.id).verdict_count
    two_sets.work()
    since = list(two_sets.run(run.id).verdicts)[before - two_sets.run(run.id).verdict_count :]
    assert {told.own.reason for told in since} == {"acknowledged"}


@pytest.mark.parametrize("has_finished", [False, True])
def test_a_watched_set_that_becomes_a_guard_holds_a_live_run_and_leaves_a_finished_one(
    engine_world, has_finished
):
    world = engine_world
    world.settings = {"sets": {"code": {"frozen": "code", "role": "watch"}}}
    run = fall_on_code(world.start())
    if has_finished:
        run.close()
        world.deliver(run)
    world.settings = {"sets": {"code": {"frozen": "code"}}}
    now = world.start().run(run.id)
    expected = ("clear", "watch", 5) if has_finished else ("hold", "guard", 3)
    assert (now.state, now.tracks["code"].role, now.verdict.last_good.step) == expected


def test_a_guard_that_comes_back_without_its_reads_clears_nothing(two_sets):
    run = two_sets.train(connect(), [1, 2], submits=False)
    for two_sets.frozen in ({"math": "math"}, {"math": "math", "code": "code"}):
        two_sets.start()
    assert two_sets.run(run.id).state == "unresolved"


def test_a_replaced_file_is_read_though_no_checkpoint_follows(engine_world):
    run = fall_on_code(world := engine_world)
    world.frozen = {"code": "code"}
    world.start()
    run.close()
    world.deliver(run)
    world.work()
    assert (world.run(run.id).state, world.run(run.id).verdict.last_good.step) == ("hold", 3)


def test_a_finished_runs_reads_are_not_shown_under_another_files_name(engine_world):
    (run := fall_on_code(world := engine_world)).close()
    world.deliver(run)
    world.frozen = {"code": "code"}
    assert [track.name for track in world.start().run(run.id).sets] == ["math"]


def test_a_guard_that_no_engine_can_read_clears_nothing_and_is_read_once_one_can(engine_world):
    run = (world := engine_world).train(connect(), [1, 2])
    world.frozen = {}
    world.start().train(run, [3, 4], ("math",)).close()
    world.deliver(run)
    assert world.run(run.id).verdict.reason == "no_model"
    world.frozen = {"math": "math"}
    world.start().work()
    assert (world.run(run.id).state, world.run(run.id).verdict.last_good.step) == ("hold", 2)


def test_scores_that_format_1_stored_and_never_judged_make_no_set():
    events = [
        Event(sidecar_started={"engine": "vllm"}),
        Event(run_id="old", run_started={"name": "old"}),
        Event(run_id="old", step=1, checkpoint_announced={"folder": "one"}),
        Event(run_id="old", step=1, scores_submitted={"count": 1}),
        Event(run_id="old", step=1, run_ended={}),
    ]
    state = fold([[Record(seq=seq, event=event) for seq, event in enumerate(events, 1)]])
    assert [track.name for track in state.runs["old"].sets] == ["frozen"]


@pytest.mark.parametrize("regrades", [False, True])
@pytest.mark.parametrize("name", ["math", "mistake"])
def test_a_file_that_is_put_back_before_another_was_read_reads_no_checkpoint_twice(
    engine_world, name, regrades
):
    run = (world := engine_world).train(connect(), [1, 2], submits=False)
    world.frozen = {name: "code"}
    world.start()
    world.frozen, world.grader = {"math": "math"}, "second" if regrades else world.grader
    world.start().work()
    assert not world.run(run.id).pending
    world.train(run, [3], submits=False)
    assert [read.step for read in world.run(run.id).target.reads] == [0, 1, 2, 3]


@pytest.mark.parametrize("has_finished", [False, True])
def test_a_checkpoint_that_only_a_removed_set_was_to_read_leaves_the_queue(two_sets, has_finished):
    run = (world := two_sets).train(connect(), [1, 2], submits=False)
    world.frozen = {"math": "math", "code": "code-1"}
    world.start()
    world.frozen = {"math": "math"}
    world.start().work()
    if has_finished:
        run.close()
        world.deliver(run)
    else:
        world.train(run, [3], BAD, submits=False)
    assert not world.run(run.id).pending
    assert world.run(run.id).state == ("clear" if has_finished else "hold")


@pytest.mark.parametrize("change", ["cadence", "resume"])
def test_a_queued_checkpoint_whose_turn_has_gone_keeps_no_later_one_waiting(engine_world, change):
    world, rarely = engine_world, {"sets": {"math": {"every": 3}}}
    world.settings = rarely if change == "resume" else {}
    run = world.start().train(connect(), [1, 2, 3], submits=False)
    world.save(run, 4)
    if change == "resume":
        run.close()
    world.deliver(run)
    assert len(world.run(run.id).pending) == 1
    world.settings = rarely
    if change == "resume":
        run = connect(resume=run.id, resume_step=4)
    else:
        world.start()
    world.train(run, [5, 6], BAD, submits=False)
    assert (world.run(run.id).state, world.run(run.id).pending) == ("hold", [])


def test_a_finished_run_that_resumes_under_another_file_keeps_its_curve_in_the_views(engine_world):
    (run := (world := engine_world).train(connect(), [1, 2], submits=False)).close()
    world.deliver(run)
    world.frozen = {"v2": "math-1"}
    world.start()
    (resumed := connect(resume=run.id, resume_step=1)).rollouts(2, prompts=["p"], completions=["c"])
    world.deliver(resumed)
    timeline = ReadModel(world, [run.id], timelines=True).timelines[run.id]
    assert [read.step for read in timeline.reads(name="v2")] == [0, 1]


@pytest.mark.parametrize("has_finished", [False, True])
def test_a_set_that_comes_back_reads_the_last_checkpoint_that_it_missed(two_sets, has_finished):
    run = (world := two_sets).train(connect(), [1, 2, 3], submits=False)
    world.save(run, 4, ("code",))
    if has_finished:
        run.close()
    world.deliver(run)
    for world.frozen in ({"math": "math"}, {"math": "math", "code": "code"}):
        world.start().work()
    assert world.run(run.id).tracks["code"].reads[-1].step == 4
    assert world.run(run.id).state == "hold"


def test_a_cadence_that_is_put_back_reads_the_checkpoint_that_lost_its_turn(engine_world):
    run = (world := engine_world).train(connect(), [1, 2, 3], submits=False)
    world.save(run, 4, BAD)
    world.deliver(run)
    for world.settings in ({"sets": {"math": {"every": 3}}}, {}):
        world.start().work()
    assert (world.run(run.id).state, world.run(run.id).verdict.last_good.step) == ("hold", 3)


def test_a_view_of_an_earlier_launch_alone_knows_that_another_went_on_from_it(two_sets):
    first = (world := two_sets).train(connect(), [1, 2], submits=False)
    first._sender.connected = False
    (second := connect()).rollouts(3, prompts=["p"], completions=["c"])
    world.train(second, [3], submits=False)
    world.frozen = {"math": "math"}
    shown = ReadModel(world.start(), [first.id], timelines=True).timelines[first.id].run
    assert (shown.ended, shown.continued_as, list(shown.tracks)) == (True, second.id, ["math", "code"])
