"""What the rest of the sidecar asks of the log's tables, where no view in views.sql has the answer."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

import pyarrow as pa

from holdlight.v1.events_pb2 import Record
from holdlight_sidecar.log.reader import cases_query as cases_query
from holdlight_sidecar.log.reader import record_of, samples_query

# The events of any run that bear on others: its label, the launch it goes on from, and files they may share.
_OF_FILES = ("checkpoint_arrived", "checkpoint_secured", "checkpoint_released")
SHARED_KINDS = ("run_started", "run_continued", *_OF_FILES)
_CONTINUED = "SELECT unnest([run_id, detail ->> 'earlier_run_id']) FROM events WHERE kind = 'run_continued'"
_OF_RUNS = f"""seq <= $2
    AND (run_id = '' OR kind IN {SHARED_KINDS} OR run_id IN (SELECT unnest($1::VARCHAR[])))
    AND (kind != 'rollouts_logged' OR $3::BIGINT IS NULL OR seq IN (
        SELECT seq FROM uploads WHERE run_id IN (SELECT unnest($1::VARCHAR[]))
        QUALIFY dense_rank() OVER (PARTITION BY run_id, attempt ORDER BY step) <= $3
            OR row_number() OVER (PARTITION BY run_id, attempt ORDER BY step DESC) = 1
    ))"""
# $1, $2 and $3 list a run's attempts: the launch, the number and the last step that was not abandoned.
STANDING_UPLOADS = """SELECT seq, step, rollouts FROM uploads JOIN (
    SELECT unnest($1::VARCHAR[]) AS run_id, unnest($2::BIGINT[]) AS attempt, unnest($3::BIGINT[]) AS last_step
) USING (run_id, attempt) WHERE step <= last_step"""
# What a long run repeats at each read. `old` has the steps that are no set's latest, and `opens` marks a
# set's first, whose events give the sets their order and protocol.
_ABRIDGED = f"""seq IN (
    WITH past AS NOT MATERIALIZED (FROM events WHERE seq <= $1),
    resumed AS (SELECT run_id FROM past WHERE kind = 'attempt_started' UNION {_CONTINUED}),
    scored AS (
        SELECT run_id, step, fields[1] AS name, max(seq) AS seq FROM (
            SELECT run_id, step, seq, detail ->> ['set', 'failure'] AS fields FROM past
            WHERE kind IN ('scores_submitted', 'read_finished') AND run_id != ''
        ) ANTI JOIN resumed USING (run_id) WHERE coalesce(fields[2], '') = '' GROUP BY ALL
    ),
    ends AS (
        SELECT run_id, name, max(step, $2)[-1] AS recent, arg_min(step, seq) AS first, max(seq) AS last
        FROM scored GROUP BY ALL
    ),
    old AS (
        SELECT run_id, step, bool_or(step = first) AS opens FROM scored JOIN ends USING (run_id, name)
        GROUP BY ALL HAVING bool_and(step < recent AND seq < last)
    )
    SELECT seq FROM past LEFT JOIN old USING (run_id, step)
    WHERE kind != 'rollouts_logged' AND (
        opens IS NULL OR (opens AND kind != 'verdict_issued')
        OR NOT regexp_matches(kind, '^(checkpoint|read|samples|scores|verdict)_')
    )
    UNION ALL
    SELECT unnest([min(seq), max(seq), arg_max(seq, step)]) FROM past WHERE kind = 'rollouts_logged'
    GROUP BY run_id, if(run_id IN (FROM resumed), (step, detail ->> 'attempt'), NULL)
)"""
MAX_GRADED_SAMPLES = 4_000


class Queries(Protocol):
    """Anything that runs a read-only statement on a log, such as a `Source`."""

    def query(self, sql: str, parameters: Sequence[object] = ()) -> pa.Table: ...


def head(source: Queries) -> int:
    """The seq of the last event."""
    seq: int = source.query("SELECT coalesce(max(seq), 0) AS seq FROM events")["seq"][0].as_py()
    return seq


def hash_at(source: Queries, seq: int) -> str:
    """An event's hash, in hexadecimal."""
    return str(source.query("SELECT lower(hex(hash)) FROM events WHERE seq = ?", [seq]).column(0)[0])


