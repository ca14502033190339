"""A guarding set is unread when its run has gone on without it, and no read of it is on its way."""

from collections.abc import Sequence
from itertools import islice, pairwise

from holdlight.v1 import trainer_pb2 as wire
from holdlight_sidecar.runs.state import RunState
from holdlight_sidecar.runs.track import Track
from holdlight_sidecar.text import listed

# Nobody declares how often scores are submitted, so they are missed only after so many policies have passed
# with none: the second number where a baseline is all there is to go by.
MISSED, MISSED_AFTER_A_BASELINE = 3, 10
LATE_GAPS = 4  # and once the run is ahead by so many of the set's own longest recent gap


def note_unread(verdict: wire.Verdict, run: RunState, sets: Sequence[Track], *, has_engine: bool) -> None:
    """Say in a run's verdict which sets are unread. Their old reads clear nothing."""
    reason, clause = _unread(run, sets, has_engine=has_engine)
    if clause and clause != verdict.unread and verdict.state != wire.STATE_HOLD:
        verdict.state, verdict.reason = wire.STATE_UNRESOLVED, reason
        verdict.summary = f"{clause[0].upper()}{clause[1:]}. {verdict.summary}"
    verdict.unread = clause


def _unread(run: RunState, sets: Sequence[Track], *, has_engine: bool) -> tuple[str, str]:
    saved = [one.step for one in islice(reversed(run.checkpoints.values()), MISSED_AFTER_A_BASELINE)]
    ahead = max((track.reads for track in sets if track.reads), key=lambda reads: reads[-1].step, default=())
    passed = {*saved, *(read.step for read in ahead[-MISSED_AFTER_A_BASELINE:])}
    guards = [track for track in sets if track.guards and not track.removed]
    if not has_engine:
        behind = [t.name for t in guards if not t.submitted and t.standing.step < max(passed, default=0)]
        if behind:
            return "no_model", f"the sidecar has no model, so {listed(behind, 2)} cannot be read"
        if not sets and len(saved) > 1:
            return "no_model", "the sidecar has no --model to read checkpoints with, and no scores have come"
    if not (late := [track for track in guards if track.submitted and _is_overdue(track, passed)]):
        return "", ""
    since = f" since step {max(t.standing.step for t in late)}" if any(t.reads for t in late) else ""
    return "no_scores", f"no scores have come for {listed([track.name for track in late], 2)}{since}"


def _is_overdue(track: Track, passed: set[int]) -> bool:
    steps = [read.step for read in track.reads[-LATE_GAPS:]]
    missed = [step for step in passed if not steps or step > steps[-1]]
    gap = max((later - earlier for earlier, later in pairwise(steps)), default=0)
    if steps and not gap:
        return len(missed) >= MISSED_AFTER_A_BASELINE
    return len(missed) >= MISSED and (not steps or max(missed) - steps[-1] > LATE_GAPS * gap)
