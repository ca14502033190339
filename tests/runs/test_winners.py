import pytest

from folding import Folding
from holdlight.v1.events_pb2 import Event
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.runs.checkpoints import tidy
from holdlight_sidecar.runs.choice import fallen_on
from holdlight_sidecar.runs.members import members
from holdlight_sidecar.runs.operating import check_events
from holdlight_sidecar.runs.state import ReadUse
from holdlight_sidecar.runs.winners import first_step, standing


@pytest.fixture
def log():
    return Folding()


def held_on(run):
    return fallen_on(run.tracks.values(), first_step(run, run.winner))


def winning_read(log):
    sweep = log.state.sweeps["s"]
    return standing(log.state, sweep, members(sweep)[0]).read.id


def test_a_winner_read_on_a_budget_is_completed_without_a_verdict_and_then_timed(log):
    log.start("a")
    log.prompt("a", 1)
    log.work(cases=3)
    log.end("a")
    assert (log.states, log.sweep.settled) == ({"a": "reading"}, False)
    assert log.work() == [("complete", "a", 1), ("time", "a", 0)]
    assert (log.states, log.sweep.settled, log.judged) == ({"a": "read"}, True, [0, 1])


def test_an_earlier_nominee_is_no_evidence_and_overtakes_nothing(log):
    log.start("a")
    log.weights("a", 5)
    log.weights("a", 2, winner=True)
    assert tidy(log.state, log.state.runs["a"], [], 0) == []
    log.work()
    assert log.judged == [0, 5]
    assert log.state.runs["a"].winner.step == 2


def test_a_nominee_is_known_for_an_earlier_policy_by_its_text_or_its_weights(log):
    log.start("a", prompt="start")
    log.prompt("a", 1, "first")
    ids = [
        log.prompt("a", step, text, winner=True) for step, text in [(2, "new"), (3, "first"), (4, "start")]
    ]
    log.weights("a", 5)
    log.work(digest="same")
    ids.append(log.weights("a", 6, winner=True))
    log.work(digest="same")
    log.start("b")
    ids_of_b = [log.weights("b", 1, winner=True)]
    log.work(digest="same")
    assert [log.state.runs["a"].checkpoints[each].is_earlier_policy for each in ids[1:]] == [True] * 3
    assert not log.state.runs["b"].checkpoints[ids_of_b[0]].is_earlier_policy


@pytest.mark.parametrize("shipped_before", [[], ["a"]])
def test_a_nominee_is_never_skipped_and_is_kept_unless_only_others_ship(log, shipped_before):
    log.start("a")
    nominee = log.weights("a", 1, winner=True)
    passed_over = log.weights("a", 2)
    log.weights("a", 3)
    run = log.state.runs["a"]
    assert [each.checkpoint_skipped.checkpoint_id for each in tidy(log.state, run, [], 0)] == [passed_over]
    log.work()
    log.end("a")
    log.start("b")

    def released():
        found = tidy(log.state, log.state.runs["b"], [], 0)
        return {each.checkpoint_released.checkpoint_id for each in found}

    assert nominee not in released()
    for each in shipped_before:
        log.log(candidate_shipped={"sweep": "s", "checkpoint_id": nominee, "candidate": each})
    log.log(candidate_shipped={"sweep": "s", "candidate": "baseline"})
    assert (nominee in released()) == (not shipped_before)


def test_a_resume_abandons_a_later_nominee(log):
    log.start("a")
    log.prompt("a", 1)
    log.prompt("a", 2, winner=True)
    log.log("a", 1, attempt_started={})
    assert log.state.runs["a"].winner.step == 1


