"""Evidence is the hold rule's monitor for a track, built from the reads and the states that were logged.

It is a function of a `Basis` alone. A monitor is extended while its basis only gains reads, and is built
anew after anything else, so a restart arrives at the same one.
"""

import threading
import zlib
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from math import isnan, nan
from statistics import fmean
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from holdlight.verdict import State as StateName
from holdlight_sidecar.runs.cases import CASE_COLUMNS, Cases
from holdlight_sidecar.runs.choice import Ranks
from holdlight_sidecar.runs.state import ReadLog, RunState, State
from holdlight_sidecar.runs.track import JudgedRead, Track
from holdlight_sidecar.scores.case_scores import CaseScores, Groups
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
    shared = sorted(set.intersection(*map(set, by_step)))
    # A resume from inside a fall leaves its hold at the step resumed from, which need not have been read.
    held = {
        shared[place - 1]: read
        for read in pool.reads
        if read.state == "hold"
        and (place := bisect_right(shared, read.step))
        and shared[place - 1] >= read.verdict.since_step
    }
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


def scores_without_leaks(
    state: State, rows: Rows, run: RunState, track: Track, places: Iterable[int]
) -> dict[int, float]:
    """By read id, the score of each of these reads that has cases in it which have leaked since."""
    leaked, scores = state.leaked_cases(run, track), {}
    for read in (track.reads[place] for place in places):
        if read.leaked_cases != len(leaked):
            sampled = CaseScores("", rows.samples(read.sample_seqs, ["case_id", "sample", "score"]))
            means = state.weighted(state.reads[read.read_id], sampled).without(leaked).means.values()
            scored = [mean for mean in means if not isnan(mean)]
            scores[read.read_id] = fmean(scored) if scored else nan
    return scores


@dataclass
class _Findings:
    """What a monitor has said of a track's reads, which holds until they or their terms change."""

    reads: tuple[JudgedRead, ...]
    terms: tuple[object, ...]
    good: Ranks | None = None
    worth_keeping: tuple[tuple[int, ...], tuple[int, ...]] = field(default=((), ()))
    """The positions that were on disk, and those of them that it chose."""


class EvidenceCache:
    """The latest evidence of each track. Any thread may use it, and no run waits for another."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self._kept: dict[str, dict[str, Evidence]] = {}
        self._findings: dict[str, dict[str, _Findings]] = defaultdict(dict)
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

    def good_reads(self, state: State, run: RunState, track: Track, sets: Sequence[Track]) -> Ranks:
        """A track's reads from before any fall. Only the thread that folds may ask, here and below."""
        found = self._findings_on(state, run, track)
        if found.good is None:
            places: Sequence[int] = (0,)
            if not _has_only_a_baseline(track):
                with self.of(run.id, basis_of(state, run, track, sets)) as evidence:
                    places = evidence.monitor.good_steps()
            found.good = {place: rank for rank, place in enumerate(places)}
        return found.good

    def worth_keeping(
        self, state: State, run: RunState, track: Track, sets: Sequence[Track], on_disk: tuple[int, ...]
    ) -> tuple[int, ...]:
        """Of these positions, those that a later hold may name as good, the most needed first."""
        if len(on_disk) < 2:
            return on_disk
        found = self._findings_on(state, run, track)
        if found.worth_keeping[0] != on_disk:
            with self.of(run.id, basis_of(state, run, track, sets)) as evidence:
                found.worth_keeping = on_disk, evidence.monitor.worth_keeping(on_disk)
        return found.worth_keeping[1]

    def _findings_on(self, state: State, run: RunState, track: Track) -> _Findings:
        """Every verdict asks about all of a run's sets, and all but one of them are as they were."""
        terms = state.sidecar_seq, len(run.tracks), track.spent_looks, len(state.leaked_cases(run, track))
        found = self._findings[run.id].get(track.name)
        if found is None or found.terms != terms or not _are_alike(found.reads, track.reads):
            found = self._findings[run.id][track.name] = _Findings(track.reads, terms)
        found.reads = track.reads
        return found

    def to_prepare(self, state: State, run: RunState) -> list[Basis]:
        """The bases whose whole history the run's next verdict would have to replay."""
        sets, kept = run.sets, dict(self._kept.get(run.id, {}))
        guards = [track for track in sets if track.guards and not track.awaits_first_scores]
        allowance = allowances(sum(track.guards for track in sets))[0]

        def is_ready(track: Track) -> bool:
            basis = kept[track.name].basis if track.name in kept else None
            terms = (_terms(state, run, track),), track.spent_looks
            is_same = basis is not None and (basis.sets, basis.spent_looks) == terms
            return is_same and (not track.guards or kept[track.name].basis.allowance == allowance)

        bases = [basis_of(state, run, t, sets) for t in sets if len(t.reads) > 1 and not is_ready(t)]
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
        self._findings.pop(run_id, None)


def _has_only_a_baseline(track: Track) -> bool:
    return len(track.reads) == 1 and track.reads[0].is_sound and track.reads[0].state != "hold"


def _are_alike(one: Sequence[JudgedRead], other: Sequence[JudgedRead]) -> bool:
    """Whether a monitor would record the same. The judge's copy of a read is not the fold's very object."""

    def recorded(read: JudgedRead) -> tuple[object, ...]:
        return read.read_id, read.state, read.since_read_id, read.acknowledged

    return one is other or list(map(recorded, one)) == list(map(recorded, other))
