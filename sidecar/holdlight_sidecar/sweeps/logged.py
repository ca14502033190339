"""A sweep is loaded from the log here, with its winners' scores on each set and its lineage."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import combinations

import pyarrow.compute as pc

from holdlight.v1 import trainer_pb2 as wire
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.log.queries import sweep_names
from holdlight_sidecar.runs.groups import group_names, settings_of
from holdlight_sidecar.runs.guarding import check_winner
from holdlight_sidecar.runs.lineage import MAX_ROUNDS, Fingerprint, differ_in, duplicates_sentence, parted_at
from holdlight_sidecar.runs.members import (
    BASELINE,
    Member,
    by_group,
    duplicates_among,
    fingerprints_of,
    members,
)
from holdlight_sidecar.runs.state import Checkpoint, Life, ReadLog, RunState, SweepState
from holdlight_sidecar.runs.status import sweep_status
from holdlight_sidecar.runs.track import Track
from holdlight_sidecar.runs.winners import result_read, standing, winning_checkpoint
from holdlight_sidecar.scores.case_scores import CaseScores, SeedScores, pooled
from holdlight_sidecar.scores.run_names import picked_runs
from holdlight_sidecar.source import Source
from holdlight_sidecar.sweeps.model import Candidate, Kind, Lineage, Missing, Sweep
from holdlight_sidecar.text import listed
from holdlight_sidecar.views.read_model import ReadModel
from holdlight_sidecar.views.wear import Ledger, SetKey


def open_sweep(source: Source, name: str | None, *, timelines: bool = False) -> "LoggedSweep":
    """Opens the sweep of this name, or the latest."""
    names = sweep_names(source)
    if name is None and not names:
        raise InputError("the log has no sweep; run `holdlight sweep`, or choose another --data folder")
    if (name := names[-1] if name is None else name) not in names:
        known = ", ".join(names[-10:]) or "none"
        raise InputError(f"no sweep is called {name!r}; the latest sweeps are: {known}")
    run_ids = source.query("SELECT run_id FROM runs WHERE sweep = ?", [name])["run_id"].to_pylist()
    model = ReadModel(source, run_ids, timelines=timelines)
    return LoggedSweep(source, model, model.state.sweeps[name])


@dataclass
class LoggedSweep:
    """A logged sweep is the folded state of a sweep's runs. `sweep` loads their scores on first use."""

    source: Source
    model: ReadModel
    logged: SweepState

    def __post_init__(self) -> None:
        self.state = self.model.state
        self._guarded = cache(lambda name: check_winner(self.state, self.model, self._read[name][0]))
        self._ledger, self._checkpoints = cache(lambda: Ledger(self.source)), cache(self.source.checkpoints)
        self.members = {each.name: each for each in members(self.logged)}
        self._standings = {name: standing(self.state, self.logged, m) for name, m in self.members.items()}
        self._read = {
            name: (run, stands.read)
            for name, stands in self._standings.items()
            if stands.read and (run := self.members[name].run)
        }
        self.protocol = self.state.protocols.get(self.logged.protocol)
        runs = [run for run, _ in self._read.values()] or self.logged.runs
        self.first_run = runs[0] if runs else None
        first_scale = self.first_run.target.scale if self.first_run and self._read else wire.Scale(high=1)
        self.scale = self.protocol.scale if self.protocol else first_scale

    def name_for(self, wanted: str) -> str:
        """A candidate's name, from that name, its run's label or id, or its seed."""
        if len(found := self.names_for(wanted)) != 1:
            names = ", ".join([BASELINE, *self.members])
            raise InputError(f"{self.logged.name} has no candidate called {wanted!r}; it has: {names}")
        return found[0]

    def names_for(self, wanted: str) -> list[str]:
        if wanted in (BASELINE, *self.members):
            return [wanted]
        return [
            name
            for name, each in self.members.items()
            if (each.run and wanted in (each.run.label, each.run.id))
            or (each.seed is not None and wanted in (f"seed-{each.seed}", str(each.seed)))
        ]

    def candidate(self, wanted: str) -> Candidate:
        name, sweep = self.name_for(wanted), self.sweep
        for each in sweep.everyone:
            if each.name == name:
                return each
        why = next((each.reason for each in sweep.missing if each.name == name), "it has not been read")
        raise InputError(f"{name} is not a candidate of {sweep.name}: {why}")

    def checkpoint_of(self, name: str) -> Checkpoint | None:
        return winning_checkpoint(*self._read[name]) if name in self._read else None

    @property
    def set_key(self) -> SetKey:
        fingerprint = self.protocol and (self.protocol.frozen_set or self.protocol.harness)
        return fingerprint or next((read.id for _, read in self._read.values()), 0)

    @cached_property
    def sweep(self) -> Sweep:
        """The candidates on the first set, which ranks them, and on each of the others."""
        target = self.first_run.target if self.first_run else Track("")
        target = replace(target, protocol=self.logged.protocol, scale=self.scale)
        reads = {name: read for name, (_, read) in self._read.items()}
        sweep = self._on_set(target, reads, self._starts(), self.set_key)
        everyone = _on_the_same_requests(sweep.everyone)
        problems = {missing.name: missing for missing in sweep.missing}
        for name, (state, reason, read) in self._standings.items():
            if read is None:
                seed, run = self.members[name].seed, self.members[name].run
                problems[name] = Missing(
                    name, seed, "failed" if state == "failed" else "running", reason, run.id if run else ""
                )
        missing = [problems[name] for name in self.members if name in problems]
        seeds = [member for member in self.members.values() if not member.entered]
        status = sweep_status(self.state, self.logged)
        sweep = replace(
            sweep,
            candidates=everyone[1:] if sweep.baseline else everyone,
            baseline=everyone[0] if sweep.baseline else None,
            missing=missing,
            lineage=lineage(seeds, {absent.name for absent in missing if absent.state == "failed"}),
            shipped=next(
                (last for last in self.state.shipments[::-1] if last.sweep == self.logged.name), None
            ),
            seconds=max(self.logged.latest_us - self.logged.started_us, 0) / 1e6 or None,
            run_seconds=status.run_seconds or None,
            cost=status.cost if status.HasField("cost") else None,
        )
        names = dict.fromkeys(track.name for run, _ in self._read.values() for track in run.sets)
        others = (self._on_other_set(sweep, name) for name in names if name != target.name)
        return replace(sweep, other_sets=list(filter(None, others)))

    def _on_set(
        self, track: Track, reads: Mapping[str, ReadLog], starts: Sequence[ReadLog], key: SetKey
    ) -> Sweep:
        """The sweep of these members' reads on one set. `starts` are the reads of the starting policy."""
        # A case that one run trained on is left out for all, so that they are compared on the same cases.
        leaked = {case for name in reads for case in self.state.leaked_cases(self._read[name][0], track)}
        samples = self.model.scores([*starts, *reads.values()], leaked)
        candidates, missing = [], []
        for name, read in reads.items():
            run = self._read[name][0]
            if problem := problem_with(samples[read.id], track.scale):
                missing.append(Missing(name, run.seed, "failed", f"its winner's read {problem}", run.id))
            else:
                candidates.append(self._winner(name, read, samples[read.id]))
        usable = [samples[read.id] for read in starts if not problem_with(samples[read.id], track.scale)]
        return Sweep(
            self.logged.name,
            candidates,
            self._baseline(pooled(usable)) if usable else None,
            missing,
            {case: group for scores in samples.values() for case, group in scores.clusters.items()},
            track.scale.low,
            track.scale.high,
            track.scale.lower_is_better,
            wear=self._ledger().of(key) if key else None,
            notes=self._notes(leaked),
            set_name=track.name,
        )

    def _on_other_set(self, sweep: Sweep, name: str) -> Sweep | None:
        """The same candidates on another set, under the protocol of its latest read."""
        runs = {candidate.name: self.state.runs[candidate.run_id] for candidate in sweep.candidates}
        tracks = {who: run.tracks[name] for who, run in runs.items() if name in run.tracks}
        found = {
            who: read for who, track in tracks.items() if (read := result_read(self.state, runs[who], track))
        }
        if not found:
            return None
        latest = tracks[max(found, key=lambda who: found[who].id)]
        reads = {who: read for who, read in found.items() if read.protocol == latest.protocol}
        starts = (
            self._first_reads((tracks[who], read) for who, read in reads.items()) if sweep.baseline else []
        )
        other = self._on_set(latest, reads, starts, self.state.set_key(latest))
        unread = [
            Missing(who, run.seed, "failed", "it was not read")
            for who, run in runs.items()
            if who not in reads
        ]
        return replace(other, missing=[*other.missing, *unread], lineage=sweep.lineage, notes=())

    @property
    def _share_a_start(self) -> bool:
        """Whether one baseline can stand for all the runs."""
        runs = [run for run, _ in self._read.values() if not run.entered]
        models = {
            settings_of(run.info).get("model") for run in runs if run.info.model and run.target.submitted
        }
        own = {read.weights_digest for run in runs if run.start for read in run.start.reads.values()}
        return len(models) <= 1 and len(own - {""}) <= 1 and len({run.start is None for run in runs}) <= 1

    def _starts(self) -> Sequence[ReadLog]:
        """The engine's one read of the starting policy, or each run's first submitted read."""
        if not self._share_a_start:
            return []
        if self.protocol and (run := self.first_run):
            shared = self.state.baselines.get((self.protocol.id, run.info.prompt))
            read = run.start.reads.get(self.protocol.id) if run.start else shared
            return [read] if read and read.succeeded else []
        return self._first_reads((run.target, read) for run, read in self._read.values())

    def _first_reads(self, results: Iterable[tuple[Track, ReadLog]]) -> list[ReadLog]:
        """Each track's first read, unless that is the result itself and no baseline."""
        firsts = (
            (self.state.reads[first.read_id], read) for track, read in results for first in track.reads[:1]
        )
        return [first for first, result in firsts if first is not result or not first.step]

    def _baseline(self, samples: CaseScores) -> Candidate:
        prompt = self.first_run.info.prompt if self.first_run else ""
        own_start = bool(self.first_run and self.first_run.start)
        searched = any(run.winner and run.winner.is_prompt for run in self.logged.runs)
        weights = any(run.winner and not run.winner.is_prompt for run in self.logged.runs)
        return replace(
            self._candidate(BASELINE, "baseline", samples),
            step=0,
            prompt=prompt if prompt or (searched and not weights and self.protocol) else None,
            weights_digest=self.protocol.model_digest if self.protocol and weights and not own_start else "",
            latencies=self.logged.timings.get((self.logged.protocol, 0), ()),
        )

    def _winner(self, name: str, read: ReadLog, samples: CaseScores) -> Candidate:
        (run, result), checkpoint = self._read[name], self.checkpoint_of(name)
        entry, timings = run.info.entry, self.logged.timings
        return replace(
            self._candidate(name, "entered" if run.entered else "seed", samples, run.id, entry.author),
            seed=run.seed,
            step=None if run.entered else checkpoint.step if checkpoint and read is result else read.step,
            prompt=checkpoint.announced.prompt if checkpoint and checkpoint.is_prompt else None,
            weights_digest=read.weights_digest,
            path=self._path_of(checkpoint),
            latencies=timings.get((self.logged.protocol, checkpoint.id), ()) if checkpoint else (),
            held_on=self._guarded(name).held_on,
            unread_on=self._guarded(name).unread_on,
            group=self.members[name].group,
            ablation_of=self._name_of(entry.ablation_of),
            removed=tuple(entry.removed),
        )

    def _candidate(
        self, name: str, kind: Kind, read: CaseScores, run_id: str = "", author: str = ""
    ) -> Candidate:
        """Returns a candidate with what its read measured, and what `holdlight rate` last said of it."""
        ratings = [rating for rating in reversed(self.logged.ratings) if rating.run_id == run_id]
        return Candidate(
            name,
            kind,
            read.by_case,
            run_id=run_id,
            prompt_tokens=read.mean_of("prompt_tokens"),
            completion_tokens=read.mean_of("tokens"),
            read_seconds=read.seconds,
            author=next((rating.author for rating in ratings if rating.HasField("author")), author),
            rating=next((rating.editability for rating in ratings if rating.HasField("editability")), None),
        )

    def _path_of(self, checkpoint: Checkpoint | None) -> str:
        kept = checkpoint is not None and checkpoint.announced.folder and checkpoint.is_available
        return f"{self._checkpoints()}/{checkpoint.announced.folder}" if checkpoint and kept else ""

    def _name_of(self, run_id: str) -> str:
        if (run := self.state.runs.get(run_id)) is None:
            return run_id
        return next((name for name, each in self.members.items() if each.run is run), run.label)

    def _notes(self, leaked: set[str]) -> list[str]:
        notes = []
        if leaked:
            notes.append(f"Frozen cases seen in training are left out of every read: {len(leaked):,}.")
        if not self._share_a_start:
            notes.append("The runs started from different weights, so no one baseline stands for them.")
        elif self.protocol and len({run.info.prompt for run, _ in self._read.values()}) > 1:
            notes.append(
                f"The runs started from different prompts. The baseline is {next(iter(self._read))}'s."
            )
        return notes


