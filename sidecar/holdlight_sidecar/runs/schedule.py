"""What the engine should do next."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from holdlight_sidecar.runs.members import Member, members
from holdlight_sidecar.runs.state import Checkpoint, RunState, State, SweepState
from holdlight_sidecar.runs.winners import can_be_read, standing

# An entry has earlier candidates timed again beside it, up to this many in all.
TIMED_TOGETHER = 8


@dataclass(frozen=True)
class Job:
    run: RunState
    checkpoint: Checkpoint | None
    """None where a new run only wants its baseline, or prompts are to be timed on the starting model."""
    needs_baseline: bool = False
    task: Literal["judge", "complete", "time"] = "judge"
    """A read for a verdict, the rest of a winner's read, or timing requests."""
    prompts: Mapping[int, str] = field(default_factory=dict)
    """Those to time, by checkpoint; zero is the baseline."""


def next_job(state: State, protocol: str) -> Job | None:
    """Runs take turns, and the one that was served longest ago goes first."""
    jobs = [job for run in state.runs.values() if (job := _for_a_verdict(run, protocol))]
    jobs += [job for sweep in state.sweeps.values() for job in _for_a_sweep(state, sweep, protocol)]
    return min(jobs, key=lambda job: job.run.last_served_seq, default=None)


def is_stranded(state: State, sweep: SweepState, protocol: str) -> bool:
    """It is under another protocol than the engine's, and nothing that is to be read will move it."""
    if protocol not in state.protocols or sweep.protocol in ("", protocol):
        return False
    return not (any(run.pending for run in sweep.runs) or _for_a_sweep(state, sweep, protocol))


def _for_a_verdict(run: RunState, protocol: str) -> Job | None:
    if run.submits_scores:
        return None
    ready = next((each for each in run.pending if not run.checkpoints[each].announced.awaited), None)
    if ready is None:
        return None if run.ended or run.last_served_seq else Job(run, None, needs_baseline=True)
    if run.track.protocol != protocol:
        return Job(run, run.checkpoints[ready], needs_baseline=True)
    return Job(run, run.checkpoints[run.rereads[0] if run.rereads else ready])


def _for_a_sweep(state: State, sweep: SweepState, protocol: str) -> list[Job]:
    everyone = members(sweep)
    states = [standing(state, sweep, each).state for each in everyone]
    unread = [each for each, stands in zip(everyone, states, strict=True) if stands == "reading"]
    timings = list(untimed(state, sweep, everyone))
    if sweep.protocol in ("", protocol):
        # Trainers that share the machine, or the endpoint, would slow some candidates and not others.
        launching = not sweep.entered_last and any(each.exit is None for each in sweep.launches.values())
        return list(_completions(state, unread)) or ([] if unread or launching else timings[:1])
    # The sidecar's settings have changed. An unfinished sweep moves with them, if all of it can.
    before = state.protocols.get(sweep.protocol)
    same_model = before is not None and before.model_digest == state.protocols[protocol].model_digest
    if not (same_model and (unread or (timings and sweep.launches))):
        return []
    movers = [each for each, stands in zip(everyone, states, strict=True) if stands in ("reading", "read")]
    jobs = list(_completions(state, movers))
    return jobs if len(jobs) == len(movers) else []


def _completions(state: State, unread: list[Member]) -> Iterator[Job]:
    for run in (each.run for each in unread):
        if run and run.winner and run.winner.id not in run.pending and can_be_read(state, run, run.winner):
            yield Job(run, run.winner, task="complete")


def untimed(state: State, sweep: SweepState, everyone: list[Member]) -> Iterator[Job]:
    """The baseline and the prompts share their weights, so they are timed together. Then the rest."""
    runs = [each.run for each in everyone if each.run and standing(state, sweep, each).read]
    timeable = [
        (run, run.winner)
        for run in runs
        if run.winner and not run.submits_scores and can_be_read(state, run, run.winner)
    ]
    if not timeable:
        return
    timed = {checkpoint_id for protocol, checkpoint_id in sweep.timings if protocol == sweep.protocol}
    prompts = {0: runs[0].info.prompt} | {w.id: w.announced.prompt for _, w in timeable if w.is_prompt}
    if wanted := [each for each in prompts if each not in timed]:
        beside = [each for each in prompts if each in timed][: max(TIMED_TOGETHER - len(wanted), 0)]
        yield Job(runs[0], None, task="time", prompts={each: prompts[each] for each in wanted + beside})
    for run, winner in timeable:
        if not winner.is_prompt and winner.id not in timed:
            yield Job(run, winner, task="time", prompts={winner.id: run.info.prompt})
