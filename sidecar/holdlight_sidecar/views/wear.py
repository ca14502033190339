"""Wear is the use that each frozen set has had across a log: its reads, and the selections made on it."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from hashlib import md5
from typing import NamedTuple

from holdlight.v1.sweeps_pb2 import Selection
from holdlight_sidecar.log import queries
from holdlight_sidecar.log.queries import Queries
from holdlight_sidecar.runs.track import UNNAMED_SCORES
from holdlight_sidecar.stats.optimism import Optimism, Pick, optimism
from holdlight_sidecar.views.prompts import turns
from holdlight_sidecar.views.read_model import ReadModel

KINDS = {
    "proposal": ("proposal chosen on score", "proposals chosen on score"),
    "override": ("choice among tied candidates", "choices among tied candidates"),
    "checkpoint": ("best checkpoint", "best checkpoints"),
    "revision": ("entered prompt", "entered prompts"),
    "rollback": ("rollback", "rollbacks"),
}
# Unrelated sets often share ids, such as row numbers, but seldom their answers too.
SAME_ANSWERS = 0.8

SetKey = str | int
"""A frozen set's fingerprint or, for submitted scores, a read that has its case ids."""
_USES = """SELECT run_id, "set", protocol,
    coalesce(list(DISTINCT read_id) FILTER (read_id > 0), []) AS read_ids
    FROM verdicts WHERE "set" != '*' GROUP BY ALL ORDER BY min(seq)"""
_CASE_IDS = """SELECT read_id, min(seq) AS seq, list(DISTINCT case_id ORDER BY case_id) AS case_ids
    FROM read_samples WHERE seq >= ? AND read_id IN (SELECT unnest(?::BIGINT[]))
    GROUP BY read_id"""


class _Case(NamedTuple):
    id: str
    question: str | None
    answer: str | None


@dataclass(frozen=True)
class Selections:
    """These are the selections made on one set by every run and sweep, and the optimism that they leave."""

    selections: int
    by_kind: Mapping[str, int]
    optimism: float
    """The estimated part of a reported margin that selection alone has put there, in score units."""
    replace: bool
    sentences: Sequence[str]


class Ledger:
    """The ledger is all the selections in a log. It reads them once, and answers for any set."""

    def __init__(self, source: Queries) -> None:
        self.source = source
        model = ReadModel(source, queries.runs_that_may_have_gone_back(source))
        self._selections = list(model.state.selections.values())
        self._cases, self._name = cache(self._load_cases), cache(self._load_name)
        self._overlap = cache(self._count_overlap)

    def of(self, key: SetKey, cases: int = 0) -> Selections:
        """The wear of one set. Its cases are counted here unless their number is given."""
        cases = cases or len(self._cases(key))
        made: list[tuple[Selection, Pick]] = []
        for each in self._selections:
            then = each.frozen_set or each.read_id
            had, surviving = (cases, cases) if then == key else self._overlap(then, key)
            if surviving:
                made.append((each, Pick(each.options, each.noise, had, surviving)))
        picks = [pick for _, pick in made]
        found = optimism(picks, cases)
        by_kind = Counter(each.kind for each, _ in made)
        sentences = list(_sentences(by_kind, picks, cases, found))
        return Selections(len(made), dict(by_kind), found.estimate, found.estimate >= found.limit, sentences)

    def _count_overlap(self, then: SetKey, now: SetKey) -> tuple[int, int]:
        if isinstance(then, str) != isinstance(now, str):
            return 0, 0
        # Submitted sets are often all numbered from 0, so their ids alone do not make them one.
        if isinstance(then, int) and self._name(then) != self._name(now):
            return 0, 0
        return len(self._cases(then)), _surviving(self._cases(then), self._cases(now))

    def _load_name(self, key: SetKey) -> str:
        records = queries.select(self.source, "seq = ?", [key])
        return "".join(record.event.scores_submitted.set for record in records)

    def _load_cases(self, key: SetKey) -> list[_Case]:
        if isinstance(key, int):
            ids = queries.sample_rows(self.source, [key], ["case_id"])["case_id"].unique()
            return [_Case(each, None, None) for each in ids.to_pylist()]
        rows = self.source.query("SELECT case_id, prompt, answer FROM cases WHERE frozen_set = ?", [key])
        return [_Case(row["case_id"], _question(row["prompt"]), row["answer"]) for row in rows.to_pylist()]


def _question(prompt: str | None) -> str | None:
    """Spacing, case and a system message can change, and leave the same case."""
    if prompt is None:  # a harness that leaves only scores
        return None
    asked = " ".join(content for role, content in turns(prompt) if role != "system")
    return " ".join(asked.casefold().split())


