"""How much use each frozen set has had, across all the runs of a log."""

from dataclasses import dataclass
from importlib.resources import files

from holdlight_sidecar.views.records import Queries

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
    rollbacks: int
    """Resumes from a verdict's last good checkpoint: selections made on this set's scores."""


def wear(source: Queries) -> list[Wear]:
    return [Wear(**row) for row in source.query(_WEAR).to_pylist()]
