"""Shipping decides which candidate or checkpoint is meant, and whether choosing it wears the set."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from holdlight.v1.events_pb2 import Event
from holdlight.v1.sweeps_pb2 import Selection, Shipment
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.recording import record
from holdlight_sidecar.runs.state import RunState, State
from holdlight_sidecar.runs.track import JudgedRead
from holdlight_sidecar.source import Source, open_source
from holdlight_sidecar.stats.optimism import RESOLVED_ERRORS, in_contention, noise_among
from holdlight_sidecar.sweeps.analysis import Analysis, analyse
from holdlight_sidecar.sweeps.inventory.gaming import find_flags
from holdlight_sidecar.sweeps.logged import LoggedSweep, load_samples, open_sweep
from holdlight_sidecar.sweeps.model import Candidate
from holdlight_sidecar.sweeps.phrases import listed
from holdlight_sidecar.sweeps.policies import Aligned, Policy, policy_key
from holdlight_sidecar.sweeps.preferences import DEFAULTS, Preferences
from holdlight_sidecar.views.folded import fold_runs

BY_HAND = "owner"
NOISE_READS = 8


@dataclass(frozen=True)
class Decision:
    """What is to ship. The owner and the note are still to be filled in."""

    shipment: Shipment
    selection: Event | None
    prompt: str | None
    path: str
    """The sidecar's copy of the weights."""
    saved_at: str
    """Where the trainer put them."""
    warnings: list[str]


def record_proposal(data: Path, address: str | None, name: str, preferences: Preferences = DEFAULTS) -> None:
    """Enter the sweep's proposal in the ledger, if its score chose it and it is not there yet."""
    with open_source(data, address) as source:
        logged = open_sweep(source, name)
        analysis = analyse(logged.sweep, preferences)
    if analysis.axis == "score" and analysis.choice.proposal:
        record(data, address, _selection(logged, analysis, analysis.choice.proposal, "proposal"))


def decide(logged: LoggedSweep, wanted: str | None, preferences: Preferences, *, override: bool) -> Decision:
    analysis = analyse(logged.sweep, preferences)
    name = _proposed(analysis) if wanted is None else logged.name_for(wanted)
    if (chosen := analysis.policy(name)) is None:
        why = next((each.reason for each in analysis.aligned.missing if each.name == name), "it was not read")
        raise InputError(f"{name} cannot ship: {why}")
    flags = accepted_flags(name, chosen.first.prompt, preferences)
    axis, selection, among_tied = (
        analysis.axis if chosen is analysis.choice.proposal else BY_HAND,
        None,
        False,
    )
    if axis == BY_HAND and (rivals := _outscored(analysis, chosen)) is not None:
        axis, among_tied = "score", bool(rivals)
        if among_tied and not override:
            proposed = f"Ship the proposal, {analysis.proposal}, or choose" if analysis.proposal else "Choose"
            raise InputError(
                f"{name} scored higher than {listed(rivals)}, by less than the frozen set resolves."
                f" {proposed} on something else with --axes and `holdlight rate`; to choose by score anyway,"
                " pass --override, which is logged and wears the set"
            )
    if axis == "score":
        selection = _selection(logged, analysis, chosen, "override" if among_tied else "proposal")
    candidate, checkpoint = next(c for c in chosen.members if c.name == name), logged.checkpoint_of(name)
    shipment = Shipment(
        sweep=logged.sweep.name,
        candidate=name,
        run_id=candidate.run_id,
        checkpoint_id=checkpoint.id if checkpoint else 0,
        axis=axis,
        override=among_tied,
        flags=flags,
    )
    warnings = (
        [f"Its run ended on a hold; see `holdlight report {candidate.run_id}`."] if candidate.held_on else []
    )
    if axis == BY_HAND and analysis.proposal:
        warnings.append(f"The report proposes {analysis.proposal}.")
    saved_at = checkpoint.announced.path if checkpoint else ""
    return Decision(shipment, selection, candidate.prompt, candidate.path, saved_at, warnings)


def accepted_flags(name: str, prompt: str | None, preferences: Preferences) -> list[str]:
    flags = find_flags(prompt) if prompt else []
    if flags and not preferences.allow_flagged:
        raise InputError(
            f"{name} has text that games the grader: {flags[0].span.text!r}. `holdlight enter"
            " --without-flagged` reads a candidate without it; to ship it as it is, pass --allow-flagged,"
            " which is logged"
        )
    return sorted({flag.kind for flag in flags})


def _proposed(analysis: Analysis) -> str:
    sweep = analysis.sweep
    if running := [each.name for each in sweep.missing if each.state == "running"]:
        raise InputError(f"{sweep.name} still awaits {listed(running)}; wait, or name the candidate to ship")
    if analysis.proposal is None:
        raise InputError(
            f"{sweep.name} has no proposal; see `holdlight report`, and name the candidate to ship"
        )
    return analysis.proposal


def _outscored(analysis: Analysis, chosen: Policy) -> list[str] | None:
    """Those that it beats within the noise. None unless the score is what speaks for it."""
    proposal, aligned, ties = analysis.choice.proposal, analysis.aligned, analysis.ties
    if ties is None or chosen is aligned.baseline:
        return None
    if proposal is None or proposal is aligned.baseline:
        if chosen is not ties.highest:
            return None
        rivals = [*(each for each in ties.tied if each is not chosen), *filter(None, [proposal])]
    else:
        rivals = [proposal]
    leads = {each.name: aligned.cases.difference(chosen.merit, each.merit, ties.alpha) for each in rivals}
    ahead = {name: lead for name, lead in leads.items() if lead and lead.delta > 0}
    return [name for name, lead in ahead.items() if lead.direction <= 0] if ahead else None


