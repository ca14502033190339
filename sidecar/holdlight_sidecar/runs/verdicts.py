"""The hold rule's judgement of a read, joined with what only the run knows."""

from collections.abc import Sequence
from statistics import fmean

from holdlight.v1 import events_pb2 as events
from holdlight.v1 import trainer_pb2 as wire
from holdlight.verdict import STATE_NAMES
from holdlight_sidecar.runs.reward_trend import reward_trend
from holdlight_sidecar.runs.state import RunState
from holdlight_sidecar.stats.hold import RULE_VERSION, Difference, Judgement

MAX_REFERENCE_READS = 32
_STATES = {name: number for number, name in STATE_NAMES.items()}


def describe(run: RunState, issued: events.VerdictIssued, judgement: Judgement, checkpoints: str) -> None:
    """Fill in `issued`, which has its ids, step and texture. `checkpoints` is the store's folder."""
    reads = run.track.live | {issued.read_id: issued}
    verdict = issued.verdict
    verdict.MergeFrom(
        wire.Verdict(
            state=wire.State.Name(_STATES[judgement.state]),
            reason=judgement.reason,
            gain=judgement.gain,
            resolvable=judgement.resolvable,
            cases_needed=judgement.cases_needed,
            samples_needed=judgement.samples_needed,
            rule_version=RULE_VERSION,
        )
    )
    if judgement.score is not None:
        low, high = judgement.score_interval or (judgement.score, judgement.score)
        verdict.score.CopyFrom(wire.Estimate(value=judgement.score, low=low, high=high))
    if judgement.reference is not None and judgement.reference_steps:
        first, last = judgement.reference_steps
        reference = [read for read_id, read in reads.items() if first <= read_id <= last]
        verdict.reference.level = judgement.reference
        verdict.reference.first_step = reference[0].verdict.step
        verdict.reference.last_step = reference[-1].verdict.step
        reference = reference[-MAX_REFERENCE_READS:]
        issued.reference_read_ids.extend(read.read_id for read in reference)
        if judgement.versus_reference:
            verdict.versus_reference.CopyFrom(_difference(judgement.versus_reference, verdict, reference))
    if judgement.versus_baseline:
        baseline = [next(iter(reads.values()))]
        verdict.versus_baseline.CopyFrom(_difference(judgement.versus_baseline, verdict, baseline))
    if judgement.fall:
        verdict.fall.CopyFrom(_difference(judgement.fall, verdict, []))
    issued.slice = judgement.slice or ""
    for each in judgement.slices:
        issued.slices.add(name=each.name, difference=_difference(each.difference, verdict, []))

    good = [reads[read_id] for read_id in judgement.good_steps if read_id in reads]
    _name_last_good(run, issued, [*good, *_starting_model(reads)], checkpoints)
    if judgement.state == "hold":
        issued.since_read_id = judgement.since_step or issued.read_id
        verdict.since_step = reads.get(issued.since_read_id, issued).verdict.step
        before = max((read_id for read_id in reads if read_id < issued.since_read_id), default=None)
        if before and (trend := reward_trend(run.rewards, reads[before].verdict.step, verdict.step)):
            verdict.reward.CopyFrom(trend)


def _starting_model(reads: dict[int, events.VerdictIssued]) -> list[events.VerdictIssued]:
    """It comes before any fall and is never lost, so it is the last resort."""
    first = next(iter(reads.values()))
    return [first] if first.verdict.starting_model else []


def _name_last_good(
    run: RunState, issued: events.VerdictIssued, good: Sequence[events.VerdictIssued], checkpoints: str
) -> None:
    # A run that announces no checkpoints keeps its own, so the step alone is of use to it.
    steps_only = run.submits_scores and not run.checkpoints
    for read in good:
        checkpoint = run.checkpoint_of(read)
        if checkpoint or read.verdict.starting_model or steps_only:
            last_good = wire.LastGood(step=read.verdict.step, starting_model=read.verdict.starting_model)
            if checkpoint:
                last_good.checkpoint_id = checkpoint.id
                last_good.path = (
                    "" if checkpoint.is_prompt else f"{checkpoints}/{checkpoint.announced.folder}"
                )
            issued.verdict.last_good.CopyFrom(last_good)
            issued.last_good_read_id = read.read_id
            return


def _difference(
    difference: Difference, verdict: wire.Verdict, earlier: Sequence[events.VerdictIssued]
) -> wire.Difference:
    sent = wire.Difference(
        delta=difference.delta, low=difference.low, high=difference.high, cases=difference.cases
    )
    for name in ("truncated_share", "mean_tokens", "unscorable_share") if earlier else ():
        if name == "unscorable_share" or verdict.texture.HasField(name):
            before = fmean(getattr(read.verdict.texture, name) for read in earlier)
            setattr(sent.texture_change, name, getattr(verdict.texture, name) - before)
    return sent
