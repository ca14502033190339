"""Which candidate to ship, and on what ground."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from holdlight_sidecar.stats.power import ALPHA
from holdlight_sidecar.sweeps.axes import Traits, latency_drift, narrow
from holdlight_sidecar.sweeps.contenders import Contender, Field
from holdlight_sidecar.sweeps.preferences import Axis, Preferences, TieBreak
from holdlight_sidecar.sweeps.reproduction import Reproduction
from holdlight_sidecar.sweeps.ties import Ties, find_ties

Bar = Literal["flagged", "held", "not_reproduced", "no_gain", "unproven"]


@dataclass(frozen=True)
class Choice:
    proposal: Contender | None
    axis: Axis
    barred: Mapping[Contender, Bar]
    among: Sequence[str] = ()
    """Those that may be proposed and cannot be told from the highest of them."""
    equal: Sequence[str] = ()
    """Those that no axis parts from the proposal, itself included."""
    beaten: Sequence[str] = ()
    """Those that lost on the deciding axis."""
    unknown: Sequence[TieBreak] = ()
    """Axes that were passed over, because some candidate lacks the figure."""


def propose(
    field: Field,
    ties: Ties,
    methods: Mapping[str, Reproduction],
    traits: Mapping[Contender, Traits],
    preferences: Preferences,
) -> Choice:
    bars = ((each, _bar(each, field, methods, preferences)) for each in field.contenders)
    barred = {each: bar for each, bar in bars if bar}
    allowed = [each for each in field.contenders if each not in barred]
    if not allowed:
        return Choice(_fallback(field, preferences), "none", barred)
    # Being behind a barred candidate says nothing of how the rest compare with each other.
    tied = (find_ties(allowed, field.cases, ties.alpha) if barred else ties).tied
    pool = [traits[each] for each in tied]
    among = [each.name for each in pool]
    axis: Axis = "score" if len(pool) == 1 < len(allowed) else "none"
    drift = latency_drift(member for each in traits for member in each.members)
    beaten, unknown = [], []
    for tie_break in preferences.axes:
        if len(pool) == 1:
            break
        if (kept := narrow(pool, tie_break, drift)) is None:
            unknown.append(tie_break)
        elif len(kept) < len(pool):
            beaten = [each.name for each in pool if each not in kept]
            pool, axis = kept, tie_break
    proposal = next(each for each in tied if each.name == pool[0].name)
    return Choice(proposal, axis, barred, among, [each.name for each in pool], beaten, unknown)


def beats_baseline(each: Contender, field: Field) -> bool:
    """By a measured margin, allowing for its being one of several."""
    if field.baseline is None or field.is_baseline(each):
        return False
    gain = field.cases.difference(each.merit, field.baseline.merit, ALPHA / len(field.contenders))
    return gain is not None and gain.direction > 0


def _bar(
    each: Contender, field: Field, methods: Mapping[str, Reproduction], preferences: Preferences
) -> Bar | None:
    if each.flags and not preferences.allow_flagged:
        return "flagged"
    if each.held:
        return "held"
    if field.baseline is None:
        return None
    # An entry was drawn from the winners, so it stands or falls with them.
    behind = [methods[each.first.method]] if each.first.kind == "seed" else list(methods.values())
    if behind and all(method.failing for method in behind):
        return "not_reproduced"
    if not field.gains(each):
        return "no_gain"
    return None if any(method.reproduces for method in behind) or beats_baseline(each, field) else "unproven"


def _fallback(field: Field, preferences: Preferences) -> Contender | None:
    """The baseline, unless it games the grader too."""
    return (
        None if field.baseline and field.baseline.flags and not preferences.allow_flagged else field.baseline
    )