def _selection(logged: LoggedSweep, analysis: Analysis, chosen: Policy, kind: str) -> Event:
    options, noise = contention(analysis.aligned)
    selection = Selection(
        kind=kind, sweep=logged.sweep.name, chosen=chosen.name, options=options, noise=noise
    )
    return selection_event(selection, logged.set_key, [option_key(chosen.first), *sorted(options)])


def decide_checkpoint(
    source: Source, run_id: str, step: int | None, preferences: Preferences, *, override: bool
) -> Decision:
    """With no step, the one that scored best."""
    state = fold_runs(source, [run_id])
    run = state.runs[run_id]
    scored = (read for read in run.target.reads if read.score is not None)
    reads = {read.verdict.step: read for read in scored if not read.verdict.starting_model}
    sign = -1 if run.target.scale.lower_is_better else 1
    merits = {at: sign * read.verdict.score.value for at, read in reads.items()}
    at = max(reversed(merits), key=merits.__getitem__, default=-1) if step is None else step
    if at not in reads:
        steps = ", ".join(map(str, list(reads)[-20:])) or "none"
        raise InputError(f"{run.label} has no such read; its latest are at steps: {steps}")
    chosen, name = reads[at], f"{run.label}@{at}"
    same_step = (
        each for each in reversed(run.announced.values()) if each.step == at and not each.is_earlier_policy
    )
    checkpoint = run.announced.get(chosen.checkpoint_id) or next(same_step, None)
    prompt = checkpoint.announced.prompt if checkpoint and checkpoint.is_prompt else None
    shipment = Shipment(
        sweep=run.info.sweep,
        candidate=name,
        run_id=run.id,
        checkpoint_id=checkpoint.id if checkpoint else 0,
        axis=BY_HAND,
        flags=accepted_flags(name, prompt, preferences),
    )
    usual = run.winner.step if run.winner and run.winner.step in reads else next(reversed(reads))
    selection = None
    if len(reads) > 1 and (step is None or merits[at] > merits[usual]):
        best_first = sorted(reads, key=lambda each: -merits[each])
        others = [each for each in dict.fromkeys([usual, *best_first[:NOISE_READS]]) if each != at]
        noises = _noises(source, state, run, chosen, [reads[each] for each in others])
        shipment.axis = "score"
        shipment.override = at != usual and merits[at] - merits[usual] <= RESOLVED_ERRORS * noises[0]
        if shipment.override and not override:
            raise InputError(
                f"{name} scored higher than the run's own result, at step {usual}, by less than the frozen"
                " set resolves. Ship that one; to choose by score anyway, pass --override, which is logged"
                " and wears the set"
            )
        noise = float(np.median(noises))
        close = in_contention(np.array([merits[each] for each in best_first]), noise)
        options = [f"{run.id}@{best_first[each]}" for each in close]
        made = Selection(kind="checkpoint", sweep=run.info.sweep, chosen=name, options=options, noise=noise)
        selection = selection_event(made, state.set_key(run.target), [run.id, str(chosen.read_id), *options])
    folder = checkpoint.announced.folder if checkpoint and run.keeps(checkpoint) else ""
    path = f"{source.checkpoints()}/{folder}" if folder else ""
    return Decision(shipment, selection, prompt, path, checkpoint.announced.path if checkpoint else "", [])


def _noises(
    source: Source, state: State, run: RunState, chosen: JudgedRead, others: list[JudgedRead]
) -> list[float]:
    """Pair by pair, since reads on a budget have few cases in common, or none."""
    reads = [state.reads[each.read_id] for each in (chosen, *others)]
    first, *rest = load_samples(source, reads, state.leaked_cases(run, run.target)).values()
    groups = [first.clusters.get(case, f"\0{case}") for case in first.by_case]
    clusters = np.unique(groups, return_inverse=True)[1]
    unpaired = (chosen.verdict.score.high - chosen.verdict.score.low) / (2 * 1.96)
    noises = []
    for other in rest:
        pair = np.array(
            [[np.mean(each.by_case.get(case, np.nan)) for case in first.by_case] for each in (first, other)]
        )
        noises.append(noise_among(pair, clusters) if np.isfinite(pair).all(axis=0).sum() > 1 else unpaired)
    return noises


def option_key(candidate: Candidate) -> str:
    """The same for the same prompt or weights, in any sweep: on fixed cases they have the same luck."""
    if candidate.prompt is None and not candidate.weights_digest:
        return f"{candidate.run_id}@{candidate.step}"
    return _digest(repr(policy_key(candidate)))


def contention(aligned: Aligned, *, with_baseline: bool = False) -> tuple[list[str], float]:
    """The candidates that luck could have put first, and the noise among them."""
    rivals = [each for each in aligned.policies if not aligned.is_baseline(each)]
    if aligned.baseline and len(rivals) < 2:
        rivals.append(aligned.baseline)
    if not rivals:
        return [], 0.0
    merits = np.array([each.merit for each in rivals])
    close = in_contention(np.nanmean(merits, axis=1), noise_among(merits, aligned.cases.clusters))
    reads = list(merits[close])
    if with_baseline and aligned.baseline and aligned.baseline not in rivals:
        reads.append(aligned.baseline.merit)
    noise = noise_among(np.array(reads), aligned.cases.clusters)
    return [option_key(rivals[each].first) for each in close], noise


def selection_event(selection: Selection, set_key: str | int, identity: Sequence[str]) -> Event:
    """Numbered under its identity, so that the log stores it once however often the choice is repeated."""
    event = Event(sender=f"selection {_digest(repr([selection.sweep, set_key, *identity]))}", number=1)
    event.selection_made.CopyFrom(selection)
    if isinstance(set_key, str):
        event.selection_made.frozen_set = set_key
    else:
        event.selection_made.read_id = set_key
    return event


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]
