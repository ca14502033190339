"""The judge makes the events that the state itself calls for: verdicts, warnings, skips and releases."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from math import inf
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from holdlight.v1 import events_pb2 as events
from holdlight.v1 import trainer_pb2 as wire
from holdlight_sidecar.runs import checkpoints, choice, sentences, verdicts
from holdlight_sidecar.runs.cases import Cases, output_stats
from holdlight_sidecar.runs.evidence import (
    SCORE_COLUMNS,
    Basis,
    Evidence,
    EvidenceCache,
    Look,
    basis_of,
    pooled_basis,
    scores_without_leaks,
)
from holdlight_sidecar.runs.read_fold import ABANDONED, NOMINATED, REPEATED, advanced, is_current
from holdlight_sidecar.runs.schedule import due_sets
from holdlight_sidecar.runs.state import Life, ReadLog, ReadUse, RunState, State
from holdlight_sidecar.runs.track import CARRIED, NO_VERDICT, JudgedRead, Phase, Track
from holdlight_sidecar.runs.unread import note_unread
from holdlight_sidecar.scores.case_scores import Groups
from holdlight_sidecar.stats import POOLED
from holdlight_sidecar.stats.hold import difference, level

MAX_CASES = 500_000
MOST_SPARES = 8
# Scores that share less than this with the cases of earlier reads are taken to have other ids.
LEAST_SHARED_IDS = 0.05
_SAMPLE_COLUMNS = [*SCORE_COLUMNS, "finish_reason", "found_answer"]

Issued = events.VerdictIssued


class Cause(NamedTuple):
    """What lies behind a hold. The sentence reaches the trainer, so it has nothing of frozen text."""

    sentence: str
    since_step: int | None


Explain = Callable[[RunState, Track, int], Cause | None]
"""Is asked once, when a hold begins, with its step and a track whose last read is the one that raised it."""


@dataclass(frozen=True)
class Judge:
    """It reads the state and never changes it, so only the thread that folds may use it."""

    state: State
    evidence: EvidenceCache
    explain: Explain | None = None

    def answer(self, due: events.Record, fault: tuple[str, str] | None = None) -> list[events.Event]:
        """The verdicts on an event, to be logged together. With a `fault`, the rule could not judge it."""
        run = self.state.runs[due.event.run_id]
        track = _track_of(run, due.event)
        issued = [_failed(due, track, *fault)] if fault else self.judge_set(run, track, due)
        if any(one.read_id for one in issued):
            issued += self._judge_pool(run, self._after(run, issued), track.name, due.event.step)
        self.judge_run(run, due, issued)
        return [events.Event(run_id=run.id, step=one.verdict.step, verdict_issued=one) for one in issued]

    def judge_set(self, run: RunState, track: Track, due: events.Record) -> list[Issued]:
        """The verdicts on the set that an event is about. A resume or an acknowledgement is about all."""
        event, finished = due.event, due.event.read_finished
        if event.HasField("hold_acknowledged"):
            return _acknowledged(run, due)
        if event.HasField("attempt_started") or event.HasField("run_continued"):
            return _resumed(self.state, run, due)
        if finished.failure:
            return [_failed(due, track, finished.failure_reason, finished.failure)]
        read = self.state.reads[finished.read_id or due.seq]
        if read.use is ReadUse.ABANDONED:
            return [_unjudged(due, track, ABANDONED, sentences.ABANDONED)]
        if read.use is ReadUse.REPEATED:
            return [_unjudged(due, track, REPEATED, sentences.REPEATED)]
        checkpoint = run.checkpoints.get(finished.checkpoint_id)
        is_nominee = checkpoint.is_earlier_policy if checkpoint else read.use is ReadUse.FOR_SWEEP
        if is_nominee and not track.regrades:
            return [_unjudged(due, track, NOMINATED, sentences.nominated(entered=run.entered))]
        issued = self._judge_read(run, track, due, read)
        was_accepted = len(track.regrades) == 1 and track.regrades[0].acknowledged
        if was_accepted and issued[-1].verdict.state == wire.STATE_HOLD:  # A new grader finds the same fall.
            issued.append(
                _unjudged(due, replace(track, verdict=None), "acknowledged", sentences.ACKNOWLEDGED)
            )
        return issued

    def judge_run(self, run: RunState, due: events.Record, issued: Sequence[Issued]) -> None:
        """Complete the sets' verdicts, and give the last the run's own, unless that must wait for others."""
        for one in issued:
            track = run.tracks.get(one.verdict.set, Track(one.verdict.set))
            one.answers, one.protocol = due.seq, track.protocol
            one.verdict.role, one.verdict.attempt = track.role, run.current.number
        tracks, last = self._after(run, issued), issued[-1]
        sets, before = run.counted(tracks.values()), run.tracks.get(issued[0].verdict.set)
        changes_state = any(is_current(run.tracks.get(one.verdict.set, Track("")), one) for one in issued)
        good = self._last_good(run, tracks, afresh=any(one.read_id for one in issued))
        for one in issued:
            one.interim = True
            verdicts.name_last_good(one.verdict, good)
            if good and one.read_id:
                one.last_good_read_id = choice.read_of(run, tracks[one.verdict.set], good)
        told = verdicts.run_verdict(run, sets, tracks.get(POOLED), last.verdict)
        told.attempt = run.current.number
        note_unread(told, run, sets, has_engine=self.state.has_engine)
        verdicts.name_last_good(told, good)
        is_urgent = told.state == wire.STATE_HOLD and (not run.hold or told.stop > run.own_verdict.stop)
        is_counted = before is None or before.name in (POOLED, *(track.name for track in sets))
        must_wait = _awaits_other_sets(self.state, run, sets, due.event) and not is_urgent
        last.interim = must_wait or not (changes_state and is_counted)
        is_the_same = told == last.verdict
        if (
            before
            and before.hold
            and len(before.regrades) == 1
            and not tracks[before.name].hold
            and last.read_id
        ):
            told.summary = f"{sentences.lifted_by_regrading(before.hold)} {told.summary}"
        told.summary += sentences.what_next(told)
        if is_the_same:
            last.verdict.CopyFrom(told)
        elif not last.interim:
            last.run_verdict.CopyFrom(told)

    def revision(self, run: RunState) -> list[events.Event]:
        """The run's verdict again, if its last good checkpoint has changed or it lacks evidence."""
        if not run.verdicts:
            first = wire.Verdict(attempt=run.current.number, summary=NO_VERDICT.summary)
            note_unread(first, run, run.sets, has_engine=self.state.has_engine)
            return _revised(run, first) if first.unread and not run.ended else []
        latest, told = run.verdicts[-1], wire.Verdict()
        told.CopyFrom(latest.own)
        known = {track.name: track for track in latest.sets if track.guards}
        guards = [track for track in run.sets if track.guards]
        if not run.hold and any(track.name not in known or not track.verdict for track in guards):
            joined = verdicts.run_verdict(run, run.sets, None, latest.own)
            if joined.state not in (wire.STATE_CLEAR, told.state):
                told, joined.attempt = joined, latest.own.attempt
        if run.history_lost and not latest.lacks_history and told.state == latest.own.state:
            verdicts.note_missing_history(told)
        if not run.ended:
            note_unread(told, run, run.sets, has_engine=self.state.has_engine)
        good = latest.own.last_good if latest.own.HasField("last_good") else None
        # A healthy run's next verdict will take in late files and late scores. No other can wait.
        cannot_wait = run.hold or run.ended or good is None
        changed = (
            one.files.changed_seq > max(latest.seq, one.id) for one in choice.usable(run) if one.is_owned
        )
        scored = (t.submitted and len(t.reads) != len(known.get(t.name, t).reads) for t in guards)
        if (told.state == wire.STATE_HOLD and not run.hold) or (cannot_wait and any(chain(changed, scored))):
            good = self._last_good(run, run.tracks, afresh=True)
        elif good and not choice.can_still_be_named(run, good):
            good = self._last_good(run, run.tracks, afresh=False)
        verdicts.name_last_good(told, good)
        if (told.state, told.last_good) != (latest.own.state, latest.own.last_good):
            said = told.summary.removesuffix(sentences.what_next(latest.own))
            told.summary = said + sentences.what_next(told)
        return [] if told == latest.own else _revised(run, told)

    def warnings(self, run: RunState) -> list[events.Event]:
        """The warnings that have ended or begun since they were last logged."""
        due = run.detector.warnings
        ended = [events.WarningChanged(warning=old) for kind, old in run.warnings.items() if kind not in due]
        begun = [
            events.WarningChanged(warning=new, active=True)
            for kind, new in due.items()
            if run.warnings.get(kind) != new
        ]
        return [events.Event(run_id=run.id, step=run.step, warning_changed=one) for one in ended + begun]

    def tidy(self, run: RunState, budget_bytes: float) -> list[events.Event]:
        """The skips or releases that are due for a run."""
        has_just_resumed = run.own_verdict.reason == "resumed" and not run.current.saved
        # To choose the spares after a resume would replay the run's history while every other run waits.
        if run.life is not Life.LIVE or has_just_resumed or not run.kept:
            if run.ended and not run.pending:
                self.evidence.forget(run.id)
            return checkpoints.tidy(self.state, run, None, budget_bytes)
        candidates, sets, by_set = choice.usable(run), run.sets, []
        for track in (track for track in sets if track.guards):
            on_disk = choice.stand_ins(track, candidates)
            places = self.evidence.worth_keeping(self.state, run, track, sets, tuple(on_disk))
            by_set.append([on_disk[place].id for place in places])
        good = run.own_verdict.last_good.checkpoint_id
        in_turns = (spare for spare in chain.from_iterable(zip_longest(*by_set)) if spare and spare != good)
        return checkpoints.tidy(self.state, run, list(dict.fromkeys(in_turns))[:MOST_SPARES], budget_bytes)

    def _after(self, run: RunState, issued: Sequence[Issued]) -> dict[str, Track]:
        """The run's tracks as the fold will have them after these verdicts."""
        tracks = dict(run.tracks)
        for one in issued:
            if (name := one.verdict.set) in tracks or name == POOLED:
                tracks[name] = advanced(self.state, tracks.get(name, Track(name)), one)
        return tracks

    def _basis(self, run: RunState, track: Track) -> Basis:
        return basis_of(self.state, run, track, run.sets)

    def _judge_read(self, run: RunState, track: Track, due: events.Record, read: ReadLog) -> list[Issued]:
        checkpoint_id, step = due.event.read_finished.checkpoint_id, due.event.step
        samples = self.evidence.rows.samples(read.sample_seqs, _SAMPLE_COLUMNS)
        rest = track.without(read.replaces)
        if not self.state.frozen_set_of(track) and (problem := self._refusal(run, track, samples)):
            return [_failed(due, track, *problem)]
        before = self.state.reads[rest.reads[-1].read_id].weights_digest if rest.reads else ""
        verdict = wire.Verdict(
            step=step,
            set=track.name,
            starting_model=not (checkpoint_id or track.submitted),
            identical_weights=bool(before) and read.weights_digest == before,
        )
        issued = Issued(verdict=verdict, read_id=read.id, checkpoint_id=checkpoint_id, replaces=read.replaces)
        if track.is_late(step):
            return list(self._judge_late(run, track, issued, samples))
        self._apply_rule(run, rest, issued, samples)
        if track.name == run.target.name:
            ranking = choice.reads_that_rank(track, choice.usable(run))
            issued.rescored.update(scores_without_leaks(self.state, self.evidence.rows, run, track, ranking))
        return [issued]

    def _refusal(self, run: RunState, track: Track, samples: pa.Table) -> tuple[str, str] | None:
        """Why a read that brings its own cases cannot be judged, if it cannot."""
        scale = track.scale
        lowest, highest = pc.min_max(samples["score"]).as_py().values()
        if lowest is not None and not scale.low <= lowest <= highest <= scale.high:
            return "out_of_range", sentences.out_of_range(lowest, highest, scale)
        known = Cases.none()
        if track.reads:
            with self.evidence.of(run.id, self._basis(run, track)) as evidence:
                [known] = evidence.cases
        cases, together = len(Cases.none().including(samples)), len(known.including(samples))
        if together > MAX_CASES:
            problem = f"the run has named over {MAX_CASES:,} cases; give each case the same id in every read"
            return "too_many_cases", problem
        if (shared := len(known) + cases - together) < LEAST_SHARED_IDS * min(cases, len(known)):
            return "ids_differ", sentences.ids_differ(shared, cases)
        return None

    def _apply_rule(self, run: RunState, track: Track, issued: Issued, samples: pa.Table) -> None:
        """Fill in a verdict with the hold rule's judgement of a read that comes next on this track."""
        verdict, declared = issued.verdict, self.state.declared(track.name)
        logged = self.state.reads[issued.read_id]
        look = Look.of(verdict.step, logged)
        with self.evidence.of(run.id, self._basis(run, track), look) as evidence:
            judgement = evidence.judge(look)
            self._add_pass_at(verdict, track, evidence, samples, logged.groups)
            issued.tolerance, issued.budget = declared.tolerance, evidence.monitor.design.budget
        verdict.texture.CopyFrom(output_stats(samples, logged.groups))
        verdict.texture.unscorable_share = max(verdict.texture.unscorable_share, judgement.unscorable)
        verdict.leaked_cases = len(self.state.leaked_cases(run, track))
        verdicts.describe(run, issued, judgement, [*(read.step for read in track.reads), verdict.step])
        verdicts.tie_to_reads(issued, judgement, track.reads)
        if (protocol := self.state.protocols.get(track.protocol)) and not protocol.sampling.temperature:
            verdict.ClearField("samples_needed")  # greedy samples are all alike
        is_old_policy = not track.reads or bool(track.regrades) or issued.checkpoint_id in track.rereads
        # Submitted scores cannot be taken again, so a new baseline may itself be from within the fall.
        if (carried := track.carried_hold) and track.submitted and track.reads:
            is_old_policy = track.reads[0].step >= carried.since_step
        if track.carried_hold and (is_old_policy or judgement.state != "clear"):
            verdict.reason = verdict.reason if judgement.state == "hold" else CARRIED
            verdicts.keep_holding(verdict, track.carried_hold)
        if not track.guards or run.may_have_left_behind(verdict.step):
            verdict.stop = False
            verdict.ClearField("reads_until_stop")
        if track.guards and verdict.state == wire.STATE_HOLD:
            with_read = track.with_verdict(
                Issued(verdict=verdict, read_id=logged.id), look.reads[0], current=False
            )
            self._add_cause(run, issued, track.hold, with_read)
        target = run.target
        gained = track.name != target.name and not target.hold and target.standing.gain == "shown"
        verdicts.diagnose(verdict, stays_down=judgement.stays_down, target_gained=gained)
        verdict.summary = sentences.summarise(
            verdict,
            declared.tolerance * (track.scale.high - track.scale.low),
            lower_is_better=track.scale.lower_is_better,
            gain_pending=judgement.gain_pending,
        )

    def _add_pass_at(
        self, verdict: wire.Verdict, track: Track, evidence: Evidence, samples: pa.Table, groups: Groups
    ) -> None:
        if not (ks := self.state.declared(track.name).pass_at):
            return
        [cases], design = evidence.cases, evidence.monitor.design
        best = design.high if design.higher_is_better else design.low
        shares = replace(design, low=0.0, high=1.0, higher_is_better=True)
        first = self.evidence.rows.samples(track.reads[0].sample_seqs, SCORE_COLUMNS) if track.reads else None
        for k in ks:
            now = cases.pass_at(samples, k, best, groups)
            if estimate := level(shares, now):
                change = None if first is None else difference(shares, now, cases.pass_at(first, k, best))
                score = wire.Estimate(value=estimate[0], low=estimate[1], high=estimate[2])
                verdict.pass_at.add(k=k, score=score, versus_baseline=verdicts.as_sent(change))

    def _add_cause(self, run: RunState, issued: Issued, standing: wire.Verdict | None, track: Track) -> None:
        """A hold that is already `standing` keeps its cause."""
        if standing:
            issued.verdict.cause = standing.cause
        elif self.explain and (cause := self.explain(run, track, issued.verdict.step)):
            issued.verdict.cause = cause.sentence
            if cause.since_step is not None:
                issued.cause_since_step = cause.since_step

    def _judge_late(self, run: RunState, track: Track, issued: Issued, samples: pa.Table) -> Iterator[Issued]:
        """Late scores join the evidence at their step. They can raise a hold, but never lift one."""
        verdict, place = issued.verdict, track.place_for(issued.verdict.step)
        verdict.reason, verdict.summary = "late", sentences.LATE
        verdict.texture.CopyFrom(output_stats(samples))
        look = Look.of(verdict.step, self.state.reads[issued.read_id])
        with self.evidence.of(run.id, self._basis(run, track), look) as evidence:
            if estimate := level(evidence.monitor.design, evidence.cases[0].read(samples).scores):
                verdict.score.CopyFrom(wire.Estimate(value=estimate[0], low=estimate[1], high=estimate[2]))
        before, after = track.reads[max(place - 1, 0)], track.reads[place]
        has_fallen = _is_level_with(verdict, after) and not _is_level_with(verdict, before)
        if place and before.state == after.state == "hold":
            verdict.state, issued.since_read_id = wire.STATE_HOLD, before.since_read_id
            verdict.since_step = before.verdict.since_step
        elif place and after.state == "hold" and has_fallen:
            verdict.state, issued.since_read_id = wire.STATE_HOLD, issued.read_id
            verdict.since_step = verdict.step
        yield issued
        track = advanced(self.state, track, issued)
        latest = track.reads[-1]
        if not (track.hold or latest.acknowledged) and track.verdict and track.verdict.step == latest.step:
            again = Issued(verdict=wire.Verdict(step=latest.step, set=track.name), read_id=latest.read_id)
            samples = self.evidence.rows.samples(latest.sample_seqs, _SAMPLE_COLUMNS)
            self._apply_rule(run, replace(track, reads=track.reads[:-1]), again, samples)
            yield again

    def _judge_pool(self, run: RunState, tracks: Mapping[str, Track], name: str, step: int) -> list[Issued]:
        """Once every guarding set has been read at this step, look for a small fall that they share."""
        guards = [t for t in run.counted(tracks.values()) if t.guards and not t.awaits_first_scores]
        is_whole = all(t.reads and t.reads[-1].step >= step and not t.regrades for t in guards)
        if len(guards) < 2 or not is_whole or name not in (track.name for track in guards):
            return []
        pool = tracks.get(POOLED, Track(POOLED))
        basis = pooled_basis(self.state, run, pool, guards)
        if len(basis.looks) < 2 or (look := basis.looks[-1]).step != step:
            return []
        with self.evidence.of(run.id, replace(basis, looks=basis.looks[:-1]), look) as evidence:
            judgement = evidence.judge(look)
        if not (judgement.state == "hold" or pool.hold):
            return []
        issued = Issued(verdict=wire.Verdict(step=step, set=POOLED))
        verdicts.describe(run, issued, judgement, [earlier.step for earlier in basis.looks])
        issued.verdict.stop &= not run.may_have_left_behind(step)
        if judgement.state == "hold":
            self._add_cause(run, issued, pool.hold, tracks[name])
        tolerance = float(np.mean([terms.tolerance for terms in basis.sets]))
        verdicts.diagnose(issued.verdict, stays_down=judgement.stays_down)
        issued.verdict.summary = sentences.summarise(issued.verdict, tolerance, pooled=True)
        return [issued]

    def _last_good(self, run: RunState, tracks: Mapping[str, Track], *, afresh: bool) -> wire.LastGood | None:
        """The checkpoint for a verdict to name. Only new evidence is reason to name another than before."""
        sets, pool = run.counted(tracks.values()), tracks.get(POOLED)
        guards, named = choice.guards_with_reads(sets), run.own_verdict.last_good
        latest_step = inf
        if pool and pool.hold:
            latest_step = min(pool.hold.reference.last_step or inf, pool.hold.since_step - 1)
        # Until a protocol's old checkpoints are all read again, it knows too little to choose.
        if guards and afresh and not any(t.carried_hold or t.phase is Phase.GRADING_AGAIN for t in sets):
            good = [(track, self.evidence.good_reads(self.state, run, track, sets)) for track in guards]
            return choice.last_good(self.state, run, good, latest_step)
        if run.own_verdict.HasField("last_good"):
            if choice.can_still_be_named(run, named):
                return named
            latest_step = min(latest_step, named.step)
        good = [(track, choice.outside_falls(track)) for track in guards]
        return choice.last_good(self.state, run, good, min(latest_step, run.step)) if guards else None


