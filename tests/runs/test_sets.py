"""A run's sets follow each start of the sidecar, and `clear` needs evidence from every one that guards it."""

import json

import duckdb
import pytest

from holdlight.v1 import trainer_pb2 as wire
from holdlight.v1.events_pb2 import Event
from holdlight_sidecar.journal import CannotFold
from holdlight_sidecar.log.schema import Entry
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
