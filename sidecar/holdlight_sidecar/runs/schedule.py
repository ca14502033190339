"""The schedule says what the engine should do next. A job is a snapshot, safe to use on another thread."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from holdlight.v1.trainer_pb2 import RunInfo
from holdlight_sidecar.runs.members import Member, members
from holdlight_sidecar.runs.state import Checkpoint, Life, ReadLog, ReadUse, RunState, State, SweepState
from holdlight_sidecar.runs.track import Track
from holdlight_sidecar.runs.winners import can_be_read, samples_to_reuse, standing

# An entry has earlier candidates timed again beside it, up to this many in all.
TIMED_TOGETHER = 8

Protocols = Mapping[str, str]
"""The id of the protocol under which the engine now reads each set, the target first."""
JobKind = Literal["baseline", "judge", "regrade", "complete", "time"]


@dataclass(frozen=True)
class WantedRead:
    """One set's part of a job."""

    set: str
    under_way: ReadLog | None = None
    """The read to go on with. For a shared baseline it may be finished already."""
    extends: int = 0
    regrades: int = 0


@dataclass(frozen=True)
class Job:
    """One policy to load, and the sets to read it on.

    The task is a run's baseline, a read for a verdict, grading stored text again, the rest of a winner's
    read, or timing requests. A job with no run reads the starting model ahead of need.
    """

    task: JobKind
    reads: Sequence[WantedRead]
    run_id: str = ""
    info: RunInfo = field(default_factory=RunInfo)
    checkpoint: Checkpoint | None = None
    """None stands for the starting model."""
    waiting: Checkpoint | None = None
    """The checkpoint that fails if its baseline does, so that a trainer who waits for it hears why."""
    prompts: Mapping[int, str] = field(default_factory=dict)
    """The prompts to time, by checkpoint; zero is the baseline."""

    @property
    def policy_prompt(self) -> str:
        is_prompt = self.checkpoint and self.checkpoint.is_prompt
        return self.checkpoint.announced.prompt if self.checkpoint and is_prompt else self.info.prompt


def due_sets(state: State, run: RunState, checkpoint: Checkpoint) -> list[Track]:
    """The sampled sets that have yet to read a checkpoint. A run's result is read on all of them."""
    is_last = run.life is Life.FINISHED and checkpoint.id == next(reversed(run.checkpoints), 0)

    def is_due(track: Track) -> bool:
        every = max(state.sets[track.name].every, 1)
        has_turn = checkpoint.number // every > track.served_number // every
        return track.served_id < checkpoint.id and (has_turn or is_last or checkpoint.nominated)

    return [
        track
        for track in run.sampled
        if state.has_engine and track.name in state.sets and not track.removed and is_due(track)
    ]


def next_job(state: State, protocols: Protocols) -> Job | None:
    """Runs take turns, and the one that was served longest ago goes first. Ended runs are regraded last."""
    target = next(iter(protocols))
    jobs = [job for run in state.runs.values() if (job := _for_a_verdict(state, run, protocols))]
    jobs += [job for sweep in state.sweeps.values() for job in _for_a_sweep(state, sweep, target, protocols)]

    def turn(job: Job) -> tuple[bool, int]:
        run = state.runs[job.run_id]
        return run.ended and not run.pending and job.task in ("baseline", "regrade"), run.last_served_seq

    if jobs:
        return min(jobs, key=turn)
    # Spare time goes to the baseline that the first run will most likely want.
    wanted = [_shared_baseline(state, name, protocol, "") for name, protocol in protocols.items()]
    unread = [each for each in wanted if not (each.under_way and each.under_way.finished)]
    untried = [each for each in unread if each.under_way or (protocols[each.set], "") not in state.baselines]
    return Job("baseline", untried) if untried else None


def companions(state: State, protocols: Protocols, job: Job) -> list[Job]:
    """Other runs' jobs that could share this one's batch: prompts beside a prompt, adapters beside one."""

    def kind(each: Job) -> str | None:
        if each.task != "judge" or each.checkpoint is None or each.checkpoint.announced.failure:
            return None
        return "prompt" if each.checkpoint.is_prompt else "adapter" if each.checkpoint.is_adapter else None

    if not kind(job):
        return []
    alike = (
        run for run in _longest_waiting(state) if run.id != job.run_id and run.info.model == job.info.model
    )
    return [
        each for run in alike if (each := _for_a_verdict(state, run, protocols)) and kind(each) == kind(job)
    ]


