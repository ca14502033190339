"""One set's read of one policy, written to the log as it goes. What the log has is never taken again."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from holdlight.v1 import events_pb2 as events
from holdlight_sidecar.engines.interface import Sample
from holdlight_sidecar.journal import Journal
from holdlight_sidecar.log.schema import SAMPLE_COLUMNS, Entry
from holdlight_sidecar.reads.sampling import Draw, Graded, HarnessTask, Task, grade
from holdlight_sidecar.reads.setup import HarnessSet, ReadSet
from holdlight_sidecar.runs.cases import mean_scores
from holdlight_sidecar.runs.evidence import Basis, basis_of
from holdlight_sidecar.runs.schedule import Job, WantedRead
from holdlight_sidecar.runs.state import State
from holdlight_sidecar.scores.case_scores import CaseScores, Groups
from holdlight_sidecar.sets.harness.harnesses import HarnessFailed
from holdlight_sidecar.stats.hold import Monitor, Read

_Set = TypeVar("_Set", ReadSet, HarnessSet)
REGRADED_AT_ONCE = 2048
_STORED = ["case_id", "sample", "completion", "finish_reason", "prompt_tokens", "tokens", "reasoning"]


class LoggedRead(Generic[_Set]):
    """Making one logs the read's start, unless it goes on with a read that a restart cut short."""

    def __init__(self, journal: Journal, job: Job, wanted: WantedRead, read_set: _Set, protocol: str) -> None:
        self.set: _Set = read_set
        self.protocol, self._journal, self._job = protocol, journal, job
        # A baseline is shared, and so belongs to no run.
        self._run_id = job.run_id if job.checkpoint else ""
        self._step = job.checkpoint.step if job.checkpoint else 0
        self.groups: Groups = ()
        """The never-solved cases that the samples so far stand for."""
        self.id = wanted.under_way.id if wanted.under_way else self._start(wanted)
        self._salt = str(self.id) if read_set.sampling.fresh_seeds else ""

    def _start(self, wanted: WantedRead) -> int:
        job = self._job
        started = events.ReadStarted(protocol=self.protocol, extends=wanted.extends, regrades=wanted.regrades)
        if job.checkpoint:
            started.checkpoint_id, started.set = job.checkpoint.id, wanted.set
            started.aside = job.task == "complete"
        else:
            started.prompt = job.info.prompt
        [record] = self._journal.append(
            events.Event(run_id=self._run_id, step=self._step, read_started=started)
        )
        return record.seq

    def _append(self, rows: pa.Table, tokens: int, planned: int) -> None:
        batch = events.SamplesGraded(read_id=self.id, count=len(rows), tokens=tokens, planned=planned)
        self._journal.append(
            Entry(events.Event(run_id=self._run_id, step=self._step, samples_graded=batch), rows)
        )


class EpisodesRead(LoggedRead[HarnessSet]):
    """A harness's read. Its episodes are logged all at once, so a restart finds all of them or none."""

    def needs_engine(self) -> bool:
        return not self._journal.snapshot(lambda state: state.reads[self.id].samples)

    def task(
        self, take: Callable[[CaseScores], object], fail: Callable[[HarnessFailed], object]
    ) -> HarnessTask:
        return HarnessTask(self.set, take, fail, self._job.policy_prompt, self._salt)

    def log(self, episodes: pa.Table) -> None:
        self._append(episodes, pc.sum(episodes["tokens"]).as_py() or 0, len(episodes))


