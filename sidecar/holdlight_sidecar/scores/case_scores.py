"""The per-case scores of one read, wherever they came from, and the pairing of two reads by case id."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import fsum, isnan, nan
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from holdlight_sidecar.errors import InputError

# The columns have the names and types of the log's samples, so that rows pass between the two as they are.
_COLUMNS = pa.schema(
    dict.fromkeys(
        ["case_id", "cluster", "slice", "prompt", "completion", "finish_reason", "fault"], pa.string()
    )
    | dict.fromkeys(["sample", "prompt_tokens", "tokens"], pa.int32())
    | {"score": pa.float64()}
)


Groups = tuple[tuple[str, ...], ...]
"""The ids of never-solved cases that a read on a budget took together. It sampled the first of each group."""


@dataclass(frozen=True)
class CaseScores:
    """Case scores are the samples of one read of one set, from a log, a score table or a harness."""

    name: str
    samples: pa.Table
    """A row for each sample. `score` is null where it is unscorable, and so is all that the source lacks."""
    protocol: Mapping[str, object] = field(default_factory=dict)
    """What the source records of how the read was made. A score table records nothing."""
    case_protocols: Mapping[str, Mapping[str, object]] = field(default_factory=dict)
    """What it records of how each case was asked, by case id."""
    seconds: float | None = None

    @cached_property
    def by_case(self) -> dict[str, list[float]]:
        """Each case's scores, with NaN for an unscorable sample."""
        scores = defaultdict(list)
        for case_id, score in zip(
            *self.samples.select(["case_id", "score"]).to_pydict().values(), strict=True
        ):
            scores[case_id].append(nan if score is None else score)
        return dict(scores)

    @cached_property
    def means(self) -> dict[str, float]:
        """Each case's mean over its scorable samples, or NaN if it has none."""
        scored = {case: [one for one in scores if not isnan(one)] for case, scores in self.by_case.items()}
        return {case: fsum(scores) / len(scores) if scores else nan for case, scores in scored.items()}

    @cached_property
    def clusters(self) -> dict[str, str]:
        """The cluster of each case that has one."""
        grouped = self.samples.filter(pc.is_valid(self.samples["cluster"]))
        return dict(zip(grouped["case_id"].to_pylist(), grouped["cluster"].to_pylist(), strict=True))

    def mean_of(self, column: str) -> float | None:
        """The mean of a count of tokens. The zeros of an endpoint that reports no usage are no count."""
        return pc.mean(self.samples[column]).as_py() or None

    def share_with(self, column: str, value: str) -> float | None:
        """The share of the samples that have this value, among those that have any."""
        if column not in self.samples.column_names:
            return None
        share: float | None = pc.mean(pc.equal(self.samples[column], value)).as_py()
        return share

    def without(self, case_ids: Collection[str]) -> Self:
        left_out = pc.is_in(self.samples["case_id"], pa.array(list(case_ids), pa.string()))
        return replace(self, samples=self.samples.filter(pc.invert(left_out)))

    def weighted(self, groups: Groups, worst: float) -> Self:
        """The scores as the hold rule counts them: a group's sampled case has the points of all its cases."""
        samples = repeated_for_groups(self.samples, groups)
        points = pc.multiply(pc.subtract(samples["score"], worst), _group_sizes(samples, groups))
        samples = samples.set_column(samples.schema.get_field_index("score"), "score", pc.add(points, worst))
        skipped = [{"case_id": case, "sample": 0, "score": worst} for group in groups for case in group[1:]]
        return replace(
            self, samples=pa.concat_tables([samples, pa.Table.from_pylist(skipped, samples.schema)])
        )


@dataclass(frozen=True)
class SeedScores:
    """Seed scores are one run of a group, with its read of each set. A run with no result has none."""

    name: str
    seed: int | None
    reads: dict[str, CaseScores]


@dataclass(frozen=True)
class Pairs:
    """Pairs are two reads' means on the cases that they share, and the ids of the cases that they do not."""

    a: list[float]
    b: list[float]
    clusters: list[str | None] | None
    only_a: list[str]
    only_b: list[str]


def sample_table(rows: Iterable[Mapping[str, Any]]) -> pa.Table:
    """The `samples` of these rows, numbered within each case. A score of NaN is unscorable."""
    counts: dict[str, int] = defaultdict(int)
    numbered = []
    for row in rows:
        score = None if row["score"] is None or isnan(row["score"]) else row["score"]
        numbered.append({**row, "score": score, "sample": counts[row["case_id"]]})
        counts[row["case_id"]] += 1
    return pa.Table.from_pylist(numbered, _COLUMNS)


def repeated_for_groups(samples: pa.Table, groups: Groups) -> pa.Table:
    """The samples with each row once for every case that it stands for, so that column means are unbiased."""
    return (
        samples.take(np.repeat(np.arange(len(samples)), _group_sizes(samples, groups))) if groups else samples
    )


def _group_sizes(samples: pa.Table, groups: Groups) -> NDArray[np.intp]:
    sizes = {group[0]: len(group) for group in groups}
    return np.array([sizes.get(case, 1) for case in samples["case_id"].to_pylist()], np.intp)


def pooled(reads: Sequence[CaseScores]) -> CaseScores:
    """Several reads of one policy as one. The same scores submitted twice count once."""
    distinct = [
        read
        for index, read in enumerate(reads)
        if all(read.by_case != other.by_case for other in reads[:index])
    ]
    return replace(reads[0], samples=pa.concat_tables(read.samples for read in distinct))


def pair(a: CaseScores, b: CaseScores, *, different_prompts: bool = False) -> Pairs:
    """Refuses reads that were not made in the same way, as far as their sources say."""
    both = f"{a.name} and {b.name}"
    shared = sorted(a.means.keys() & b.means.keys())
    _refuse_differences(both, a.protocol, b.protocol, different_prompts)
    if not shared:
        raise InputError(
            f"{both} have no case id in common (one has {next(iter(a.means), '')!r}, the other "
            f"{next(iter(b.means), '')!r}); cases are paired by id, so give them the same ids"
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
        a=[a.means[case] for case in shared],
        b=[b.means[case] for case in shared],
        clusters=clusters if any(clusters) else None,
        only_a=sorted(a.means.keys() - b.means.keys()),
        only_b=sorted(b.means.keys() - a.means.keys()),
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
