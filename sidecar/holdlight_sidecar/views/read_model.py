"""The read model is the sidecar's own fold over a log. Commands, reports and screens ask it about runs."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from holdlight.v1.events_pb2 import Record
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.log import queries
from holdlight_sidecar.log.queries import Queries
from holdlight_sidecar.runs import fold
from holdlight_sidecar.runs.evidence import scores_without_leaks
from holdlight_sidecar.runs.lineage import MAX_ROUNDS
from holdlight_sidecar.runs.names import find_checkpoint, find_run
from holdlight_sidecar.runs.state import Checkpoint, ReadLog, RunState, State
from holdlight_sidecar.runs.track import Track
from holdlight_sidecar.scores.case_scores import CaseScores
from holdlight_sidecar.stats import POOLED
from holdlight_sidecar.views.timeline import Timeline

PROTOCOL_PARTS = "frozen set, prompts, sampling, grader, engine or score range"
_COLUMNS = [
    "case_id",
    "sample",
    "score",
    "prompt_tokens",
    "tokens",
    "cluster",
    "finish_reason",
    "found_answer",
]


class ReadModel:
    """The state of some of a log's runs, and of the launches that they go on from.

    Of other runs it has only the names. With `timelines` it also keeps what the fold forgets. Without,
    it folds only some uploads of rollouts, so their counts and rewards are incomplete.
    """

    def __init__(self, source: Queries, run_ids: Sequence[str] = (), *, timelines: bool = False) -> None:
        self.source, self.state = source, State()
        self.timelines: dict[str, Timeline] = {}
        self._run_ids, self._has_timelines = queries.with_earlier_launches(source, run_ids), timelines
        seq = queries.head(source)
        for record in queries.records_of_runs(source, self._run_ids, seq, None if timelines else MAX_ROUNDS):
            self.apply(record)
        self.state.seq = seq

    def apply(self, record: Record) -> None:
        """Keep up with the log. A record that it has seen, or one of another run, changes nothing."""
        event, kind = record.event, record.event.WhichOneof("kind")
        if record.seq <= self.state.seq:
            return
        if event.run_id and event.run_id not in self._run_ids and kind not in queries.SHARED_KINDS:
            self.state.seq = record.seq
        elif timeline := self.timelines.get(event.run_id):
            timeline.apply(record, self.timelines.get(event.run_continued.earlier_run_id))
        else:
            fold.apply(self.state, record)
            if kind == "run_started" and self._has_timelines and event.run_id in self._run_ids:
                self.timelines[event.run_id] = Timeline(self.state, self.state.runs[event.run_id])
            for timeline in self.timelines.values() if kind == "sidecar_started" else ():
                timeline.follow_sets(record.seq)

    def samples(self, sample_seqs: Sequence[int], columns: Sequence[str]) -> pa.Table:
        return queries.sample_rows(self.source, sample_seqs, columns)

    def cases(self, stored_seq: int, columns: Sequence[str]) -> pa.Table:
        return self.source.query(*queries.cases_query(stored_seq, columns))

    def scores(self, reads: Iterable[ReadLog], left_out: Iterable[str] = ()) -> dict[int, CaseScores]:
        """The scores of these reads, by read id, as the hold rule counts them."""
        reads, left_out = list(reads), set(left_out)
        if not (seqs := sorted({seq for read in reads for seq in read.sample_seqs})):
            return {}
        rows = self.samples(seqs, _COLUMNS)
        stored, found = rows["seq"].to_numpy(), {}
        for read in reads:
            spans = zip(
                *(np.searchsorted(stored, read.sample_seqs, side) for side in ("left", "right")), strict=True
            )
            own = pa.concat_tables([rows[:0], *(rows[first:last] for first, last in spans)])
            own = own.sort_by([("case_id", "ascending"), ("sample", "ascending")])
            sampled = CaseScores(
                f"read {read.id}", own, {PROTOCOL_PARTS: read.protocol}, seconds=read.seconds or None
            )
            found[read.id] = self.state.weighted(read, sampled).without(left_out)
        return found

    def run_scores(self, run: RunState, read: ReadLog) -> CaseScores:
        """One of a run's reads under its name, without the cases that the run has trained on."""
        leaked = self.state.leaked_cases(run, Track("", protocol=read.protocol))
        return replace(self.scores([read], leaked)[read.id], name=f"{run.label}@{read.step}")

    def comparable_target(self, run: RunState) -> Track:
        """A run's first set, with all its reads scored on the cases that have not leaked."""
        target = run.target
        scores = scores_without_leaks(self.state, self, run, target, range(len(target.reads)))
        return target.with_scores(scores, len(self.state.leaked_cases(run, target)))

    def checkpoint(self, run: RunState, which: str) -> Checkpoint:
        """The policy that follows the `@` in RUN@STEP, RUN@best or RUN@last-good."""
        return find_checkpoint(run, which, self.comparable_target(run) if which == "best" else run.target)


def run_named(source: Queries, name: str) -> RunState:
    """Returns the run that a person means by a name, with none of its history."""
    return find_run(ReadModel(source).state.runs.values(), name)


def timeline(source: Queries, run_id: str) -> Timeline:
    return ReadModel(source, [run_id], timelines=True).timelines[run_id]


def read_scores(source: Queries, name: str, which: str | None) -> dict[str, CaseScores]:
    """A run's latest read of each set, or its latest of one checkpoint. None is of an abandoned step."""
    run_id = run_named(source, name).id
    model = ReadModel(source, [run_id], timelines=True)
    run = model.state.runs[run_id]
    step = None if which is None else int(which) if which.isdecimal() else model.checkpoint(run, which).step
    moments = model.timelines[run.id].moments
    reads = [one for one in moments if one.issued.read_id and one.set != POOLED and one.abandoned_at is None]
    reads.sort(key=lambda read: read.step)
    if not (latest := {read.set: read.issued.read_id for read in reads if step in (None, read.step)}):
        steps = ", ".join(list(dict.fromkeys(str(read.step) for read in reads))[-20:]) or "none"
        raise InputError(f"{run.label} has no read at that step; its latest are at steps: {steps}")
    in_order = (name for name in dict.fromkeys([*run.tracks, *latest]) if name in latest)
    return {name: model.run_scores(run, model.state.reads[latest[name]]) for name in in_order}