class GradedRead(LoggedRead[ReadSet]):
    """A read of a frozen set, which is logged batch by batch."""

    def __init__(
        self, journal: Journal, job: Job, wanted: WantedRead, read_set: ReadSet, protocol: str
    ) -> None:
        super().__init__(journal, job, wanted, read_set, protocol)
        seqs, self._regrades = journal.snapshot(lambda state: _sources(state, self.id))
        self._places = {case.id: place for place, case in enumerate(read_set.cases)}
        logged = journal.log.samples(seqs, ["case_id", "sample", "score"]).to_pylist()
        self._scores: dict[Draw, float | None] = {self._draw(row): row["score"] for row in logged}
        self._planned = 0
        self._blocks: list[set[int]] = []
        """The cases of each early look that is still to be taken. Each block contains the one before."""
        self._held_back: list[Graded] = []
        self._collapsed = False

    def regrade(self) -> None:
        """Grade the text that an earlier read of this policy stored, if there is such a read."""
        stored = self._journal.log.samples(self._regrades, _STORED)
        self._planned = stored.num_rows
        for batch in stored.to_batches(REGRADED_AT_ONCE):
            rows = [row for row in batch.to_pylist() if self._draw(row) not in self._scores]
            if samples := [
                (self._draw(row), Sample(0, **{name: row[name] for name in _STORED[2:]})) for row in rows
            ]:
                self._log(grade(self.set, samples), generated=False)

    def needs_engine(self) -> bool:
        return bool(self.next_draws())

    def task(self, done: Callable[[], object], adapter: int) -> Task:
        salt, prompt = self._salt, self._job.policy_prompt
        return Task(
            self.set, self.next_draws, self._take, done, prompt, salt, lambda: self._collapsed, adapter
        )

    def next_draws(self) -> list[Draw]:
        """What is still to be sampled: all of the set, or what the hold rule's planner asks for.

        Random blocks of cases go first, for early looks. Within them and after them, the cases that ran
        longest last time go first, so that the read does not end by waiting for one of them.
        """
        if self._job.task == "regrade":
            self.groups = self._journal.snapshot(lambda state: _regraded_groups(state, self.id))
            return []
        cases: Sequence[int] = range(len(self.set.cases))
        self._blocks, self._held_back, self.groups = [], [], ()
        lengths = np.zeros(len(cases))
        if basis := self._journal.snapshot(self._basis_for_planning):
            begun = {draw.case for draw in self._scores}
            with self._journal.evidence.of(self._job.run_id, basis) as evidence:
                cases = sorted(begun.union(evidence.monitor.plan(self._so_far() if begun else None).tolist()))
                blocks = (set(each.tolist()) for each in evidence.monitor.early_blocks())
                self._blocks = [block for block in blocks if begun <= block]
                self._note_groups(evidence.monitor)
                lengths = evidence.monitor.tokens
            self._look_early()
        cases = sorted(cases, key=lambda case: (sum(case not in b for b in self._blocks), -lengths[case]))
        draws = (Draw(case, sample) for case in cases for sample in range(self.set.sampling.samples))
        missing = [draw for draw in draws if draw not in self._scores]
        self._planned = len(self._scores) + len(missing)
        return [] if self._collapsed else missing

    def _take(self, graded: Sequence[Graded]) -> None:
        """Samples from outside a block wait for its look, since those that end first are the short ones."""
        self._held_back += graded
        while not self._collapsed:
            block = self._blocks[0] if self._blocks else range(len(self.set.cases))
            self._log([each for each in self._held_back if each.draw.case in block])
            self._held_back = [each for each in self._held_back if each.draw.case not in block]
            if not self._look_early():
                return

    def _look_early(self) -> bool:
        """Once the next block is whole, ask whether it alone shows a collapse. Returns whether it was."""
        if not self._blocks or len(self._scores) < len(self._blocks[0]) * self.set.sampling.samples:
            return False
        del self._blocks[0]
        if basis := self._journal.snapshot(self._basis_for_planning):
            with self._journal.evidence.of(self._job.run_id, basis) as evidence:
                self._collapsed = evidence.monitor.collapsed(self._so_far())
                self._note_groups(evidence.monitor)
        return True

    def _note_groups(self, monitor: Monitor) -> None:
        cases = self.set.cases
        self.groups = tuple(
            tuple(cases[each].id for each in group) for group in monitor.groups(self._so_far())
        )

    def _so_far(self) -> Read:
        begun = np.array([draw.case for draw in self._scores], np.intp)
        return mean_scores(len(self.set.cases), begun, np.array(list(self._scores.values()), np.float64))

    def _basis_for_planning(self, state: State) -> Basis | None:
        """None where the read is to be whole: a baseline, a winner, or the last checkpoint of its run."""
        job = self._job
        if job.task != "judge" or not job.checkpoint or job.checkpoint.nominated:
            return None
        run = state.runs[job.run_id]
        if run.ended or (track := run.tracks.get(self.set.name)) is None:
            return None
        return basis_of(state, run, track, run.sets)

    def _draw(self, row: dict[str, object]) -> Draw:
        return Draw(self._places[str(row["case_id"])], int(str(row["sample"])))

    def _log(self, graded: Sequence[Graded], *, generated: bool = True) -> None:
        if not graded:
            return
        rows = [
            {
                "case_id": (case := self.set.cases[draw.case]).id,
                "sample": draw.sample,
                **{name: getattr(sample, name) for name in _STORED[2:]},
                "score": mark.score,
                "fault": mark.fault,
                "found_answer": mark.answer,
                "slice": case.slice,
                "cluster": case.cluster,
            }
            for draw, sample, mark in graded
        ]
        tokens = sum(each.sample.tokens for each in graded) if generated else 0
        self._append(pa.Table.from_pylist(rows, SAMPLE_COLUMNS), tokens, self._planned)
        self._scores |= {each.draw: each.grade.score for each in graded}


def _regraded_groups(state: State, read_id: int) -> Groups:
    """They were drawn at random under the old grader's marks, so they are as fair under the new one's."""
    return state.reads[state.reads[read_id].regrades].groups


def _sources(state: State, read_id: int) -> tuple[Sequence[int], Sequence[int]]:
    """The events with a read's samples so far, and those with the text that it grades again."""
    read = state.reads[read_id]
    return read.sample_seqs, state.reads[read.regrades].sample_seqs if read.regrades else ()
