"""What chooses among tied candidates. Nothing here sees a score."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import ceil
from statistics import fmean

from holdlight_sidecar.stats.seeds import pair_alpha
from holdlight_sidecar.stats.seeds_latency import DRIFT, p95, slower
from holdlight_sidecar.sweeps.contenders import artefact
from holdlight_sidecar.sweeps.model import Candidate
from holdlight_sidecar.sweeps.preferences import Preferences, TieBreak

BYTES_PER_TOKEN = 4
UNRATED = 3
LENGTH_NOISE = 0.05
"""The share by which the mean length of completions is taken to vary between reads of one candidate."""


@dataclass(frozen=True)
class Traits:
    """None is unknown."""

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


def tokens_are_counted(groups: Iterable[Sequence[Candidate]]) -> bool:
    """A count includes the case and an estimate does not, so the two are never mixed."""
    return all(any(each.prompt_tokens is not None for each in group) for group in groups)


def traits_of(members: Sequence[Candidate], preferences: Preferences, *, counted: bool) -> Traits:
    prompt = members[0].prompt
    estimate = None if prompt is None else ceil(len(prompt.encode(errors="replace")) / BYTES_PER_TOKEN)
    tokens = _mean(each.prompt_tokens for each in members) if counted else estimate
    completion = _mean(each.completion_tokens for each in members)
    cost, answering = None, 0.0
    priced = preferences.input_price is not None or preferences.output_price is not None
    if priced and tokens is not None and (completion is not None or not preferences.output_price):
        answering = (completion or 0) * (preferences.output_price or 0) / 1000
        cost = round(tokens) * (preferences.input_price or 0) / 1000 + answering
    return Traits(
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
            timings[artefact(each)].append(seconds)
    return max([DRIFT, *(max(seen) / min(seen) - 1 for seen in timings.values())])


def narrow(pool: Sequence[Traits], axis: TieBreak, drift: float) -> list[Traits] | None:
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


def _could_be_slower(one: Traits, other: Traits) -> bool:
    """Weights of one model cost the same for each token, and are timed apart, so the rest is the machine."""
    if one.weights_length is None or other.weights_length is None:
        return True
    return one.weights_length > other.weights_length * (1 + LENGTH_NOISE)


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


# Less is better. A person's authorship is worth half a point, so it only parts equal ratings.
_MEASURES: dict[TieBreak, Callable[[Traits], float | None]] = {
    "tokens": lambda each: each.tokens,
    "cost": lambda each: each.cost,
    "latency": lambda each: each.p95_seconds,
    "editability": lambda each: -(each.rating or UNRATED) - bool(each.author) / 2,
}
