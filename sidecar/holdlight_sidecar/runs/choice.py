"""These functions choose among a run's checkpoints by their reads: the last good one, and the best."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from math import inf

from holdlight.v1 import trainer_pb2 as wire
from holdlight_sidecar.runs.state import Checkpoint, RunState, State
from holdlight_sidecar.runs.track import Track

Ranks = Mapping[int, int]
"""For the position of each of a track's good reads, its rank among them. The best has the lowest."""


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


def is_vouched_for(track: Track, checkpoint: Checkpoint) -> bool:
    """Whether the track has a sound read of a checkpoint, or one on each side of it and no fall between."""
    places = vouching_reads(track, checkpoint)
    is_sound = bool(places) and all(track.reads[place].is_sound for place in places)
    return is_sound and not _leads_into_a_fall(track, checkpoint)


def _leads_into_a_fall(track: Track, checkpoint: Checkpoint) -> bool:
    """Whether a checkpoint has no read of its own, and the next is of a fall that may have begun by then."""
    places = vouching_reads(track, checkpoint)
    return len(places) == 2 and bool(fallen_on([track], track.reads[places[0]].step))


def usable(run: RunState) -> list[Checkpoint]:
    """The checkpoints that a run could go back to once their files are safe, newest first."""
    own = [kept for kept in run.kept.values() if kept.id in run.checkpoints or kept is run.start]
    return [kept for kept in reversed(own) if kept.is_available and not kept.is_earlier_policy]


def guards_with_reads(sets: Iterable[Track]) -> list[Track]:
    return [track for track in sets if track.guards and track.reads]


def fallen_on(tracks: Iterable[Track], step: float) -> list[str]:
    """The guarding sets on which a step lies within a fall that was held."""
    return [
        track.name
        for track in tracks
        if track.guards and any(first <= step <= last for first, last in track.falls())
    ]


