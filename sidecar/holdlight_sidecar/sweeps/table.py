"""A sweep is loaded from a score table here. Each run's winner is its last step."""

import re
import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from math import isnan
from os.path import commonprefix
from pathlib import Path

import numpy as np

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.scores.files import split_step
from holdlight_sidecar.scores.prompt_table import PromptRow, load_prompts, match_prompts
from holdlight_sidecar.scores.run_names import methods, picked_runs, split_seed
from holdlight_sidecar.scores.table import ScoreTable, load_score_sets
from holdlight_sidecar.stats.hold import Design, Recorded, backtest_sets
from holdlight_sidecar.stats.seeds import means
from holdlight_sidecar.sweeps.model import Candidate, Missing, Sweep
from holdlight_sidecar.sweeps.policies import align, find_ties
from holdlight_sidecar.text import counted, listed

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
    """Loads a table. `runs` are names, prefixes or glob patterns, and `baseline` is `RUN[@STEP]`."""
    table, *others = load_score_sets(path).values()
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
    sweep = sweep_of(path, start, winners, table.clusters(), lower_is_better=lower_is_better)
    sweep = replace(sweep, notes=[*notes, *sweep.notes], set_name=table.set_name)
    if start is None:
        sweep = _with_first_steps(sweep, table)
    if prompts is not None:
        sweep = with_prompts(sweep, prompts)
    method = methods([each.name for each in sweep.candidates if each.kind == "seed"])
    sweep = replace(sweep, candidates=[replace(e, group=method.get(e.name, "")) for e in sweep.candidates])
    further = [
        (each, found) for each in others if (found := _on_set(sweep, each, named_start=start is not None))
    ]
    held = [
        replace(e, held_on=_held_on(e, [(table, sweep), *further], start is not None))
        for e in sweep.candidates
    ]
    return replace(sweep, candidates=held, other_sets=[found for _, found in further])


def sweep_of(
    path: Path,
    baseline: Candidate | None,
    winners: Sequence[Candidate],
    clusters: Mapping[str, str],
    *,
    lower_is_better: bool = False,
) -> Sweep:
    """A sweep of these reads, on the cases that they share and on the scale that their scores show."""
    baseline, winners, notes = on_shared_cases(path, baseline, winners)
    sweep = Sweep(path.name, winners, baseline, clusters=clusters, notes=notes)
    by_case = (scores for candidate in sweep.everyone for scores in candidate.samples.values())
    scores = np.fromiter(chain.from_iterable(by_case), float)
    if np.isnan(scores).all():
        raise InputError(f"{sweep.name}: every score of these runs is blank; fill in the score column")
    low, high = float(np.nanmin(scores)), float(np.nanmax(scores))
    if max(-low, high) > 1e100:
        raise InputError(f"{sweep.name}: a score is infinite or nearly so; leave it blank if it has none")
    # Scores that fit in 0 to 1 are taken to have that range; others, the range that was seen.
    if low >= 0 and high <= 1:
        low, high = 0.0, 1.0
    return replace(sweep, low=low, high=high if high > low else low + 1, lower_is_better=lower_is_better)


def _on_set(sweep: Sweep, table: ScoreTable, *, named_start: bool) -> Sweep | None:
    """The same candidates on another set, each at its winner's step or else at its last read before that."""

    def reread(candidate: Candidate) -> Candidate | None:
        run = candidate.name if candidate.name in table.names else split_step(candidate.name)[0]
        steps = table.steps(run) if run in table.names else []
        step = max((step for step in steps if step <= (candidate.step or 0)), default=None)
        return None if step is None else replace(candidate, samples=table.read(run, step).by_case, step=step)

    reads = {each.name: reread(each) for each in sweep.candidates}
    start = reread(sweep.baseline) if sweep.baseline and named_start else None
    winners = list(filter(None, reads.values()))
    if all(isnan(score) for each in winners for scores in each.samples.values() for score in scores):
        return None
    try:
        found = sweep_of(table.path, start, winners, table.clusters(), lower_is_better=sweep.lower_is_better)
    except InputError as error:
        raise InputError(f"set {table.set_name}: {error}") from None
    found = found if start else _with_first_steps(found, table)
    unread = [
        Missing(name, None, "failed", "it was not read") for name, read in reads.items() if read is None
    ]
    return replace(found, missing=[*found.missing, *unread], set_name=table.set_name)


