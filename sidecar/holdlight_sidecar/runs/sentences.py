"""A verdict in plain words. Trainers read these, so they name no case and no slice."""

from holdlight.v1 import trainer_pb2 as wire

NOTABLE_SHARE = 0.05
NOTABLE_LENGTH_RATIO = 0.25
_GAINS = {"shown": "is shown", "not_shown": "is not shown", "lost": "was lost"}
_DIAGNOSES = {"rose": "reward hacking", "fell": "collapse"}


def summarise(verdict: wire.Verdict, tolerance: float, *, lower_is_better: bool) -> str:
    """`tolerance` is in the score's units."""
    if verdict.state == wire.STATE_HOLD:
        sentences = [_hold(verdict, lower_is_better), last_good_sentence(verdict)]
    elif verdict.reason == "baseline":
        sentences = [f"The baseline scores {verdict.score.value:.3f}.", _baseline_faults(verdict.texture)]
    elif verdict.state == wire.STATE_CLEAR:
        worst = verdict.versus_reference.high if lower_is_better else -verdict.versus_reference.low
        test = "which, tested one-sided," if worst >= tolerance else "which"
        sentences = [
            f"{_against_reference(verdict)}, {test} rules out a drop of {tolerance:.3g}.",
            _gain(verdict),
        ]
    else:
        sentences = [_unresolved(verdict, tolerance), _remedy(verdict), _gain(verdict)]
    return " ".join(filter(None, [*sentences, _texture(verdict), *_flags(verdict)]))


def last_good_sentence(verdict: wire.Verdict) -> str:
    if not verdict.HasField("last_good"):
        return "No checkpoint from before the fall is kept."
    good = verdict.last_good
    return f"Last good checkpoint: {'the starting model' if good.starting_model else f'step {good.step}'}."


def _baseline_faults(texture: wire.Texture) -> str:
    """Later verdicts speak of changes only, so what is wrong from the start is said here."""
    shares = {"hit the token limit": texture.truncated_share, "could not be scored": texture.unscorable_share}
    faults = [f"{share:.0%} {what}" for what, share in shares.items() if share >= NOTABLE_SHARE]
    return f"Of its samples, {' and '.join(faults)}." if faults else ""


def _interval(difference: wire.Difference) -> str:
    return f"{difference.delta:+.3f}, from {difference.low:+.3f} to {difference.high:+.3f}"


def _against_reference(verdict: wire.Verdict) -> str:
    if not verdict.HasField("versus_reference"):
        return f"The score is {verdict.score.value:.3f}" if verdict.HasField("score") else "There is no score"
    return (
        f"The score is {verdict.score.value:.3f} against a reference of {verdict.reference.level:.3f}"
        f" ({_interval(verdict.versus_reference)})"
    )


def _hold(verdict: wire.Verdict, lower_is_better: bool) -> str:
    subject = "One slice of the frozen set" if verdict.reason == "slice_fell" else "The frozen score"
    fell = "worsened" if lower_is_better else "fell"
    opening = f"{subject} {fell} from step {verdict.since_step} on"
    if verdict.reason in ("not_recovered", "protocol_changed"):
        opening = f"No recovery is shown from the fall that began at step {verdict.since_step}"
    if diagnosis := _DIAGNOSES.get((reward := verdict.reward).direction):
        opening += f" while training reward {reward.direction} from {reward.before:.3g} to {reward.after:.3g}"
        opening += f": {diagnosis}"
    elif reward.direction:
        opening += f" while training reward stayed near {reward.after:.3g}"
    # One read can be within its noise of the reference while several together are not.
    pooled = verdict.HasField("fall") and (
        verdict.since_step != verdict.step or verdict.reason == "slice_fell"
    )
    size = f" Over the reads since, the change is {_interval(verdict.fall)}." if pooled else ""
    return f"{opening}.{size} {_against_reference(verdict)}."


def _unresolved(verdict: wire.Verdict, tolerance: float) -> str:
    if verdict.reason == "unscorable":
        return (
            f"{verdict.texture.unscorable_share:.0%} of the samples are missing or could not be scored,"
            " which may hide a drop."
        )
    if verdict.reason == "possible_fall":
        return f"{_against_reference(verdict)}: a possible fall, not yet told from luck."
    return f"{_against_reference(verdict)}: too few cases to rule out a drop of {tolerance:.3g}."


def _remedy(verdict: wire.Verdict) -> str:
    remedies = []
    if verdict.HasField("cases_needed"):
        remedies.append(f"about {verdict.cases_needed:,} cases")
    if verdict.HasField("samples_needed"):
        remedies.append(f"{verdict.samples_needed:,} times the samples")
    clauses = [f"This set resolves a drop of {verdict.resolvable:.3f}"] * verdict.HasField("resolvable")
    clauses += [f"{' or '.join(remedies)} would settle it"] * bool(remedies)
    sentence = "; ".join(clauses)
    return sentence and f"{sentence[0].upper()}{sentence[1:]}."


def _gain(verdict: wire.Verdict) -> str:
    if not verdict.HasField("versus_baseline"):
        return ""
    return f"A gain over the baseline {_GAINS[verdict.gain]} ({_interval(verdict.versus_baseline)})."


def _texture(verdict: wire.Verdict) -> str:
    now, change = verdict.texture, verdict.versus_reference.texture_change
    moves = []
    if abs(change.truncated_share) >= NOTABLE_SHARE:
        before = abs(now.truncated_share - change.truncated_share)
        moves.append(f"truncation went from {before:.0%} to {now.truncated_share:.0%}")
    if abs(change.mean_tokens) > NOTABLE_LENGTH_RATIO * (before := now.mean_tokens - change.mean_tokens):
        moves.append(f"length went from {before:.1f} to {now.mean_tokens:.1f} tokens")
    if abs(change.unscorable_share) >= NOTABLE_SHARE:
        before = abs(now.unscorable_share - change.unscorable_share)
        moves.append(f"the unscorable share went from {before:.0%} to {now.unscorable_share:.0%}")
    return f"Meanwhile {' and '.join(moves)}." if moves else ""


def _flags(verdict: wire.Verdict) -> list[str]:
    flags = []
    if verdict.identical_weights:
        flags.append("The weights are identical to those read before.")
    if verdict.leaked_cases:
        flags.append(f"Frozen cases seen in training and left out: {verdict.leaked_cases:,}.")
    return flags