def select(source: Queries, condition: str, parameters: Sequence[object] = ()) -> list[Record]:
    """The events that meet an SQL condition, in order."""
    sql = f"SELECT seq, epoch_us(logged_at) AS logged_at_us, body FROM events WHERE {condition} ORDER BY seq"
    return [record_of(*row) for row in zip(*source.query(sql, parameters).to_pydict().values(), strict=True)]


def records_of_kinds(source: Queries, *kinds: str, run_id: str | None = None) -> list[Record]:
    """The events of these kinds, in order: one run's, or else all."""
    return select(source, "list_contains($1, kind) AND run_id = coalesce($2, run_id)", [list(kinds), run_id])


def with_earlier_launches(source: Queries, run_ids: Sequence[str]) -> set[str]:
    """These runs' ids, and those of all the launches that they go on from."""
    found = set(run_ids)
    for record in reversed(records_of_kinds(source, "run_continued") if found else []):
        if record.event.run_id in found:
            found.add(record.event.run_continued.earlier_run_id)
    return found


def records_of_runs(
    source: Queries, run_ids: Collection[str], seq: int, first_steps: int | None
) -> list[Record]:
    """What the fold needs for these runs, up to `seq`.

    With `first_steps`, each attempt's rollouts are cut to so many steps and its last upload.
    """
    return select(source, _OF_RUNS, [list(run_ids), seq, first_steps])


def abridged_records(source: Queries, seq: int, recent_reads: int) -> list[Record]:
    """Enough of the log up to `seq` for the fold to find each run's state and each set's latest reads.

    A resume can go back to any read, so a run that has resumed keeps them all.
    """
    return select(source, _ABRIDGED, [seq, recent_reads])


def runs_that_may_have_gone_back(source: Queries) -> list[str]:
    """The ids of the runs that resumed or that nominated a winner."""
    sql = """SELECT DISTINCT run_id FROM events
        WHERE kind = 'attempt_started' OR (kind = 'checkpoint_announced' AND (detail ->> 'winner')::BOOL)"""
    return list(source.query(sql)["run_id"].to_pylist())


def sweep_names(source: Queries) -> list[str]:
    """The names of the log's sweeps, oldest first."""
    sql = """SELECT detail ->> 'sweep' AS sweep FROM events WHERE kind IN ('run_started', 'sweep_started')
        GROUP BY sweep HAVING sweep != '' ORDER BY min(seq)"""
    return list(source.query(sql)["sweep"].to_pylist())


def sample_rows(source: Queries, seqs: Sequence[int], columns: Sequence[str]) -> pa.Table:
    """The samples that these events carry, in order, with their `seq`."""
    return source.query(*samples_query(seqs, columns))


def latest_rollouts(
    source: Queries, run_id: str, seq: int, *, uploads: int, search: str, limit: int
) -> list[dict[str, Any]]:
    """Those that contain `search`, newest first, from the run's last so many uploads up to `seq`."""
    sql = """SELECT seq, step, (detail ->> 'count')::BIGINT AS count FROM (
        FROM events WHERE kind = 'rollouts_logged' AND run_id = ? AND seq <= ? ORDER BY seq DESC LIMIT ?
    ) ORDER BY seq DESC"""
    steps, rows = {}, 0
    for upload in source.query(sql, [run_id, seq, uploads]).to_pylist():
        if search or rows < limit:
            steps[upload["seq"]], rows = upload["step"], rows + upload["count"]
    if not steps:
        return []
    sql = f"""SELECT seq, position, prompt, completion, reward, parts FROM rollout_rows
        WHERE seq BETWEEN {min(steps)} AND {max(steps)} AND list_contains($1::BIGINT[], seq)
            AND ($2 = '' OR contains(lower(concat_ws(chr(10), prompt, completion)), lower($2)))
        ORDER BY seq DESC, position LIMIT $3"""
    found = source.query(sql, [list(steps), search, limit]).to_pylist()
    return [row | {"step": steps[row["seq"]]} for row in found]


