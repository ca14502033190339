"""The sidecar's own fold over part of a log, for views that must agree with it."""

from collections.abc import Sequence

from holdlight_sidecar.log.queries import Queries, records_of_runs
from holdlight_sidecar.runs.fold import fold
from holdlight_sidecar.runs.lineage import MAX_ROUNDS
from holdlight_sidecar.runs.state import State


def fold_runs(source: Queries, run_ids: Sequence[str]) -> State:
    """The state of these runs. Their counts of rollouts, and all else of other runs, are left out."""
    return fold([records_of_runs(source, run_ids, MAX_ROUNDS)])
