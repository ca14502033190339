"""Verdicts as they are logged: a set's from the hold rule's judgement, and a run's from those of its sets."""

from collections.abc import Sequence
from statistics import fmean

from holdlight.v1 import events_pb2 as events
from holdlight.v1 import trainer_pb2 as wire
from holdlight.verdict import STATE_NAMES
from holdlight_sidecar.runs import sentences
from holdlight_sidecar.runs.reward_trend import reward_trend
from holdlight_sidecar.runs.state import RunState
from holdlight_sidecar.runs.track import JudgedRead, Track
from holdlight_sidecar.stats import POOLED
from holdlight_sidecar.stats.hold import RULE_VERSION, Difference, Judgement, run_state

MAX_REFERENCE_READS = 32
STATES = {name: wire.State.Name(number) for number, name in STATE_NAMES.items()}
_OUTPUT_STATS = ("truncated_share", "mean_tokens", "unscorable_share", "no_answer_share")
# The fields that a run's verdict takes from the set that decided it.
_OF_THE_STATE = (
    *("state", "reason", "summary", "set", "problem", "cases_needed", "samples_needed", "since_step", "fall"),
    *("reward", "stop", "reads_until_stop", "climbing_back", "slice", "cause", "diagnosis"),
)


def describe(run: RunState, issued: events.VerdictIssued, judgement: Judgement, steps: Sequence[int]) -> None:
    """Fill in a verdict from a judgement, whose positions stand for these steps."""
    verdict = issued.verdict
    verdict.MergeFrom(
        wire.Verdict(
            state=STATES[judgement.state],
            reason=judgement.reason,
            gain=judgement.gain,
            stop=judgement.stop,
            reads_until_stop=judgement.reads_until_stop,
            climbing_back=judgement.climbing_back,
            trend=judgement.trend,
            trend_since_step=None
            if judgement.trend_since_step is None
            else steps[judgement.trend_since_step],
            sustained_gain=as_sent(judgement.sustained_gain),
            slice=judgement.slice,
            resolvable=judgement.resolvable,
            cases_needed=judgement.cases_needed,
            samples_needed=judgement.samples_needed,
            rule_version=RULE_VERSION,
            versus_reference=as_sent(judgement.versus_reference),
            versus_baseline=as_sent(judgement.versus_baseline),
            fall=as_sent(judgement.fall),
        )
    )
    if judgement.score is not None:
        low, high = judgement.score_interval or (judgement.score, judgement.score)
        verdict.score.CopyFrom(wire.Estimate(value=judgement.score, low=low, high=high))
    if judgement.reference is not None and judgement.reference_steps:
        first, last = (steps[place] for place in judgement.reference_steps)
        verdict.reference.CopyFrom(
            wire.Reference(level=judgement.reference, first_step=first, last_step=last)
        )
    issued.slice = verdict.slice
    for each in judgement.slices:
        issued.slices.add(name=each.name, difference=as_sent(each.difference), level=each.level)
    if judgement.state == "hold":
        since = len(steps) - 1 if judgement.since_step is None else judgement.since_step
        verdict.since_step = steps[since]
        lost = min(abs(verdict.fall.delta / (verdict.reference.level or 1)), 1)
        if since and (trend := reward_trend(run.rewards, steps[since - 1], verdict.step, lost)):
            verdict.reward.CopyFrom(trend)


def tie_to_reads(issued: events.VerdictIssued, judgement: Judgement, reads: Sequence[JudgedRead]) -> None:
    """Name the reads behind a set's verdict, and say how its output differs from theirs."""
    verdict, read_ids = issued.verdict, [*(read.read_id for read in reads), issued.read_id]
    if judgement.state == "hold":
        issued.since_read_id = read_ids[-1 if judgement.since_step is None else judgement.since_step]
    if judgement.reference_steps:
        first, last = judgement.reference_steps
        issued.reference_read_ids.extend(read_ids[first : last + 1][-MAX_REFERENCE_READS:])
        if verdict.HasField("versus_reference"):
            _note_change(verdict.versus_reference, verdict, reads[first : last + 1][-MAX_REFERENCE_READS:])
    if verdict.HasField("versus_baseline"):
        _note_change(verdict.versus_baseline, verdict, reads[:1])


def as_sent(difference: Difference | None) -> wire.Difference | None:
    if difference is None:
        return None
    return wire.Difference(
        delta=difference.delta, low=difference.low, high=difference.high, cases=difference.cases
    )


