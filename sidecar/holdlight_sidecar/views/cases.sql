-- $1: the reference's reads and the current one; $2: the current one; $3: the one to prefer beside it;
-- $4: 1 where higher is better, else -1; $5: the frozen set.
WITH taken AS NOT MATERIALIZED (
    SELECT * FROM read_samples WHERE seq BETWEEN {first} AND {last} AND list_contains($1::BIGINT[], read_id)
), earlier AS (
    SELECT case_id, avg(score) AS usual, arg_max(read_id, (score IS NOT NULL, read_id = $3, read_id)) AS read_id
    FROM (SELECT case_id, read_id, avg(score) AS score FROM taken WHERE read_id != $2 GROUP BY ALL)
    GROUP BY case_id
), sides AS (
    SELECT
        case_id, read_id, any_value(slice) AS slice, string_agg(completion, chr(10)) AS texts,
        struct_pack(
            read_id,
            score := avg(score),
            best := arg_max(struct_pack(completion, finish_reason, fault), (merit, -sample)),
            worst := arg_min(struct_pack(completion, finish_reason, fault), (merit, sample))
        ) AS side
    FROM (
        SELECT taken.*, coalesce($4 * score, '-inf') AS merit
        FROM taken LEFT JOIN earlier USING (case_id)
        WHERE taken.read_id IN ($2, earlier.read_id)
    )
    GROUP BY case_id, read_id
), pairs AS (
    SELECT
        case_id, later.slice, prompt, answer, position, usual, former.side AS before, later.side AS now,
        former.texts AS before_texts, later.texts AS now_texts,
        CASE
            WHEN former.side.score IS NULL THEN 'unpaired'
            WHEN later.side.score IS NULL THEN 'unscorable'
            -- Means of the same scores differ in their last bits with the order of adding.
            WHEN abs(later.side.score - former.side.score) <= 1e-12 * abs(former.side.score) THEN 'same'
            WHEN $4 * (later.side.score - former.side.score) < 0 THEN 'worse'
            ELSE 'better'
        END AS change
    FROM (FROM sides WHERE read_id = $2) AS later
    LEFT JOIN (FROM sides WHERE read_id != $2) AS former USING (case_id)
    LEFT JOIN earlier USING (case_id)
    LEFT JOIN (SELECT case_id, prompt, answer, position FROM cases WHERE frozen_set = $5) USING (case_id)
)
