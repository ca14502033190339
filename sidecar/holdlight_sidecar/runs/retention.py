"""Retention says which of a run's checkpoints are good, which to skip, and which to let go."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, groupby, zip_longest
from math import inf

from holdlight.v1 import events_pb2 as events
from holdlight.v1 import trainer_pb2 as wire
from holdlight_sidecar.runs.state import Checkpoint, RunState, State
from holdlight_sidecar.runs.track import Track

# Scores evaluated elsewhere arrive some time after their checkpoint.
MOST_AWAITING_SCORES = 16
MOST_SPARES = 8


def vouching_reads(track: Track, checkpoint: Checkpoint) -> tuple[int, ...]:
    """The positions of the reads that speak for a checkpoint: its own, else those on either side of it.

    Submitted scores name only a step, so the nth read of a step is taken to be of its nth save.
    """
    reads = track.reads
    if track.submitted:
        first = bisect_left(reads, checkpoint.step, key=lambda read: read.step)
        if first < len(reads) and reads[first].step == checkpoint.step:
            own = first + checkpoint.earlier_saves
            return (own,) if own < len(reads) and reads[own].step == checkpoint.step else ()
    else:
        first = bisect_left(reads, checkpoint.id, key=lambda read: read.checkpoint_id)
        if first < len(reads) and reads[first].checkpoint_id == checkpoint.id:
            return (first,)
    return (first, max(first - 1, 0)) if first < len(reads) else ()


def usable(run: RunState) -> list[Checkpoint]:
    """The kept checkpoints that a run could go back to, newest first."""
    own = [*filter(None, [run.start]), *(c for c in run.checkpoints.values() if c.id in run.announced)]
    return [each for each in reversed(own) if run.keeps(each) and not each.is_earlier_policy]


def last_good(
    state: State, run: RunState, good: Sequence[tuple[Track, Sequence[int]]], latest_step: int | None
) -> wire.LastGood | None:
    """The best kept checkpoint that is good on all these tracks. Each has its good reads, best first."""
    ranks = [(track, {place: rank for rank, place in enumerate(places)}) for track, places in good]

    def rank(checkpoint: Checkpoint) -> tuple[int, int] | None:
        if latest_step is not None and checkpoint.step > latest_step:
            return None
        vouching = [vouching_reads(track, checkpoint) for track, _ in ranks]
        if not all(
            places and set(places) <= own.keys() for places, (_, own) in zip(vouching, ranks, strict=True)
        ):
            return None
        return max(ranks[0][1][place] for place in vouching[0]), len(vouching[0])

    if run.has_announced or not all(track.submitted for track, _ in good):
        candidates = [each for each in usable(run) if not each.is_linked]
    else:  # A run that announces no checkpoints keeps its own, so the step alone is of use to it.
        first, places = good[0]
        candidates = [Checkpoint(0, first.reads[p].step, events.CheckpointAnnounced()) for p in places]
    ranked = [(merit, each) for each in candidates if (merit := rank(each)) is not None]
    # The starting policy comes before any fall and is never lost, so it is the last resort.
    if best := min(ranked, key=lambda pair: pair[0])[1] if ranked else run.start:
        folder = best.announced.folder
        path = f"{state.checkpoint_folder}/{folder}" if folder else ""
        return wire.LastGood(step=best.step, checkpoint_id=best.id, path=path)
    return wire.LastGood(starting_model=True) if any(not track.submitted for track, _ in good) else None


def read_of(run: RunState, track: Track, good: wire.LastGood) -> int:
    """The id of a track's read of the last good checkpoint, or of the read that vouches for it, or zero."""
    if good.starting_model and not track.submitted:
        return track.reads[0].read_id
    checkpoint = run.checkpoints.get(good.checkpoint_id) or Checkpoint(
        0, good.step, events.CheckpointAnnounced()
    )
    return next((track.reads[place].read_id for place in vouching_reads(track, checkpoint)), 0)


def stand_ins(run: RunState, track: Track) -> dict[int, Checkpoint]:
    """For each read's position, the kept checkpoint that it speaks for: its own, else the one just before."""
    vouched = [(vouching_reads(track, each), each) for each in usable(run)]
    between = {places[0]: each for places, each in reversed(vouched) if len(places) == 2 and track.submitted}
    return between | {places[0]: each for places, each in vouched if len(places) == 1}


