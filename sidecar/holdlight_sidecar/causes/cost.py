"""What a change costs: whether the frozen cases that took it on are the ones that lost score."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from holdlight_sidecar.causes.findings import Cost
from holdlight_sidecar.causes.sample import Floats, Ints, means_by
from holdlight_sidecar.causes.traits import Replies, Trait
from holdlight_sidecar.text import counted

MAX_LATER_READS = 3
MIN_CASES = 3
# About one comparison in 200 passes by chance, and a run has several findings and sets.
NEEDED_T = 2.6
_LOSS_WORDS = {"truncation": "truncation", "format": "format", "wrong_answers": "wrong answers"}


@dataclass(frozen=True)
class Fall:
    """The samples of one set at the top of its largest fall, and at the reads that followed."""

    set: str
    from_step: int
    to_step: int
    higher_is_better: bool
    cases: Ints
    """For each sample, the number of its case."""
    is_later: np.ndarray
    scores: Floats
    replies: Replies
    failures: Sequence[str]
    """For each sample, how it would fail: by `truncation`, `format` or `wrong_answers`, if known."""

    def case_means(self, values: Floats) -> tuple[Floats, Floats]:
        """Before the fall and after it. NaN for a case that lacks samples on that side."""
        means = means_by(self.cases * 2 + self.is_later, values, 2 * (self.cases.max() + 1))
        return means[::2], means[1::2]

    @property
    def is_beyond_noise(self) -> bool:
        """The bar is high, since the top and the foot of a fall are a lucky read and an unlucky one."""
        old, new = self.case_means(self.scores)
        changes = (new - old)[np.isfinite(new - old)]
        return len(changes) > 1 and bool(
            abs(changes.mean()) > 3.5 * changes.std(ddof=1) / len(changes) ** 0.5
        )


def largest_fall(merits: Sequence[float], *, to_latest: bool) -> list[int]:
    """The positions of the read at the top of the largest fall, if any, and of a few down to its foot.

    They are spread over the fall, because halfway down some cases have changed and others have not.
    """
    if len(merits) < 2:
        return []
    drops = np.maximum.accumulate(merits) - merits
    foot = len(merits) - 1 if to_latest else int(drops.argmax())
    if drops[foot] <= 0:
        return []
    top = foot - int(np.argmax(merits[foot::-1]))
    first = next(place for place in range(top + 1, foot + 1) if drops[place] >= drops[foot] / 4)
    return [top, *np.unique(np.linspace(foot, first, MAX_LATER_READS).round().astype(int)).tolist()]


def cost_of(trait: Trait, before: float, after: float, fall: Fall) -> Cost | None:
    """`before` and `after` are the trait's levels in training. None if it cannot be told in one reply."""
    if trait.measure is None:
        return None
    earlier, later = fall.case_means(trait.measure(fall.replies))
    if trait.unit == "share":
        doses, enough = (later - earlier) * np.sign(after - before), 0.3
    else:
        moved = np.log1p(after) - np.log1p(before)
        doses, enough = (np.log1p(later) - np.log1p(earlier)) * np.sign(moved), min(0.4, abs(moved) / 2)
    old, new = fall.case_means(fall.scores)
    paired = np.isfinite(doses)
    took = paired & (doses >= enough)
    rest = paired & ~took
    if not paired.any():
        return None

    sign = 1 if fall.higher_is_better else -1
    losses = sign * (old - new)[took]
    lost = len(losses) >= MIN_CASES and losses.mean() > 2 * losses.std(ddof=1) / np.sqrt(len(losses))
    few_others = rest.sum() < max(MIN_CASES, 0.15 * paired.sum())
    verdict: Literal["cause", "no_comparison", "not_shown"] = "not_shown"
    if lost and _loss_t(doses[paired], sign * old[paired], sign * new[paired]) > NEEDED_T:
        verdict = "cause"
    elif lost and few_others:
        verdict = "no_comparison"
    how = ""
    if verdict == "cause" and few_others:  # The evidence is in how soon or how far each case changed.
        took = paired & (doses >= doses[paired].mean())
        rest, how = paired & ~took, " soonest or most"

    changed = float((new - old)[took].mean()) if took.any() else 0.0
    other = float((new - old)[rest].mean()) if rest.any() else None
    loss = _loss_shares(fall, old, took) if lost else {}
    text = f"On {fall.set}, from step {fall.from_step} to {fall.to_step}, "
    if not took.any():
        text += "no case took it on."
    else:
        text += f"the {counted(took.sum(), 'case')} that took it on{how} moved by {changed:+.2f}"
        text += "." if other is None else f" and the other {counted(rest.sum(), 'case')} by {other:+.2f}."
        text += {
            "cause": " It is a cause of the fall.",
            "no_comparison": " Too few are left to compare them with, so it is not shown to be the cause.",
            "not_shown": " That does not show it to be a cause.",
        }[verdict]
    if shares := [f"{share:.0%} in {_LOSS_WORDS[kind]}" for kind, share in loss.items() if share >= 0.05]:
        text += f" Their loss is {', '.join(shares)}."
    counts = int(took.sum()), changed, int(rest.sum()), other
    return Cost(fall.set, fall.from_step, fall.to_step, *counts, verdict, loss, text)


def _loss_t(doses: Floats, old: Floats, new: Floats) -> float:
    """The evidence that cases which changed more ended lower, among cases that began at the same score."""
    known = np.column_stack([np.ones(len(old)), old])
    both = np.column_stack([doses, new])
    dose, outcome = (both - known @ np.linalg.lstsq(known, both)[0]).T
    if len(old) < 2 * MIN_CASES or dose @ dose < 1e-9:
        return 0.0
    slope = dose @ outcome / (dose @ dose)
    squares = (outcome - slope * dose) ** 2
    # Scores near a floor vary less than others, so the larger of the pooled and the robust error is used.
    variance = max(squares.sum() / (len(old) - 3) / (dose @ dose), dose**2 @ squares / (dose @ dose) ** 2)
    return float(-slope / np.sqrt(variance + 1e-12 * (np.ptp(new) ** 2 + 1e-12)))


def _loss_shares(fall: Fall, old: Floats, took: np.ndarray) -> dict[str, float]:
    """The largest is first."""
    sign = 1 if fall.higher_is_better else -1
    losses = np.where(fall.is_later & took[fall.cases], sign * (old[fall.cases] - fall.scores), 0).clip(0)
    failures = np.array(fall.failures)
    shares = {kind: float(losses[failures == kind].sum() / losses.sum()) for kind in _LOSS_WORDS}
    return dict(sorted(shares.items(), key=lambda item: -item[1]))
