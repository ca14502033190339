"""Verdicts in plain words. Trainers read these, so they name no case."""

from collections.abc import Mapping

from holdlight.v1 import trainer_pb2 as wire
from holdlight.verdict import STATE_NAMES
from holdlight_sidecar.runs.track import CARRIED
from holdlight_sidecar.stats import POOLED
from holdlight_sidecar.stats.hold.trend import LEVEL
from holdlight_sidecar.text import counted

NOTABLE_SHARE = 0.05
NOTABLE_LENGTH_RATIO = 0.25
MOST_SETS_NAMED = 6
_GAINS = {"shown": "is shown", "not_shown": "is not shown", "lost": "was lost"}
_SHARES = {
    "truncated_share": "truncation",
    "no_answer_share": "the share of replies with no answer",
    "unscorable_share": "the unscorable share",
}

ACKNOWLEDGED = "The hold was acknowledged, and the reference starts again from the present level."
LOSS_ACKNOWLEDGED = "The missing history was acknowledged, and the run is judged on what the log has."
ABANDONED = "These scores are of an attempt that a resume left behind, so they are stored and not judged."
REPEATED = "These scores repeat the read that this step already has, so they are stored and not judged again."
LATE = "These scores came after those of a later step. They join the evidence at their own step."
NO_GUARD = 'Every set is only watched, so none can clear or hold the run; give one the role "guard".'
HISTORY_LOST = (
    "Part of this run's history is missing from the log, so a fall from an earlier level cannot be ruled out;"
    " restore the data folder, or accept the present level with `holdlight ack`."
)


def summarise(
    verdict: wire.Verdict,
    tolerance: float,
    *,
    lower_is_better: bool = False,
    gain_pending: bool = False,
    pooled: bool = False,
) -> str:
    """The summary of one set's read. `tolerance` is in the score's units."""
    gain = _gain(verdict, gain_pending, lower_is_better)
    if verdict.state == wire.STATE_HOLD:
        sentences = [_hold(verdict, lower_is_better, pooled), verdict.cause]
    elif verdict.reason == "baseline":
        sentences = [f"The baseline scores {verdict.score.value:.3f}.", _baseline_faults(verdict.texture)]
    elif verdict.reason == "at_floor":
        sentences = [_at_floor(verdict), _baseline_faults(verdict.texture), _floor_remedy(verdict.texture)]
    elif verdict.state == wire.STATE_CLEAR:
        worst = verdict.versus_reference.high if lower_is_better else -verdict.versus_reference.low
        test = "which, tested one-sided," if worst >= tolerance else "which"
        sentences = [f"{_against_reference(verdict)}, {test} rules out a drop of {tolerance:.3g}.", gain]
    else:
        sentences = [_unresolved(verdict, tolerance), gain]
    sentences += [_trend(verdict, tolerance), *_pass_at(verdict), _output_change(verdict), *_flags(verdict)]
    return " ".join(filter(None, sentences))


def of_a_run(name: str, deciding: wire.Verdict, sets: Mapping[str, wire.Verdict], step: int) -> str:
    """The summary of a run with several sets: that of the deciding set, and a word on the others."""

    def briefly(other: str) -> str:
        verdict = sets[other]
        score = f" at {verdict.score.value:.3f}" if verdict.HasField("score") else ""
        when = f" (step {verdict.step})" if verdict.attempt and verdict.step != step else ""
        state = "on hold" if verdict.state == wire.STATE_HOLD else STATE_NAMES[verdict.state]
        return f"{other} is {state}{score}{when}"

    others = sorted(
        sets.keys() - {name}, key=lambda each: (sets[each].state != wire.STATE_HOLD, [*sets].index(each))
    )
    said = ", ".join(map(briefly, others[:MOST_SETS_NAMED]))
    more = f", and {len(others) - MOST_SETS_NAMED} more are not shown" if others[MOST_SETS_NAMED:] else ""
    opening = deciding.summary if name == POOLED else f"On {name}: {deciding.summary}"
    return f"{opening} Of the {'sets' if name == POOLED else 'other sets'}, {said}{more}."


