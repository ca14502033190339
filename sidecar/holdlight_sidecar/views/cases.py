"""A read beside its reference, case by case. For the operator only: this quotes the frozen set."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from importlib.resources import files
from typing import Any, Literal

from holdlight_sidecar.views.records import Queries
from holdlight_sidecar.views.timeline import Moment, Timeline

Change = Literal["worse", "unscorable", "better", "same", "unpaired"]
"""`unscorable` had a score and has none now; `unpaired` has no earlier score to compare with."""
FLIPS: tuple[Change, ...] = ("worse", "unscorable", "better")
EVERY_CHANGE: tuple[Change, ...] = (*FLIPS, "same", "unpaired")

_PAIRS = files(__package__).joinpath("cases.sql").read_text()
_WANTED = """list_contains($6::VARCHAR[], change) AND ($7 = '' OR contains(
    lower(concat_ws(chr(10), case_id, slice, prompt, answer, before_texts, now_texts)), lower($7)))"""
# One row for each change at least, so that the counts arrive even where nothing is wanted.
_PAGE = f"""
, ranked AS (
    SELECT * EXCLUDE (before_texts, now_texts), {_WANTED} AS wanted,
        count(*) OVER (PARTITION BY change) AS of_change FROM pairs
)
SELECT *,
    count(*) FILTER (wanted) OVER () AS matching,
    row_number() OVER (
        ORDER BY wanted DESC, list_position($6::VARCHAR[], change), abs(usual - now.score) DESC, usual DESC,
            position, case_id
    ) AS place
FROM ranked
QUALIFY wanted AND place <= $8 OR row_number() OVER (PARTITION BY change) = 1
ORDER BY place
"""


@dataclass(frozen=True)
class Answer:
    """A case in one read: its mean score, and the one sample that shows the change best."""

    step: int
    score: float | None
    completion: str | None
    """None for submitted scores."""
    truncated: bool
    fault: str | None


@dataclass(frozen=True)
class CasePair:
    case_id: str
    slice: str | None
    prompt: str | None
    answer: str | None
    change: Change
    usual: float | None
    """The case's mean over the reads of the reference."""
    before: Answer | None
    now: Answer
    leaked: bool


@dataclass(frozen=True)
class Comparison:
    counts: Counter[Change]
    """Of all the cases in the read."""
    matching: int
    cases: list[CasePair]
    """In the order of `changes`; within each, those furthest from their usual score come first."""


def compare_cases(
    source: Queries,
    history: Timeline,
    moment: Moment,
    *,
    changes: Collection[Change] = FLIPS,
    search: str = "",
    limit: int = 500,
) -> Comparison:
    """The read of `moment` against the last good read, or else the latest of the reference with the case."""
    issued = moment.issued
    if not issued.read_id:
        return Comparison(Counter(), 0, [])
    reference = [each for each in issued.reference_read_ids if each != issued.read_id]
    shown = issued.last_good_read_id if issued.last_good_read_id in reference else 0
    read_ids = [*reference, issued.read_id]
    sign = -1 if moment.scale.lower_is_better else 1
    parameters = [read_ids, issued.read_id, shown, sign, moment.frozen_set, list(changes), search, limit]
    # A read's samples lie between its start and its verdict. Literal bounds spare a scan of the rest.
    sql = _PAIRS.format(first=min(read_ids), last=moment.seq) + _PAGE
    rows = source.query(sql, parameters).to_pylist()
    steps = {each.issued.read_id: each.step for each in history.moments if each.seq <= moment.seq}
    leaked = {
        leak.case_id
        for leak in history.leaks
        if leak.seq < moment.seq and leak.frozen_set == moment.frozen_set
    }

    def answer(side: dict[str, Any], which: str) -> Answer:
        sample = side[which]
        truncated = sample["finish_reason"] == "length"
        return Answer(steps[side["read_id"]], side["score"], sample["completion"], truncated, sample["fault"])

    def pair(row: dict[str, Any]) -> CasePair:
        earlier, later = ("worst", "best") if row["change"] == "better" else ("best", "worst")
        return CasePair(
            **{name: row[name] for name in ("case_id", "slice", "prompt", "answer", "change", "usual")},
            before=answer(row["before"], earlier) if row["before"] else None,
            now=answer(row["now"], later),
            leaked=row["case_id"] in leaked,
        )

    return Comparison(
        counts=Counter({row["change"]: row["of_change"] for row in rows}),
        matching=rows[0]["matching"] if rows else 0,
        cases=[pair(row) for row in rows if row["wanted"] and row["place"] <= limit],
    )
