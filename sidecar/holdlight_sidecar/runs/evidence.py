"""Evidence is the hold rule's monitor for a track, built from the reads and the states that were logged.

It is a function of a `Basis` alone. A monitor is extended while its basis only gains reads, and is built
anew after anything else, so a restart arrives at the same one.
"""

import threading
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from holdlight.verdict import State as StateName
from holdlight_sidecar.runs.cases import CASE_COLUMNS, Cases
from holdlight_sidecar.runs.state import ReadLog, RunState, State
from holdlight_sidecar.runs.track import JudgedRead, Track
from holdlight_sidecar.scores.case_scores import Groups
from holdlight_sidecar.stats import POOLED
from holdlight_sidecar.stats.hold import (
    Design,
    Judgement,
    Monitor,
    Read,
    allowances,
    pooled_design,
    pooled_read,
)

SCORE_COLUMNS = [*CASE_COLUMNS, "score", "tokens"]
READS_AT_ONCE = 64

Seqs = tuple[int, ...]
"""The events that carry one read's samples."""


class Rows(Protocol):
    """The rows that events carry."""

    def samples(self, sample_seqs: Sequence[int], columns: Sequence[str]) -> pa.Table: ...
    def cases(self, stored_seq: int, columns: Sequence[str]) -> pa.Table: ...


class SetTerms(NamedTuple):
    """What the rule must know of one set."""

    protocol: str
    stored_seq: int
    """The event that stored its cases, or zero where its reads bring their own."""
    low: float
    high: float
    lower_is_better: bool
    tolerance: float
    budget: float
    patience: int
    planned_reads: int
    leaked: frozenset[str]


class Look(NamedTuple):
    """One step of a monitor's history: a read of each of its sets, and the state that was logged."""

    step: int
    reads: tuple[Seqs, ...]
    groups: tuple[Groups, ...]
    state: StateName = "unresolved"
    since: int | None = None
    acknowledged: bool = False

    @classmethod
    def of(cls, step: int, *reads: ReadLog) -> "Look":
        return cls(step, tuple(each.sample_seqs for each in reads), tuple(each.groups for each in reads))


@dataclass(frozen=True)
class Basis:
    """All that a monitor depends on. The monitor knows each look by its position."""

    name: str
    sets: tuple[SetTerms, ...]
    allowance: float
    spent_looks: int
    looks: tuple[Look, ...]

    def has_terms_of(self, other: "Basis") -> bool:
        """Whether the two differ in their looks at most. A resume or a leak changes the terms."""
        return replace(self, looks=()) == replace(other, looks=())

    def continues(self, earlier: "Basis") -> bool:
        return self.has_terms_of(earlier) and self.looks[: len(earlier.looks)] == earlier.looks


def basis_of(state: State, run: RunState, track: Track, sets: Sequence[Track]) -> Basis:
    """The basis of one track. `sets` are all those of the run, whose guards share its false-hold rate."""
    places = {read.read_id: place for place, read in enumerate(track.reads)}
    looks = tuple(
        Look(
            read.step,
            (read.sample_seqs,),
            (state.reads[read.read_id].groups,),
            read.state,
            places.get(read.since_read_id),
            read.acknowledged,
        )
        for read in track.reads
    )
    allowance, _ = allowances(sum(each.guards for each in sets) if track.guards else 1)
    return Basis(track.name, (_terms(state, run, track),), allowance, track.spent_looks, looks)


def pooled_basis(state: State, run: RunState, pool: Track, guards: Sequence[Track]) -> Basis:
    """The basis of all guarding sets together: the steps at which each was read and none held by itself."""
    by_step: list[dict[int, JudgedRead]] = [{read.step: read for read in track.reads} for track in guards]
    held = {read.step: read for read in pool.reads if read.state == "hold"}
    shared = sorted(set.intersection(*map(set, by_step)))
    steps = [
        step
        for step in shared
        if step >= run.acknowledged_step
        and (step in held or all(each[step].state != "hold" for each in by_step))
    ]
    looks = [Look.of(step, *(state.reads[each[step].read_id] for each in by_step)) for step in steps]
    for place, look in enumerate(looks):
        if look.step in held and look.step > run.acknowledged_step:
            since = int(np.searchsorted(steps, held[look.step].verdict.since_step))
            looks[place] = look._replace(state="hold", since=since)
    spent = max(track.spent_looks for track in guards) + len(shared) - len(steps)
    terms = tuple(_terms(state, run, track) for track in guards)
    return Basis(POOLED, terms, allowances(len(guards))[1], spent, tuple(looks))


