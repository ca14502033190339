"""What the engine should do next."""

from dataclasses import dataclass

from holdlight_sidecar.runs.state import Checkpoint, RunState, State


@dataclass(frozen=True)
class Job:
    run: RunState
    checkpoint: Checkpoint | None
    """None where a new run only wants its baseline."""
    needs_baseline: bool


def next_job(state: State, protocol: str) -> Job | None:
    """Runs take turns, and the one that was served longest ago goes first."""
    waiting = [
        run
        for run in state.runs.values()
        if not run.submits_scores and (run.pending or not (run.ended or run.last_served_seq))
    ]
    if not waiting:
        return None
    run = min(waiting, key=lambda run: run.last_served_seq)
    if not run.pending:
        return Job(run, None, needs_baseline=True)
    if run.track.protocol != protocol:
        return Job(run, run.checkpoints[run.pending[0]], needs_baseline=True)
    return Job(run, run.checkpoints[(run.rereads or run.pending)[0]], needs_baseline=False)