def _revised(run: RunState, verdict: wire.Verdict) -> list[events.Event]:
    return [events.Event(run_id=run.id, step=verdict.step, verdict_revised={"verdict": verdict})]


def _is_level_with(verdict: wire.Verdict, read: JudgedRead) -> bool:
    return read.score is not None and verdict.score.low <= read.score <= verdict.score.high


def _track_of(run: RunState, event: events.Event) -> Track:
    name = event.read_finished.set or event.scores_submitted.set
    return run.tracks.get(name, Track(name)) if name else run.target


def _unjudged(due: events.Record, track: Track, reason: str, summary: str) -> Issued:
    """A verdict that has no read of its own in evidence. It leaves the track's hold standing."""
    event = due.event
    verdict = wire.Verdict(step=event.step, set=track.name, reason=reason, summary=summary)
    verdict.starting_model = event.HasField("read_finished") and not event.read_finished.checkpoint_id
    if track.hold:
        verdicts.keep_holding(verdict, track.hold)
        if track.hold.reads_until_stop:
            verdict.reads_until_stop = track.hold.reads_until_stop
        verdict.summary += f" The hold from step {verdict.since_step} stands."
    is_late = event.HasField("scores_submitted") and track.is_late(event.step)
    return Issued(verdict=verdict, checkpoint_id=event.read_finished.checkpoint_id, interim=is_late)


