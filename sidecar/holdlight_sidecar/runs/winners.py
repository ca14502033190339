"""A run's winner is its entry in its sweep: the checkpoint that its trainer nominates, else its last."""

from typing import Literal, NamedTuple

from holdlight_sidecar.runs.members import Member
from holdlight_sidecar.runs.state import Checkpoint, ReadLog, RunState, State, SweepState
from holdlight_sidecar.runs.track import Track


class Standing(NamedTuple):
    """Where a member of a sweep stands, why, and its winner's read once there is one."""

    state: Literal["waiting", "running", "reading", "read", "failed"]
    reason: str = ""
    read: ReadLog | None = None


def announce(run: RunState, checkpoint: Checkpoint) -> None:
    """Notes a new checkpoint, whether it is an earlier policy, and whether it is now the winner."""
    checkpoint.nominated, checkpoint.during_hold = checkpoint.announced.winner, run.hold is not None
    if checkpoint.nominated:
        earlier = run.checkpoints.values()
        checkpoint.copy_of = next((each for each in reversed(earlier) if _same(each, checkpoint)), None)
        checkpoint.is_earlier_policy = (
            run.entered
            or checkpoint.copy_of is not None
            or is_the_start(run, checkpoint)
            or any(each.step >= checkpoint.step for each in earlier)
            or any(step > checkpoint.step for step in run.submitted)
        )
    run.checkpoints[checkpoint.id] = checkpoint
    _consider(run, checkpoint)


def choose(run: RunState) -> None:
    """Finds the winner again, after checkpoints have left the run or joined its past."""
    run.winner = None
    for checkpoint in run.checkpoints.values():
        _consider(run, checkpoint)


def _consider(run: RunState, checkpoint: Checkpoint) -> None:
    """A nomination stands for its own attempt. One that resumes and trains on has yet to make its choice."""
    winner = run.winner
    if checkpoint.nominated or not (winner and winner.nominated and winner.attempt == checkpoint.attempt):
        run.winner = checkpoint


def note_weights(run: RunState, checkpoint: Checkpoint, digest: str) -> None:
    """Only a read can tell that a nominee's files hold weights that the run has had before."""
    first = run.digests.setdefault(digest, checkpoint.id)
    if checkpoint.nominated and first != checkpoint.id:
        checkpoint.is_earlier_policy = True
        if first < checkpoint.id:
            checkpoint.copy_of = checkpoint.copy_of or run.checkpoints.get(first)


def rewind(run: RunState, step: int) -> None:
    """Forgets what came after `step`, for a resume."""
    run.submitted = {earlier: read_id for earlier, read_id in run.submitted.items() if earlier <= step}
    run.digests = {
        digest: first for digest, first in run.digests.items() if not first or first in run.checkpoints
    }
    choose(run)


def first_step(run: RunState, checkpoint: Checkpoint) -> int:
    """Where the run first had this policy."""
    while checkpoint.copy_of:
        checkpoint = checkpoint.copy_of
    return 0 if is_the_start(run, checkpoint) else checkpoint.step


def result_step(run: RunState) -> int:
    """The step of the run's winner. With submitted scores and no nominee, that is the last that has some."""
    if run.winner and (run.winner.nominated or not run.target.submitted):
        return first_step(run, run.winner)
    return next(reversed(run.submitted), 0)


def result_read(state: State, run: RunState, track: Track) -> ReadLog | None:
    """The read of the run's winner on one set. A submitted set that lacks its step gives the one before."""
    winner = run.winner
    if not track.submitted:
        return state.reads.get(samples_to_reuse(state, run, winner, track.protocol)) if winner else None
    if winner and winner.nominated and track.key in winner.reads:
        return winner.reads[track.key]
    step = result_step(run)
    reads = [read for read in track.reads if read.step <= step]
    # A first read from before the winner's step is the baseline, and no result.
    return state.reads[reads[-1].read_id] if reads and (len(reads) > 1 or reads[0].step == step) else None


def is_the_start(run: RunState, checkpoint: Checkpoint) -> bool:
    """Whether a checkpoint is the run's starting prompt."""
    return checkpoint.is_prompt and checkpoint.announced.prompt == run.info.prompt


def _same(one: Checkpoint, other: Checkpoint) -> bool:
    if one.is_prompt or other.is_prompt:
        return one.is_prompt == other.is_prompt and one.announced.prompt == other.announced.prompt
    # A coarse clock can give two folders' files the same times, so the folder must match too.
    files = [[(f.name, f.size, f.modified_ns) for f in each.announced.files] for each in (one, other)]
    return bool(files[0]) and files[0] == files[1] and one.announced.path == other.announced.path


def full_read(state: State, run: RunState, checkpoint: Checkpoint, protocol: str) -> ReadLog | None:
    """A checkpoint's read under a protocol, if it has every sample of every case."""
    read = checkpoint.reads.get(protocol)
    if read is None or not read.succeeded:
        return None
    declared = state.protocols[protocol]
    if not declared.frozen_set:  # a harness always runs its whole task
        return read
    cases = state.frozen_sizes[declared.frozen_set] - len(run.leaked.get(declared.frozen_set, ()))
    return read if read.samples >= cases * max(declared.sampling.samples, 1) else None


