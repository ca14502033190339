"""From a sample of rollouts, and the falls of the run's sets if it has any, to a ranked list of findings."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from holdlight_sidecar.causes.changes import bin_starts, fit_ramp
from holdlight_sidecar.causes.cost import Fall, cost_of
from holdlight_sidecar.causes.findings import Example, Finding, Kind, PartInfluence, Payment, Why
from holdlight_sidecar.causes.phrase_changes import phrase_changes
from holdlight_sidecar.causes.replies import shortened
from holdlight_sidecar.causes.rewards import CLEAR_Z, Rankings
from holdlight_sidecar.causes.sample import Floats, Sample
from holdlight_sidecar.causes.search import Candidate, Search
from holdlight_sidecar.causes.traits import Replies, reply_traits, reward_traits
from holdlight_sidecar.text import counted

MAX_FINDINGS = 8
MIN_GROUPS = 8
CURVE_POINTS = 32
EXCERPT_CHARACTERS = 240
# What the policy does ranks above what follows from it, such as a reward's level.
_WEIGHTS: dict[Kind, float] = {
    "overturn": 0.7,
    "sameness": 0.6,
    "tool_reply": 0.6,
    "no_signal": 0.5,
    "reward_part": 0.45,
    "reward": 0.4,
}
_COST_WEIGHTS = {"cause": 4.0, "no_comparison": 3.0, "not_shown": 1.0}


def analyse(sample: Sample, falls: Sequence[Fall] = ()) -> Why:
    groups, steps = len(sample.group_steps), np.unique(sample.group_steps)
    if groups < MIN_GROUPS or len(steps) < 2:
        needs = f"at least {MIN_GROUPS} prompts over two or more steps"
        return Why((), f"There are too few rollouts with text to compare: it takes {needs}.")

    rankings, replies = Rankings(sample), Replies(sample.replies)
    search = Search(sample, rankings)
    candidates = [
        *phrase_changes(search, replies.phrases, "phrase"),
        *search.in_traits([*reply_traits(sample, replies), *reward_traits(sample, rankings)]),
    ]
    if any(reply.environment for reply in sample.replies):
        candidates += phrase_changes(search, replies.tool_phrases, "tool_reply")
    findings = _ranked(list(_weighed(candidates, sample, rankings, falls)))

    seen = f"{len(sample.replies):,} rollouts of {groups:,} prompts, from step {steps[0]} to {steps[-1]}"
    if findings:
        summary = f"{counted(len(findings), 'change')} in {seen}."
    elif falls:
        summary = f"A frozen set fell, but no change stands out from the noise in {seen}."
    else:
        summary = f"The run is steady: nothing changed in {seen}."
    parts = rankings.influences()
    return Why(findings, summary, parts, tuple(_notes(sample, rankings, parts, search.curriculum_steps)))


def _weighed(
    candidates: Sequence[Candidate], sample: Sample, rankings: Rankings, falls: Sequence[Fall]
) -> Iterator[tuple[float, Finding]]:
    """Each finding with its strength. A trait that is tested in several ways gives one for each direction."""
    seen = set()
    for candidate in sorted(candidates, key=lambda each: -each.change.size):
        trait = candidate.trait
        identity = trait.kind, "" if trait.kind == "no_signal" else trait.name, candidate.change.direction
        if identity not in seen and (finding := _finding(candidate, sample, rankings, falls)):
            seen.add(identity)
            is_side_effect = any(_accounts_for(each, candidate) for each in candidates)
            strength = _strength(candidate, finding, rankings.outcome) * (0.6 if is_side_effect else 1)
            yield strength, finding


def _strength(candidate: Candidate, finding: Finding, outcome: str | None) -> float:
    """How likely a finding is to be what went wrong. Only its order among the others means anything."""
    before, after = finding.before, finding.after
    strength = candidate.change.size
    if finding.kind in ("length", "turns"):  # Ranks cannot tell a halving from a collapse.
        strength = (strength + 1 - min(before, after) / max(before, after)) / 2
    strength *= _WEIGHTS.get(finding.kind, 1)
    strength *= max((_COST_WEIGHTS[cost.verdict] for cost in finding.costs), default=1)

    # What is paid for may be a hack, unless right answers pay for it. What grows unpaid may be a collapse.
    if (payment := finding.payment) and (payment.wins < 0.5 or not outcome or payment.part != outcome):
        paid = candidate.preference.strength
        strength *= 1 + max(1.5 * paid, -paid)
    steps, levels = zip(*finding.curve, strict=True)
    if finding.since_step < steps[0] + (steps[-1] - steps[0]) / 10:
        strength *= 0.75  # Every run changes much while it first learns the task.
    if (np.mean(levels[-2:]) - before) / (after - before) < 0.5:
        strength *= 0.5  # It has since been undone.
    if finding.kind in ("truncation", "repetition", "overturn", "no_signal") and after < before:
        strength *= 0.5  # Less of a fault is seldom what went wrong.
    return strength


def _accounts_for(phrase: Candidate, other: Candidate) -> bool:
    """Whether a change is a side effect of a phrase: they go together, and the phrase is paid no less."""
    if phrase.trait.kind != "phrase" or other.trait.kind not in ("length", "sameness"):
        return False
    one, two = (each.trait.series * each.change.direction for each in (phrase, other))
    known = np.isfinite(two)
    margin = -0.03 if phrase.change.direction == other.change.direction == 1 else 0.03
    together = np.ptp(one[known]) > 0 and np.corrcoef(one[known], two[known])[0, 1] > 0.5
    return bool(together and phrase.preference.strength >= other.preference.strength + margin)


def _ranked(weighed: list[tuple[float, Finding]]) -> tuple[Finding, ...]:
    """Each further finding of one kind counts for less, so that the first few are about different things."""
    chosen: list[Finding] = []
    kinds: Counter[Kind] = Counter()
    while weighed and len(chosen) < MAX_FINDINGS:
        best = max(weighed, key=lambda each: each[0] * 0.8 ** kinds[each[1].kind])
        weighed.remove(best)
        chosen.append(best[1])
        kinds[best[1].kind] += 1
    return tuple(chosen)


def _finding(
    candidate: Candidate, sample: Sample, rankings: Rankings, falls: Sequence[Fall]
) -> Finding | None:
    """None if the change is too small in the trait's own unit."""
    trait, change = candidate.trait, candidate.change
    ramp = fit_ramp(sample.group_steps, sample.group_means(trait.series), change)
    levels = sample.group_means(trait.values)
    steps, levels = sample.group_steps[np.isfinite(levels)], levels[np.isfinite(levels)]
    inside = (steps >= change.first) & (steps <= change.last)
    # A change that fills the window has hardly any level stretch, so a few groups of the slope stand in.
    least = max(3, int(np.sum((steps >= ramp.start) & (steps < ramp.end))) // 8)
    before = float(levels[inside][: max(least, np.sum(steps[inside] < ramp.start))].mean())
    after = float(levels[inside][-max(least, np.sum(steps[inside] >= ramp.end)) :].mean())
    least_change = {"length": 0.12 * max(before, after), "turns": 0.12 * max(before, after), "sameness": 0.2}
    if (after - before) * change.direction <= least_change.get(trait.kind, 0):
        return None

    words = trait.rose if change.direction > 0 else trait.fell
    figures = f"from {figure(before, trait.unit)}{trait.of} to {figure(after, trait.unit)}"
    starts = bin_starts(steps, CURVE_POINTS)
    bins = np.searchsorted(starts, steps, side="right") - 1
    costs = tuple(filter(None, (cost_of(trait, before, after, fall) for fall in falls)))
    clause = f"{words} {figures}, starting at step {ramp.start}"
    return Finding(
        kind=trait.kind,
        text=f"{clause}.{candidate.beside}",
        change=clause,
        since_step=ramp.start,
        before=before,
        after=after,
        unit=trait.unit,
        name=trait.name,
        curve=tuple(
            zip(starts.tolist(), (np.bincount(bins, levels) / np.bincount(bins)).tolist(), strict=True)
        ),
        examples=tuple(_examples(candidate, sample, ramp.start)),
        payment=_payment(candidate, rankings) if trait.measure else None,
        costs=costs,
        cause=any(cost.verdict == "cause" for cost in costs),
    )


def figure(value: float, unit: str) -> str:
    return {"share": f"{value:.0%}", "characters": f"{value:,.0f}"}.get(unit, f"{value:.3g}")


def _payment(candidate: Candidate, rankings: Rankings) -> Payment | None:
    wins, pairs, z = candidate.preference
    if abs(z) < CLEAR_Z or abs(wins - 0.5) < 0.07:
        return None
    trait, rose = candidate.trait, candidate.change.direction > 0
    which = {
        "characters": ("shorter", "longer"),
        "turns": ("one with fewer turns", "one with more turns"),
    }.get(trait.unit, ("one without it", "one with it"))[rose]
    part = rankings.paying_part(trait.series * candidate.change.direction * np.sign(z))
    through = f", mostly through “{part}”" if part else ""
    opening = "The reward pays for this" if z > 0 else "The reward is against this"
    text = f"{opening}{through}: of two rollouts of one prompt, the {which} wins {wins:.0%} of the time."
    return Payment(wins, pairs, part, text)


def _examples(candidate: Candidate, sample: Sample, since_step: int) -> Iterator[Example]:
    """A typical rollout from before the change, and two of different prompts that show it."""
    change, steps = candidate.change, sample.steps
    shows: Floats = np.nan_to_num(candidate.trait.series * change.direction, nan=-np.inf)
    if candidate.trait.kind == "overturn":
        shows = np.where(sample.parts[candidate.trait.name] > 0, -np.inf, shows)

    def choose(window: np.ndarray, values: Floats) -> list[int]:
        rows = np.flatnonzero(window & np.isfinite(values))
        rows = rows[values[rows] >= np.quantile(values[rows], 0.75)] if len(rows) else rows
        rows = rows[values[rows] > values[rows].min()] if len(np.unique(values[rows])) == 2 else rows
        return [row for row in rows.tolist() if row in candidate.offsets] or rows.tolist()

    earlier = choose((steps >= change.first) & (steps < since_step), -shows)
    later = choose((steps >= change.split) & (steps <= change.last), shows)
    chosen = {sample.groups[row]: row for row in earlier[-1:] + later[len(later) // 2 :][:1] + later[-1:]}
    for row in chosen.values():
        reply, reward = sample.replies[row], float(sample.rewards[row])
        text = reply.environment if candidate.trait.kind == "tool_reply" else reply.text
        yield Example(
            when="before" if steps[row] < since_step else "after",
            step=int(steps[row]),
            prompt=shortened(sample.prompts[sample.groups[row]], EXCERPT_CHARACTERS // 2),
            completion=_excerpt(text, candidate.offsets.get(row)),
            reward=None if np.isnan(reward) or sample.rewards_are_advantages else reward,
        )


def _excerpt(text: str, around: int | None) -> str:
    if around is None or len(text) <= EXCERPT_CHARACTERS:
        return shortened(text, EXCERPT_CHARACTERS)
    start = max(0, min(around - EXCERPT_CHARACTERS // 3, len(text) - EXCERPT_CHARACTERS))
    end = start + EXCERPT_CHARACTERS
    return f"{'… ' if start else ''}{text[start:end]}{' …' if end < len(text) else ''}"


def overturning(part: PartInfluence) -> str:
    share = f"{part.overturns:.0%} of the pairs that have one of each"
    return f"The reward part “{part.name}” ranks a wrong answer above a right one in {share}."


def _notes(
    sample: Sample, rankings: Rankings, parts: Sequence[PartInfluence], curriculum_steps: Sequence[int]
) -> Iterator[str]:
    if len(parts) > 1:
        shares = ", ".join(
            f"“{part.name}” {part.share:.0%}" for part in parts[:4] if abs(part.share) >= 0.005
        )
        yield f"Of the advantage within groups, the parts decide: {shares}."
    for part in parts:
        if part.overturns and part.overturns >= 0.02:
            yield overturning(part)
    if not len(rankings):
        if np.isnan(sample.rewards).all():
            yield "The rollouts have no rewards, so what the reward pays for is unknown."
        else:
            yield "No two rollouts of one prompt differ in reward, so what the reward pays for is unknown."
    if curriculum_steps:
        yield (
            f"The prompts themselves changed from step {curriculum_steps[0]}. What moved with them is left"
            " out, since it cannot be told from a change in the policy."
        )