def upcoming(state: State, job: Job) -> Checkpoint | None:
    """The weights that are likely to be read after this job's."""
    own = job.checkpoint.id if job.checkpoint else 0
    runs = sorted(_longest_waiting(state), key=lambda run: run.id == job.run_id)
    waiting = (run.checkpoints[each] for run in runs for each in run.pending if each != own)
    return next((each.snapshot() for each in waiting if each.files.size and not each.is_awaited), None)


def _longest_waiting(state: State) -> list[RunState]:
    return sorted((run for run in state.runs.values() if run.pending), key=lambda run: run.last_served_seq)


def is_wanted(state: State, job: Job) -> bool:
    """Whether a job that is under way still has a use. A rollback or a newer checkpoint can end that."""
    if job.task != "judge" or job.checkpoint is None:
        return True
    run = state.runs[job.run_id]
    return job.checkpoint.id in run.pending or any(job.checkpoint.id in t.rereads for t in run.sampled)


def is_stranded(state: State, sweep: SweepState, protocols: Protocols) -> bool:
    """It is under another protocol than the engine's, and nothing that is to be read will move it."""
    target = next(iter(protocols), "")
    if protocols.get(target) not in state.protocols or sweep.protocol in ("", protocols[target]):
        return False
    moving = any(run.pending or _for_a_verdict(state, run, protocols) for run in sweep.runs)
    return not (moving or _for_a_sweep(state, sweep, target, protocols))


def _for_a_verdict(state: State, run: RunState, protocols: Protocols) -> Job | None:
    tracks = [track for track in run.sampled if track.name in protocols]
    if not tracks or (run.info.announces_start and (run.start is None or run.start.is_awaited)):
        return None
    queued = (run.checkpoints[each] for each in run.pending)
    ready = next((each for each in queued if not each.is_awaited and due_sets(state, run, each)), None)
    due = due_sets(state, run, ready) if ready else []
    # Stored text is graded again, and a new run gets its baseline, unasked but only once.
    unserved = run.last_served_seq < state.sidecar_seq

    def needs_baseline(track: Track) -> bool:
        if track.protocol == (protocol := protocols[track.name]):
            return False
        regradable = state.same_samples(track.protocol, protocol) and bool(track.reads or track.regrades)
        return track in due or (unserved and (regradable or not (run.ended or run.last_served_seq)))

    if behind := list(filter(needs_baseline, tracks)):
        return _baseline(state, run, behind, protocols, ready)
    tracks = [track for track in tracks if track.protocol == protocols[track.name]]
    if track := next((each for each in tracks if each.regrades), None):
        checkpoint = run.checkpoints[track.regrades[0].checkpoint_id]
        wanted = _wanted(track.name, track.protocol, checkpoint, regrades=track.regrades[0].read_id)
        return _job("regrade", run, checkpoint, [wanted])
    if ready is None:
        return None
    if rereads := [each for track in tracks for each in track.rereads]:
        ready = run.checkpoints[min(rereads)]
        due = [track for track in tracks if ready.id in track.rereads]
    reads = [_wanted(track.name, track.protocol, ready) for track in due]
    if ready.is_earlier_policy:
        reads = [_reusing(state, run, ready, each, protocols[each.set]) for each in reads]
    return _job("judge", run, ready, reads) if reads else None


def _baseline(
    state: State, run: RunState, tracks: Sequence[Track], protocols: Protocols, waiting: Checkpoint | None
) -> Job:
    if run.start:
        reads = [
            _reusing(state, run, run.start, _wanted(t.name, protocols[t.name], run.start), protocols[t.name])
            for t in tracks
        ]
    else:
        reads = [_shared_baseline(state, t.name, protocols[t.name], run.info.prompt) for t in tracks]
    return replace(_job("baseline", run, run.start, reads), waiting=waiting and waiting.snapshot())


def _shared_baseline(state: State, name: str, protocol: str, prompt: str) -> WantedRead:
    """The starting model is read once for all the runs that start from the same prompt."""
    if (read := state.baselines.get((protocol, prompt))) and not read.failed:
        return WantedRead(name, replace(read))
    earlier = (each for (_, its), each in reversed(state.baselines.items()) if its == prompt)
    sampled = (each.id for each in earlier if each.succeeded and state.same_samples(each.protocol, protocol))
    return WantedRead(name, regrades=next(sampled, 0))


