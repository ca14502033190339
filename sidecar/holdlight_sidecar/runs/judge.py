"""The events that the state itself calls for: verdicts, skips and releases."""

import pyarrow as pa
import pyarrow.compute as pc

from holdlight.v1 import events_pb2 as events
from holdlight.v1 import trainer_pb2 as wire
from holdlight_sidecar.runs import retention
from holdlight_sidecar.runs.cases import texture
from holdlight_sidecar.runs.evidence import CARRIED, Evidence, Rows, Rule
from holdlight_sidecar.runs.read_fold import NOMINATED
from holdlight_sidecar.runs.sentences import last_good_sentence, summarise
from holdlight_sidecar.runs.state import RunState, State
from holdlight_sidecar.runs.verdicts import describe

MAX_CASES = 500_000


class Judge:
    def __init__(self, state: State, rows: Rows, rule: Rule, checkpoints: str, keep_bytes: float) -> None:
        self._state, self._rows, self._rule = state, rows, rule
        self.checkpoints, self._keep_bytes = checkpoints, keep_bytes
        self._evidence: dict[str, Evidence] = {}

    def evidence(self, run: RunState) -> Evidence:
        if run.id not in self._evidence or self._evidence[run.id].track is not run.track:
            self._evidence[run.id] = Evidence(self._state, run, self._rows, self._rule)
        return self._evidence[run.id]

    def answer(self, due: events.Record) -> events.Event:
        event = due.event
        run = self._state.runs[event.run_id]
        match event.WhichOneof("kind"):
            case "attempt_started":
                issued = self._on_resume(run, event.step)
                if selection := self._state.selections.get(due.seq):
                    issued.selection.CopyFrom(selection)
            case "hold_acknowledged":
                issued = self._on_acknowledgement(run)
            case "scores_submitted":
                issued = self._on_scores(run, due.seq, event.step)
            case _:
                issued = self._on_read(run, event.read_finished, event.step)
        issued.answers, issued.protocol, issued.verdict.attempt = due.seq, run.track.protocol, run.attempt
        return events.Event(run_id=run.id, step=issued.verdict.step, verdict_issued=issued)

    def answer_with_fault(self, due: events.Record) -> events.Event:
        """For a read that the rule could not judge: it must not stop every later event."""
        run = self._state.runs[due.event.run_id]
        issued = _failure(run, due.event.step, "internal_error", "the sidecar's own log has the error")
        issued.checkpoint_id = due.event.read_finished.checkpoint_id
        issued.answers, issued.verdict.attempt = due.seq, run.attempt
        return events.Event(run_id=run.id, step=due.event.step, verdict_issued=issued)

    def tidy(self, run: RunState) -> list[events.Event]:
        good_reads: tuple[int, ...] = ()
        if run.ended and not run.pending:
            self._evidence.pop(run.id, None)
        elif run.checkpoints and run.track.live:
            on_disk = [read_id for read_id, read in run.track.live.items() if run.checkpoint_of(read)]
            good_reads = tuple(self.evidence(run).monitor().worth_keeping(on_disk))
        return retention.tidy(self._state, run, good_reads, self._keep_bytes)

    def _on_read(self, run: RunState, finished: events.ReadFinished, step: int) -> events.VerdictIssued:
        if finished.failure:
            issued = _failure(run, step, finished.failure_reason, finished.failure)
            issued.checkpoint_id = finished.checkpoint_id
            issued.verdict.starting_model = not finished.checkpoint_id
            return issued
        if (checkpoint := run.announced.get(finished.checkpoint_id)) and checkpoint.looks_back:
            return _nomination(run, step, checkpoint.id)
        verdict = wire.Verdict(
            step=step,
            starting_model=not finished.checkpoint_id,
            identical_weights=bool(finished.weights_digest) and finished.weights_digest == run.weights_digest,
        )
        issued = events.VerdictIssued(
            verdict=verdict, read_id=finished.read_id, checkpoint_id=finished.checkpoint_id
        )
        is_reread = not finished.checkpoint_id or finished.checkpoint_id in run.rereads
        return self._judged(run, issued, self.evidence(run).samples(finished.read_id), is_reread)

    def _on_scores(self, run: RunState, read_id: int, step: int) -> events.VerdictIssued:
        if self._state.reads[read_id].started.aside:
            return _nomination(run, step, 0)
        evidence, scale = self.evidence(run), run.track.scale
        if run.track.live:
            evidence.monitor()  # after a restart, earlier reads' cases must be admitted first
        samples = evidence.samples(read_id)
        lowest, highest = pc.min_max(samples["score"]).as_py().values()
        if lowest is not None and not scale.low <= lowest <= highest <= scale.high:
            problem = (
                f"its scores run from {lowest:g} to {highest:g}, outside the range {scale.low:g} to"
                f" {scale.high:g}; pass score_range=(low, high) to connect"
            )
            return _failure(run, step, "out_of_range", problem)
        if len(evidence.cases.including(samples)) > MAX_CASES:
            problem = f"the run has named over {MAX_CASES:,} cases; give each case the same id in every read"
            return _failure(run, step, "too_many_cases", problem)
        evidence.admit(samples)
        issued = events.VerdictIssued(verdict=wire.Verdict(step=step), read_id=read_id)
        return self._judged(run, issued, samples, is_reread=not run.track.live)

    def _judged(
        self, run: RunState, issued: events.VerdictIssued, samples: pa.Table, is_reread: bool
    ) -> events.VerdictIssued:
        evidence, scale, verdict = self.evidence(run), run.track.scale, issued.verdict
        judgement = evidence.monitor().judge(issued.read_id, evidence.read(samples))
        verdict.texture.CopyFrom(texture(samples))
        verdict.texture.unscorable_share = max(verdict.texture.unscorable_share, judgement.unscorable)
        verdict.leaked_cases = len(self._state.leaked_cases(run))
        describe(run, issued, judgement, self.checkpoints)
        if (protocol := self._state.protocols.get(run.track.protocol)) and not protocol.sampling.temperature:
            verdict.ClearField("samples_needed")  # greedy samples are all alike
        if run.carried_hold and (is_reread or judgement.state != "clear"):
            if judgement.state != "hold":
                verdict.reason = CARRIED
            _keep_holding(verdict, run.carried_hold)
        issued.tolerance, issued.budget = self._rule.tolerance, evidence.monitor().design.budget
        tolerance = self._rule.tolerance * (scale.high - scale.low)
        verdict.summary = summarise(verdict, tolerance, lower_is_better=scale.lower_is_better)
        return issued

    def _on_resume(self, run: RunState, step: int) -> events.VerdictIssued:
        verdict = wire.Verdict(step=step, reason="resumed", summary=f"Resumed from step {step}.")
        _carry_last_good(run, verdict)
        holds = [read.verdict for read in run.track.live.values() if read.verdict.state == wire.STATE_HOLD]
        hold = run.hold or (holds[-1] if holds else None)
        if hold and (run.carried_hold or (run.track.live and self.evidence(run).monitor().holding)):
            _keep_holding(verdict, hold)
            verdict.summary += f" The hold from step {hold.since_step} stands. {last_good_sentence(hold)}"
        return events.VerdictIssued(verdict=verdict)

    def _on_acknowledgement(self, run: RunState) -> events.VerdictIssued:
        summary = "The hold was acknowledged, and the reference starts again from the present level."
        step = run.verdict.step if run.verdict else 0
        verdict = wire.Verdict(step=step, reason="acknowledged", summary=summary)
        _carry_last_good(run, verdict)
        return events.VerdictIssued(verdict=verdict)


