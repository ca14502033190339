"""Loading a frozen set and naming it by its content."""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.inputs.cells import label
from holdlight_sidecar.inputs.chunk import column_key
from holdlight_sidecar.sets.case import Case
from holdlight_sidecar.sets.columns import Columns, Row, choose_columns
from holdlight_sidecar.sets.options import FrozenOptions
from holdlight_sidecar.sets.rows import make_cases
from holdlight_sidecar.sets.sources import read_source

__all__ = ["FrozenOptions", "FrozenSet", "load_frozen"]

MAX_ROWS = 200_000
_CANONICAL = json.JSONEncoder(sort_keys=True, ensure_ascii=False, separators=(",", ":"))


@dataclass(frozen=True)
class FrozenSet:
    cases: tuple[Case, ...]
    fingerprint: str
    """A hash of the cases. Format, row order and the names of the prompt and answer columns do not count."""
    source: str = ""
    layout: str = ""
    columns: dict[str, str] = field(default_factory=dict)
    """The column that each of prompt, answer, id, slice, cluster and choices came from."""
    rows: int = 0
    duplicates: int = 0
    notes: tuple[str, ...] = ()


def load_frozen(source: str, options: FrozenOptions | None = None) -> FrozenSet:
    options = options or FrozenOptions()
    rows, layout = _read_rows(source, options)
    columns = choose_columns(source, [row for _, row in rows], options)
    distinct = _distinct(
        source, [place for place, _ in rows], make_cases(source, rows, columns, options), columns
    )
    kept = list(distinct)
    if options.limit:
        lowest = set(sorted(kept, key=_hash)[: options.limit])
        kept = [case_id for case_id in kept if case_id in lowest]
    cases = tuple(distinct[case_id][0] for case_id in kept)
    names = {role: ".".join(column) for role, column in columns.roles.items()}
    for role, several in (("prompt", list(columns.template.values())), ("choices", columns.lettered)):
        if several:
            names[role] = ", ".join(map(".".join, several))
    return FrozenSet(
        cases=cases,
        fingerprint=_hash(sorted(distinct[case_id][1] for case_id in kept)),
        source=source,
        layout=layout,
        columns=names,
        rows=len(rows),
        duplicates=len(rows) - len(distinct),
        notes=(*columns.notes, *_notes(cases)),
    )


def _read_rows(source: str, options: FrozenOptions) -> tuple[list[tuple[str, Row]], str]:
    rows: list[tuple[str, Row]] = []
    layout = ""
    for chunk in read_source(source, options):
        rows += islice(chunk.records(), MAX_ROWS + 1 - len(rows))
        layout = chunk.layout
        if len(rows) > MAX_ROWS:
            raise InputError(f"{source}: past the limit of {MAX_ROWS:,} rows; save a part of it")
    if not rows:
        raise InputError(f"{source}: has no rows; check that it was saved whole")
    return rows, layout


def _distinct(
    source: str, places: Sequence[str], cases: Sequence[Case], columns: Columns
) -> dict[str, tuple[Case, str]]:
    """Each distinct case by its id, with the hash of all that a grader or a statistic can see of it."""
    has_role = {column[0] for column in columns.roles.values() if len(column) == 1}
    copies: dict[str, list[tuple[str, Case]]] = {}
    owners: dict[str, tuple[str, str]] = {}
    for place, case in zip(places, cases, strict=True):
        others = _as_typed({name: value for name, value in case.extra.items() if name not in has_role})
        try:
            # Without an answer, the other columns (tests, a rubric) are what tells two cases apart.
            content = _hash([case.prompt, case.answer or others])
            case = case if case.id else replace(case, id=content[:16])
            whole = _hash([case.id, content, case.slice, case.cluster, others])
        except UnicodeEncodeError:
            raise InputError(f"{source}, {place}: has half of a Unicode surrogate pair; remove it") from None
        first_place, first_content = owners.setdefault(case.id, (place, content))
        if first_content != content:
            raise InputError(
                f"{source}, {place}: a different case on {first_place} has the same id; "
                "make the ids unique, or give --id-column none"
            )
        copies.setdefault(content, []).append((whole, case))
    # The lowest hash stands for its copies, so that the order of the rows does not matter.
    chosen = (min(same, key=lambda copy: copy[0]) for same in copies.values())
    return {case.id: (case, whole) for whole, case in chosen}


def _as_typed(value: Any) -> Any:
    """The same whether it came from CSV, where 2 is text and a missing cell is blank, or from JSON."""
    if isinstance(value, dict):
        pairs = ((column_key(name), _as_typed(inner)) for name, inner in value.items())
        return sorted((pair for pair in pairs if pair[1] is not None), key=lambda pair: pair[0])
    return list(map(_as_typed, value)) if isinstance(value, list) else label(value)


def _hash(value: object) -> str:
    return hashlib.sha256(_CANONICAL.encode(value).encode()).hexdigest()


def _notes(cases: Sequence[Case]) -> list[str]:
    prompts = Counter(str(case.prompt) for case in cases if case.answer)
    conflicts = sum(count > 1 for count in prompts.values())
    return [f"prompts that appear with more than one answer, all kept: {conflicts:,}"] if conflicts else []