def _wanted(
    name: str, protocol: str, checkpoint: Checkpoint, *, regrades: int = 0, use: ReadUse = ReadUse.EVIDENCE
) -> WantedRead:
    read = checkpoint.reads.get(protocol)
    resumable = read and not read.finished and read.use is use
    return WantedRead(name, replace(read) if read and resumable else None, regrades=regrades)


def _reusing(
    state: State, run: RunState, checkpoint: Checkpoint, wanted: WantedRead, protocol: str
) -> WantedRead:
    """The same read, starting from whatever samples of that very policy the log has already."""
    if extends := samples_to_reuse(state, run, checkpoint, protocol):
        return replace(wanted, extends=extends)
    graded_otherwise = (each for each in reversed(state.protocols) if state.same_samples(each, protocol))
    stored = (samples_to_reuse(state, run, checkpoint, each) for each in graded_otherwise)
    return replace(wanted, regrades=next(filter(None, stored), 0))


def _job(task: JobKind, run: RunState, checkpoint: Checkpoint | None, reads: Sequence[WantedRead]) -> Job:
    return Job(task, reads, run.id, run.info, checkpoint and checkpoint.snapshot())


def _for_a_sweep(state: State, sweep: SweepState, target: str, protocols: Protocols) -> list[Job]:
    protocol, everyone = protocols[target], members(sweep)
    states = [standing(state, sweep, each).state for each in everyone]
    unread = [each for each, stands in zip(everyone, states, strict=True) if stands == "reading"]
    timings = [_timing(state, each, target, protocol) for each in untimed(state, sweep, everyone)]
    if sweep.protocol in ("", protocol):
        # Trainers that share the machine, or the endpoint, would slow some candidates and not others.
        launching = not sweep.entered_last and any(each.exit is None for each in sweep.launches.values())
        completions = list(_completions(state, unread, target, protocol))
        return completions or ([] if unread or launching else timings[:1])
    # The sidecar's settings have changed. An unfinished sweep moves with them, if all of it can.
    before = state.protocols.get(sweep.protocol)
    same_model = before is not None and before.model_digest == state.protocols[protocol].model_digest
    if not (same_model and (unread or (timings and sweep.launches))):
        return []
    movers = [each for each, stands in zip(everyone, states, strict=True) if stands in ("reading", "read")]
    jobs = list(_completions(state, movers, target, protocol))
    return jobs if len(jobs) == len(movers) else []


def _completions(state: State, unread: list[Member], target: str, protocol: str) -> Iterator[Job]:
    for run in (each.run for each in unread):
        if run and run.winner and run.winner.id not in run.pending and can_be_read(state, run, run.winner):
            wanted = _wanted(target, protocol, run.winner, use=ReadUse.FOR_SWEEP)
            yield _job("complete", run, run.winner, [_reusing(state, run, run.winner, wanted, protocol)])


def _timing(state: State, job: Job, target: str, protocol: str) -> Job:
    """A sweep that has moved to this protocol may lack its baseline, which is then read first."""
    return replace(job, reads=[_shared_baseline(state, target, protocol, job.info.prompt)])


def untimed(state: State, sweep: SweepState, everyone: list[Member]) -> Iterator[Job]:
    """The baseline and the prompts share their weights, so they are timed together. Then the rest."""
    runs = [each.run for each in everyone if each.run and standing(state, sweep, each).read]
    timeable = [
        (run, run.winner)
        for run in runs
        if run.winner and state.frozen_set_of(run.target) and can_be_read(state, run, run.winner)
    ]
    if not timeable:
        return
    timed = {checkpoint_id for protocol, checkpoint_id in sweep.timings if protocol == sweep.protocol}
    prompts = {0: runs[0].info.prompt} | {w.id: w.announced.prompt for _, w in timeable if w.is_prompt}
    if wanted := [each for each in prompts if each not in timed]:
        beside = [each for each in prompts if each in timed][: max(TIMED_TOGETHER - len(wanted), 0)]
        yield replace(_job("time", runs[0], None, []), prompts={n: prompts[n] for n in wanted + beside})
    for run, winner in timeable:
        if not winner.is_prompt and winner.id not in timed:
            yield replace(_job("time", run, winner, []), prompts={winner.id: run.info.prompt})