def latest_events(
    source: Queries, run_id: str | None, seq: int, *, search: str, limit: int
) -> list[dict[str, Any]]:
    """Those up to `seq` that contain `search`, newest first: of one run and of none, or else all."""
    sql = """SELECT seq, epoch_us(logged_at) AS logged_at_us, kind, run_id, step, detail FROM events
        WHERE seq IN (
            SELECT seq FROM events WHERE seq <= $1 AND ($2::VARCHAR IS NULL OR run_id IN ($2, ''))
                AND ($3 = '' OR contains(
                    lower(concat_ws(' ', kind, replace(kind, '_', ' '), detail)), lower($3)
                ))
            ORDER BY seq DESC LIMIT $4
        ) ORDER BY seq DESC"""
    return list(source.query(sql, [seq, run_id, search, limit]).to_pylist())


def standing_uploads(source: Queries, attempts: Sequence[object], last_step: int) -> pa.Table:
    """The `seq`, `step` and `rollouts` of each upload that led to a run's policy at a step, by step."""
    sql = f"{STANDING_UPLOADS} AND rollouts > 0 AND step <= $4 ORDER BY step, seq"
    return source.query(sql, [*attempts, last_step])


def rollout_size(source: Queries, seq: int) -> float | None:
    """The mean bytes of a completion in one upload, if it has text."""
    sql = "SELECT avg(strlen(completion)) FROM rollout_rows WHERE seq = ?"
    size: float | None = source.query(sql, [seq]).column(0)[0].as_py()
    return size


def sampled_rollouts(
    source: Queries,
    steps: Mapping[int, int],
    spans: Sequence[tuple[int, int]],
    *,
    each_step: int,
    each_group: int,
) -> pa.Table:
    """Whole groups of the uploads in `steps`, which has each one's step by its seq, up to so many rollouts.

    `spans` are ranges of seqs that cover them, and let DuckDB skip the rest of the table.
    """
    within = " OR ".join(f"seq BETWEEN {first} AND {last}" for first, last in spans)
    sql = f"""
        WITH grouped AS (
            SELECT seq, position, step, hash(step, prompt) AS "group"
            FROM rollout_rows
            JOIN (SELECT unnest(?::BIGINT[]) AS seq, unnest(?::BIGINT[]) AS step) USING (seq)
            WHERE ({within}) AND prompt IS NOT NULL
            QUALIFY row_number() OVER (PARTITION BY "group" ORDER BY seq, position) <= ?
        ), chosen AS (FROM grouped QUALIFY rank() OVER (PARTITION BY step ORDER BY "group") <= ?)
        SELECT step, prompt, completion, reward, parts FROM rollout_rows JOIN chosen USING (seq, position)
        WHERE {within} ORDER BY seq, position"""
    return source.query(sql, [list(steps), list(steps.values()), each_group, each_step])


def graded_samples(
    source: Queries, seqs: Sequence[int], left_out: Sequence[str], characters: int, each_at_most: int
) -> pa.Table:
    """The scored samples that these events carry, until their text fills `characters`.

    Each case's first sample comes before any case's second, and every read takes the cases in one order.
    """
    sql = """
        WITH read AS (
            SELECT seq, position, sample, case_id, score, finish_reason, found_answer,
                concat('<think>' || reasoning || if(completion = '', '', '</think>'), completion) AS text
            FROM sample_rows
            WHERE seq BETWEEN ? AND ? AND seq IN (SELECT unnest(?::BIGINT[]))
                AND completion IS NOT NULL AND isfinite(score)
                AND case_id NOT IN (SELECT unnest(?::VARCHAR[]))
        ), chosen AS (
            SELECT seq, position FROM (SELECT seq, position, sample, case_id, strlen(text) AS size FROM read)
            WINDOW so_far AS (ORDER BY sample, hash(case_id))
            QUALIFY sum(least(size, ?)) OVER so_far <= ? AND count(*) OVER so_far <= ?
        )
        SELECT case_id, score, finish_reason, found_answer, text
        FROM read JOIN chosen USING (seq, position) ORDER BY seq, position"""
    span = [min(seqs, default=0), max(seqs, default=0), list(seqs)]
    return source.query(sql, [*span, list(left_out), each_at_most, characters, MAX_GRADED_SAMPLES])