def _failed(due: events.Record, track: Track, reason: str, problem: str) -> Issued:
    """A failure is never clear, and never lifts a hold."""
    issued = _unjudged(due, track, reason, f"The read failed: {problem}.")
    issued.verdict.problem = problem
    return issued


def _resumed(state: State, run: RunState, due: events.Record) -> list[Issued]:
    step, issued = run.current.name.step, []
    summary = f"Resumed from step {step}."
    if earlier := state.runs.get(due.event.run_continued.earlier_run_id):
        summary = f"This launch goes on from {earlier.label}, whose reads up to step {step} count."
    for track in _all_tracks(run):
        last, hold = track.reads[-1] if track.reads else None, track.carried_hold
        if last and last.state == "hold" and not last.acknowledged:
            # Whether it had become a stop is as of that read, since the later ones are gone.
            hold = last.verdict if last.verdict.state == wire.STATE_HOLD else track.hold
        issued.append(_unjudged(due, replace(track, verdict=hold), "resumed", summary))
        issued[-1].verdict.step = step
        issued[-1].verdict.stop &= not run.may_have_left_behind(step)
    if selection := state.selections.get(due.seq):
        issued[-1].selection.CopyFrom(selection)
    return issued


def _acknowledged(run: RunState, due: events.Record) -> list[Issued]:
    held = [track for track in _all_tracks(run) if track.hold]
    summary = sentences.ACKNOWLEDGED if held else sentences.LOSS_ACKNOWLEDGED
    return [_unjudged(due, replace(t, verdict=None), "acknowledged", summary) for t in held or [run.target]]


def _all_tracks(run: RunState) -> list[Track]:
    pool, sets = run.tracks.get(POOLED), [track for track in run.sets if not track.awaits_first_scores]
    return [*(sets or [run.target]), *([pool] if pool and (pool.hold or pool.reads) else [])]


def _awaits_other_sets(state: State, run: RunState, sets: Sequence[Track], event: events.Event) -> bool:
    """Whether a guarding set has yet to be read up to this event's step, so the run cannot be clear."""
    if not (event.HasField("read_finished") or event.HasField("scores_submitted")):
        return False
    checkpoint_id, name = event.read_finished.checkpoint_id, _track_of(run, event).name
    if event.HasField("read_finished") and checkpoint_id in (0, run.start and run.start.id):
        return any(track.guards and not track.verdict for track in sets if not track.submitted)
    queued = (run.checkpoints[waiting] for waiting in run.pending if waiting <= (checkpoint_id or waiting))
    due = (track for one in queued if one.step <= event.step for track in due_sets(state, run, one))
    return any(track.guards and track.name != name for track in due)