def group_scores(source: Source, wanted: str, step: int | None, sweep: str | None) -> list[SeedScores]:
    """Each seed of a group, with its winner's read of each set, or its read at `step`.

    `wanted` is a group's name, a name that several seeds share, or a glob. The list is empty if it is none.
    """
    named = [run for run in ReadModel(source).state.runs.values() if sweep in (None, run.info.sweep)]
    model = ReadModel(source, [run.id for run in named])
    state = model.state
    shown = [run for run in (state.runs[run.id] for run in named) if not (run.hidden or run.entered)]
    everyone = members(SweepState("", 0, runs=shown))
    runs = [(each.group, each.run) for each in everyone if each.run]
    chosen = [each for each in runs if each[0] == wanted] or [e for e in runs if e[1].info.group == wanted]
    if not chosen:
        names = picked_runs(sorted({run.info.name for _, run in runs}), wanted)
        chosen = [each for each in runs if each[1].info.name in names]
        if len({(run.info.name, run.seed) for _, run in chosen}) < 2:
            return []
    if len(set(group_names([run.info for _, run in chosen]))) > 1:
        groups = listed(dict.fromkeys(shlex.quote(group) for group, _ in chosen), 10, "or")
        raise InputError(
            f"the runs of {wanted!r} differ in more than their seed, and are never pooled; choose {groups}"
        )

    def scores(run: RunState) -> SeedScores:
        found = {}
        for track in run.sets if step is not None or run.life is Life.FINISHED else ():
            at_step = (state.reads[each.read_id] for each in reversed(track.reads) if each.step == step)
            if read := result_read(state, run, track) if step is None else next(at_step, None):
                found[track.name] = model.run_scores(run, read)
        return SeedScores(run.label, run.seed, found)

    return [scores(run) for _, run in chosen]


