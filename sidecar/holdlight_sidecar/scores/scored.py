"""One side of a comparison, wherever it came from, and the pairing of two by case id."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from math import fsum, isnan, nan

from holdlight_sidecar.errors import InputError


@dataclass(frozen=True)
class Scored:
    name: str
    scores: Mapping[str, float]
    """By case id; NaN if unscorable."""
    clusters: Mapping[str, str | None] = field(default_factory=dict)
    protocol: Mapping[str, object] = field(default_factory=dict)
    """What the source records of how the read was made. A score table records nothing."""
    case_protocols: Mapping[str, Mapping[str, object]] = field(default_factory=dict)
    """The same for each case."""
    summary: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Pairs:
    a: list[float]
    b: list[float]
    clusters: list[str | None] | None
    only_a: list[str]
    only_b: list[str]


def mean_by_case(samples: Iterable[tuple[str, float]]) -> dict[str, float]:
    scored: dict[str, list[float]] = defaultdict(list)
    for case_id, score in samples:
        scored[case_id] += [] if isnan(score) else [score]
    return {case_id: fsum(scores) / len(scores) if scores else nan for case_id, scores in scored.items()}


def pair(a: Scored, b: Scored, *, different_prompts: bool = False) -> Pairs:
    """Refuses reads that were not made in the same way, as far as their sources say."""
    both = f"{a.name} and {b.name}"
    shared = sorted(a.scores.keys() & b.scores.keys())
    _refuse_differences(both, a.protocol, b.protocol, different_prompts)
    if not shared:
        raise InputError(
            f"{both} have no case id in common (one has {next(iter(a.scores), '')!r}, the other "
            f"{next(iter(b.scores), '')!r}); cases are paired by id, so give them the same ids"
        )
    if a.case_protocols and b.case_protocols:
        for case in shared:
            place = f"{both}, case {case},"
            _refuse_differences(place, a.case_protocols[case], b.case_protocols[case], different_prompts)
    clusters = [a.clusters.get(case) or b.clusters.get(case) for case in shared]
    for case, cluster in zip(shared, clusters, strict=True):
        if b.clusters.get(case) not in (None, cluster):
            raise InputError(f"{both} put case {case} in different clusters; give each case one cluster")
    return Pairs(
        a=[a.scores[case] for case in shared],
        b=[b.scores[case] for case in shared],
        clusters=clusters if any(clusters) else None,
        only_a=sorted(a.scores.keys() - b.scores.keys()),
        only_b=sorted(b.scores.keys() - a.scores.keys()),
    )


def _refuse_differences(
    place: str, a: Mapping[str, object], b: Mapping[str, object], different_prompts: bool
) -> None:
    differing = [part for part in a if part in b and a[part] != b[part]]
    if differing == ["prompt"] and not different_prompts:
        raise InputError(
            f"{place} differ in the prompt, so their protocols differ; read both with the same prompt, "
            "or give --different-prompts if the prompt is what you are comparing"
        )
    if differing and differing != ["prompt"]:
        raise InputError(
            f"{place} differ in the {' and the '.join(differing)}, and reads under different protocols "
            "are never paired; read both in the same way"
        )
