from holdlight.v1 import events_pb2 as events
from holdlight.v1 import trainer_pb2 as wire
from holdlight_sidecar.runs.retention import tidy
from holdlight_sidecar.runs.state import Checkpoint, RunState, State
from holdlight_sidecar.runs.track import JudgedRead, Track


def run_with(state, name, ids, last_good, pending=(), **facts):
    """Each checkpoint takes 10 bytes, and has the id of its read. The last good one scores best."""
    run = state.runs[name] = RunState(name, name, wire.RunInfo(), pending=list(pending), **facts)
    announced = events.CheckpointAnnounced(files=[wire.FileIdentity(size=10)])
    run.checkpoints = {number: Checkpoint(number, number, announced) for number in [*ids, *pending]}
    run.announced = dict(run.checkpoints)
    reads = tuple(JudgedRead(n, n, n, "clear", 0, float(n == last_good), (), b"") for n in ids)
    run.tracks = {"math": Track("math", protocol="p", reads=reads, served_id=max(ids))}
    run.verdicts.append(wire.Verdict(last_good=wire.LastGood(checkpoint_id=last_good)))
    return run


def released(budget):
    state = State(sidecar=events.SidecarStarted(engine="vllm"))
    run_with(state, "ended", [1], last_good=1, ended=True)
    run_with(state, "preempted", [8, 9], last_good=8, ended=True, failure="SIGTERM")
    run = run_with(state, "live", [2, 3, 4, 5], last_good=5, pending=[6, 7])
    found = tidy(state, run, {"math": [run.checkpoints[each] for each in (5, 2, 4)]}, budget_bytes=budget)
    assert [
        event.checkpoint_skipped.checkpoint_id for event in found if event.HasField("checkpoint_skipped")
    ] == [6]
    return [
        event.checkpoint_released.checkpoint_id for event in found if event.HasField("checkpoint_released")
    ]


def test_the_budget_takes_ended_runs_then_spares_and_never_the_last_good_or_the_waiting():
    assert released(budget=70) == [3, 6]
    assert released(budget=60) == [3, 6, 9]
    assert released(budget=40) == [3, 6, 9, 1, 8]
    assert released(budget=30) == [3, 6, 9, 1, 8, 4]
    assert released(budget=0) == [3, 6, 9, 1, 8, 4, 2]
