"""The latest training rollouts and events, newest first."""

from dataclasses import dataclass

from holdlight_sidecar.views.records import Queries

# Rollouts are the bulk of a log, so only a run's last uploads are looked at.
RECENT_UPLOADS = 64


@dataclass(frozen=True)
class Rollout:
    seq: int
    position: int
    step: int
    prompt: str
    completion: str
    reward: float | None
    parts: list[tuple[str, float | None]]


@dataclass(frozen=True)
class LoggedEvent:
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
    sql = """SELECT seq, step, (detail ->> 'count')::BIGINT AS count FROM (
        FROM events WHERE kind = 'rollouts_logged' AND run_id = ? AND seq <= ? ORDER BY seq DESC LIMIT ?
    ) ORDER BY seq DESC"""
    steps, rows = {}, 0
    for upload in source.query(sql, [run_id, seq, RECENT_UPLOADS]).to_pylist():
        if search or rows < limit:
            steps[upload["seq"]], rows = upload["step"], rows + upload["count"]
    if not steps:
        return []
    sql = f"""SELECT seq, position, prompt, completion, reward, parts FROM rollout_rows
        WHERE seq BETWEEN {min(steps)} AND {max(steps)} AND list_contains($1::BIGINT[], seq)
            AND ($2 = '' OR contains(lower(concat_ws(chr(10), prompt, completion)), lower($2)))
        ORDER BY seq DESC, position LIMIT $3"""
    found = source.query(sql, [list(steps), search, limit]).to_pylist()
    return [Rollout(step=steps[row["seq"]], **row) for row in found]


def recent_events(
    source: Queries, run_id: str | None, seq: int, *, search: str = "", limit: int = 200
) -> list[LoggedEvent]:
    """Up to `seq`: those of one run and those of none, or else all."""
    sql = """SELECT seq, epoch_us(logged_at) AS logged_at_us, kind, run_id, step, detail FROM events
        WHERE seq IN (
            SELECT seq FROM events WHERE seq <= $1 AND ($2::VARCHAR IS NULL OR run_id IN ($2, ''))
                AND ($3 = '' OR contains(
                    lower(concat_ws(' ', kind, replace(kind, '_', ' '), detail)), lower($3)
                ))
            ORDER BY seq DESC LIMIT $4
        ) ORDER BY seq DESC"""
    return [LoggedEvent(**row) for row in source.query(sql, [seq, run_id, search, limit]).to_pylist()]