def test_the_launcher_has_the_last_word_and_a_seed_launched_again_is_one_seed(log):
    log.log(sweep_started={"sweep": "s", "seeds": [1, 2, 3, 4]})
    for seed in (1, 2, 3):
        log.launch(seed)
    log.start("first", "r", seed=1)
    log.prompt("first", 1)
    log.end("first")
    log.work()
    assert list(log.states.values()) == ["running", "running", "running", "waiting"]
    for seed, code in [(1, 1), (2, -9), (3, 0), (3, 0)]:
        log.exit(seed, code, seconds=2, cost=0.5)
    assert [each.reason for each in log.sweep.members[:3]] == [
        "its trainer exited with code 1 (at step 1)",
        "its trainer was killed by signal 9 (before it connected)",
        "its trainer exited without connecting to the sidecar",
    ]
    log.launch(1)
    assert not log.sweep.members[0].run_id
    log.start("second", "r", seed=1)
    log.prompt("second", 1)
    log.exit(1, seconds=2)
    assert log.work() == [("judge", "second", 1)]  # no timing while seed 4 may yet compete with it
    log.exit(4, reason="it was interrupted")
    assert [task for task, *_ in log.work()] == ["time"]
    assert log.states == {"r": "read", "seed-2": "failed", "seed-3": "failed", "seed-4": "failed"}
    assert (log.sweep.run_seconds, log.sweep.cost, log.sweep.settled) == (8, 1.5, True)


def test_names_tell_the_members_apart(log):
    for run, name, seed in [
        ("1", "r", 7),
        ("2", "r", 13),
        ("3", "baseline", 29),
        ("4", "x", None),
        ("5", "x", None),
    ]:
        log.start(run, name, seed=seed)
    for run in ("old", "new"):
        log.start(run, "mine", entry={})
    assert list(log.states) == ["seed-7", "seed-13", "seed-29", "x", "x#2", "mine"]
    assert log.sweep.members[-1].run_id == "new"


def test_a_new_protocol_reads_the_winners_again_or_says_that_it_cannot(log):
    log.start("a")
    log.start("b")
    log.prompt("a", 1)
    gone = log.weights("b", 1)
    log.end("a", "b")
    log.work()
    log.declare("other")
    assert log.work() == []
    log.log("b", checkpoint_released={"checkpoint_id": gone})
    log.start("c")
    log.prompt("c", 1)
    log.end("c")
    assert ("complete", "a", 1) in log.work()
    assert log.states == {"a": "read", "b": "failed", "c": "read"}
    assert "not read under the sweep's protocol" in log.sweep.members[1].reason


def test_an_unfinished_sweep_moves_to_new_settings_but_not_to_another_model(log):
    log.start("a")
    log.prompt("a", 1)
    log.work(cases=3)
    log.end("a")
    log.declare("another model", model="n")
    assert log.work() == []
    assert (log.states, log.sweep.settled) == ({"a": "reading"}, True)  # or its launcher would wait for ever
    log.declare("longer answers")
    assert not log.sweep.settled
    log.work()
    assert (log.state.sweeps["s"].protocol, log.sweep.settled) == ("longer answers", True)


def test_an_engines_failure_is_shown_and_tried_again_after_a_restart(log):
    log.start("a")
    log.prompt("a", 1)
    log.end("a")
    log.work(failure="engine_failed")
    assert (log.states, log.sweep.settled) == ({"a": "failed"}, True)
    log.log(sidecar_started={"engine": "vllm"})
    log.work()
    assert log.states == {"a": "read"}


def test_checkpoints_that_nothing_can_read_fail_at_once():
    log = Folding(engine="none")
    log.start("a")
    log.start("b")
    log.prompt("a", 1)
    log.end("a", "b")
    assert ["no --model" in log.sweep.members[0].reason, "no checkpoint" in log.sweep.members[1].reason] == [
        True
    ] * 2
    assert log.sweep.settled


@pytest.mark.parametrize(("step", "text", "scored_at"), [(1, "at 1", 1), (2, "at 1", 1), (9, "start", 0)])
def test_a_nominee_takes_the_submitted_scores_of_its_own_policy(step, text, scored_at):
    log = Folding(engine="none")
    log.start("a", prompt="start")
    reads = [log.scores("a", 0)]
    for each in (1, 2):
        log.prompt("a", each)
        reads.append(log.scores("a", each))
    log.end("a")
    assert winning_read(log) == reads[2]
    log.prompt("a", step, text, winner=True)
    log.end("a")
    assert winning_read(log) == reads[scored_at]