def _on_the_same_requests(candidates: Sequence[Candidate]) -> list[Candidate]:
    """A slow candidate gets through fewer of the timed cases."""
    shared = min((len(each.latencies) for each in candidates if each.latencies), default=0)
    return [replace(each, latencies=tuple(each.latencies[:shared])) for each in candidates]


def problem_with(read: CaseScores, scale: wire.Scale) -> str:
    """Why a read cannot stand for a candidate, or the empty string."""
    lowest, highest = pc.min_max(read.samples["score"]).as_py().values()
    if lowest is None:
        return "has no scorable case"
    inside = scale.low <= lowest <= highest <= scale.high
    return "" if inside else f"has scores outside the range {scale.low:g} to {scale.high:g}"


def lineage(seeds: Sequence[Member], failed: set[str]) -> Lineage:
    """Whether the seeds of each group searched apart."""
    connected = by_group([each for each in seeds if each.run])
    groups = {name: _lineage(group, failed) for name, group in connected.items() if len(group) > 1}
    if len(connected) < 2:
        return _lineage(seeds, failed)
    partings = [each.parted_at or 0 for each in groups.values()]
    independent = {each.independent for each in groups.values()}
    return Lineage(
        [names for each in groups.values() for names in each.duplicates],
        max(partings) if partings and all(partings) else None,
        False if False in independent else True if independent == {True} else None,
        [f"{name}: {' '.join(each.sentences)}" for name, each in groups.items()],
    )


