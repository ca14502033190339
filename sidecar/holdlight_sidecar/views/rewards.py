"""The parts of a run's training reward, step by step."""

from collections import defaultdict

from holdlight_sidecar.log.queries import Queries
from holdlight_sidecar.views.timeline import Timeline

PartCurves = dict[str, list[tuple[int, float]]]
"""For each reward part, its mean at each step, in the order of the steps."""

_MEANS = """WITH uploads AS (
    SELECT seq, step, part.key AS name, sum(part.value) AS total, count(*) AS count FROM (
        SELECT seq, step, unnest(map_entries(parts)) AS part FROM rollouts
        WHERE run_id IN (SELECT unnest($1::VARCHAR[]))
    ) WHERE isfinite(part.value) GROUP BY ALL
), resumes AS (SELECT unnest($2::BIGINT[]) AS seq, unnest($3::BIGINT[]) AS step)
SELECT name, step, sum(total) / sum(count) AS mean FROM uploads
WHERE NOT EXISTS (FROM resumes WHERE resumes.seq > uploads.seq AND resumes.step < uploads.step)
GROUP BY name, step ORDER BY name, step"""


def reward_parts(source: Queries, history: Timeline) -> PartCurves:
    """Steps that a resume abandoned are left out."""
    resumes = [each.seq for each in history.resumes], [each.step for each in history.resumes]
    curves = defaultdict(list)
    for row in source.query(_MEANS, [list(history.launches), *resumes]).to_pylist():
        curves[row["name"]].append((row["step"], row["mean"]))
    return dict(curves)