def what_next(hold: wire.Verdict) -> str:
    """What to add to the summary of a run's hold: whether to stop, and what to go back to."""
    if hold.state != wire.STATE_HOLD:
        return ""
    advice = "It becomes a stop if the fall deepens."
    if hold.stop:
        advice = "Stop: the run is not coming back."
    elif hold.HasField("reads_until_stop"):
        reads = counted(hold.reads_until_stop, "more read")
        advice = f"Runs often recover: it is a stop only if it lasts {reads} or becomes a collapse."
    elif hold.climbing_back:
        advice = "It is climbing back, so it is not a stop."
    if not hold.HasField("last_good"):
        return f" {advice} No checkpoint from before the fall is kept."
    good = "the starting model" if hold.last_good.starting_model else f"step {hold.last_good.step}"
    return f" {advice} Last good checkpoint: {good}."


def nominated(*, entered: bool) -> str:
    what = "The entry" if entered else "The nominated winner, an earlier policy,"
    return f"{what} was read in full for its sweep. The hold rule does not judge it."


def lifted_by_regrading(hold: wire.Verdict) -> str:
    return (
        f"The hold from step {hold.since_step} is lifted: the grader changed, and its marks on the stored"
        " replies do not support it."
    )


def out_of_range(lowest: float, highest: float, scale: wire.Scale) -> str:
    return (
        f"its scores run from {lowest:g} to {highest:g}, outside the range {scale.low:g} to {scale.high:g};"
        " pass score_range=(low, high) to connect"
    )


def ids_differ(shared: int, cases: int) -> str:
    return (
        f"its case ids do not match those of the earlier reads ({shared:,} of {cases:,} do), so nothing can"
        " be paired; give each case the same id in every read, or send other cases under another set's name"
    )


def _at_floor(verdict: wire.Verdict) -> str:
    return f"{_against_reference(verdict)}: too near the worst score for any fall to show."


def _floor_remedy(output: wire.Texture) -> str:
    if output.truncated_share >= 0.5:
        return "Raise max_tokens."
    if output.no_answer_share >= 0.5:
        return "Ask for the format that the grader looks for, or change the grader."
    return "Check the grader, or use easier cases."


def _pass_at(verdict: wire.Verdict) -> list[str]:
    return [
        f"pass@{each.k} is {each.score.value:.3f}"
        + (
            f" ({_interval(each.versus_baseline)} against the baseline)."
            if each.HasField("versus_baseline")
            else "."
        )
        for each in verdict.pass_at
    ]


def _baseline_faults(texture: wire.Texture) -> str:
    """Later verdicts speak of changes only, so what is wrong from the start is said here."""
    shares = {
        "hit the token limit": texture.truncated_share,
        "gave no answer that the grader could find": texture.no_answer_share,
        "could not be scored": texture.unscorable_share,
    }
    faults = [f"{share:.0%} {what}" for what, share in shares.items() if share >= NOTABLE_SHARE]
    return f"Of its samples, {' and '.join(faults)}." if faults else ""


def _interval(difference: wire.Difference) -> str:
    return f"{difference.delta:+z.3f}, from {difference.low:+.3f} to {difference.high:+.3f}"


def _against_reference(verdict: wire.Verdict, *, with_interval: bool = True) -> str:
    if not verdict.HasField("versus_reference"):
        return f"The score is {verdict.score.value:.3f}" if verdict.HasField("score") else "There is no score"
    levels = f"The score is {verdict.score.value:.3f} against a reference of {verdict.reference.level:.3f}"
    return f"{levels} ({_interval(verdict.versus_reference)})" if with_interval else levels


def _hold(verdict: wire.Verdict, lower_is_better: bool, pooled: bool) -> str:
    subject = "The guarding sets, taken together," if pooled else "The frozen score"
    subject = f"The slice {verdict.slice!r}" if verdict.slice else subject
    opening = f"{subject} {'worsened' if lower_is_better else 'fell'} from step {verdict.since_step} on"
    if verdict.reason in ("not_recovered", CARRIED):
        whose = (
            f" of the slice {verdict.slice!r}" if verdict.slice else " of all sets together" if pooled else ""
        )
        opening = f"No recovery is shown from the fall{whose} that began at step {verdict.since_step}"
    opening += (
        " while the target set gained" if verdict.diagnosis == "forgetting" else _reward(verdict.reward)
    )
    opening += f": {verdict.diagnosis}." if verdict.diagnosis else "."
    # One read can be within its noise of the reference while several together are not.
    if verdict.since_step == verdict.step and not verdict.slice:
        is_open = verdict.stop and verdict.reward.direction == "rose" and not verdict.diagnosis
        doubt = " One read cannot tell reward hacking from a broken checkpoint." if is_open else ""
        return f"{opening}{doubt} {_against_reference(verdict)}."
    is_clear = verdict.fall.low * verdict.fall.high > 0
    size = f" Over the reads since, the change is {_interval(verdict.fall)}." if is_clear else ""
    return f"{opening}{size} {_against_reference(verdict, with_interval=False)}."


