"""How much use each frozen set has had, across all the runs of a log."""

from dataclasses import dataclass
from importlib.resources import files

from holdlight_sidecar.log.queries import Queries
from holdlight_sidecar.sweeps import model
from holdlight_sidecar.sweeps.ledger import Ledger

_WEAR = files(__package__).joinpath("wear.sql").read_text()


@dataclass(frozen=True)
class Wear:
    frozen_set: str
    source: str | None
    """The file it came from; None for submitted scores."""
    cases: int
    run_ids: list[str]
    reads: int
    """A baseline that runs share counts once."""
    ledger: model.Wear

    @property
    def rollbacks(self) -> int:
        return self.ledger.by_kind.get("rollback", 0)

    @property
    def brief(self) -> str:
        count = self.ledger.selections
        said = f"{count:,} selection{'s' * (count != 1)}"
        return (
            said
            + f", optimism {self.ledger.optimism:.3f}" * bool(count)
            + ": replace it" * self.ledger.replace
        )


def wear(source: Queries) -> list[Wear]:
    """In the order of their first use."""
    ledger, sets = Ledger(source), []
    for row in source.query(_WEAR).to_pylist():
        key = row.pop("first_scores") or row["frozen_set"]
        sets.append(Wear(**row, ledger=ledger.of(key, row["cases"])))
    return sets
