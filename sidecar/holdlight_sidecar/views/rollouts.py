"""These are the views of what training sent: its latest rollouts and events, and its reward's parts."""

from collections import defaultdict
from dataclasses import dataclass

from holdlight_sidecar.log.queries import STANDING_UPLOADS, Queries, latest_events, latest_rollouts
from holdlight_sidecar.views.timeline import Timeline

# Rollouts are the bulk of a log, so only a run's last uploads are looked at.
RECENT_UPLOADS = 64
PartCurves = dict[str, list[tuple[int, float]]]
"""For each reward part, its mean at each step, in the order of the steps."""

_MEANS = f"""SELECT part.key AS name, step, avg(part.value) AS mean FROM (
    SELECT step, unnest(map_entries(parts)) AS part FROM rollout_rows JOIN ({STANDING_UPLOADS}) USING (seq)
) WHERE isfinite(part.value) GROUP BY ALL ORDER BY name, step"""


@dataclass(frozen=True)
class Rollout:
    """One training rollout, and its place in the log."""

    seq: int
    position: int
    step: int
    prompt: str
    completion: str
    reward: float | None
    parts: list[tuple[str, float | None]]


@dataclass(frozen=True)
class LoggedEvent:
    """One event, as SQL sees it."""

    seq: int
    logged_at_us: int
    kind: str
    run_id: str
    step: int
    detail: str
    """The event's fields as JSON."""


def recent_rollouts(
    source: Queries, run_id: str, seq: int, *, search: str = "", limit: int = 200
) -> list[Rollout]:
    """From the run's last uploads up to `seq`."""
    found = latest_rollouts(source, run_id, seq, uploads=RECENT_UPLOADS, search=search, limit=limit)
    return [Rollout(**row) for row in found]


def recent_events(
    source: Queries, run_id: str | None, seq: int, *, search: str = "", limit: int = 200
) -> list[LoggedEvent]:
    """Up to `seq`: those of one run and those of none, or else all."""
    return [LoggedEvent(**row) for row in latest_events(source, run_id, seq, search=search, limit=limit)]


def reward_parts(source: Queries, history: Timeline) -> PartCurves:
    """Steps that a resume abandoned are left out."""
    curves = defaultdict(list)
    for row in source.query(_MEANS, history.run.standing_steps()).to_pylist():
        curves[row["name"]].append((row["step"], row["mean"]))
    return dict(curves)