def diagnose(verdict: wire.Verdict, *, stays_down: bool, target_gained: bool = False) -> None:
    """Name a hold's kind, if it is plain. `target_gained` says that the target is another set, and gained."""
    reward, output_change = verdict.reward, verdict.versus_reference.texture_change
    # Weights that blow up at their last update, or are saved wrongly, never earned the reward that is quoted.
    has_a_cause = verdict.cause and output_change.truncated_share <= 0.5
    is_trained_in = verdict.since_step < verdict.step or has_a_cause
    if verdict.state != wire.STATE_HOLD:
        return
    is_deep = abs(verdict.versus_reference.delta) >= abs(verdict.reference.level) / 3
    if stays_down and is_deep and reward.direction in ("fell", "missing"):
        verdict.diagnosis = "collapse"
    elif target_gained:
        verdict.diagnosis = "forgetting"
    elif stays_down and (reward.direction == "rose" or reward.stayed_high) and is_trained_in:
        verdict.diagnosis = "reward hacking"


def keep_holding(verdict: wire.Verdict, hold: wire.Verdict) -> None:
    """Make a verdict that has no evidence against a hold carry that hold on."""
    verdict.state, verdict.since_step, verdict.slice = wire.STATE_HOLD, hold.since_step, hold.slice
    verdict.stop |= hold.stop
    verdict.cause = hold.cause


def name_last_good(verdict: wire.Verdict, good: wire.LastGood | None) -> None:
    verdict.ClearField("last_good")
    if good:
        verdict.last_good.CopyFrom(good)


def run_verdict(
    run: RunState, sets: Sequence[Track], pool: Track | None, latest: wire.Verdict
) -> wire.Verdict:
    """The run's one state: its first set's scores, with the reason of the set that decides."""
    own = {track.name: track.standing for track in sets}
    guards = {track.name: own[track.name] for track in sets if track.guards}
    if pool and pool.hold:
        guards[POOLED] = pool.hold
    verdict = wire.Verdict()
    verdict.CopyFrom(next(iter(own.values()), latest))
    if len(own) > 1 or (own and not guards):
        verdict.step = max(each.step for each in own.values())
        verdict.starting_model = all(track.verdict.starting_model for track in sets if track.verdict)
        _decide(verdict, own, guards)
    note_failures(verdict, sets)
    if run.lacks_history:
        note_missing_history(verdict)
    return verdict


def note_failures(verdict: wire.Verdict, sets: Sequence[Track]) -> None:
    """Reads of older checkpoints, as under a new grader, do not clear a run whose latest ones failed."""
    failure = next((track.failure for track in sets if track.guards and track.failure), None)
    if failure and verdict.state == wire.STATE_CLEAR:
        verdict.state, verdict.reason = wire.STATE_UNRESOLVED, failure.reason
        verdict.summary = f"The read of step {failure.step} failed: {failure.problem}. {verdict.summary}"


def note_missing_history(verdict: wire.Verdict) -> None:
    if verdict.state == wire.STATE_CLEAR:
        verdict.state, verdict.reason = wire.STATE_UNRESOLVED, "history_lost"
    verdict.summary = f"{sentences.HISTORY_LOST} {verdict.summary}"


def _decide(verdict: wire.Verdict, own: dict[str, wire.Verdict], guards: dict[str, wire.Verdict]) -> None:
    if guards:
        state = run_state([STATE_NAMES[each.state] for each in guards.values()])
        alike = [name for name, each in guards.items() if STATE_NAMES[each.state] == state]
        name = min(alike, key=lambda name: (not guards[name].stop, guards[name].since_step))
        deciding = wire.Verdict()
        deciding.CopyFrom(guards[name])
        deciding.set, deciding.summary = name, sentences.of_a_run(name, deciding, own, verdict.step)
    else:
        deciding = wire.Verdict(reason="no_guard", summary=sentences.NO_GUARD)
    for field in _OF_THE_STATE:
        verdict.ClearField(field)
    taken = {field.name: value for field, value in deciding.ListFields() if field.name in _OF_THE_STATE}
    verdict.MergeFrom(wire.Verdict(**taken))


def _note_change(difference: wire.Difference, verdict: wire.Verdict, earlier: Sequence[JudgedRead]) -> None:
    before = [read.verdict.texture for read in earlier]
    for name in _OUTPUT_STATS if before else ():
        if name == "unscorable_share" or verdict.texture.HasField(name):
            change = getattr(verdict.texture, name) - fmean(getattr(each, name) for each in before)
            setattr(difference.texture_change, name, change)