def best_checkpoint(run: RunState, among: Iterable[Checkpoint]) -> Checkpoint | None:
    """The best sustained of these checkpoints on the first set, leaving out those within a fall on any set.

    A score is sustained as far as the read before or after it confirms it, so one lucky read among poor ones
    does not win. Between checkpoints that sustain the same level, their own scores decide.
    """
    track, falls = run.target, _falls(run)
    sign = -1 if track.scale.lower_is_better else 1
    ranked = []
    for each in among:
        places = vouching_reads(track, each)
        if len(places) != 1 or (score := track.reads[places[0]].score) is None:
            continue
        if not any(first <= each.step <= last for first, last in falls):
            beside = (
                track.reads[at].score for at in (places[0] - 1, places[0] + 1) if 0 <= at < len(track.reads)
            )
            confirmed = max((sign * other for other in beside if other is not None), default=inf)
            ranked.append(((min(sign * score, confirmed), sign * score, each.step, each.id), each))
    return max(ranked, key=lambda pair: pair[0])[1] if ranked else None


def _falls(run: RunState) -> list[tuple[int, float]]:
    """The first and last step of each fall that a guarding set held. An acknowledged read ends one."""
    falls: list[tuple[int, float]] = []
    for track in (each for each in run.tracks.values() if each.guards):
        for held, reads in groupby(track.reads, lambda read: read.state == "hold" and not read.acknowledged):
            if held:
                first, *later = reads
                falls.append((first.verdict.since_step or first.step, (later or [first])[-1].step))
        if track.hold:
            falls.append((track.hold.since_step, inf))
    return falls


def tidy(
    state: State, run: RunState, worth_keeping: Mapping[str, Sequence[Checkpoint]] | None, budget_bytes: float
) -> list[events.Event]:
    """The skips and releases that are due.

    `worth_keeping` has, for each guarding set, the checkpoints that a later hold may name, most needed first.
    None keeps every checkpoint that the run could still go back to.
    """
    skipped = _overtaken(run)
    needed = _needed(state, run) - set(skipped)
    if worth_keeping is None:
        spares = [each.id for each in usable(run)]
    else:
        in_turns = filter(None, chain.from_iterable(zip_longest(*worth_keeping.values())))
        spares = [each for each in dict.fromkeys(c.id for c in in_turns) if each not in needed][:MOST_SPARES]
    # If a warning turns out to be the start of a fall, this is where to go back to.
    warned = [each for warning in run.warnings.values() for each in _last_before(run, warning.since_step)]
    best = best_checkpoint(run, usable(run))
    extras = [*([best.id] if best else []), *spares, *warned, *_awaiting_scores(run)]
    # Its verdict could not name the run's result as the last good one if it was still being copied then.
    extras += [each.id for each in usable(run)[:1] if each.announced.linked and each.reads and not run.hold]
    extras = [each for each in dict.fromkeys(extras) if each not in needed]
    released = [(run, each) for each in run.checkpoints.values() if each.id not in {*needed, *extras}]

    used = sum(each.size for other in state.runs.values() for each in other.checkpoints.values())
    used -= sum(each.size for _, each in released)
    own = ((run, run.checkpoints[each]) for each in reversed(extras))
    for owner, checkpoint in chain(_of_ended_runs(state, run), own) if used > budget_bytes else ():
        if used <= budget_bytes:
            break
        if checkpoint.size:
            released.append((owner, checkpoint))
            used -= checkpoint.size
    return [
        *(_event(run, run.checkpoints[each], "checkpoint_skipped") for each in skipped),
        *(_event(owner, each, "checkpoint_released") for owner, each in released),
    ]


