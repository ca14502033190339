"""Shipping decides which candidate or checkpoint is meant, and whether choosing it wears the set."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from holdlight.staging import identify, is_url
from holdlight.v1.events_pb2 import Event, ProtocolDeclared
from holdlight.v1.sweeps_pb2 import Selection, Shipment
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.log.queries import sweep_names
from holdlight_sidecar.recording import record
from holdlight_sidecar.runs.choice import best_checkpoint, fallen_on, is_vouched_for, usable, vouching_reads
from holdlight_sidecar.runs.guarding import check_winner
from holdlight_sidecar.runs.names import BEST, find_checkpoint, policies, split_checkpoint
from holdlight_sidecar.runs.state import Checkpoint, RunState, State
from holdlight_sidecar.runs.track import JudgedRead, Track
from holdlight_sidecar.runs.winners import is_the_start
from holdlight_sidecar.source import Source, open_source
from holdlight_sidecar.stats.interval import number_clusters
from holdlight_sidecar.stats.optimism import RESOLVED_ERRORS, in_contention, noise_among
from holdlight_sidecar.sweeps.analysis import Analysis, analyse
from holdlight_sidecar.sweeps.conclusion import set_names
from holdlight_sidecar.sweeps.inventory.gaming import find_flags
from holdlight_sidecar.sweeps.logged import LoggedSweep, open_sweep
from holdlight_sidecar.sweeps.model import DEFAULTS, Candidate, Preferences
from holdlight_sidecar.sweeps.policies import Aligned, Policy, policy_key
from holdlight_sidecar.text import listed
from holdlight_sidecar.views.figures import read_values
from holdlight_sidecar.views.read_model import ReadModel, run_named
from holdlight_sidecar.views.wear import Ledger

BY_HAND = "owner"
NOISE_READS = 8
WORN = "It was chosen on score, so the frozen set's ledger has one more selection."


@dataclass(frozen=True)
class Decision:
    """A decision is the policy that is to ship or be exported, and the selection that choosing it makes."""

    shipment: Shipment
    """Its owner and its note are still to be filled in."""
    selection: Event | None
    state: State
    run: RunState | None
    """For the baseline, any run that started from it."""
    checkpoint: Checkpoint | None
    """None for the starting model, and where a run has only scores."""
    step: int
    prompt: str | None
    is_the_start: bool = False
    warnings: Sequence[str] = ()
    path: str = ""
    """Where its weights are: the sidecar's copy, else the trainer's folder or URL."""

    @property
    def protocol(self) -> ProtocolDeclared | None:
        """A protocol under which the engine read its run, or None if it has only submitted scores."""
        protocols = (
            self.state.protocols.get(each.protocol) for each in (self.run.sampled if self.run else ())
        )
        return next(filter(None, protocols), None)


def choose(
    source: Source, wanted: str | None, sweep: str | None, preferences: Preferences, *, override: bool
) -> Decision:
    """Decides on a sweep's candidate, a run, or `RUN@STEP`, `RUN@best` or `RUN@last-good`.

    With nothing wanted it is the sweep's proposal. Weights that are gone are refused.
    """
    logged = open_sweep(source, sweep) if sweep or wanted is None or sweep_names(source) else None
    if logged and (wanted is None or len(logged.names_for(wanted)) == 1):
        return _located(source, _of_a_sweep(logged, wanted, preferences, override=override))
    name, which = split_checkpoint(wanted or "")
    member = logged.members.get(name) if logged else None
    try:
        found = member.run if member and member.run else run_named(source, name)
    except InputError:
        if logged and which is None:
            logged.name_for(name)  # its refusal lists the candidates
        raise
    if not (logged and logged.logged.name == found.info.sweep):
        logged = open_sweep(source, found.info.sweep) if found.info.sweep else None
    model = logged.model if logged else ReadModel(source, [found.id])
    picked = _of_a_run(source, model, model.state.runs[found.id], which, preferences)
    # A seed's winner is a candidate under any name, and is held to its sweep's ties.
    winners = (each for each in (logged.sweep.candidates if logged else ()) if each.run_id == found.id)
    if logged and (winner := next(winners, None)) and winner.step == picked.step and not picked.is_the_start:
        decision = _of_a_sweep(logged, winner.name, preferences, override=override)
        return _located(source, replace(decision, selection=decision.selection or picked.selection))
    picked = _located(source, picked)
    if picked.shipment.override and not override:
        raise InputError(
            f"{picked.shipment.candidate} scored higher than the run's own result by less than the frozen"
            f" set resolves. Ship that, as {name}; to choose by score anyway, pass --override, which is"
            " logged and wears the set"
        )
    return picked


def is_intact(folder: Path, checkpoint: Checkpoint) -> bool:
    """Whether a folder on this machine still has the very weights that were announced."""
    noted = checkpoint.announced.files
    try:
        found = [identify(folder / each.name) for each in noted]
    except OSError:
        return False
    return [(each.size, each.modified_ns) for each in found] == [(e.size, e.modified_ns) for e in noted] != []


def _folder_of(checkpoints: str, checkpoint: Checkpoint) -> str:
    """The sidecar's copy, else the trainer's if it is unchanged, else the empty string."""
    announced = checkpoint.announced
    kept = f"{checkpoints}/{announced.folder}"
    # The folders of a sidecar on another machine cannot be looked at, so its log is believed.
    is_there = not os.path.isdir(checkpoints) or is_intact(Path(kept), checkpoint)
    if checkpoint.is_available and is_there and not checkpoint.is_awaited:
        return kept
    return announced.path if announced.path and is_intact(Path(announced.path), checkpoint) else ""


def _located(source: Source, decision: Decision) -> Decision:
    run, checkpoint, checkpoints = decision.run, decision.checkpoint, source.checkpoints()
    if run is None or checkpoint is None or checkpoint.is_prompt:
        return decision
    saved_at = checkpoint.announced.path
    if not (path := _folder_of(checkpoints, checkpoint) or (saved_at if is_url(saved_at) else "")):
        steps = sorted({each.step for each in usable(run) if _folder_of(checkpoints, each)})
        name = decision.shipment.candidate
        trainer = f", and {saved_at} no longer has them" if saved_at else ""
        cure = f"choose a step that is kept: {listed(map(str, steps), 20, 'or')}" if steps else "none is kept"
        raise InputError(f"the weights of {name} are gone: the sidecar has no copy{trainer}; {cure}")
    return replace(decision, path=path)


def score_record(source: Source, decision: Decision) -> dict[str, Any]:
    """What goes with an export: the policy's scores on each set, and that set's wear. It quotes no case."""
    run, state, ledger, sets = decision.run, decision.state, Ledger(source), {}
    for track in run.sets if run else ():
        checkpoint = decision.checkpoint or Checkpoint.unannounced(decision.step)
        while checkpoint.copy_of:
            checkpoint = checkpoint.copy_of
        is_start = decision.is_the_start or (run is not None and is_the_start(run, checkpoint))
        places = (0,) if is_start and track.reads else vouching_reads(track, checkpoint)
        read = track.reads[places[0]] if len(places) == 1 else None
        values, key = read_values(read.verdict if read else None), state.set_key(track)
        sets[track.name] = {
            **{name: values[name] for name in ("score", "score_low", "score_high", "versus_baseline")},
            "state": read.state if read else None,
            "lower_is_better": track.scale.lower_is_better,
            "frozen_set": key if isinstance(key, str) else None,
            "protocol": track.protocol,
            "wear": asdict(ledger.of(key)) if key else None,
        }
    return {
        "checkpoint": decision.shipment.candidate,
        "run": run.label if run else None,
        "run_id": run.id if run else None,
        "seed": run.seed if run else None,
        "group": (run and run.info.group) or None,
        "step": decision.step,
        "chosen_on_score": decision.selection is not None,
        "sets": sets,
    }


def record_proposal(data: Path, address: str | None, name: str, preferences: Preferences = DEFAULTS) -> None:
    """Enter the sweep's proposal in the ledger, if its score chose it and it is not there yet."""
    with open_source(data, address) as source:
        logged = open_sweep(source, name)
        analysis = analyse(logged.sweep, preferences)
    if analysis.axis == "score" and analysis.choice.proposal:
        record(data, address, _selection(logged, analysis, analysis.choice.proposal, "proposal"))