def _held_on(winner: Candidate, sets: Sequence[tuple[ScoreTable, Sweep]], named_start: bool) -> list[str]:
    """The sets on which the hold rule, replayed over the run's reads, ends on a hold."""
    recorded = {}
    for table, sweep in sets:
        if winner.name not in table.names:
            continue
        run = table.run(winner.name)
        reached = run.steps <= (winner.step or 0)
        steps, scores, present = run.steps[reached].tolist(), run.scores[reached], run.samples[reached] > 0
        if named_start and sweep.baseline:
            start = [means(np.array(sweep.baseline.samples.get(case, [])), 0) for case in run.case_ids]
            steps, scores = [-1, *steps], np.vstack([start, scores])
            present = np.vstack([~np.isnan(start), present])
        groups = [cluster or f"\0{case}" for case, cluster in enumerate(run.clusters or ())]
        design = Design(
            len(run.case_ids),
            np.unique(groups, return_inverse=True)[1] if groups else None,
            run.slices,
            low=float(np.nanmin(scores, initial=sweep.low)),
            high=float(np.nanmax(scores, initial=sweep.high)),
            higher_is_better=not sweep.lower_is_better,
            planned_reads=len(steps),
        )
        if steps:
            recorded[table.set_name] = Recorded(design, steps, scores, present)
    if len(recorded) == 1 and not _may_end_on_a_hold(*recorded.values()):
        return []
    latest = {name: verdict for _, found in backtest_sets(recorded) for name, (_, verdict) in found.items()}
    return [name for name, verdict in latest.items() if verdict.state == "hold"]


def _may_end_on_a_hold(run: Recorded) -> bool:
    """A replay is slow, and a set that ends within half the tolerance of its best read has not fallen."""
    design = run.design
    merits = means(run.scores, 1) * (1 if design.higher_is_better else -1)
    is_near_its_best = (
        np.nanmax(merits, initial=-np.inf) - merits[-1] < design.tolerance * (design.high - design.low) / 2
    )
    return design.slices is not None or not is_near_its_best


def _picked(table: ScoreTable, patterns: Sequence[str]) -> list[str]:
    picked = set()
    for pattern in patterns:
        if not (found := picked_runs(table.names, pattern)):
            raise InputError(
                f"{table.path}: no run matches --runs {pattern!r}; it has {listed(table.names, 30)}"
            )
        picked.update(found)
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


def _with_first_steps(sweep: Sweep, table: ScoreTable) -> Sweep:
    """Where every run begins at one step and at one level, those reads together are the baseline."""
    starts = {table.steps(each.name)[0] for each in sweep.candidates}
    if len(starts) > 1 or {each.step for each in sweep.candidates} == starts:
        return sweep
    [step] = starts
    firsts = [_candidate(table, each.name, step) for each in sweep.candidates]
    aligned = align(replace(sweep, candidates=firsts))
    count = len(aligned.policies)
    if (
        count > 1
        and len(find_ties(aligned.policies, aligned.cases, _DIFFERENT_STARTS / count**2).tied) < count
    ):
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


