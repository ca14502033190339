"""Giving a score table's candidates their prompts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.scores.files import split_step
from holdlight_sidecar.scores.prompt_table import PromptRow, load_prompts, match_prompts
from holdlight_sidecar.sweeps.model import Candidate, Sweep
from holdlight_sidecar.sweeps.phrases import listed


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
        found = [row for name in (start.name, run, "baseline") for row in _match(own, name, step, path)]
        found += [row for row in own if row.step == step and row.run in matched]
        matched |= {start.name: found[0]} if found else {}
    everyone = [*filter(None, [start]), *sweep.candidates]
    lacking = [each.name for each in everyone if each.name not in matched]
    return replace(
        sweep,
        candidates=[_described(each, matched) for each in sweep.candidates],
        baseline=start and _described(start, matched),
        notes=[*sweep.notes, *[f"{path.name} has no prompt for {listed(lacking)}."] * bool(lacking)],
    )


def _match(rows: Sequence[PromptRow], name: str, step: int, path: Path) -> list[PromptRow]:
    return list(match_prompts(rows, {name: step}, path).values())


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