def _of_a_sweep(
    logged: LoggedSweep, wanted: str | None, preferences: Preferences, *, override: bool
) -> Decision:
    analysis = analyse(logged.sweep, preferences)
    name = _proposed(analysis) if wanted is None else logged.name_for(wanted)
    if (chosen := analysis.policy(name)) is None:
        why = next((each.reason for each in analysis.aligned.missing if each.name == name), "it was not read")
        raise InputError(f"{name} cannot ship: {why}")
    flags = accepted_flags(name, chosen.first.prompt, preferences)
    axis = analysis.axis if chosen is analysis.choice.proposal else BY_HAND
    selection, among_tied = None, False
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
    if candidate.unread_on:
        warnings.append(f"It has no usable read on {set_names(candidate.unread_on)}.")
    if axis == BY_HAND and analysis.proposal:
        warnings.append(f"The report proposes {analysis.proposal}.")
    run, is_start = logged.state.runs.get(candidate.run_id, logged.first_run), candidate.kind == "baseline"
    checkpoint = run.start if run and is_start else checkpoint
    step = candidate.step or 0
    return Decision(
        shipment, selection, logged.state, run, checkpoint, step, candidate.prompt, is_start, warnings
    )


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


def _of_a_run(
    source: Source, model: ReadModel, run: RunState, which: str | None, preferences: Preferences
) -> Decision:
    """Decides on one of a run's checkpoints. To pick one for its frozen score is a selection."""
    state, target = model.state, model.comparable_target(run)
    reads = {read.step: read for read in target.reads if read.score is not None and read.is_sound}
    usual = run.winner.step if run.winner and run.winner.step in reads else max(reads, default=0)
    checkpoint, warnings = _pick(source, run, target, which, usual)
    at, name = checkpoint.step, f"{run.label}@{checkpoint.step}"
    is_start = checkpoint is run.start or (not checkpoint.id and not at and not run.target.submitted)
    prompt = checkpoint.announced.prompt if checkpoint.is_prompt else (is_start and run.info.prompt) or None
    shipment = Shipment(
        sweep=run.info.sweep,
        candidate=name,
        run_id=run.id,
        checkpoint_id=checkpoint.id,
        axis=BY_HAND,
        flags=accepted_flags(name, prompt, preferences),
    )
    held: list[str] = []
    unread: list[str] = []
    if checkpoint.is_earlier_policy:
        held, unread = check_winner(state, model, run)
    elif not is_start:
        held = fallen_on(run.tracks.values(), at)
        unread = [track.name for track in run.sets if track.guards and not is_vouched_for(track, checkpoint)]
    if held:
        warnings.append(f"It is from within a fall, and is held on {set_names(held)}.")
    if unread:
        warnings.append(f"It has no usable read on {set_names(unread)}.")
    sign = -1 if run.target.scale.lower_is_better else 1
    merits = {step: sign * (read.score or 0) for step, read in reads.items()}
    selection = None
    if at in reads and len(reads) > 1 and (which == BEST or merits[at] > merits[usual]):
        best_first = sorted(reads, key=lambda each: -merits[each])
        others = [each for each in dict.fromkeys([usual, *best_first[:NOISE_READS]]) if each != at]
        noises = _noises(model, run, reads[at], [reads[each] for each in others])
        shipment.axis = "score"
        # Where the run's own result is held, going back from it needs no measured lead.
        shipment.override = not run.hold and 0 < merits[at] - merits[usual] <= RESOLVED_ERRORS * noises[0]
        noise = float(np.median(noises))
        close = in_contention(np.array([merits[each] for each in best_first]), noise)
        options = [f"{run.id}@{best_first[each]}" for each in close]
        made = Selection(kind="checkpoint", sweep=run.info.sweep, chosen=name, options=options, noise=noise)
        selection = selection_event(
            made, state.set_key(run.target), [run.id, str(reads[at].read_id), *options]
        )
    own = checkpoint if checkpoint.id else None
    return Decision(shipment, selection, state, run, own, at, prompt, is_start, warnings)


