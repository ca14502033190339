WITH issued AS (
    SELECT seq, run_id, fields[1]::BIGINT AS read_id, fields[2] AS protocol
    FROM (SELECT seq, run_id, detail ->> ['read_id', 'protocol'] AS fields FROM events WHERE kind = 'verdict_issued')
), declared AS (
    SELECT DISTINCT detail ->> 'id' AS protocol, detail ->> 'frozen_set' AS frozen_set
    FROM events WHERE kind = 'protocol_declared'
), submitted AS (
    -- Such a run stores no frozen set, so the case ids of its first read stand for one.
    SELECT run_id, md5(string_agg(DISTINCT case_id, chr(0) ORDER BY case_id)) AS frozen_set,
        count(DISTINCT case_id) AS cases
    FROM sample_rows
    JOIN (SELECT run_id, min(seq) AS seq FROM events WHERE kind = 'scores_submitted' GROUP BY run_id) USING (seq)
    GROUP BY run_id
), sets AS (
    SELECT detail ->> 'fingerprint' AS frozen_set, detail ->> 'source' AS source, (detail ->> 'cases')::BIGINT AS cases
    FROM events WHERE kind = 'frozen_set_stored'
    UNION SELECT frozen_set, NULL, cases FROM submitted
), rollbacks AS (
    -- A resume from the latest checkpoint of a run that is not on hold chooses nothing.
    SELECT before.seq, count(*) AS rollbacks
    FROM (SELECT seq, run_id, step FROM events WHERE kind = 'attempt_started') AS resumed
    ASOF JOIN issued AS before ON resumed.run_id = before.run_id AND resumed.seq > before.seq
    JOIN events ON events.seq = before.seq
    WHERE resumed.step = (detail ->> '$.verdict.last_good.step')::BIGINT
        AND (resumed.step < events.step OR (detail ->> '$.verdict.state') = 'STATE_HOLD')
    GROUP BY before.seq
), uses AS (
    SELECT seq, run_id, read_id, rollbacks, coalesce(declared.frozen_set, submitted.frozen_set) AS frozen_set
    FROM issued LEFT JOIN declared USING (protocol) LEFT JOIN submitted USING (run_id) LEFT JOIN rollbacks USING (seq)
)
SELECT frozen_set, any_value(source) AS source, any_value(cases) AS cases,
    list_sort(list(DISTINCT run_id)) AS run_ids, count(DISTINCT nullif(read_id, 0)) AS reads,
    coalesce(sum(rollbacks), 0)::BIGINT AS rollbacks
FROM uses JOIN sets USING (frozen_set) GROUP BY frozen_set ORDER BY min(seq)