def last_good(
    state: State, run: RunState, good: Sequence[tuple[Track, Ranks]], latest_step: float = inf
) -> wire.LastGood | None:
    """The best checkpoint that is good on all these tracks, of those whose files are the sidecar's own."""
    # Among many sets that fell, one will by luck allow for a much earlier start than the others show.
    held = sorted((t.reads[max(ranks, default=0)].step, t.name) for t, ranks in good if t.hold)
    outvoted = {name for _, name in held[: max(len(held) - 1, 0) // 2]}
    good = [(track, outside_falls(track) if track.name in outvoted else ranks) for track, ranks in good]

    def rank(checkpoint: Checkpoint, good: Sequence[tuple[Track, Ranks]] = good) -> tuple[int, int] | None:
        for track, ranks in good:
            places = vouching_reads(track, checkpoint)
            if not (places and all(place in ranks and track.reads[place].is_sound for place in places)):
                return None
        places = vouching_reads(good[0][0], checkpoint)
        return max(good[0][1][place] for place in places), len(places)

    has_sampled = any(not track.submitted for track, _ in good)
    if run.has_announced or has_sampled:
        candidates = [checkpoint for checkpoint in usable(run) if checkpoint.is_owned]
    else:  # A run that announces no checkpoints keeps its own, so the step alone is of use to it.
        first, ranks = good[0]
        candidates = [Checkpoint.unannounced(first.reads[place].step) for place in ranks]
    in_time = [checkpoint for checkpoint in candidates if checkpoint.step <= latest_step]
    ranked = [(merit, checkpoint) for checkpoint in in_time if (merit := rank(checkpoint)) is not None]
    # The starting policy comes before any fall, so it is the last resort.
    best = min(ranked, key=lambda pair: pair[0])[1] if ranked else run.start
    if best is None and has_sampled:
        return wire.LastGood(starting_model=True)
    if best is None:  # With no such policy, the oldest that is in no fall is the nearest thing to it.
        unfallen = [(track, outside_falls(track)) for track, _ in good]
        sound = (c for c in in_time if rank(c, unfallen) and not fallen_on((t for t, _ in good), c.step))
        best = min(sound, key=lambda checkpoint: checkpoint.step, default=None)
    if best is None or (best.id and not best.is_owned):
        return None
    path = f"{state.checkpoint_folder}/{best.announced.folder}" if best.announced.folder else ""
    return wire.LastGood(step=best.step, checkpoint_id=best.id, path=path)


def outside_falls(track: Track) -> Ranks:
    """A track's reads that lie in no fall, newest first. It needs only the verdicts that were logged."""
    falls, sign, highest, places = track.falls(), -1 if track.scale.lower_is_better else 1, -inf, []
    for place, read in enumerate(track.reads):
        # A dip whose scores came after those of its recovery was never held.
        score = verdict.score if track.submitted and (verdict := read.verdict).reason == "late" else None
        has_dipped = score and max(sign * score.low, sign * score.high) < highest
        if not (has_dipped or (place and any(first <= read.step <= last for first, last in falls))):
            places.append(place)
        highest = max(highest, sign * read.score) if read.is_sound and read.score is not None else highest
    return {place: rank for rank, place in enumerate(reversed(places))}


def can_still_be_named(run: RunState, good: wire.LastGood) -> bool:
    """Whether what an earlier verdict named is still in the run's past, and still on disk."""
    if not good.checkpoint_id:
        return good.step <= run.step
    return any(checkpoint.id == good.checkpoint_id and checkpoint.is_owned for checkpoint in usable(run))


def read_of(run: RunState, track: Track, good: wire.LastGood) -> int:
    """The id of a track's read of the last good checkpoint, or of the read that vouches for it, or zero."""
    if good.starting_model and not track.submitted:
        return track.reads[0].read_id
    checkpoint = run.kept.get(good.checkpoint_id) or Checkpoint.unannounced(good.step)
    return next((track.reads[place].read_id for place in vouching_reads(track, checkpoint)), 0)


def stand_ins(track: Track, checkpoints: Sequence[Checkpoint]) -> dict[int, Checkpoint]:
    """For each read's position, the checkpoint that it speaks for: its own, else the one just before."""
    vouched = [(vouching_reads(track, checkpoint), checkpoint) for checkpoint in checkpoints]
    between = {places[0]: one for places, one in reversed(vouched) if len(places) == 2 and track.submitted}
    return between | {places[0]: one for places, one in vouched if len(places) == 1}


def reads_that_rank(track: Track, checkpoints: Iterable[Checkpoint]) -> set[int]:
    """The positions of the reads whose scores `best_checkpoint` looks at for these checkpoints."""
    own = (places[0] for one in checkpoints if len(places := vouching_reads(track, one)) == 1)
    return {at for place in own for at in (place, *_beside(track, place))}


def _beside(track: Track, place: int) -> list[int]:
    """The positions of the nearest sound reads before and after one."""
    sides = range(place - 1, -1, -1), range(place + 1, len(track.reads))
    return [at for side in sides for at in islice((at for at in side if track.reads[at].is_sound), 1)]


def best_checkpoint(run: RunState, among: Iterable[Checkpoint], target: Track) -> Checkpoint | None:
    """The best sustained of these checkpoints on the target set, leaving out those within a fall on any set.

    A score is sustained as far as the read before or after it confirms it, so one lucky read among poor ones
    does not win. One that every guarding set vouches for goes ahead of one that some set has yet to reach.
    """
    reads, scale = target.reads, target.scale
    sign, worst = (-1, -scale.high) if scale.lower_is_better else (1, scale.low)
    usual_share = min((read.unscorable_share for read in reads), default=0)
    falls = [fall for track in run.tracks.values() if track.guards for fall in track.falls()]
    guards = guards_with_reads(run.sets)

    def merit(place: int) -> float | None:
        """None unless the read compares with the latest. Unusual gaps in it count as the worst score."""
        read = reads[place]
        if read.score is None or not read.is_sound or read.leaked_cases != latest_leaks:
            return None
        missing = read.unscorable_share - usual_share
        return (1 - missing) * sign * read.score + missing * worst

    latest_leaks, ranked = max((read.leaked_cases for read in reads), default=0), []
    for checkpoint in among:
        places = vouching_reads(target, checkpoint)
        if len(places) != 1 or (own := merit(places[0])) is None:
            continue
        has_fallen = any(first <= checkpoint.step <= last for first, last in falls)
        if not (has_fallen or (falls and any(_leads_into_a_fall(track, checkpoint) for track in guards))):
            beside = map(merit, _beside(target, places[0]))
            confirmed = max((other for other in beside if other is not None), default=inf)
            is_guarded = all(is_vouched_for(track, checkpoint) for track in guards)
            ranked.append(
                ((is_guarded, min(own, confirmed), own, checkpoint.step, checkpoint.id), checkpoint)
            )
    return max(ranked, key=lambda pair: pair[0])[1] if ranked else None
