from holdlight.v1 import events_pb2 as events
from holdlight.v1 import trainer_pb2 as wire
from holdlight_sidecar.runs.retention import tidy
from holdlight_sidecar.runs.state import Checkpoint, RunState, State


def run_with(state, name, ids, last_good, pending=(), ended=False):
    """Each checkpoint takes 10 bytes, and has the id of its read."""
    run = state.runs[name] = RunState(name, name, wire.RunInfo(), ended=ended, pending=list(pending))
    announced = events.CheckpointAnnounced(files=[wire.FileIdentity(size=10)])
    run.checkpoints = {number: Checkpoint(number, number, announced) for number in [*ids, *pending]}
    run.track.live = {number: events.VerdictIssued(read_id=number, checkpoint_id=number) for number in ids}
    run.verdicts.append(wire.Verdict(last_good=wire.LastGood(checkpoint_id=last_good)))
    return run


def released(budget):
    state = State(sidecar=events.SidecarStarted(engine="vllm"))
    run_with(state, "ended", [1], last_good=1, ended=True)
    run = run_with(state, "live", [2, 3, 4, 5], last_good=5, pending=[6, 7])
    found = tidy(state, run, good_reads=[5, 2, 4], budget_bytes=budget)
    assert [
        event.checkpoint_skipped.checkpoint_id for event in found if event.HasField("checkpoint_skipped")
    ] == [6]
    return [
        event.checkpoint_released.checkpoint_id for event in found if event.HasField("checkpoint_released")
    ]


def test_the_budget_takes_ended_runs_then_spares_and_never_the_last_good_or_the_waiting():
    assert released(budget=50) == [3, 6]
    assert released(budget=40) == [3, 6, 1]
    assert released(budget=30) == [3, 6, 1, 4]
    assert released(budget=0) == [3, 6, 1, 4, 2]
