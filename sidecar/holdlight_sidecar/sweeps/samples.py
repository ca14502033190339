"""Whole reads' scores, case by case."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from math import nan
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from holdlight.v1 import trainer_pb2 as wire
from holdlight_sidecar.runs.state import ReadLog
from holdlight_sidecar.sweeps.model import Candidate
from holdlight_sidecar.views.records import Queries

_ROWS = """SELECT seq, case_id, score, prompt_tokens, tokens, cluster FROM sample_rows
WHERE seq BETWEEN ? AND ? AND seq IN (SELECT unnest(?::BIGINT[])) ORDER BY case_id, sample"""


@dataclass(frozen=True)
class Samples:
    scores: dict[str, list[float]]
    clusters: dict[str, str]
    lowest: float | None
    highest: float | None
    prompt_tokens: float | None
    completion_tokens: float | None
    seconds: float | None

    def problem(self, scale: wire.Scale) -> str:
        if self.lowest is None or self.highest is None:
            return "has no scorable case"
        inside = scale.low <= self.lowest <= self.highest <= scale.high
        return "" if inside else f"has scores outside the range {scale.low:g} to {scale.high:g}"

    def candidate(self, name: str, kind: Literal["baseline", "seed", "entered"]) -> Candidate:
        return Candidate(
            name,
            kind,
            self.scores,
            prompt_tokens=self.prompt_tokens,
            completion_tokens=self.completion_tokens,
            read_seconds=self.seconds,
        )


def load_samples(source: Queries, reads: Sequence[ReadLog], left_out: Collection[str]) -> dict[int, Samples]:
    """By read id."""
    if not (seqs := sorted({seq for read in reads for seq in read.sample_seqs})):
        return {}
    rows = source.query(_ROWS, [seqs[0], seqs[-1], seqs])
    rows = rows.filter(pc.invert(pc.is_in(rows["case_id"], pa.array(list(left_out), pa.string()))))
    stored = rows["seq"].to_numpy()
    return {read.id: _samples(rows.filter(np.isin(stored, read.sample_seqs)), read) for read in reads}


def _samples(rows: pa.Table, read: ReadLog) -> Samples:
    scores = defaultdict(list)
    for case_id, score in zip(rows["case_id"].to_pylist(), rows["score"].to_pylist(), strict=True):
        scores[case_id].append(nan if score is None else score)
    grouped = rows.filter(pc.is_valid(rows["cluster"]))
    lowest, highest = pc.min_max(rows["score"]).as_py().values()
    return Samples(
        dict(scores),
        dict(zip(grouped["case_id"].to_pylist(), grouped["cluster"].to_pylist(), strict=True)),
        lowest,
        highest,
        # An endpoint that reports no usage gives zeros.
        pc.mean(rows["prompt_tokens"]).as_py() or None,
        pc.mean(rows["tokens"]).as_py() or None,
        read.seconds or None,
    )


def pooled(reads: Sequence[Samples]) -> Samples:
    """Several reads of one policy. The same scores submitted twice are one read."""
    distinct = [
        each for index, each in enumerate(reads) if all(each.scores != r.scores for r in reads[:index])
    ]
    scores: dict[str, list[float]] = defaultdict(list)
    for each in distinct:
        for case_id, samples in each.scores.items():
            scores[case_id] += samples
    return replace(reads[0], scores=dict(scores))
