"""Keeping a table's runs to the cases that they share, and its benchmarks apart."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from os.path import commonprefix
from pathlib import Path

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.sweeps.model import Candidate
from holdlight_sidecar.sweeps.phrases import counted, listed


def on_shared_cases(
    path: Path, baseline: Candidate | None, winners: Sequence[Candidate]
) -> tuple[Candidate | None, list[Candidate], list[str]]:
    """With a sentence for each thing that was left out."""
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
