"""The proposal is the candidate to ship. Among tied ones, axes that never see a score choose it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from statistics import fmean
from typing import Literal

from holdlight_sidecar.stats.power import ALPHA
from holdlight_sidecar.stats.seeds import DRIFT, p95, pair_alpha, slower
from holdlight_sidecar.sweeps.groups import Reproduction
from holdlight_sidecar.sweeps.model import Axis, Candidate, Preferences, TieBreak
from holdlight_sidecar.sweeps.policies import Aligned, Policy, Ties, find_ties, policy_key

BYTES_PER_TOKEN = 4
UNRATED = 3
LENGTH_NOISE = 0.05
"""The share by which the mean length of completions is taken to vary between reads of one candidate."""
Exclusion = Literal["flagged", "held", "unread", "not_reproduced", "no_gain", "unproven"]


@dataclass(frozen=True)
class AxisValues:
    """These are one policy's figures on the axes that break ties. None is unknown."""

    name: str
    tokens: int | None
    cost: float | None
    """Of a thousand requests."""
    cost_noise: float
    latencies: Sequence[float]
    author: str
    rating: int | None
    weights_length: float | None = None
    """For weights, the mean tokens of a completion."""

    @property
    def p95_seconds(self) -> float | None:
        return p95(self.latencies) if len(self.latencies) else None


def axis_values(members: Sequence[Candidate], preferences: Preferences, *, counted: bool) -> AxisValues:
    prompt = members[0].prompt
    estimate = None if prompt is None else ceil(len(prompt.encode(errors="replace")) / BYTES_PER_TOKEN)
    tokens = _mean(each.prompt_tokens for each in members) if counted else estimate
    completion = _mean(each.completion_tokens for each in members)
    cost, answering = None, 0.0
    priced = preferences.input_price is not None or preferences.output_price is not None
    if priced and tokens is not None and (completion is not None or not preferences.output_price):
        answering = (completion or 0) * (preferences.output_price or 0) / 1000
        cost = round(tokens) * (preferences.input_price or 0) / 1000 + answering
    return AxisValues(
        name=members[0].name,
        tokens=None if tokens is None else round(tokens),
        cost=cost,
        cost_noise=LENGTH_NOISE * answering,
        latencies=[seconds for each in members for seconds in each.latencies],
        author=next((each.author for each in members if each.author), ""),
        rating=next((each.rating for each in members if each.rating), None),
        weights_length=completion if prompt is None else None,
    )


def latency_drift(candidates: Iterable[Candidate]) -> float:
    """The share by which two timings of one and the same candidate were seen to differ."""
    timings = defaultdict(list)
    for each in candidates:
        if len(each.latencies) and (seconds := p95(each.latencies)):
            timings[policy_key(each)].append(seconds)
    return max([DRIFT, *(max(seen) / min(seen) - 1 for seen in timings.values())])


def best_on_axis(pool: Sequence[AxisValues], axis: TieBreak, drift: float) -> list[AxisValues] | None:
    """Those that are as good as the best on this axis; None unless it is known for all."""
    measure = _MEASURES[axis]
    values = [value for each in pool if (value := measure(each)) is not None]
    if len(values) < len(pool):
        return None
    best = pool[values.index(least := min(values))]
    if axis == "latency":
        alpha = pair_alpha(len(pool))
        return [
            each
            for each in pool
            if not (_could_be_slower(each, best) and slower(each.latencies, best.latencies, alpha, drift))
        ]
    noise = best.cost_noise if axis == "cost" else 0
    return [each for each, value in zip(pool, values, strict=True) if value <= least + noise]


def _could_be_slower(one: AxisValues, other: AxisValues) -> bool:
    """Weights of one model cost the same for each token, and are timed apart, so the rest is the machine."""
    if one.weights_length is None or other.weights_length is None:
        return True
    return one.weights_length > other.weights_length * (1 + LENGTH_NOISE)


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


# Less is better. A person's authorship is worth half a point, so it only parts equal ratings.
_MEASURES: dict[TieBreak, Callable[[AxisValues], float | None]] = {
    "tokens": lambda each: each.tokens,
    "cost": lambda each: each.cost,
    "latency": lambda each: each.p95_seconds,
    "editability": lambda each: -(each.rating or UNRATED) - bool(each.author) / 2,
}


@dataclass(frozen=True)
class Choice:
    """A choice is the proposal, the axis that decided it, and why the others were passed over."""

    proposal: Policy | None
    axis: Axis
    barred: Mapping[Policy, Exclusion]
    among: Sequence[str] = ()
    """Those that may be proposed and cannot be told from the highest of them."""
    equal: Sequence[str] = ()
    """Those that no axis parts from the proposal, itself included."""
    beaten: Sequence[str] = ()
    """Those that lost on the deciding axis."""
    unknown: Sequence[TieBreak] = ()
    """Axes that were passed over, because some candidate lacks the figure."""


def propose(
    aligned: Aligned,
    ties: Ties,
    groups: Mapping[str, Reproduction],
    traits: Mapping[Policy, AxisValues],
    preferences: Preferences,
) -> Choice:
    bars = ((each, _exclusion(each, aligned, groups, preferences)) for each in aligned.policies)
    barred = {each: bar for each, bar in bars if bar}
    allowed = [each for each in aligned.policies if each not in barred]
    if not allowed:
        # The baseline stands, unless it games the grader too.
        is_flagged = aligned.baseline and aligned.baseline.flags and not preferences.allow_flagged
        return Choice(None if is_flagged else aligned.baseline, "none", barred)
    # Being behind a barred candidate says nothing of how the rest compare with each other.
    tied = (find_ties(allowed, aligned.cases, ties.alpha) if barred else ties).tied
    pool = [traits[each] for each in tied]
    among = [each.name for each in pool]
    axis: Axis = "score" if len(pool) == 1 < len(allowed) else "none"
    drift = latency_drift(member for each in traits for member in each.members)
    beaten, unknown = [], []
    for tie_break in preferences.axes:
        if len(pool) == 1:
            break
        if (kept := best_on_axis(pool, tie_break, drift)) is None:
            unknown.append(tie_break)
        elif len(kept) < len(pool):
            beaten = [each.name for each in pool if each not in kept]
            pool, axis = kept, tie_break
    proposal = next(each for each in tied if each.name == pool[0].name)
    return Choice(proposal, axis, barred, among, [each.name for each in pool], beaten, unknown)


def beats_baseline(each: Policy, aligned: Aligned) -> bool:
    """Whether a policy is measurably above the baseline, allowing for its being one of several."""
    if aligned.baseline is None or aligned.is_baseline(each):
        return False
    gain = aligned.cases.difference(each.merit, aligned.baseline.merit, ALPHA / len(aligned.policies))
    return gain is not None and gain.direction > 0


def _exclusion(
    each: Policy, aligned: Aligned, groups: Mapping[str, Reproduction], preferences: Preferences
) -> Exclusion | None:
    if each.flags and not preferences.allow_flagged:
        return "flagged"
    if each.held_on:
        return "held"
    if all(member.unread_on for member in each.members):
        return "unread"
    if aligned.baseline is None:
        return None
    # An entry was drawn from the winners, so it stands or falls with them.
    behind = [groups[each.first.group]] if each.first.kind == "seed" else list(groups.values())
    if behind and all(group.failing for group in behind):
        return "not_reproduced"
    if not aligned.gains(each):
        return "no_gain"
    return None if any(group.reproduces for group in behind) or beats_baseline(each, aligned) else "unproven"
