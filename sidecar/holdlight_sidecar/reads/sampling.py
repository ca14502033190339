"""Taking a read's samples: plan, generate, grade, log. What the log has is not taken again."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from holdlight.v1 import events_pb2 as events
from holdlight_sidecar.engines.interface import ReadingEngine, Request, Sample, sample_all
from holdlight_sidecar.engines.settings import SamplingSettings
from holdlight_sidecar.journal import Journal
from holdlight_sidecar.log.schema import SAMPLE_COLUMNS, Entry
from holdlight_sidecar.reads.timing import time_requests
from holdlight_sidecar.runs.cases import mean_scores
from holdlight_sidecar.runs.state import ReadLog, RunState
from holdlight_sidecar.sets.case import Case
from holdlight_sidecar.sets.grading import Grade, Graders


@dataclass(frozen=True)
class Order:
    read: ReadLog
    protocol: events.ProtocolDeclared
    policy_prompt: str
    run: RunState | None = None
    """None for a baseline, which is read in full."""
    step: int = 0
    in_full: bool = False


class Sampling:
    def __init__(
        self,
        journal: Journal,
        cases: Sequence[Case],
        engine: ReadingEngine,
        graders: Graders,
        settings: SamplingSettings,
    ) -> None:
        self._settings = settings
        self._journal, self._cases, self._engine, self._graders = journal, cases, engine, graders
        self._index = {case.id: index for index, case in enumerate(cases)}

    def complete(self, order: Order) -> None:
        logged = self._journal.log.samples(order.read.sample_seqs, ["case_id", "sample", "score"])
        scores = {(self._index[row["case_id"]], row["sample"]): row["score"] for row in logged.to_pylist()}
        while draws := self._next_draws(order, scores):
            planned = len(scores) + len(draws)
            for samples in sample_all(self._engine, draws):
                grades = self._grade(order, samples)
                self._journal.append(self._entry(order, samples, grades, planned))
                scores |= {
                    divmod(s.id, self._settings.samples): g.score
                    for s, g in zip(samples, grades, strict=True)
                }

    def stop(self) -> None:
        """A judge can be waiting out a rate limit."""
        self._graders.close()

    def time(self, prompts: Sequence[str], read_seconds: float) -> dict[str, list[float]]:
        return time_requests(self._engine, self._cases, self._settings, prompts, read_seconds)

    def _next_draws(self, order: Order, scores: dict[tuple[int, int], float | None]) -> list[Request]:
        sampling = order.protocol.sampling
        salt = f"{sampling.seed}:{order.read.id if sampling.fresh_seeds else ''}"

        def missing(cases: Sequence[int]) -> list[Request]:
            return [
                Request(
                    case * sampling.samples + sample,
                    self._cases[case].prompt,
                    self._settings,
                    zlib.crc32(f"{salt}:{self._cases[case].id}:{sample}".encode()),
                    order.policy_prompt,
                )
                for case in cases
                for sample in range(sampling.samples)
                if (case, sample) not in scores
            ]

        # A run's last checkpoint is the one that gets used, so it is read in full.
        if order.run is None or order.run.ended or order.in_full:
            return missing(range(len(self._cases)))
        begun = np.array([case for case, _ in scores], np.intp)
        so_far = mean_scores(len(self._cases), begun, np.array(list(scores.values()), np.float64))
        with self._journal.changed:
            if order.run.reading is not order.read:  # abandoned by a resume
                return []
            planned = self._journal.judge.evidence(order.run).monitor().plan(so_far if scores else None)
        return missing(np.union1d(begun, planned).tolist())

    def _grade(self, order: Order, samples: Sequence[Sample]) -> list[Grade]:
        items = [
            (self._cases[s.id // self._settings.samples], s.completion)
            for s in samples
            if s.completion is not None
        ]
        graded = iter(self._graders.grade(items))
        grades = [
            Grade(None, sample.fault) if sample.completion is None else next(graded) for sample in samples
        ]
        low, high = order.protocol.scale.low, order.protocol.scale.high
        outside = f"outside the range {low:g} to {high:g}; set --score-low and --score-high"
        return [
            grade
            if grade.score is None or low <= grade.score <= high
            else Grade(None, f"the grader gave {grade.score:g}, {outside}")
            for grade in grades
        ]

    def _entry(self, order: Order, samples: Sequence[Sample], grades: Sequence[Grade], planned: int) -> Entry:
        rows = [
            {
                "case_id": (case := self._cases[sample.id // self._settings.samples]).id,
                "sample": sample.id % self._settings.samples,
                "completion": sample.completion,
                "finish_reason": sample.finish_reason,
                "prompt_tokens": sample.prompt_tokens,
                "tokens": sample.tokens,
                "score": grade.score,
                "fault": grade.fault,
                "slice": case.slice,
                "cluster": case.cluster,
            }
            for sample, grade in zip(samples, grades, strict=True)
        ]
        graded = events.SamplesGraded(
            read_id=order.read.id, count=len(rows), tokens=sum(s.tokens for s in samples), planned=planned
        )
        event = events.Event(run_id=order.run.id if order.run else "", step=order.step, samples_graded=graded)
        return Entry(event, pa.Table.from_pylist(rows, SAMPLE_COLUMNS))