def _lineage(seeds: Sequence[Member], failed: set[str]) -> Lineage:
    """A failed seed has no winner, so it can be a duplicate but cannot spoil the others' independence."""
    groups = duplicates_among(seeds)
    prints = {each.name: fingerprints_of(each) for each in seeds if each.name not in failed}
    said = list(map(duplicates_sentence, groups))
    runs = list(prints.values())
    if len(runs) < 2:
        return Lineage(groups, None, None, said or ["Lineage needs two seeds."])
    if silent := [name for name, rounds in prints.items() if not rounds]:
        twins = any(len(prints.keys() & set(group)) > 1 for group in groups)
        said.append(
            f"No whole round is recorded for {', '.join(silent)}, so the seeds are not known to have searched"
            " apart. A trainer records rounds with run.round or run.rollouts."
        )
        return Lineage(groups, None, False if twins else None, said)
    parted, first, third = parted_at(runs), differ_in(runs, 1), differ_in(runs, 3)
    independent = False if False in (first, third) else third
    if parted:
        said.append(f"The runs part at round {parted}.{_in_common(runs) if parted == 1 else ''}")
    else:
        longest = max(map(len, runs))
        span = f"the first {MAX_ROUNDS} rounds" if longest >= MAX_ROUNDS else "any round that both recorded"
        said.append(f"Some of the runs do not differ in {span}.")
    if independent:
        said.append("Rounds 1 and 3 differ in every pair, so agreement between winners counts as evidence.")
    elif independent is None:
        said.append("Not every run has three rounds, so agreement between winners is not yet evidence.")
    else:
        shared = 1 if first is False else 3
        said.append(f"Some runs share round {shared}, so agreement between winners is not evidence.")
    return Lineage(groups, parted, independent, said)


def _in_common(runs: Sequence[Sequence[Fingerprint]]) -> str:
    pairs = list(combinations((rounds[0] for rounds in runs), 2))
    if any(one.proposed and one.proposed == other.proposed for one, other in pairs):
        return " Some proposed the same text from different cases: check the proposer's seed and its cache."
    if any(one.sampled and one.sampled == other.sampled for one, other in pairs):
        return " Some sampled the same cases in it, and proposed differently."
    return ""
