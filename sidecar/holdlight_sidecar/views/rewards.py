"""The parts of a run's training reward, step by step."""

from collections import defaultdict

from holdlight_sidecar.log.queries import STANDING_UPLOADS, Queries
from holdlight_sidecar.views.timeline import Timeline

PartCurves = dict[str, list[tuple[int, float]]]
"""For each reward part, its mean at each step, in the order of the steps."""

_MEANS = f"""SELECT part.key AS name, step, avg(part.value) AS mean FROM (
    SELECT step, unnest(map_entries(parts)) AS part FROM rollout_rows JOIN ({STANDING_UPLOADS}) USING (seq)
) WHERE isfinite(part.value) GROUP BY ALL ORDER BY name, step"""


def reward_parts(source: Queries, history: Timeline) -> PartCurves:
    """Steps that a resume abandoned are left out."""
    curves = defaultdict(list)
    for row in source.query(_MEANS, history.run.standing_steps()).to_pylist():
        curves[row["name"]].append((row["step"], row["mean"]))
    return dict(curves)
