"""Choosing among a sweep's candidates, and what each choice adds to the ledger."""

from dataclasses import dataclass
from pathlib import Path

from holdlight.v1.events_pb2 import Event
from holdlight.v1.sweeps_pb2 import Selection, Shipment
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.recording import record
from holdlight_sidecar.source import open_source
from holdlight_sidecar.sweeps.analysis import Analysis, analyse
from holdlight_sidecar.sweeps.contenders import Contender
from holdlight_sidecar.sweeps.inventory.gaming import find_flags
from holdlight_sidecar.sweeps.logged import LoggedSweep, open_sweep
from holdlight_sidecar.sweeps.phrases import listed
from holdlight_sidecar.sweeps.preferences import DEFAULTS, Preferences
from holdlight_sidecar.sweeps.selections import contention, option_key, selection_event

BY_HAND = "owner"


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
    if (chosen := analysis.contender(name)) is None:
        why = next((each.reason for each in analysis.field.missing if each.name == name), "it was not read")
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
    warnings = [f"Its run ended on a hold; see `holdlight report {candidate.run_id}`."] * candidate.held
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


def _outscored(analysis: Analysis, chosen: Contender) -> list[str] | None:
    """Those that it beats within the noise. None unless the score is what speaks for it."""
    proposal, field, ties = analysis.choice.proposal, analysis.field, analysis.ties
    if ties is None or chosen is field.baseline:
        return None
    if proposal is None or proposal is field.baseline:
        if chosen is not ties.highest:
            return None
        rivals = [*(each for each in ties.tied if each is not chosen), *filter(None, [proposal])]
    else:
        rivals = [proposal]
    leads = {each.name: field.cases.difference(chosen.merit, each.merit, ties.alpha) for each in rivals}
    ahead = {name: lead for name, lead in leads.items() if lead and lead.delta > 0}
    return [name for name, lead in ahead.items() if lead.direction <= 0] if ahead else None


def _selection(logged: LoggedSweep, analysis: Analysis, chosen: Contender, kind: str) -> Event:
    options, noise = contention(analysis.field)
    selection = Selection(
        kind=kind, sweep=logged.sweep.name, chosen=chosen.name, options=options, noise=noise
    )
    return selection_event(selection, logged.set_key, [option_key(chosen.first), *sorted(options)])