def _pick(
    source: Source, run: RunState, target: Track, which: str | None, usual: int
) -> tuple[Checkpoint, list[str]]:
    """The checkpoint that is meant, with any caveat. With nothing after the run's name, it is the winner."""
    if which is None and run.winner and (run.winner.nominated or not target.submitted):
        return run.winner, [] if run.ended else [
            f"{run.label} has not ended, so this is its latest checkpoint."
        ]
    found = find_checkpoint(run, which or str(usual), target)
    if which != BEST:
        return found, []
    # The trainer may still have a better one than the sidecar has.
    checkpoints, best = source.checkpoints(), best_checkpoint(run, policies(run), target) or found
    left = (one for one in policies(run) if not one.id or one.is_prompt or _folder_of(checkpoints, one))
    kept = best_checkpoint(run, left, target) or found
    return kept, [] if kept.step == best.step else [f"Step {best.step} was better, but its weights are gone."]


def _noises(model: ReadModel, run: RunState, chosen: JudgedRead, others: list[JudgedRead]) -> list[float]:
    """Pair by pair, since reads on a budget have few cases in common, or none."""
    reads = [model.state.reads[each.read_id] for each in (chosen, *others)]
    first, *rest = model.scores(reads, model.state.leaked_cases(run, run.target)).values()
    clusters = number_clusters(map(first.clusters.get, first.by_case))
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