def _surviving(then: Sequence[_Case], now: Sequence[_Case]) -> int:
    """By question, which outlives renumbering, or by id and answer, which outlive rewording."""
    answers = {case.id: case.answer for case in then}
    same_id = [case for case in now if case.id in answers]
    if any(case.question is None for case in then):
        return len(same_id)
    reworded = {case.id for case in same_id if case.answer and case.answer == answers[case.id]}
    if len(reworded) < SAME_ANSWERS * len(same_id):
        reworded = set()
    questions = {case.question for case in then}
    return sum(case.question in questions or case.id in reworded for case in now)


def _sentences(by_kind: Counter[str], picks: Sequence[Pick], cases: int, found: Optimism) -> list[str]:
    if not picks:
        return ["No selection has been made on this set's scores."]
    kinds = ", ".join(f"{n:,} {KINDS.get(kind, (kind, kind))[n != 1]}" for kind, n in by_kind.most_common())
    made = "1 selection has" if len(picks) == 1 else f"{len(picks):,} selections have"
    said = [f"{made} been made on this set's scores, across all runs and sweeps: {kinds}."]
    if inherited := [pick.surviving for pick in picks if pick.surviving < max(cases, pick.cases)]:
        said.append(
            f"{len(inherited):,} of them came from other versions of the set, which had up to"
            f" {max(inherited):,} of its {cases:,} cases."
        )
    is_higher = round(found.ceiling, 3) > round(found.estimate, 3)
    built_on = f", or {found.ceiling:.3f} if each choice built on the last" if is_higher else ""
    said.append(
        f"Among equal candidates, choosing alone would add about {found.estimate:.3f} to a margin{built_on}."
    )
    if found.estimate >= found.limit:
        said.append(
            "Replace the set with fresh cases: luck alone now passes for a resolved gain in one comparison in"
            " five, or more."
        )
    elif found.estimate:
        said.append(f"The set needs replacing when that reaches {found.limit:.3f}.")
    return said


@dataclass(frozen=True)
class Wear:
    """One set of cases, with the reads and the selections that were made on it."""

    frozen_set: str
    """Its fingerprint or, where the reads bring their own cases, a hash of their ids."""
    source: str | None
    """The file that it came from, if any."""
    names: list[str]
    """What the runs call it."""
    cases: int
    run_ids: list[str]
    reads: int
    """A baseline that runs share counts once."""
    ledger: Selections

    @property
    def rollbacks(self) -> int:
        return self.ledger.by_kind.get("rollback", 0)


def wear(source: Queries) -> list[Wear]:
    """The log's sets: those from files in the order in which they were stored, and then the others."""
    records = queries.records_of_kinds(source, "frozen_set_stored", "protocol_declared")
    logged = [record.event for record in records]
    stored = (each.frozen_set_stored for each in logged if each.HasField("frozen_set_stored"))
    sets: dict[str, tuple[SetKey, str | None, int]] = {
        frozen.fingerprint: (frozen.fingerprint, frozen.source, frozen.cases) for frozen in stored
    }
    protocols = (each.protocol_declared for each in logged if each.HasField("protocol_declared"))
    fingerprints = {each.id: each.frozen_set or each.harness for each in protocols}
    rows = source.query(_USES).to_pylist()
    # Where no set is stored, the case ids of a track's first read stand for one.
    firsts = [
        min(row["read_ids"]) for row in rows if row["read_ids"] and not fingerprints.get(row["protocol"])
    ]
    found = source.query(_CASE_IDS, [min(firsts), firsts]).to_pylist() if firsts else []
    first_reads = {each["read_id"]: each for each in found}
    uses = defaultdict(list)
    for row in rows:
        fingerprint = fingerprints.get(row["protocol"], "")
        if first := first_reads.get(min(row["read_ids"], default=0)):
            fingerprint = _hash_of(row["set"], first["case_ids"])
            sets.setdefault(fingerprint, (first["seq"], None, len(first["case_ids"])))
        uses[fingerprint].append(row)
    ledger, worn = Ledger(source), []
    for fingerprint, (key, file, cases) in sets.items():
        names, run_ids = (sorted({row[column] for row in uses[fingerprint]}) for column in ("set", "run_id"))
        reads = len({read_id for row in uses[fingerprint] for read_id in row["read_ids"]})
        worn.append(Wear(fingerprint, file, names, cases, run_ids, reads, ledger.of(key, cases)))
    return worn


def _hash_of(name: str, case_ids: list[str]) -> str:
    """The name counts, since unrelated sets often have the same ids, such as row numbers."""
    parts = case_ids if name == UNNAMED_SCORES else [name, *case_ids]
    return md5("\0".join(parts).encode(), usedforsecurity=False).hexdigest()
