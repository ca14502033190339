"""A read beside its reference, case by case. For the operator only: this quotes the frozen set."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from importlib.resources import files
from math import inf
from typing import Any, Literal

from holdlight_sidecar.log.queries import Queries
from holdlight_sidecar.views.timeline import Moment, Timeline

Change = Literal["worse", "unscorable", "better", "same", "unpaired"]
"""`unscorable` had a score and has none now; `unpaired` has no earlier score to compare with."""
FLIPS: tuple[Change, ...] = ("worse", "unscorable", "better")
EVERY_CHANGE: tuple[Change, ...] = (*FLIPS, "same", "unpaired")

_PAIRS = files(__package__).joinpath("cases.sql").read_text()
# A read's samples lie between its start and its verdict. Literal bounds spare a scan of the rest.
_SAMPLES = "FROM read_samples WHERE seq BETWEEN {} AND {} AND list_contains($1::BIGINT[], read_id)"
_TEXTS = """SELECT read_id, case_id, score, prompt, reasoning, completion, found_answer, finish_reason, fault
    FROM ({}) WHERE case_id IN (SELECT unnest($2::VARCHAR[])) ORDER BY sample"""
_CASES = """SELECT case_id, prompt, answer FROM cases
    WHERE frozen_set = ? AND case_id IN (SELECT unnest(?::VARCHAR[]))"""


@dataclass(frozen=True)
class Answer:
    """A case in one read: its mean score, and the one sample that shows the change best."""

    step: int
    score: float | None
    completion: str | None
    """It is None where scores were submitted without their text."""
    reasoning: str | None
    found_answer: str | None
    """What the grader took for the answer: empty if it found none, and None if it does not say."""
    truncated: bool
    fault: str | None


@dataclass(frozen=True)
class CasePair:
    """One case in the current read, beside the same case in a read of the reference."""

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
    """The cases of one read that were asked for, and how all of its cases changed."""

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
    rows = source.query(
        _PAIRS.format(samples=_SAMPLES.format(min(read_ids), moment.seq)), parameters
    ).to_pylist()
    listed = [row for row in rows if row["wanted"] and row["place"] <= limit]
    return Comparison(
        counts=Counter({row["change"]: row["of_change"] for row in rows}),
        matching=rows[0]["matching"] if rows else 0,
        cases=_with_texts(source, history, moment, listed) if listed else [],
    )


def _with_texts(
    source: Queries, history: Timeline, moment: Moment, rows: list[dict[str, Any]]
) -> list[CasePair]:
    current, case_ids = moment.issued.read_id, [row["case_id"] for row in rows]
    read_ids = [current, *{row["before_id"] for row in rows if row["before_id"]}]
    samples = defaultdict(list)
    sql = _TEXTS.format(_SAMPLES.format(min(read_ids), moment.seq))
    for sample in source.query(sql, [read_ids, case_ids]).to_pylist():
        samples[sample["read_id"], sample["case_id"]].append(sample)
    frozen = {
        case["case_id"]: case for case in source.query(_CASES, [moment.frozen_set, case_ids]).to_pylist()
    }
    steps = {each.issued.read_id: each.step for each in history.moments if each.seq <= moment.seq}
    leaks = (leak for leak in history.leaks if leak.seq < moment.seq)
    leaked = {leak.case_id for leak in leaks if leak.frozen_set == moment.frozen_set}

    def merit(sample: dict[str, Any]) -> float:
        score: float | None = sample["score"]
        return -inf if score is None else -score if moment.scale.lower_is_better else score

    def answer(read_id: int, case_id: str, score: float | None, *, best: bool) -> Answer:
        sample = (max if best else min)(samples[read_id, case_id], key=merit)
        truncated = sample["finish_reason"] == "length"
        texts = sample["completion"], sample["reasoning"], sample["found_answer"]
        return Answer(steps[read_id], score, *texts, truncated, sample["fault"])

    def pair(row: dict[str, Any]) -> CasePair:
        case_id, earlier, improved = row["case_id"], row["before_id"], row["change"] == "better"
        return CasePair(
            case_id=case_id,
            slice=row["slice"],
            prompt=frozen.get(case_id, samples[current, case_id][0])["prompt"],
            answer=frozen.get(case_id, {}).get("answer"),
            change=row["change"],
            usual=row["usual"],
            before=answer(earlier, case_id, row["before"], best=not improved) if earlier else None,
            now=answer(current, case_id, row["now"], best=improved),
            leaked=case_id in leaked,
        )

    return list(map(pair, rows))