def _terms(state: State, run: RunState, track: Track) -> SetTerms:
    declared, stored_seq = state.declared(track.name), state.frozen_sets.get(state.frozen_set_of(track), 0)
    planned = run.info.planned_reads
    return SetTerms(
        track.protocol,
        stored_seq,
        track.scale.low,
        track.scale.high,
        track.scale.lower_is_better,
        declared.tolerance,
        # Whoever brings the cases decides how many to bring.
        declared.budget if stored_seq else 1.0,
        declared.patience,
        planned and 1 + -(-planned // max(declared.every, 1)),
        state.leaked_cases(run, track),
    )


class Evidence:
    """A monitor that has recorded the looks of a basis, with the cases that number its arrays."""

    def __init__(self, rows: Rows, basis: Basis, coming: Look | None = None) -> None:
        """Cases that reads bring are taken from the basis's looks and then from the `coming` one."""
        self._rows, self.basis, self._coming = rows, basis, coming
        self._latest: dict[Seqs, pa.Table] = {}
        self.cases = [
            Cases(rows.cases(each.stored_seq, CASE_COLUMNS)) if each.stored_seq else Cases.none()
            for each in basis.sets
        ]
        if not all(each.stored_seq for each in basis.sets):
            for _, samples in self._load([*basis.looks, *filter(None, [coming])]):
                self.cases = self._including(samples)
        self._known = [0] * len(basis.sets)
        self._designs = list(map(self._design, basis.sets, self.cases))
        design = pooled_design(self._designs, basis.allowance) if basis.name == POOLED else self._designs[0]
        self.monitor = Monitor(design, looks=basis.spent_looks)
        self._record(0)

    def advance(self, basis: Basis, coming: Look | None) -> bool:
        """Catch up with a later basis, unless only a new monitor would be right for it."""
        if not basis.continues(self.basis):
            return False
        done = len(self.basis.looks)
        fresh = [*basis.looks[done:], *filter(None, [coming])]
        # Cases may have been taken from a read that then never entered the evidence.
        if self._coming and self._coming.reads not in [look.reads for look in fresh[:1]]:
            return False
        if not all(each.stored_seq for each in basis.sets):
            for _, samples in self._load(fresh):
                if list(map(len, self._including(samples))) != list(map(len, self.cases)):
                    return False
        self.basis, self._coming = basis, self._coming if done == len(basis.looks) else None
        self._record(done)
        return True

    def judge(self, look: Look) -> Judgement:
        """The rule's judgement of a look that would come next. It changes nothing."""
        [(_, samples)] = self._load([look])
        return self.monitor.judge(len(self.basis.looks), self._read(look, samples)[0])

    def _record(self, first: int) -> None:
        for place, (look, samples) in enumerate(self._load(self.basis.looks[first:]), first):
            read, self._known = self._read(look, samples)
            self.monitor.record(place, read, look.state, look.since)
            if look.acknowledged:
                self.monitor.acknowledge()

    def _read(self, look: Look, samples: Sequence[pa.Table]) -> tuple[Read, list[int]]:
        """A look as one read, and how many of each set's cases have been seen by then."""
        reads, known = [], []
        for terms, cases, table, groups, before in zip(
            self.basis.sets, self.cases, samples, look.groups, self._known, strict=True
        ):
            read = cases.read(table, groups)
            known.append(max(before, int(np.flatnonzero(read.asked).max(initial=-1)) + 1))
            # No planner chose these cases, so one that was seen before and is left out may hide a drop.
            reads.append(read if terms.stored_seq else Read(np.arange(len(cases)) < known[-1], read.scores))
        return pooled_read(self._designs, reads) if self.basis.name == POOLED else reads[0], known

    def _including(self, samples: Sequence[pa.Table]) -> list[Cases]:
        return [
            cases if terms.stored_seq else cases.including(table)
            for terms, cases, table in zip(self.basis.sets, self.cases, samples, strict=True)
        ]

    def _load(self, looks: Sequence[Look]) -> Iterator[tuple[Look, list[pa.Table]]]:
        """Each look with its samples. The last one's are remembered, since it is judged and then recorded."""
        for first in range(0, len(looks), READS_AT_ONCE):
            batch = looks[first : first + READS_AT_ONCE]
            tables = dict(self._latest)
            if missing := {seqs for look in batch for seqs in look.reads} - tables.keys():
                samples = self._rows.samples([seq for seqs in missing for seq in seqs], SCORE_COLUMNS)
                stored = samples["seq"].to_numpy()
                tables |= {seqs: samples.filter(np.isin(stored, seqs)) for seqs in missing}
            self._latest = {seqs: tables[seqs] for seqs in batch[-1].reads}
            yield from ((look, [tables[seqs] for seqs in look.reads]) for look in batch)

    def _design(self, terms: SetTerms, cases: Cases) -> Design:
        return Design(
            cases=len(cases),
            clusters=cases.clusters(),
            slices=cases.slices(),
            low=terms.low,
            high=terms.high,
            higher_is_better=not terms.lower_is_better,
            tolerance=terms.tolerance,
            budget=terms.budget,
            # Sets whose scores are submitted on one scale share a protocol, and must not share their luck.
            seed=zlib.crc32(f"{terms.protocol} {self.basis.name}".encode()),
            allowance=self.basis.allowance,
            planned_reads=terms.planned_reads or None,
            patience=terms.patience or None,
            excluded=cases.among(terms.leaked),
        )


class EvidenceCache:
    """The latest evidence of each track. Any thread may use it, and no run waits for another."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self._kept: dict[str, dict[str, Evidence]] = {}
        self._locks: dict[str, threading.RLock] = defaultdict(threading.RLock)

    @contextmanager
    def of(self, run_id: str, basis: Basis, coming: Look | None = None) -> Iterator[Evidence]:
        with self._locks[run_id]:
            kept = self._kept.setdefault(run_id, {})
            # Taken out meanwhile, so that a fault leaves no half-advanced monitor behind.
            evidence = kept.pop(basis.name, None)
            if evidence is None or not evidence.advance(basis, coming):
                evidence = Evidence(self.rows, basis, coming)
            yield evidence
            kept[basis.name] = evidence

    def to_prepare(self, state: State, run: RunState) -> list[Basis]:
        """The bases whose whole history the run's next verdict would have to replay."""
        sets = run.sets
        bases = [
            basis_of(state, run, track, sets)
            for track in sets
            if track.reads and not self._has(run.id, basis_of(state, run, replace(track, reads=()), sets))
        ]
        guards = [track for track in sets if track.guards]
        if bases and len(guards) > 1 and all(track.reads for track in guards):
            bases.append(pooled_basis(state, run, run.tracks.get(POOLED, Track(POOLED)), guards))
        return bases

    def prepare(self, run_id: str, basis: Basis) -> None:
        """Build a track's evidence, unless it has one on these terms, which may be ahead of this basis."""
        with self._locks[run_id]:
            if not self._has(run_id, basis):
                self._kept.setdefault(run_id, {})[basis.name] = Evidence(self.rows, basis)

    def _has(self, run_id: str, basis: Basis) -> bool:
        evidence = self._kept.get(run_id, {}).get(basis.name)
        return evidence is not None and evidence.basis.has_terms_of(basis)

    def forget(self, run_id: str) -> None:
        self._kept.pop(run_id, None)
