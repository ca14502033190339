"""A headline is a verdict in at most 200 characters, with the action first.

It is worded from the logged facts each time that it is shown, so the verdicts of any log have one.
"""

from collections.abc import Sequence
from itertools import takewhile
from math import ceil
from textwrap import shorten

from holdlight.v1 import trainer_pb2 as wire
from holdlight.verdict import Verdict
from holdlight_sidecar.runs.track import CARRIED, Track
from holdlight_sidecar.stats import POOLED
from holdlight_sidecar.text import counted, listed

MOST_CHARACTERS, LONGEST_NAME = 200, 40
_NOTHING_NEW = {
    "resumed": "No fall seen since the resume from step {step}.",
    "acknowledged": "No fall seen since the hold was acknowledged.",
    "history_lost": "No fall seen, but part of this run's history is missing. See `holdlight ack`.",
}


def add_headline(verdict: wire.Verdict, sets: Sequence[Track]) -> None:
    """Give a verdict its headline, and say whether it is unguarded. `sets` are those that it speaks for."""
    gap = _gap_in_the_guard(verdict, sets)
    verdict.unguarded = bool(gap)
    if verdict.state == wire.STATE_HOLD:
        sentences = _of_a_hold(verdict, sets, gap)
    elif gap:
        sentences = [f"Not guarded: {gap}."]
    else:
        sentences = _of_no_fall(verdict, sets)
    sentences = list(filter(None, sentences))
    while len(sentences) > 2 and len(" ".join(sentences)) > MOST_CHARACTERS:
        sentences.pop()
    verdict.headline = shorten(" ".join(sentences), MOST_CHARACTERS, placeholder="…")


def _gap_in_the_guard(verdict: wire.Verdict, sets: Sequence[Track]) -> str:
    """Why a fall would go unseen on one of these sets, as a clause, or nothing if it would be seen."""
    if verdict.reason == "no_guard":
        return 'every set is only watched; give one the role "guard"'
    guards = [track for track in sets if track.guards or len(sets) == 1]
    if failing := {track.failure: track for track in guards if track.failure}:
        worst, names = max(failing), [_name(track) for track in guards if track.failure]
        things = "submissions" if failing[worst].submitted else "checkpoints"
        what = f"the last {worst.reads:,} {things}" if worst.reads > 1 else f"step {worst.step}"
        what = "the starting model" if worst.starting_model else what
        where = f" on {listed(names, 2)}" if len(names) < len(guards) else ""
        return f"{what} could not be read{where} ({worst.problem})"
    for track in guards:
        read = track.reads[-1] if track.reads else None
        if read and not read.is_sound and read.unscorable_share >= 0.5:
            return f"{read.unscorable_share:.0%} of {_name(track)} could not be scored"
    return verdict.unread


def _of_a_hold(verdict: wire.Verdict, sets: Sequence[Track], gap: str) -> list[str]:
    held = [track for track in sets if track.hold and (track.guards or len(sets) == 1)]
    held.sort(key=lambda track: track.name != verdict.set)
    falls = ", ".join(map(_fall, held[:2])) + (f" and {len(held) - 2} more" if held[2:] else "")
    if verdict.set == POOLED or not held:
        size = f" {abs(verdict.fall.delta):.2f} of their range" if verdict.HasField("fall") else ""
        falls = f"The sets together fell{size}"
    good = "the starting model" if verdict.last_good.starting_model else f"step {verdict.last_good.step}"
    if verdict.stop:
        back = f"Go back to {good}." if verdict.HasField("last_good") else "No good checkpoint is kept."
        return [f"Stop. {back}", f"{falls}{_reward(verdict.reward)}."]
    advice = "Runs often recover; it is a stop if the fall deepens."
    if not any(track.guards for track in sets):
        return [f"Hold. {falls} since step {verdict.since_step}.", "It is only watched, and stops nothing."]
    if gap:
        advice = f"Not guarded since: {shorten(gap, 80, placeholder=' …')}."
    elif verdict.HasField("reads_until_stop"):
        advice = f"Runs often recover; it is a stop in {counted(verdict.reads_until_stop, 'more such read')}."
    elif verdict.climbing_back:
        advice = "It is climbing back, so this is no stop."
    last_good = f"The last good checkpoint is {good}." if verdict.HasField("last_good") else ""
    return [f"Hold. {falls} since step {verdict.since_step}.", advice, last_good]


