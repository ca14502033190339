"""The scores of a sweep's reads, from the log."""

from collections.abc import Collection, Sequence
from typing import Literal

import numpy as np
import pyarrow.compute as pc

from holdlight.v1 import trainer_pb2 as wire
from holdlight_sidecar.log.queries import Queries, sample_rows
from holdlight_sidecar.runs.state import ReadLog
from holdlight_sidecar.scores.case_scores import CaseScores
from holdlight_sidecar.sweeps.model import Candidate

_COLUMNS = ["case_id", "sample", "score", "prompt_tokens", "tokens", "cluster"]


def load_samples(
    source: Queries, reads: Sequence[ReadLog], left_out: Collection[str]
) -> dict[int, CaseScores]:
    """By read id."""
    if not (seqs := sorted({seq for read in reads for seq in read.sample_seqs})):
        return {}
    rows = sample_rows(source, seqs, _COLUMNS).sort_by([("case_id", "ascending"), ("sample", "ascending")])
    stored = rows["seq"].to_numpy()

    def scores(read: ReadLog) -> CaseScores:
        own = rows.filter(np.isin(stored, read.sample_seqs))
        return CaseScores(f"read {read.id}", own, seconds=read.seconds or None).without(left_out)

    return {read.id: scores(read) for read in reads}


def problem_with(read: CaseScores, scale: wire.Scale) -> str:
    """Why a read cannot stand for a candidate, or the empty string."""
    lowest, highest = pc.min_max(read.samples["score"]).as_py().values()
    if lowest is None:
        return "has no scorable case"
    inside = scale.low <= lowest <= highest <= scale.high
    return "" if inside else f"has scores outside the range {scale.low:g} to {scale.high:g}"


def as_candidate(read: CaseScores, name: str, kind: Literal["baseline", "seed", "entered"]) -> Candidate:
    return Candidate(
        name,
        kind,
        read.by_case,
        prompt_tokens=read.mean_of("prompt_tokens"),
        completion_tokens=read.mean_of("tokens"),
        read_seconds=read.seconds,
    )
