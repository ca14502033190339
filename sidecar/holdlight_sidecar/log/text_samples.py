"""Queries for a bounded part of a run's text: some of its rollouts, and some samples of a read."""

from collections.abc import Mapping, Sequence

import pyarrow as pa

from holdlight_sidecar.log.queries import STANDING_UPLOADS, Queries

MAX_GRADED_SAMPLES = 4_000


def uploads(source: Queries, attempts: Sequence[object], last_step: int) -> pa.Table:
    """The `seq`, `step` and `rollouts` of each upload that led to a run's policy at a step, by step."""
    sql = f"{STANDING_UPLOADS} AND rollouts > 0 AND step <= $4 ORDER BY step, seq"
    return source.query(sql, [*attempts, last_step])


def rollout_size(source: Queries, seq: int) -> float | None:
    """The mean bytes of a completion in one upload, if it has text."""
    sql = "SELECT avg(strlen(completion)) FROM rollout_rows WHERE seq = ?"
    size: float | None = source.query(sql, [seq]).column(0)[0].as_py()
    return size


def rollouts(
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


def graded(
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