def _failure(run: RunState, step: int, reason: str, problem: str) -> events.VerdictIssued:
    """A failure is never clear, and never lifts a hold."""
    return _unjudged(run, wire.Verdict(step=step, reason=reason, summary=f"The read failed: {problem}."))


def _nomination(run: RunState, step: int, checkpoint_id: int) -> events.VerdictIssued:
    what = "The entry" if run.entered else "The nominated winner, an earlier policy,"
    summary = f"{what} was read in full for its sweep. The hold rule does not judge it."
    issued = _unjudged(run, wire.Verdict(step=step, reason=NOMINATED, summary=summary))
    issued.checkpoint_id = checkpoint_id
    return issued


def _unjudged(run: RunState, verdict: wire.Verdict) -> events.VerdictIssued:
    _carry_last_good(run, verdict)
    if run.hold:
        _keep_holding(verdict, run.hold)
        verdict.summary += f" The hold from step {verdict.since_step} stands. {last_good_sentence(verdict)}"
    return events.VerdictIssued(verdict=verdict)


def _carry_last_good(run: RunState, verdict: wire.Verdict) -> None:
    """A verdict with no read of its own must still name one, or retention would let it go."""
    for earlier in [*run.verdicts[-1:], *(read.verdict for read in reversed(run.track.live.values()))]:
        good = earlier.last_good
        kept = not good.checkpoint_id or good.checkpoint_id in run.checkpoints
        if earlier.HasField("last_good") and good.step <= run.step and kept:
            verdict.last_good.CopyFrom(good)
            return


def _keep_holding(verdict: wire.Verdict, hold: wire.Verdict) -> None:
    verdict.state, verdict.since_step = wire.STATE_HOLD, hold.since_step
    verdict.ClearField("last_good")
    if hold.HasField("last_good"):
        verdict.last_good.CopyFrom(hold.last_good)
