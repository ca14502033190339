-- $1: the reference's reads and the current one; $2: the current one; $3: the one to prefer beside it;
-- $4: 1 where higher is better, else -1; $5: the frozen set; $6: the changes wanted; $7: the search; $8: the limit.
-- Text only streams past the search: all of a large read's would not fit in the database's memory.
WITH means AS (
    SELECT case_id, read_id, any_value(slice) AS slice, avg(score) AS score FROM ({samples}) GROUP BY case_id, read_id
), earlier AS (
    SELECT case_id, avg(score) AS usual, arg_max(read_id, (score IS NOT NULL, read_id = $3, read_id)) AS read_id
    FROM means WHERE read_id != $2 GROUP BY case_id
), in_completions AS (
    SELECT DISTINCT case_id, read_id FROM ({samples})
    WHERE $7 != '' AND contains(lower(concat_ws(chr(10), prompt, reasoning, completion)), lower($7))
), frozen AS (
    SELECT case_id, position, $7 != '' AND contains(lower(concat_ws(chr(10), prompt, answer)), lower($7)) AS found
    FROM cases WHERE frozen_set = $5
), pairs AS (
    SELECT
        case_id, later.slice, position, usual, former.read_id AS before_id, former.score AS before, later.score AS now,
        CASE
            WHEN before IS NULL THEN 'unpaired'
            WHEN now IS NULL THEN 'unscorable'
            -- Means of the same scores differ in their last bits with the order of adding.
            WHEN abs(now - before) <= 1e-12 * abs(before) THEN 'same'
            WHEN $4 * (now - before) < 0 THEN 'worse'
            ELSE 'better'
        END AS change,
        list_contains($6::VARCHAR[], change) AND (
            contains(lower(concat_ws(chr(10), case_id, later.slice)), lower($7))
            OR coalesce(found, false)
            OR case_id IN (SELECT case_id FROM in_completions WHERE read_id = $2)
            OR case_id IN (SELECT case_id FROM in_completions JOIN earlier USING (case_id, read_id))
        ) AS wanted
    FROM (FROM means WHERE read_id = $2) AS later
    LEFT JOIN (FROM earlier JOIN means USING (case_id, read_id)) AS former USING (case_id)
    LEFT JOIN frozen USING (case_id)
)
SELECT *,
    count(*) OVER (PARTITION BY change) AS of_change,
    count(*) FILTER (wanted) OVER () AS matching,
    row_number() OVER (
        ORDER BY wanted DESC, list_position($6::VARCHAR[], change), abs(usual - now) DESC, usual DESC, position, case_id
    ) AS place
FROM pairs
-- One row for each change at least, so that the counts arrive even where nothing is wanted.
QUALIFY wanted AND place <= $8 OR row_number() OVER (PARTITION BY change) = 1
ORDER BY place
