"""A sweep from a score table. Each run's winner is its last step."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import chain
from pathlib import Path

import numpy as np

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.scores.files import split_step
from holdlight_sidecar.scores.run_names import methods, split_seed
from holdlight_sidecar.scores.table import ScoreTable, load_scores
from holdlight_sidecar.sweeps.contenders import gather
from holdlight_sidecar.sweeps.model import Candidate, Missing, Sweep
from holdlight_sidecar.sweeps.phrases import listed
from holdlight_sidecar.sweeps.table_cases import on_shared_cases
from holdlight_sidecar.sweeps.table_prompts import with_prompts
from holdlight_sidecar.sweeps.ties import find_ties

_BASELINE_NAME = re.compile(r"(.*/)?(base|baseline|base[_ -]model)", re.IGNORECASE)
_DIFFERENT_STARTS = 0.001  # The chance of refusing first reads that really are of one model.


def load_table_sweep(
    path: Path,
    *,
    baseline: str | None = None,
    prompts: Path | None = None,
    runs: Sequence[str] = (),
    lower_is_better: bool = False,
) -> Sweep:
    """`runs` are names, prefixes or glob patterns, and `baseline` is `RUN[@STEP]`."""
    table = load_scores(path)
    names, notes = _picked(table, runs), []
    named = [name for name in names if _BASELINE_NAME.fullmatch(name)]
    named = named or [name for name in table.names if "/" not in name and _BASELINE_NAME.fullmatch(name)]
    if baseline is None and len(named) > 1:
        raise InputError(
            f"{path}: {listed(named)} each look like a baseline; pick --runs, or name a --baseline"
        )
    if baseline is None and named and names != named:
        baseline = named[0]
        notes.append(f"The run named {baseline} serves as the baseline.")
    start = _named_baseline(table, baseline) if baseline is not None else None
    winners = [_candidate(table, name, table.steps(name)[-1]) for name in names]
    winners = [each for each in winners if not (start and each.name == start.name)]
    if not winners:
        raise InputError(f"{path}: has no run besides the baseline; add the seeds' runs, or pick more --runs")
    start, winners, remarks = on_shared_cases(path, start, winners)
    sweep = Sweep(path.name, winners, start, clusters=table.clusters(), notes=[*notes, *remarks])
    sweep = _with_scale(sweep, lower_is_better)
    if start is None:
        sweep = _with_first_steps(sweep, table)
    if prompts is not None:
        sweep = with_prompts(sweep, prompts)
    method = methods([each.name for each in sweep.candidates if each.kind == "seed"])
    return replace(sweep, candidates=[replace(e, method=method.get(e.name, "")) for e in sweep.candidates])


def _picked(table: ScoreTable, patterns: Sequence[str]) -> list[str]:
    picked = set()
    for pattern in patterns:
        found = {pattern} & set(table.names) or {
            name
            for name in table.names
            if fnmatchcase(name, pattern) or f"/{pattern.strip('/')}/" in f"/{name}/"
        }
        found = found or {name for name in table.names if split_seed(name, table.names)[0] == pattern}
        if not found:
            raise InputError(
                f"{table.path}: no run matches --runs {pattern!r}; it has {listed(table.names, 30)}"
            )
        picked |= found
    return sorted(picked or table.names)


def _candidate(table: ScoreTable, name: str, step: int) -> Candidate:
    return Candidate(
        name, "seed", table.read(name, step).by_case, seed=split_seed(name, table.names)[1], step=step
    )


def _named_baseline(table: ScoreTable, wanted: str) -> Candidate:
    name, step = (wanted, None) if wanted in table.names else split_step(wanted)
    if name not in table.names:
        raise InputError(
            f"{table.path}: has no run {name!r} for --baseline; name one of {listed(table.names, 30)}"
        )
    steps = table.steps(name)
    if step is not None and step not in steps:
        raise InputError(f"{table.path}: run {name} has no step {step}; it has {listed(map(str, steps), 30)}")
    read = _candidate(table, name, steps[-1] if step is None else step)
    # A run that went on from the baseline's step is still a seed.
    return replace(read, kind="baseline", seed=None, name=name if read.step == steps[-1] else wanted)


def _with_scale(sweep: Sweep, lower_is_better: bool) -> Sweep:
    """Scores that fit in 0 to 1 are taken to have that range; others, the range that was seen."""
    everyone = [*filter(None, [sweep.baseline]), *sweep.candidates]
    scores = np.fromiter(chain.from_iterable(s for each in everyone for s in each.samples.values()), float)
    if np.isnan(scores).all():
        raise InputError(f"{sweep.name}: every score of these runs is blank; fill in the score column")
    low, high = float(np.nanmin(scores)), float(np.nanmax(scores))
    if max(-low, high) > 1e100:
        raise InputError(f"{sweep.name}: a score is infinite or nearly so; leave it blank if it has none")
    if low >= 0 and high <= 1:
        low, high = 0.0, 1.0
    return replace(sweep, low=low, high=high if high > low else low + 1, lower_is_better=lower_is_better)


def _with_first_steps(sweep: Sweep, table: ScoreTable) -> Sweep:
    """Where every run begins at one step and at one level, those reads together are the baseline."""
    starts = {table.steps(each.name)[0] for each in sweep.candidates}
    if len(starts) > 1 or {each.step for each in sweep.candidates} == starts:
        return sweep
    [step] = starts
    firsts = [_candidate(table, each.name, step) for each in sweep.candidates]
    field = gather(replace(sweep, candidates=firsts))
    count = len(field.contenders)
    if count > 1 and len(find_ties(field.contenders, field.cases, _DIFFERENT_STARTS / count**2).tied) < count:
        note = f"The runs already differ at step {step}, so that is no baseline for them all."
        return replace(sweep, notes=[*sweep.notes, note])
    samples: dict[str, list[float]] = defaultdict(list)
    for each in firsts:
        for case in each.samples.keys() & sweep.candidates[0].samples.keys():
            samples[case] += each.samples[case]
    stopped = [each for each in sweep.candidates if each.step == step]
    return replace(
        sweep,
        baseline=Candidate("baseline", "baseline", dict(samples), step=step),
        candidates=[each for each in sweep.candidates if each.step != step],
        missing=[
            Missing(each.name, each.seed, "failed", f"it has no read after step {step}") for each in stopped
        ],
        notes=[
            *sweep.notes,
            f"The baseline is the runs' first step, {step}, with their reads of it averaged.",
        ],
    )