def on_shared_cases(
    path: Path, baseline: Candidate | None, winners: Sequence[Candidate]
) -> tuple[Candidate | None, list[Candidate], list[str]]:
    """Keeps the runs to the cases that they share, with a sentence for each thing left out."""
    notes = []
    groups = _benchmarks([*filter(None, [baseline]), *winners])
    if len(groups) > 1:
        others = [each.name for group in groups[1:] for each in group]
        if baseline is None:
            picks = listed((f"--runs {_pattern(group, winners)}" for group in groups), 10, "or")
            raise InputError(
                f"{path}: its runs were scored on {len(groups)} sets of cases with no id in common, and "
                f"cannot be compared; pick one set with {picks}"
            )
        if len(groups[0]) == 1:
            raise InputError(
                f"{path}: the baseline {baseline.name} has no case id in common with {listed(others)}; "
                "cases are paired by id, so give them the same ids"
            )
        notes.append(f"Left out, as they share no case with the baseline: {listed(others)}.")
    everyone = groups[0]
    # A run with half of the cases or fewer is set aside later, and must not cut the others down.
    fullest = max(everyone, key=lambda each: len(each.samples)).samples.keys()
    whole = [each for each in everyone if 2 * len(fullest & each.samples.keys()) > len(fullest)]
    shared = set(fullest).intersection(*(each.samples for each in whole))
    if lost := len(set().union(*(each.samples for each in whole))) - len(shared):
        if len(shared) < 2:
            raise InputError(f"{path}: these runs have almost no case in common; pick some with --runs")
        notes.append(
            f"Every figure is on the {counted(len(shared), 'case')} that these runs share, leaving out "
            f"{lost:,} that only some have."
        )
        everyone = [
            replace(each, samples={case: each.samples[case] for case in shared & each.samples.keys()})
            for each in everyone
        ]
    return (everyone[0], everyone[1:], notes) if baseline else (None, everyone, notes)


def _benchmarks(everyone: Sequence[Candidate]) -> list[list[Candidate]]:
    groups: list[tuple[set[str], list[Candidate]]] = []
    for each in everyone:
        if group := next((group for group in groups if not group[0].isdisjoint(each.samples)), None):
            group[0].update(each.samples)
            group[1].append(each)
        else:
            groups.append((set(each.samples), [each]))
    return [members for _, members in groups]


def _pattern(group: Sequence[Candidate], everyone: Sequence[Candidate]) -> str:
    names = [each.name for each in group]
    prefix = commonprefix(names)  # noqa: RUF071 (names, not paths)
    if len(names) > 1 and sum(each.name.startswith(prefix) for each in everyone) == len(names):
        return shlex.quote(f"{prefix}*")
    return shlex.join(names[:10])


def with_prompts(sweep: Sweep, path: Path) -> Sweep:
    rows, start = load_prompts(path), sweep.baseline
    matched = match_prompts(rows, {each.name: each.step or 0 for each in sweep.candidates}, path)
    if not matched:
        raise InputError(
            f"{path}: none of its prompts is for these runs; give it a run column with names such as "
            f"{sweep.candidates[0].name!r}"
        )
    if start:
        run, step = split_step(start.name)[0], start.step or 0
        # A seed's row that names no step is its winner's.
        own = [row for row in rows if row not in matched.values()]
        names = (start.name, run, "baseline")
        found = [row for name in names for row in match_prompts(own, {name: step}, path).values()]
        found += [row for row in own if row.step == step and row.run in matched]
        matched |= {start.name: found[0]} if found else {}
    lacking = [candidate.name for candidate in sweep.everyone if candidate.name not in matched]
    return replace(
        sweep,
        candidates=[_described(each, matched) for each in sweep.candidates],
        baseline=start and _described(start, matched),
        notes=[*sweep.notes, *([f"{path.name} has no prompt for {listed(lacking)}."] if lacking else [])],
    )


def _described(candidate: Candidate, rows: Mapping[str, PromptRow]) -> Candidate:
    if (row := rows.get(candidate.name)) is None:
        return candidate
    return replace(
        candidate,
        kind="entered" if row.entered and candidate.kind == "seed" else candidate.kind,
        prompt=row.prompt,
        prompt_tokens=row.prompt_tokens,
        completion_tokens=row.completion_tokens,
        latencies=row.latencies,
        author=row.author,
        rating=row.rating,
    )