def _needed(state: State, run: RunState) -> set[int]:
    """The checkpoints that stay whatever the disk budget."""
    needed = {*run.pending, *(each for track in run.sampled for each in track.rereads)}
    needed |= _for_shipping(state, run) | {run.start.id if run.start else 0}
    needed |= {run.verdict.last_good.checkpoint_id if run.verdict else 0}
    if run.cause_since_step is not None and run.hold:
        needed.update(_last_before(run, run.cause_since_step))
    if awaiting := _awaiting_scores(run):
        needed.add(awaiting[0])
    newest = next(reversed(run.announced), 0)
    # A set with a slow cadence, or one that is still being read, may yet make it the last good one.
    if not run.ended and any(track.served_id < newest for track in run.sampled):
        needed.add(newest)
    return needed


def needs(state: State, run: RunState) -> dict[int, str]:
    """Why each checkpoint that a person should not free unawares is needed, by its id."""
    found: dict[int, str] = {}
    if not run.ended:
        found |= dict.fromkeys(_needed(state, run), "one that a live run may go back to")
        found |= dict.fromkeys(_awaiting_scores(run), "waiting for its scores")
    if run.verdict and (run.hold or not run.ended or run.failure):
        found[run.verdict.last_good.checkpoint_id] = "the last good checkpoint"
    rereads = (each for track in run.sampled for each in track.rereads)
    found |= dict.fromkeys([*run.pending, *(() if run.ended else rereads)], "waiting to be read")
    found |= dict.fromkeys(_for_shipping(state, run), "a winner that has not shipped")
    found |= dict.fromkeys((each.checkpoint_id for each in state.shipments), "shipped")
    return {each: need for each, need in found.items() if each in run.checkpoints}


def _last_before(run: RunState, step: int) -> list[int]:
    """The newest kept checkpoint from before a step, if there is one."""
    return [each.id for each in usable(run) if each.step < step][:1]


def _awaiting_scores(run: RunState) -> list[int]:
    """The checkpoints that submitted scores have yet to reach: the newest, then the next to be scored."""
    tracks = [track for track in run.sets if track.submitted and track.guards]
    if run.sampled and not tracks:
        return []
    scored = min((track.reads[-1].step if track.reads else -1 for track in tracks), default=-1)
    waiting = [each.id for each in reversed(usable(run)) if each.step > scored]
    return waiting[-1:] + ([] if run.ended and not run.failure else waiting[:-1][: MOST_AWAITING_SCORES - 1])


def _overtaken(run: RunState) -> list[int]:
    """The queued checkpoints behind the newest that can be read, unless their read has begun."""
    waiting = [run.checkpoints[each] for each in run.pending]
    readable = [
        c.id for c in waiting if not (c.announced.failure or c.announced.awaited or c.is_earlier_policy)
    ]
    newest = max(readable, default=0)
    return [each.id for each in waiting if each.id < newest and not each.reads and each is not run.winner]


def _for_shipping(state: State, run: RunState) -> set[int]:
    """The winner until another of its sweep ships, and whatever has shipped."""
    wanted = {each.checkpoint_id for each in state.shipments}
    if run.winner and (run.info.sweep or run.winner.nominated) and not run.winner.passed_over:
        wanted.add(run.winner.id)
        # With submitted scores the winner is the last checkpoint that has some.
        step = next(reversed(run.submitted), None)
        wanted.update(each.id for each in run.checkpoints.values() if each.step == step)
    return wanted


def _of_ended_runs(state: State, except_run: RunState) -> Iterator[tuple[RunState, Checkpoint]]:
    """What runs that ended or went silent can give up: their extras, then their last good and best ones."""
    loose = []
    for run in state.runs.values():
        if run.checkpoints and run.ended and not run.pending and run is not except_run:
            wanted, best = _for_shipping(state, run), best_checkpoint(run, usable(run))
            valued = {run.verdict.last_good.checkpoint_id if run.verdict else 0, best.id if best else 0}
            loose += [
                (each.id in valued, run, each) for each in run.checkpoints.values() if each.id not in wanted
            ]
    yield from ((run, each) for _, run, each in sorted(loose, key=lambda entry: entry[0]))


def _event(run: RunState, checkpoint: Checkpoint, kind: str) -> events.Event:
    event = events.Event(run_id=run.id, step=checkpoint.step)
    getattr(event, kind).checkpoint_id = checkpoint.id
    if kind == "checkpoint_released":
        event.checkpoint_released.folder = checkpoint.announced.folder
    return event
