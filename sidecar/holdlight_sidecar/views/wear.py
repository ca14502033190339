"""Wear is the use that each frozen set has had, across all the runs of a log."""

from dataclasses import dataclass, field
from hashlib import md5

from holdlight_sidecar.log.queries import Queries, records_of_kinds
from holdlight_sidecar.runs.track import UNNAMED_SCORES
from holdlight_sidecar.views.ledger import Ledger, Selections, SetKey

_USES = """SELECT run_id, "set", protocol,
    coalesce(list(DISTINCT read_id) FILTER (read_id > 0), []) AS read_ids
    FROM verdicts WHERE "set" != '*' GROUP BY ALL ORDER BY min(seq)"""
_CASE_IDS = """SELECT read_id, min(seq) AS seq, list(DISTINCT case_id ORDER BY case_id) AS case_ids
    FROM read_samples WHERE seq >= ? AND read_id IN (SELECT unnest(?::BIGINT[]))
    GROUP BY read_id"""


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


@dataclass
class _Use:
    key: SetKey
    source: str | None
    cases: int
    names: set[str] = field(default_factory=set)
    run_ids: set[str] = field(default_factory=set)
    read_ids: set[int] = field(default_factory=set)


def wear(source: Queries) -> list[Wear]:
    """The log's sets: those from files in the order in which they were stored, and then the others."""
    logged = [each.event for each in records_of_kinds(source, "frozen_set_stored", "protocol_declared")]
    stored = (each.frozen_set_stored for each in logged if each.HasField("frozen_set_stored"))
    uses = {each.fingerprint: _Use(each.fingerprint, each.source, each.cases) for each in stored}
    protocols = (each.protocol_declared for each in logged if each.HasField("protocol_declared"))
    fingerprints = {each.id: each.frozen_set or each.harness for each in protocols}
    rows = source.query(_USES).to_pylist()
    # Where no set is stored, the case ids of a track's first read stand for one.
    firsts = [
        min(row["read_ids"]) for row in rows if row["read_ids"] and not fingerprints.get(row["protocol"])
    ]
    found = source.query(_CASE_IDS, [min(firsts), firsts]).to_pylist() if firsts else []
    first_reads = {each["read_id"]: each for each in found}
    for row in rows:
        fingerprint = fingerprints.get(row["protocol"], "")
        if first := first_reads.get(min(row["read_ids"], default=0)):
            fingerprint = _hash_of(row["set"], first["case_ids"])
            uses.setdefault(fingerprint, _Use(first["seq"], None, len(first["case_ids"])))
        if use := uses.get(fingerprint):
            use.names.add(row["set"])
            use.run_ids.add(row["run_id"])
            use.read_ids.update(row["read_ids"])
    ledger = Ledger(source)
    return [
        Wear(
            name,
            use.source,
            sorted(use.names),
            use.cases,
            sorted(use.run_ids),
            len(use.read_ids),
            ledger.of(use.key, use.cases),
        )
        for name, use in uses.items()
    ]


def _hash_of(name: str, case_ids: list[str]) -> str:
    """The name counts, since unrelated sets often have the same ids, such as row numbers."""
    parts = case_ids if name == UNNAMED_SCORES else [name, *case_ids]
    return md5("\0".join(parts).encode(), usedforsecurity=False).hexdigest()
