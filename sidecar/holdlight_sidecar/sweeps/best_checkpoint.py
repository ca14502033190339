"""Shipping one of a run's checkpoints. To pick one for its frozen score is a selection."""

import numpy as np

from holdlight.v1.sweeps_pb2 import Selection, Shipment
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.runs.state import RunState, State
from holdlight_sidecar.runs.track import JudgedRead
from holdlight_sidecar.source import Source
from holdlight_sidecar.stats.optimism import RESOLVED_ERRORS, in_contention, noise_among
from holdlight_sidecar.sweeps.preferences import Preferences
from holdlight_sidecar.sweeps.samples import load_samples
from holdlight_sidecar.sweeps.selections import selection_event
from holdlight_sidecar.sweeps.shipping import BY_HAND, Decision, accepted_flags
from holdlight_sidecar.views.folded import fold_runs

NOISE_READS = 8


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