def _fall(track: Track) -> str:
    """A held set's level before its fall and after it. A read that failed has no figures of its own."""
    held = takewhile(lambda read: read.state == "hold", reversed(track.reads))
    read = next((read.verdict for read in held if read.is_sound), track.carried_hold or track.standing)
    if read.slice and read.HasField("fall"):
        return f"{_name(track)}, slice {_cut(read.slice)}, {read.fall.delta:+.2f}"
    if read.slice or read.reason == CARRIED or not (read.HasField("reference") and read.HasField("score")):
        return f"{_name(track)} fell"
    before, now = read.reference.level, read.score.value
    if (now - before) * read.fall.delta < read.fall.delta**2 / 2:  # most of the fall has been made good
        return f"{_name(track)} {_move(before, before + read.fall.delta)} (now {_figure(now)})"
    return f"{_name(track)} {_move(before, now)}"


def _reward(reward: wire.RewardTrend) -> str:
    if reward.stayed_high:
        return f", while the reward stayed high at {_figure(reward.after)}"
    if reward.direction in ("rose", "fell"):
        return f", while the reward {reward.direction} {_move(reward.before, reward.after)}"
    return ", while the reward went missing" if reward.direction == "missing" else ""


def _of_no_fall(verdict: wire.Verdict, sets: Sequence[Track]) -> list[str]:
    if verdict.reason in _NOTHING_NEW:
        return [_NOTHING_NEW[verdict.reason].format(step=verdict.step)]
    scored = [(track, track.reads[-1].verdict) for track in sets if track.reads]
    if not (scored := [(track, read) for track, read in scored if read.HasField("score")]):
        return [Verdict.headline]
    (first, read), others = scored[0], scored[1:]
    if watched := next((track for track in sets if track.hold and not track.guards), None):
        fall = f"{_fall(watched)} since step {watched.standing.since_step}"
        return ["No fall seen on a guarding set.", f"{fall}, but it is only watched."]
    level = f"{_name(first)} {_figure(read.score.value)}"
    if not read.HasField("versus_reference"):
        level += " is the baseline" if read.reason == "baseline" else ""
    elif read.reason == "at_floor":
        level += ", too near the worst score for a fall to show"
    elif (most := _largest_drop(first, read)) > 0:
        side = "over" if first.scale.lower_is_better else "under"
        level += f", at most {_figure(ceil(100 * most) / 100)} {side} its best"
    else:
        level += ", its best so far"
    doubts = [
        f"{_name(track)} dipped {_move(own.reference.level, own.score.value)}, which may be luck."
        if own.reason == "possible_fall"
        else f"{own.texture.unscorable_share:.0%} of {_name(track)} could not be scored."
        for track, own in scored
        if own.reason in ("possible_fall", "unscorable") and (track.guards or track is first)
    ]
    words = {"rising": "improving", "falling": "worsening"} if first.scale.lower_is_better else {}
    trend = f"{words.get(read.trend, read.trend).capitalize()} since step {read.trend_since_step}."
    trend = trend if read.trend and read.reason != "possible_fall" else ""
    guards = sum(track.guards for track, _ in others)
    rest = f"No fall on {counted(guards, 'other set')} either." if guards and not doubts else ""
    return ["No fall seen.", f"{level}.", *doubts[:1], trend, rest]


def _largest_drop(track: Track, read: wire.Verdict) -> float:
    return read.versus_reference.high if track.scale.lower_is_better else -read.versus_reference.low


def _name(track: Track) -> str:
    return _cut(track.name)


def _cut(name: str) -> str:
    return name if len(name) <= LONGEST_NAME else f"{name[: LONGEST_NAME - 1]}…"


def _figure(value: float) -> str:
    return f"{value:.2f}" if 0.005 <= abs(value) < 1000 or not value else f"{value:.3g}"


def _move(before: float, after: float) -> str:
    if _figure(before) == _figure(after):
        return f"{before:.4g} → {after:.4g}"
    return f"{_figure(before)} → {_figure(after)}"
