"""A run's hold-rule monitor, kept in step with the log. Logged verdicts are replayed, never recomputed."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pyarrow as pa

from holdlight.v1.events_pb2 import VerdictIssued
from holdlight.verdict import STATE_NAMES
from holdlight_sidecar.runs.cases import CASE_COLUMNS, Cases
from holdlight_sidecar.runs.state import Rewind, RunState, State
from holdlight_sidecar.stats.hold import Design, Monitor, Read

SAMPLE_COLUMNS = [*CASE_COLUMNS, "score", "finish_reason", "tokens"]
READS_AT_ONCE = 64
CARRIED = "protocol_changed"


class Rows(Protocol):
    """The rows that events carry."""

    def samples(self, sample_seqs: Sequence[int], columns: Sequence[str]) -> pa.Table: ...
    def cases(self, stored_seq: int, columns: Sequence[str]) -> pa.Table: ...


@dataclass(frozen=True)
class Rule:
    tolerance: float
    budget: float


class Evidence:
    """The monitor's steps are read ids: trainers' steps can repeat, and a baseline has none."""

    def __init__(self, state: State, run: RunState, rows: Rows, rule: Rule) -> None:
        self.track = run.track
        self._state, self._run, self._rows, self._rule = state, run, rows, rule
        protocol = state.protocols.get(self.track.protocol)
        self.cases = Cases.none()
        if protocol:
            self.cases = Cases(rows.cases(state.frozen_sets[protocol.frozen_set], CASE_COLUMNS))
        self._monitor: Monitor | None = None
        self._replayed = self._excluded = 0
        self._latest: dict[int, pa.Table] = {}

    def samples(self, read_id: int) -> pa.Table:
        self._latest = self._load([read_id])
        return self._latest[read_id]

    def read(self, samples: pa.Table) -> Read:
        """No planner chose submitted cases, so one that is left out may be hiding a drop."""
        read = self.cases.read(samples)
        return Read(np.ones_like(read.asked), read.scores) if self._run.submits_scores else read

    def admit(self, samples: pa.Table) -> None:
        """Submitted scores define their own cases, and may add some later."""
        cases = self.cases.including(samples)
        if cases is not self.cases:
            self.cases, self._monitor = cases, None

    def monitor(self) -> Monitor:
        while self._monitor is None or self._replayed < len(self.track.history):
            if self._monitor is None:
                self._replayed = self._excluded = 0
            self._replay(self._replayed)
        leaked = self._state.leaked_cases(self._run)
        if len(leaked) > self._excluded:
            self._monitor.exclude(self.cases.indices(pa.array(list(leaked))))
            self._excluded = len(leaked)
        return self._monitor

    def _replay(self, start: int) -> None:
        changes = self.track.history[start : start + READS_AT_ONCE]
        reads = self._load([change.read_id for change in changes if isinstance(change, VerdictIssued)])
        for samples in reads.values():
            self.admit(samples)
        if self._monitor is None:
            if start:
                return
            self._monitor = Monitor(self._design(), looks=self.track.earlier_looks)
        for change in changes:
            if isinstance(change, VerdictIssued):
                carried = change.verdict.reason == CARRIED
                state = "unresolved" if carried else STATE_NAMES[change.verdict.state]
                read = self.read(reads[change.read_id])
                self._monitor.record(change.read_id, read, state, change.since_read_id or None)
            elif isinstance(change, Rewind):
                self._monitor.rewind(change.last_read_id)
            else:
                self._monitor.acknowledge()
        self._replayed = start + len(changes)

    def _load(self, read_ids: Sequence[int]) -> dict[int, pa.Table]:
        if self._latest.keys() >= set(read_ids):
            return {read_id: self._latest[read_id] for read_id in read_ids}
        seqs = {read_id: self._state.reads[read_id].sample_seqs for read_id in read_ids}
        samples = self._rows.samples([seq for each in seqs.values() for seq in each], SAMPLE_COLUMNS)
        stored = samples["seq"].to_numpy()
        return {read_id: samples.filter(np.isin(stored, each)) for read_id, each in seqs.items()}

    def _design(self) -> Design:
        scale = self.track.scale
        return Design(
            cases=len(self.cases),
            clusters=self.cases.clusters(),
            slices=self.cases.slices(),
            low=scale.low,
            high=scale.high,
            higher_is_better=not scale.lower_is_better,
            tolerance=self._rule.tolerance,
            # Whoever submits scores decides how many to submit.
            budget=1.0 if self._run.submits_scores else self._rule.budget,
            seed=zlib.crc32(self.track.protocol.encode()),
        )