def _reward(reward: wire.RewardTrend) -> str:
    figures = f"from {reward.before:.3g} to {reward.after:.3g}"
    clauses = {
        "rose": f"rose {figures}",
        "fell": f"fell {figures}",
        "flat": f"went {figures}, which is within its noise",
        "missing": "went missing or was not finite",
    }
    if reward.stayed_high or abs(reward.after - reward.before) <= 0.1 * abs(reward.before):
        clauses["flat"] = f"stayed {'high, at' if reward.stayed_high else 'near'} {reward.after:.3g}"
    return f" while training reward {clauses[reward.direction]}" if reward.direction else ""


def _unresolved(verdict: wire.Verdict, tolerance: float) -> str:
    if verdict.reason == "unscorable":
        return (
            f"{verdict.texture.unscorable_share:.0%} of the samples are missing or could not be scored,"
            " which may hide a drop."
        )
    if verdict.reason == "possible_fall":
        luck = "one of a run's many reads can fall this far by luck, and the next reads will tell"
        return f"{_against_reference(verdict)}: a possible fall, but {luck}."
    sizes = {"cases_needed": "about {:,} cases", "samples_needed": "{:,} times the samples"}
    remedies = [
        words.format(getattr(verdict, name)) for name, words in sizes.items() if verdict.HasField(name)
    ]
    remedy = f", which would take {' or '.join(remedies)}" if remedies else ""
    return f"{_against_reference(verdict)}: too few cases to rule out a drop of {tolerance:.3g}{remedy}."


def _gain(verdict: wire.Verdict, pending: bool, lower_is_better: bool) -> str:
    if verdict.HasField("sustained_gain"):
        return f"Recent reads together show a gain over the baseline ({_interval(verdict.sustained_gain)})."
    if not verdict.HasField("versus_baseline"):
        return ""
    if verdict.versus_baseline.low > 0 if lower_is_better else verdict.versus_baseline.high < 0:
        return f"It is worse than the baseline ({_interval(verdict.versus_baseline)})."
    if pending:
        return f"The score is {verdict.versus_baseline.delta:+.3f} from the baseline's, which may be luck."
    return f"A gain over the baseline {_GAINS[verdict.gain]} ({_interval(verdict.versus_baseline)})."


def _trend(verdict: wire.Verdict, tolerance: float) -> str:
    if verdict.trend != "level" or verdict.state == wire.STATE_HOLD or verdict.reason == "possible_fall":
        return ""
    bound = f"doubling the steps should gain under {LEVEL * tolerance:.3g}"
    return f"It has been level since step {verdict.trend_since_step}: {bound}."


def _output_change(verdict: wire.Verdict) -> str:
    now, change = verdict.texture, verdict.versus_reference.texture_change
    moves = [
        f"{what} went from {abs(getattr(now, field) - moved):.0%} to {getattr(now, field):.0%}"
        for field, what in _SHARES.items()
        if abs(moved := getattr(change, field)) >= NOTABLE_SHARE
    ]
    if abs(change.mean_tokens) > NOTABLE_LENGTH_RATIO * (before := now.mean_tokens - change.mean_tokens):
        moves.append(f"length went from {before:.1f} to {now.mean_tokens:.1f} tokens")
    return f"Meanwhile {' and '.join(moves)}." if moves else ""


def _flags(verdict: wire.Verdict) -> list[str]:
    flags = []
    if verdict.identical_weights:
        flags.append("The weights are identical to those read before.")
    if verdict.leaked_cases:
        flags.append(f"Frozen cases seen in training and left out: {verdict.leaked_cases:,}.")
    return flags
