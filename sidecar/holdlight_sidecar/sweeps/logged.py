"""A sweep from the log, as the analysis takes it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from holdlight.v1 import trainer_pb2 as wire
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.log.queries import sweep_names
from holdlight_sidecar.runs.members import BASELINE, members
from holdlight_sidecar.runs.state import Checkpoint, ReadLog, RunState, State, SweepState
from holdlight_sidecar.runs.status import sweep_status
from holdlight_sidecar.runs.winners import is_held, standing, winning_checkpoint
from holdlight_sidecar.scores.case_scores import CaseScores, pooled
from holdlight_sidecar.source import Source
from holdlight_sidecar.sweeps.ledger import Ledger, SetKey
from holdlight_sidecar.sweeps.lineage import lineage
from holdlight_sidecar.sweeps.model import Candidate, Missing, Shipment, Sweep
from holdlight_sidecar.sweeps.samples import as_candidate, load_samples, problem_with
from holdlight_sidecar.views.folded import fold_runs


def load_sweep(source: Source, name: str) -> Sweep:
    return open_sweep(source, name).sweep


def open_sweep(source: Source, name: str | None) -> "LoggedSweep":
    """With no name, the latest."""
    names = sweep_names(source)
    if name is None and not names:
        raise InputError("the log has no sweep; run `holdlight sweep`, or choose another --data folder")
    if (name := names[-1] if name is None else name) not in names:
        known = ", ".join(names[-10:]) or "none"
        raise InputError(f"no sweep is called {name!r}; the latest sweeps are: {known}")
    run_ids = source.query("SELECT run_id FROM runs WHERE sweep = ?", [name])["run_id"].to_pylist()
    state = fold_runs(source, run_ids)
    return LoggedSweep(source, state, state.sweeps[name])


@dataclass
class LoggedSweep:
    source: Source
    state: State
    logged: SweepState

    def __post_init__(self) -> None:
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
        """From its name as a candidate, its run's label or id, or its seed."""
        if wanted in (BASELINE, *self.members):
            return wanted
        found = [
            name
            for name, each in self.members.items()
            if (each.run and wanted in (each.run.label, each.run.id))
            or (each.seed is not None and wanted in (f"seed-{each.seed}", str(each.seed)))
        ]
        if len(found) != 1:
            names = ", ".join([BASELINE, *self.members])
            raise InputError(f"{self.logged.name} has no candidate called {wanted!r}; it has: {names}")
        return found[0]

    def candidate(self, wanted: str) -> Candidate:
        name, sweep = self.name_for(wanted), self.sweep
        for each in filter(None, [sweep.baseline, *sweep.candidates]):
            if each.name == name:
                return each
        why = next((each.reason for each in sweep.missing if each.name == name), "it has not been read")
        raise InputError(f"{name} is not a candidate of {sweep.name}: {why}")

    def checkpoint_of(self, name: str) -> Checkpoint | None:
        return winning_checkpoint(*self._read[name]) if name in self._read else None

    @property
    def set_key(self) -> SetKey:
        return self.protocol.frozen_set if self.protocol else next((r.id for _, r in self._read.values()), 0)

    @cached_property
    def sweep(self) -> Sweep:
        starts = self._starts()
        # A case that one run trained on is left out for all, so that they are compared on the same cases.
        frozen_set = self.protocol.frozen_set if self.protocol else ""
        leaked = {case for run, _ in self._read.values() for case in run.leaked.get(frozen_set, ())}
        samples = load_samples(self.source, [*starts, *(read for _, read in self._read.values())], leaked)
        candidates, missing = [], []
        for name, member in self.members.items():
            stands = self._standings[name]
            if stands.read is None:
                failed = stands.state == "failed"
                missing.append(Missing(name, member.seed, "failed" if failed else "running", stands.reason))
            elif problem := problem_with(samples[stands.read.id], self.scale):
                missing.append(Missing(name, member.seed, "failed", f"its winner's read {problem}"))
            else:
                candidates.append(self._winner(name, samples[stands.read.id]))
        usable = [samples[read.id] for read in starts if not problem_with(samples[read.id], self.scale)]
        baselines = [self._baseline(pooled(usable))] if usable else []
        everyone = _on_the_same_requests([*baselines, *candidates])
        seeds = [each for each in self.members.values() if not each.entered]
        status, key = sweep_status(self.state, self.logged), self.set_key
        cases = self.state.frozen_sizes[key] if isinstance(key, str) else key and len(samples[key].by_case)
        return Sweep(
            name=self.logged.name,
            candidates=everyone[len(baselines) :],
            baseline=everyone[0] if baselines else None,
            missing=missing,
            clusters={case: group for each in samples.values() for case, group in each.clusters.items()},
            low=self.scale.low,
            high=self.scale.high,
            lower_is_better=self.scale.lower_is_better,
            lineage=lineage(seeds, {each.name for each in missing if each.state == "failed"}),
            wear=Ledger(self.source).of(key, cases) if cases else None,
            shipped=self._shipped(),
            seconds=max(self.logged.latest_us - self.logged.started_us, 0) / 1e6 or None,
            run_seconds=status.run_seconds or None,
            cost=status.cost if status.HasField("cost") else None,
            notes=self._notes(leaked),
        )

    def _starts(self) -> Sequence[ReadLog]:
        """The engine's one read of the starting policy, or each run's first submitted read."""
        if self.protocol and self.first_run:
            read = self.state.baselines.get((self.protocol.id, self.first_run.info.prompt))
            return [read] if read and read.succeeded else []
        firsts = (
            (self.state.reads[run.target.reads[0].read_id] if run.target.reads else won, won)
            for run, won in self._read.values()
        )
        return [first for first, won in firsts if first is not won or not first.step]

    def _baseline(self, samples: CaseScores) -> Candidate:
        prompt = self.first_run.info.prompt if self.first_run else ""
        searched = any(each.winner and each.winner.is_prompt for each in self.logged.runs)
        weights = any(each.winner and not each.winner.is_prompt for each in self.logged.runs)
        return self._rated(
            replace(
                as_candidate(samples, BASELINE, "baseline"),
                step=0,
                prompt=prompt if prompt or (searched and not weights and self.protocol) else None,
                weights_digest=self.protocol.model_digest if self.protocol and weights else "",
                latencies=self.logged.timings.get((self.logged.protocol, 0), ()),
            )
        )

    def _winner(self, name: str, samples: CaseScores) -> Candidate:
        (run, read), checkpoint = self._read[name], self.checkpoint_of(name)
        original = run.info.entry.ablation_of
        return self._rated(
            replace(
                as_candidate(samples, name, "entered" if run.entered else "seed"),
                seed=run.seed,
                run_id=run.id,
                step=None if run.entered else checkpoint.step if checkpoint else read.step,
                prompt=checkpoint.announced.prompt if checkpoint and checkpoint.is_prompt else None,
                weights_digest=read.weights_digest,
                path=self.path_of(run, checkpoint),
                latencies=self.logged.timings.get((self.logged.protocol, checkpoint.id), ())
                if checkpoint
                else (),
                author=run.info.entry.author,
                held=is_held(run),
                ablation_of=self._name_of(original),
                removed=tuple(run.info.entry.removed),
            )
        )

    def path_of(self, run: RunState, checkpoint: Checkpoint | None) -> str:
        kept = checkpoint is not None and checkpoint.announced.folder and run.keeps(checkpoint)
        return f"{self._checkpoints}/{checkpoint.announced.folder}" if checkpoint and kept else ""

    @cached_property
    def _checkpoints(self) -> str:
        return self.source.checkpoints()

    def _name_of(self, run_id: str) -> str:
        if (run := self.state.runs.get(run_id)) is None:
            return run_id
        return next((name for name, each in self.members.items() if each.run is run), run.label)

    def _rated(self, candidate: Candidate) -> Candidate:
        for each in self.logged.ratings:
            if each.run_id == candidate.run_id:
                rating = each.editability if each.HasField("editability") else candidate.rating
                author = each.author if each.HasField("author") else candidate.author
                candidate = replace(candidate, rating=rating, author=author)
        return candidate

    def _shipped(self) -> Shipment | None:
        last = next((each for each in reversed(self.state.shipments) if each.sweep == self.logged.name), None)
        return Shipment(last.candidate, last.axis, last.owner, last.note, last.override) if last else None

    def _notes(self, leaked: set[str]) -> list[str]:
        notes = []
        if leaked:
            notes.append(f"Frozen cases seen in training are left out of every read: {len(leaked):,}.")
        if self.protocol and len({run.info.prompt for run, _ in self._read.values()}) > 1:
            notes.append(
                f"The runs started from different prompts. The baseline is {next(iter(self._read))}'s."
            )
        return notes


def _on_the_same_requests(candidates: Sequence[Candidate]) -> list[Candidate]:
    """A slow candidate gets through fewer of the timed cases."""
    shared = min((len(each.latencies) for each in candidates if each.latencies), default=0)
    return [replace(each, latencies=tuple(each.latencies[:shared])) for each in candidates]
