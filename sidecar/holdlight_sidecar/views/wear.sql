WITH issued AS (
    SELECT seq, run_id, fields[1]::BIGINT AS read_id, fields[2] AS protocol
    FROM (SELECT seq, run_id, detail ->> ['read_id', 'protocol'] AS fields FROM events WHERE kind = 'verdict_issued')
), declared AS (
    SELECT DISTINCT detail ->> 'id' AS protocol, detail ->> 'frozen_set' AS frozen_set
    FROM events WHERE kind = 'protocol_declared'
), submitted AS (
    -- Such a run stores no frozen set, so the case ids of its first read stand for one.
    SELECT run_id, md5(string_agg(DISTINCT case_id, chr(0) ORDER BY case_id)) AS frozen_set,
        count(DISTINCT case_id) AS cases, min(seq) AS first_scores
    FROM sample_rows
    JOIN (SELECT run_id, min(seq) AS seq FROM events WHERE kind = 'scores_submitted' GROUP BY run_id) USING (seq)
    GROUP BY run_id
), sets AS (
    SELECT detail ->> 'fingerprint' AS frozen_set, detail ->> 'source' AS source,
        (detail ->> 'cases')::BIGINT AS cases, NULL AS first_scores, seq AS stored
    FROM events WHERE kind = 'frozen_set_stored'
    UNION ALL
    SELECT frozen_set, NULL, any_value(cases), min(first_scores), min(first_scores) FROM submitted GROUP BY frozen_set
), uses AS (
    SELECT seq, run_id, read_id, coalesce(declared.frozen_set, submitted.frozen_set) AS frozen_set
    FROM issued LEFT JOIN declared USING (protocol) LEFT JOIN submitted USING (run_id)
)
SELECT frozen_set, any_value(source) AS source, any_value(cases) AS cases, any_value(first_scores) AS first_scores,
    coalesce(list_sort(list(DISTINCT run_id) FILTER (run_id IS NOT NULL)), []) AS run_ids,
    count(DISTINCT nullif(read_id, 0)) AS reads
FROM sets LEFT JOIN uses USING (frozen_set) GROUP BY frozen_set ORDER BY coalesce(min(seq), min(stored))
