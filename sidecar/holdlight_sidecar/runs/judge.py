"""The judge makes the events that the state itself calls for: verdicts, skips and releases."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from holdlight.v1 import events_pb2 as events
from holdlight.v1 import trainer_pb2 as wire
from holdlight_sidecar.runs import retention, sentences, verdicts
from holdlight_sidecar.runs.cases import Cases, output_stats
from holdlight_sidecar.runs.evidence import (
    SCORE_COLUMNS,
    Basis,
    Evidence,
    EvidenceCache,
    Look,
    basis_of,
    pooled_basis,
)
from holdlight_sidecar.runs.read_fold import ABANDONED, NOMINATED, is_current
from holdlight_sidecar.runs.schedule import due_sets
from holdlight_sidecar.runs.state import Checkpoint, ReadLog, RunState, State
from holdlight_sidecar.runs.track import CARRIED, UNNAMED_FROZEN, UNNAMED_SCORES, Track
from holdlight_sidecar.scores.case_scores import Groups
from holdlight_sidecar.stats import POOLED
from holdlight_sidecar.stats.hold import difference, level

MAX_CASES = 500_000
# Scores that share less than this with the cases of earlier reads are taken to have other ids.
LEAST_SHARED_IDS = 0.05
_SAMPLE_COLUMNS = [*SCORE_COLUMNS, "finish_reason", "found_answer"]


class Cause(NamedTuple):
    """What lies behind a hold. The sentence reaches the trainer, so it has nothing of frozen text."""

    sentence: str
    since_step: int | None


Explain = Callable[[RunState, Track, int], Cause | None]
"""Is asked once, when a hold begins, with its step and a track whose last read is the one that raised it."""


class Judge:
    """It reads the state and never changes it, so only the thread that folds may use it."""

    def __init__(
        self, state: State, evidence: EvidenceCache, keep_bytes: float = 0, explain: Explain | None = None
    ) -> None:
        self._state, self._evidence, self._keep_bytes, self._explain = state, evidence, keep_bytes, explain

    def answer(self, due: events.Record) -> list[events.Event]:
        """The verdicts on an event, to be logged together."""
        answer = _Answer(self._state, self._evidence, self._explain, due)
        match due.event.WhichOneof("kind"):
            case "attempt_started" | "run_continued":
                answer.resume()
            case "hold_acknowledged":
                answer.acknowledge()
            case "scores_submitted":
                answer.scores()
            case _:
                answer.read()
        return answer.events()

    def answer_with_fault(self, due: events.Record, reason: str, problem: str) -> list[events.Event]:
        """The verdict on an event that the rule could not judge, which must not stop every later one."""
        answer = _Answer(self._state, self._evidence, None, due)
        answer.fail(reason, problem)
        return answer.events()

    def warnings(self, run: RunState) -> list[events.Event]:
        """The warnings that have ended or begun since they were last logged."""
        due = run.detector.warnings
        changes = [
            *(events.WarningChanged(warning=each) for kind, each in run.warnings.items() if kind not in due),
            *(
                events.WarningChanged(warning=each, active=True)
                for kind, each in due.items()
                if run.warnings.get(kind) != each
            ),
        ]
        return [events.Event(run_id=run.id, step=run.step, warning_changed=each) for each in changes]

    def tidy(self, run: RunState) -> list[events.Event]:
        """The skips and releases that are due for a run."""
        worth_keeping: dict[str, list[Checkpoint]] | None
        if run.ended and not run.pending:
            self._evidence.forget(run.id)
            # One that was cut short may be launched again, and go on from any of them.
            worth_keeping = None if run.failure else {}
        elif run.has_just_resumed:
            # To choose among them would replay the run's history while every other run waits.
            worth_keeping = None
        else:
            worth_keeping = {}
            for track in run.sets:
                if track.guards and (on_disk := retention.stand_ins(run, track)):
                    with self._evidence.of(run.id, basis_of(self._state, run, track, run.sets)) as evidence:
                        places = evidence.monitor.worth_keeping(on_disk)
                    worth_keeping[track.name] = [on_disk[place] for place in places]
        return retention.tidy(self._state, run, worth_keeping, self._keep_bytes)


class _Answer:
    """The verdicts on one event. It advances its own copy of the run's tracks as the fold later will."""

    def __init__(
        self, state: State, evidence: EvidenceCache, explain: Explain | None, due: events.Record
    ) -> None:
        self._state, self._evidence, self._explain, self._due = state, evidence, explain, due
        self._run = state.runs[due.event.run_id]
        self._tracks = dict(self._run.tracks)
        self._issued: list[events.VerdictIssued] = []
        self._finished = due.event.read_finished
        self._step = due.event.step
        self._name = {
            "read_finished": self._finished.set or UNNAMED_FROZEN,
            "scores_submitted": due.event.scores_submitted.set or UNNAMED_SCORES,
        }.get(due.event.WhichOneof("kind") or "", self._run.target.name)
        self._opening = ""
        """What the run's summary must say first, whichever set decides its state."""
        self._changes_state = False
        self._has_new_evidence = False

    @property
    def _sets(self) -> list[Track]:
        return self._run.counted(self._tracks.values())

    @property
    def _track(self) -> Track:
        """The track of the set that the event is about."""
        return self._tracks.get(self._name, Track(self._name))

    def read(self) -> None:
        finished, run = self._finished, self._run
        checkpoint = run.announced.get(finished.checkpoint_id)
        if finished.failure:
            self.fail(finished.failure_reason, finished.failure)
        elif checkpoint and checkpoint.is_earlier_policy and not self._track.regrades:
            self._unjudged(self._track, NOMINATED, sentences.nominated(entered=run.entered))
        else:
            self._judge(self._state.reads[finished.read_id])

    def scores(self) -> None:
        read = self._state.reads[self._due.seq]
        if read.abandoned:
            self._unjudged(self._track, ABANDONED, sentences.ABANDONED)
        elif read.for_sweep_only:
            self._unjudged(self._track, NOMINATED, sentences.nominated(entered=self._run.entered))
        else:
            self._judge(read)

    def fail(self, reason: str, problem: str) -> None:
        """A failure is never clear, and never lifts a hold."""
        self._unjudged(self._track, reason, f"The read failed: {problem}.")

    def resume(self) -> None:
        summary = f"Resumed from step {self._step}."
        if earlier := self._state.runs.get(self._due.event.run_continued.earlier_run_id):
            summary = f"This launch goes on from {earlier.label}, whose reads up to step {self._step} count."
        for track in self._tracks_to_answer():
            last = track.reads[-1] if track.reads else None
            hold = track.carried_hold
            if last and last.state == "hold" and not last.acknowledged:
                # Whether it had become a stop is as of that read, since the later ones are gone.
                hold = last.verdict if last.verdict.state == wire.STATE_HOLD else track.hold
            self._unjudged(replace(track, verdict=hold), "resumed", summary)
        if selection := self._state.selections.get(self._due.seq):
            self._issued[-1].selection.CopyFrom(selection)

    def acknowledge(self) -> None:
        for track in [each for each in self._tracks_to_answer() if each.hold] or [self._track]:
            summary = sentences.ACKNOWLEDGED if track.hold else sentences.LOSS_ACKNOWLEDGED
            self._unjudged(replace(track, verdict=None), "acknowledged", summary)

    def _tracks_to_answer(self) -> list[Track]:
        pool = self._tracks.get(POOLED)
        return [*(self._sets or [self._track]), *([pool] if pool and (pool.hold or pool.reads) else [])]

    def _unjudged(self, track: Track, reason: str, summary: str) -> None:
        """A verdict that has no read of its own in evidence. It leaves the track's hold standing."""
        verdict = wire.Verdict(step=self._step, reason=reason, summary=summary)
        verdict.starting_model = (
            self._due.event.HasField("read_finished") and not self._finished.checkpoint_id
        )
        if track.hold:
            verdicts.keep_holding(verdict, track.hold)
            verdict.summary += f" The hold from step {verdict.since_step} stands."
        issued = events.VerdictIssued(verdict=verdict, checkpoint_id=self._finished.checkpoint_id)
        issued.interim = self._due.event.HasField("scores_submitted") and track.is_late(self._step)
        self._issue(track.name, issued)

    def _judge(self, read: ReadLog) -> None:
        track, checkpoint_id = self._track, self._finished.checkpoint_id
        samples = self._evidence.rows.samples(read.sample_seqs, _SAMPLE_COLUMNS)
        if not self._state.frozen_set_of(track) and (problem := self._refusal(track, samples)):
            self.fail(*problem)
            return
        before = self._state.reads[track.reads[-1].read_id].weights_digest if track.reads else ""
        verdict = wire.Verdict(
            step=self._step,
            starting_model=not (checkpoint_id or track.submitted),
            identical_weights=bool(before) and read.weights_digest == before,
        )
        issued = events.VerdictIssued(verdict=verdict, read_id=read.id, checkpoint_id=checkpoint_id)
        self._has_new_evidence = True
        if not track.is_late(self._step):
            self._apply_rule(track, issued, samples)
        else:
            self._add_late(track, issued, samples)
        self._pool()

    def _refusal(self, track: Track, samples: pa.Table) -> tuple[str, str] | None:
        """Why a read that brings its own cases cannot be judged, if it cannot."""
        scale = track.scale
        lowest, highest = pc.min_max(samples["score"]).as_py().values()
        if lowest is not None and not scale.low <= lowest <= highest <= scale.high:
            return "out_of_range", sentences.out_of_range(lowest, highest, scale)
        known = Cases.none()
        if track.reads:
            with self._evidence.of(self._run.id, self._basis(track)) as evidence:
                [known] = evidence.cases
        cases, together = len(Cases.none().including(samples)), len(known.including(samples))
        if together > MAX_CASES:
            problem = f"the run has named over {MAX_CASES:,} cases; give each case the same id in every read"
            return "too_many_cases", problem
        if (shared := len(known) + cases - together) < LEAST_SHARED_IDS * min(cases, len(known)):
            return "ids_differ", sentences.ids_differ(shared, cases)
        return None

    def _apply_rule(self, track: Track, issued: events.VerdictIssued, samples: pa.Table) -> None:
        run, verdict, declared = self._run, issued.verdict, self._state.declared(track.name)
        logged = self._state.reads[issued.read_id]
        look = Look.of(verdict.step, logged)
        with self._evidence.of(run.id, self._basis(track), look) as evidence:
            judgement = evidence.judge(look)
            self._add_pass_at(verdict, track, evidence, samples, logged.groups)
            issued.tolerance, issued.budget = declared.tolerance, evidence.monitor.design.budget
        verdict.texture.CopyFrom(output_stats(samples, logged.groups))
        verdict.texture.unscorable_share = max(verdict.texture.unscorable_share, judgement.unscorable)
        verdict.leaked_cases = len(self._state.leaked_cases(run, track))
        verdicts.describe(run, issued, judgement, [*(read.step for read in track.reads), verdict.step])
        verdicts.tie_to_reads(issued, judgement, track.reads)
        if (protocol := self._state.protocols.get(track.protocol)) and not protocol.sampling.temperature:
            verdict.ClearField("samples_needed")  # greedy samples are all alike
        is_old_policy = not track.reads or bool(track.regrades) or issued.checkpoint_id in track.rereads
        if track.carried_hold and (is_old_policy or judgement.state != "clear"):
            verdict.reason = verdict.reason if judgement.state == "hold" else CARRIED
            verdicts.keep_holding(verdict, track.carried_hold)
        if not track.guards:
            verdict.stop = False
            verdict.ClearField("reads_until_stop")
        elif verdict.state == wire.STATE_HOLD:
            self._add_cause(issued, track.hold, track.with_verdict(issued, look.reads[0], current=False))
        target = self._sets[0]
        target_gain = target.verdict.gain if target.verdict else ""
        verdict.summary = sentences.summarise(
            verdict,
            declared.tolerance * (track.scale.high - track.scale.low),
            lower_is_better=track.scale.lower_is_better,
            gain_pending=judgement.gain_pending,
            target_gained=track.name != target.name and not target.hold and target_gain == "shown",
        )
        if len(track.regrades) == 1 and track.hold and verdict.state != wire.STATE_HOLD:
            self._opening = sentences.lifted_by_regrading(track.hold)
        self._issue(track.name, issued)

    def _add_pass_at(
        self, verdict: wire.Verdict, track: Track, evidence: Evidence, samples: pa.Table, groups: Groups
    ) -> None:
        if not (ks := self._state.declared(track.name).pass_at):
            return
        [cases], design = evidence.cases, evidence.monitor.design
        best = design.high if design.higher_is_better else design.low
        shares = replace(design, low=0.0, high=1.0, higher_is_better=True)
        first = (
            self._evidence.rows.samples(track.reads[0].sample_seqs, SCORE_COLUMNS) if track.reads else None
        )
        for k in ks:
            now = cases.pass_at(samples, k, best, groups)
            if estimate := level(shares, now):
                change = None if first is None else difference(shares, now, cases.pass_at(first, k, best))
                score = wire.Estimate(value=estimate[0], low=estimate[1], high=estimate[2])
                verdict.pass_at.add(k=k, score=score, versus_baseline=verdicts.as_sent(change))

    def _add_cause(self, issued: events.VerdictIssued, standing: wire.Verdict | None, track: Track) -> None:
        """A hold that is already `standing` keeps its cause."""
        if standing:
            issued.verdict.cause = standing.cause
        elif self._explain and (cause := self._explain(self._run, track, issued.verdict.step)):
            issued.verdict.cause = cause.sentence
            if cause.since_step is not None:
                issued.cause_since_step = cause.since_step

    def _add_late(self, track: Track, issued: events.VerdictIssued, samples: pa.Table) -> None:
        """Late scores join the evidence at their step. They can raise a hold, but never lift one."""
        verdict, place = issued.verdict, track.place_for(self._step)
        verdict.reason, verdict.summary = "late", sentences.LATE
        verdict.texture.CopyFrom(output_stats(samples))
        look = Look.of(self._step, self._state.reads[issued.read_id])
        with self._evidence.of(self._run.id, self._basis(track), look) as evidence:
            if estimate := level(evidence.monitor.design, evidence.cases[0].read(samples).scores):
                verdict.score.CopyFrom(wire.Estimate(value=estimate[0], low=estimate[1], high=estimate[2]))
        if place and (before := track.reads[place - 1]).state == track.reads[place].state == "hold":
            verdict.state, issued.since_read_id = wire.STATE_HOLD, before.since_read_id
            verdict.since_step = before.verdict.since_step
        self._issue(track.name, issued)
        track, latest = self._track, self._track.reads[-1]
        if not (track.hold or latest.acknowledged) and track.verdict and track.verdict.step == latest.step:
            again = events.VerdictIssued(verdict=wire.Verdict(step=latest.step), read_id=latest.read_id)
            samples = self._evidence.rows.samples(latest.sample_seqs, _SAMPLE_COLUMNS)
            self._apply_rule(replace(track, reads=track.reads[:-1]), again, samples)

    def _pool(self) -> None:
        """Once every guarding set has been read at this step, look for a small fall that they share."""
        guards, pool = [each for each in self._sets if each.guards], self._tracks.get(POOLED, Track(POOLED))
        if len(guards) < 2 or not self._track.guards or any(each.regrades for each in guards):
            return
        basis = pooled_basis(self._state, self._run, pool, guards)
        if len(basis.looks) < 2 or (look := basis.looks[-1]).step != self._step:
            return
        with self._evidence.of(self._run.id, replace(basis, looks=basis.looks[:-1]), look) as evidence:
            judgement = evidence.judge(look)
        if judgement.state == "hold" or pool.hold:
            issued = events.VerdictIssued(verdict=wire.Verdict(step=self._step))
            verdicts.describe(self._run, issued, judgement, [each.step for each in basis.looks])
            if judgement.state == "hold":
                self._add_cause(issued, pool.hold, self._track)
            tolerance = float(np.mean([each.tolerance for each in basis.sets]))
            issued.verdict.summary = sentences.summarise(issued.verdict, tolerance, pooled=True)
            self._issue(POOLED, issued)

    def _basis(self, track: Track) -> Basis:
        return basis_of(self._state, self._run, track, self._sets)

    def _issue(self, name: str, issued: events.VerdictIssued) -> None:
        track = self._tracks.get(name, Track(name))
        issued.answers, issued.protocol = self._due.seq, track.protocol
        issued.verdict.set, issued.verdict.role, issued.verdict.attempt = name, track.role, self._run.attempt
        self._issued.append(issued)
        current = is_current(track, issued)
        self._changes_state |= current
        if name in self._tracks or name == POOLED:
            seqs = self._state.reads[issued.read_id].sample_seqs if issued.read_id else ()
            self._tracks[name] = track.with_verdict(issued, seqs, current=current)

    def events(self) -> list[events.Event]:
        """The verdicts as events. The last has the run's own, unless that must wait for other sets."""
        run, last = self._run, self._issued[-1]
        told = verdicts.run_verdict(run, self._sets, self._tracks.get(POOLED), last.verdict)
        told.attempt = run.attempt
        good = self._last_good()
        for verdict in [told, *(issued.verdict for issued in self._issued)]:
            verdict.ClearField("last_good")
            if good:
                verdict.last_good.CopyFrom(good)
        for issued in self._issued:
            issued.interim = True
            if good and (track := self._tracks.get(issued.verdict.set)) and issued.read_id:
                issued.last_good_read_id = retention.read_of(run, track, good)
        was = run.verdict or wire.Verdict()
        is_urgent = told.state == wire.STATE_HOLD and (not run.hold or told.stop > was.stop)
        last.interim = not self._changes_state or (self._awaits_other_sets() and not is_urgent)
        alone = told == last.verdict
        ending = sentences.what_next(told) if told.state == wire.STATE_HOLD else ""
        told.summary = " ".join(filter(None, [self._opening, told.summary, ending]))
        if alone:
            last.verdict.CopyFrom(told)
        elif not last.interim:
            last.run_verdict.CopyFrom(told)
        return [
            events.Event(run_id=run.id, step=each.verdict.step, verdict_issued=each) for each in self._issued
        ]

    def _awaits_other_sets(self) -> bool:
        """Whether a guarding set has yet to be read up to this step, so the run cannot be clear."""
        run = self._run
        if not (self._due.event.HasField("read_finished") or self._due.event.HasField("scores_submitted")):
            return False
        if self._issued[0].verdict.starting_model or (
            run.start and run.start.id == self._finished.checkpoint_id
        ):
            return any(track.guards and not track.verdict for track in self._sets if not track.submitted)
        queued = (run.announced[each] for each in run.pending if run.announced[each].step <= self._step)
        return any(
            track.guards
            for checkpoint in queued
            if checkpoint.id <= (self._finished.checkpoint_id or checkpoint.id)
            for track in due_sets(self._state, run, checkpoint)
            if track.name != self._name
        )

    def _last_good(self) -> wire.LastGood | None:
        run, guards = self._run, [track for track in self._sets if track.guards and track.reads]
        # Until a protocol's old checkpoints are all read again, it knows too little to name one.
        unsettled = any(track.carried_hold or track.regrades for track in self._sets)
        if not (guards and self._has_new_evidence) or unsettled:
            return self._earlier_last_good(guards)
        good = []
        for track in guards:
            with self._evidence.of(run.id, self._basis(track)) as evidence:
                good.append((track, evidence.monitor.good_steps()))
        pool = self._tracks.get(POOLED)
        latest_step = (
            min(pool.hold.reference.last_step, pool.hold.since_step - 1) if pool and pool.hold else None
        )
        return retention.last_good(self._state, run, good, latest_step)

    def _earlier_last_good(self, guards: Sequence[Track]) -> wire.LastGood | None:
        """A verdict with no new evidence must still name one, or retention would let it go."""
        run = self._run
        earlier = [*run.verdicts][-1:] + [
            read.verdict for track in guards[:1] for read in track.reads[:-33:-1]
        ]
        for good in (each.last_good for each in earlier if each.HasField("last_good")):
            kept = not good.checkpoint_id or good.checkpoint_id in [each.id for each in retention.usable(run)]
            if good.step <= run.step and kept:
                return good
        return (
            retention.last_good(self._state, run, [(track, ()) for track in guards], None) if guards else None
        )
