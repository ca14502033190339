"""The sidecar's own fold over part of a log, for views that must agree with it."""

from collections.abc import Sequence

from holdlight_sidecar.runs.fold import fold
from holdlight_sidecar.runs.lineage import MAX_ROUNDS
from holdlight_sidecar.runs.state import State
from holdlight_sidecar.views.records import Queries, select

# A run that goes on from another has that one's evidence.
_CONTINUED = """SELECT unnest([run_id, detail ->> 'earlier_run_id']) FROM events
WHERE kind = 'run_continued'"""
# Every run's start is there for the labels. Of the rollouts, the first rounds and the latest step are enough.
_EVENTS = f"""(run_id = '' OR kind = 'run_started' OR run_id IN ({{runs}}) OR run_id IN ({_CONTINUED}))
    AND kind != 'rollouts_logged'
OR seq IN (
    SELECT seq FROM events WHERE kind = 'rollouts_logged' AND run_id IN ({{runs}})
    QUALIFY dense_rank() OVER (PARTITION BY run_id ORDER BY step) <= {MAX_ROUNDS}
        OR seq = max(seq) OVER (PARTITION BY run_id)
)"""


def fold_runs(source: Queries, runs: str, parameters: Sequence[object] = ()) -> State:
    """`runs` is a query for their ids. Their counts of rollouts, and all else of other runs, are left out."""
    return fold([select(source, _EVENTS.format(runs=runs), [*parameters, *parameters])])