def samples_to_reuse(state: State, run: RunState, checkpoint: Checkpoint, protocol: str) -> int:
    """A read of the very same policy, or zero. A failed one may have sampled files that were changing."""
    reads = [each.reads.get(protocol) for each in (checkpoint, checkpoint.copy_of) if each]
    if is_the_start(run, checkpoint):
        reads.append(state.baselines.get((protocol, run.info.prompt)))
    return next((read.id for read in reads if read and read.succeeded), 0)


def can_be_read(state: State, run: RunState, checkpoint: Checkpoint) -> bool:
    """Whether the engine can still read a checkpoint. Its own failure is tried again after a restart."""
    failure = checkpoint.failure
    retry = failure is None or (failure.reason == "engine_failed" and failure.seq < state.sidecar_seq)
    return retry and checkpoint.is_available and state.has_engine


def standing(state: State, sweep: SweepState, member: Member) -> Standing:
    """Says whether a member is waiting, running, being read, read or failed."""
    run, launches = member.run, member.launches
    if launches and (exited := launches.exit) and (exited.code or exited.reason):
        how = f"was killed by signal {-exited.code}" if exited.code < 0 else f"exited with code {exited.code}"
        when = f"at step {run.step}" if run else "before it connected"
        return Standing("failed", f"{exited.reason or f'its trainer {how}'} ({when})")
    if run is None:
        if member.over:
            return Standing("failed", "its trainer exited without connecting to the sidecar")
        if launches and launches.count:
            return Standing("running", "its trainer has not connected yet")
        return Standing("waiting", "it has not been launched")
    if run.failure and not launches:
        return Standing("failed", f"{run.failure} (at step {run.step})")
    if not member.over:
        return Standing("running", f"it has not ended, and is at step {run.step}")
    return _of_scores(state, sweep, run) if run.target.submitted else _of_the_engine(state, sweep, run)


def _of_the_engine(state: State, sweep: SweepState, run: RunState) -> Standing:
    if (winner := run.winner) is None:
        return Standing("failed", "it ended with no checkpoint and no scores")
    its_winner = f"its winner, at step {winner.step},"
    if read := full_read(state, run, winner, sweep.protocol):
        unread = [each.name for each in run.sampled[1:] if each.guards and each.served_id < winner.id]
        if unread and winner.id in run.pending and can_be_read(state, run, winner):
            return Standing("reading", f"{its_winner} is yet to be read on {unread[0]}, which may hold it")
        return Standing("read", read=read)
    if sweep.protocol and sweep.protocol not in state.protocols:
        return Standing("failed", f"{its_winner} has no submitted scores, unlike the other runs'")
    if can_be_read(state, run, winner):
        again = "again, under the sweep's protocol" if winner.reads.keys() - {sweep.protocol} else "in full"
        return Standing("reading", f"{its_winner} is yet to be read {again}, which a running sidecar does")
    if problem := winner.announced.failure or (winner.failure and winner.failure.problem):
        return Standing("failed", f"{its_winner} could not be read: {problem}")
    if not state.has_engine:
        return Standing("failed", f"{its_winner} has no scores, and the sidecar has no --model to read it")
    lack = "in full" if sweep.protocol in winner.reads else "under the sweep's protocol"
    return Standing("failed", f"{its_winner} was not read {lack}, and its files are gone")


def _of_scores(state: State, sweep: SweepState, run: RunState) -> Standing:
    if run.target.protocol != sweep.protocol:
        return Standing("failed", "its submitted scores are under another protocol than the other runs'")
    if (winner := run.winner) and winner.nominated:
        if own := winner.reads.get(run.target.key):
            return Standing("read", read=own)
        step = _step_scored(run, winner)
        if step not in run.submitted:
            return Standing("failed", f"no scores were submitted for its winner, at step {winner.step}")
    elif not (step := next(reversed(run.submitted), 0)):
        return Standing("failed", "it submitted no scores after those of its starting policy")
    if all(read.read_id != run.submitted[step] for read in run.target.reads):
        return Standing("failed", f"the scores of its winner, at step {step}, were refused; see its report")
    return Standing("read", read=state.reads[run.submitted[step]])


def is_next_to_be_scored(track: Track, run: RunState, nominee: Checkpoint) -> bool:
    """Whether it is its own step's policy, and the scores that come from elsewhere have yet to reach it."""
    own = first_step(run, nominee) == _step_scored(run, nominee) == nominee.step
    return own and all(read.step < nominee.step for read in track.reads)


def _step_scored(run: RunState, nominee: Checkpoint) -> int:
    """The step whose scores are this policy's, or -1."""
    if nominee.copy_of:
        return _step_scored(run, nominee.copy_of)
    if is_the_start(run, nominee) and 0 in run.submitted:
        return 0
    rivals = (each for each in run.checkpoints.values() if each.step == nominee.step and each.id < nominee.id)
    return -1 if nominee.is_prompt and nominee.is_earlier_policy and any(rivals) else nominee.step


def winning_checkpoint(run: RunState, read: ReadLog) -> Checkpoint | None:
    """The policy behind a winner's read. Submitted scores may have none."""
    if not run.target.submitted or (run.winner and run.winner.nominated):
        return run.winner
    return next((each for each in reversed(run.checkpoints.values()) if each.step == read.step), None)