def test_scores_submitted_for_an_earlier_nominee_are_not_judged():
    log = Folding(engine="none")
    log.start("a")
    for step in (0, 1, 2):
        log.scores("a", step)
    log.prompt("a", 1, winner=True)
    own = log.scores("a", 1)
    log.end("a")
    assert (winning_read(log), log.judged) == (own, [0, 1, 2])


@pytest.mark.parametrize(
    "events",
    [
        [],
        [Event(run_id="a", verdict_issued={})],
        [Event(read_finished={"read_id": 1})],
        [Event(seed_exited={"sweep": "s", "cost": float("nan")})],
        [Event(sweep_started={})],
        [
            Event(run_id="new", run_started={"name": "n", "sweep": "s", "entry": {}}),
            Event(run_id="new", checkpoint_announced={"prompt": "p", "folder": "../elsewhere"}),
            Event(run_id="new", run_ended={}),
        ],
    ],
)
def test_an_operator_cannot_log_what_is_the_sidecars_or_makes_no_sense(log, events):
    with pytest.raises(InputError):
        check_events(log.state, events)


def test_nominating_the_last_good_checkpoint_on_a_hold_is_a_rollback_and_is_not_held(log):
    log.start("a")
    log.prompt("a", 1)
    log.prompt("a", 2)
    log.work()
    hold = {"state": "STATE_HOLD", "step": 2, "since_step": 2, "last_good": {"step": 1}}
    log.log("a", 2, verdict_issued={"verdict": hold})
    log.prompt("a", 2, winner=True)
    assert (held_on(log.state.runs["a"]), log.state.selections) == (["frozen"], {})
    log.prompt("a", 3, "at 1", winner=True)
    assert not held_on(log.state.runs["a"])
    assert [each.chosen for each in log.state.selections.values()] == ["a@1"]


def hold_since_step_2(log):
    hold = {"state": "STATE_HOLD", "step": 2, "since_step": 2, "last_good": {"step": 1}}
    log.log("a", 2, verdict_issued={"verdict": hold})


def test_good_weights_nominated_under_a_later_step_are_one_rollback_and_are_not_held(log):
    log.start("a")
    for step, digest in [(1, "good"), (2, "bad")]:
        log.weights("a", step)
        log.work(digest=digest)
    hold_since_step_2(log)
    for _ in range(2):
        log.weights("a", 2, winner=True)
        log.work(digest="good")
    assert log.state.runs["a"].hold
    assert not held_on(log.state.runs["a"])
    assert [each.chosen for each in log.state.selections.values()] == ["a@1"]


def test_weights_that_a_resume_abandoned_are_judged_when_the_run_reaches_them_again(log):
    log.start("a")
    log.weights("a", 2)
    log.work(digest="collapsed")
    log.log("a", 1, attempt_started={})
    again = log.weights("a", 2, winner=True)
    log.work(digest="collapsed")
    assert not log.state.runs["a"].checkpoints[again].is_earlier_policy


def test_scores_that_come_after_their_checkpoint_was_nominated_are_judged():
    log = Folding(engine="none")
    log.start("a")
    log.scores("a", 0)
    log.weights("a", 1)
    log.weights("a", 1, winner=True)
    late = log.scores("a", 1)
    log.end("a")
    assert log.state.reads[late].use is ReadUse.EVIDENCE
    assert (winning_read(log), log.state.runs["a"].submitted[1]) == (late, late)


def test_shipping_releases_no_winner_that_was_not_yet_a_candidate(log):
    log.start("running")
    unfinished = log.weights("running", 1, winner=True)
    log.log(candidate_shipped={"sweep": "s", "candidate": "baseline"})
    log.start("later")
    later = log.weights("later", 1)
    log.work(cases=3)
    log.end("running", "later")
    for run, winner in [("running", unfinished), ("later", later)]:
        found = tidy(log.state, log.state.runs[run], [], 0)
        assert winner not in {each.checkpoint_released.checkpoint_id for each in found}
