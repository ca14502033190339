-- Views hold no data, so each release replaces them. docs/log.md describes them.
CREATE OR REPLACE VIEW runs AS
SELECT
    CASE WHEN launch = 1 AND name NOT LIKE '%#%' THEN name ELSE name || '#' || launch END AS run,
    * EXCLUDE (launch)
FROM (
    SELECT
        run_id,
        detail ->> 'name' AS name,
        (detail ->> 'seed')::BIGINT AS seed,
        detail ->> 'sweep' AS sweep,
        detail ->> 'model' AS model,
        logged_at AS started_at,
        row_number() OVER (PARTITION BY detail ->> 'name' ORDER BY seq) AS launch
    FROM events WHERE kind = 'run_started'
);

CREATE OR REPLACE VIEW rollouts AS
SELECT run, step, prompt, completion, reward, parts, logged_at, run_id, seq, position
FROM rollout_rows
JOIN (SELECT seq, run_id, step, logged_at FROM events WHERE kind = 'rollouts_logged') USING (seq)
JOIN runs USING (run_id);

CREATE OR REPLACE VIEW rewards AS
SELECT
    run, step,
    sum((detail ->> 'count')::BIGINT)::BIGINT AS rollouts,
    sum((detail ->> 'reward_sum')::DOUBLE) / nullif(sum((detail ->> 'rewarded')::BIGINT), 0) AS reward,
    attempt, run_id
FROM (
    SELECT *, count(*) FILTER (kind = 'attempt_started') OVER (PARTITION BY run_id ORDER BY seq) + 1 AS attempt
    FROM events WHERE kind IN ('rollouts_logged', 'attempt_started')
)
JOIN runs USING (run_id)
WHERE kind = 'rollouts_logged'
GROUP BY run, run_id, attempt, step;

CREATE OR REPLACE VIEW verdicts AS
SELECT
    run, step,
    lower((verdict ->> 'state')[7:]) AS state,
    verdict ->> 'reason' AS reason,
    (verdict ->> '$.score.value')::DOUBLE AS score,
    (verdict ->> '$.reference.level')::DOUBLE AS reference,
    (verdict ->> '$.versus_reference.delta')::DOUBLE AS delta,
    (verdict ->> '$.versus_reference.low')::DOUBLE AS delta_low,
    (verdict ->> '$.versus_reference.high')::DOUBLE AS delta_high,
    (verdict ->> '$.versus_baseline.delta')::DOUBLE AS over_baseline,
    verdict ->> 'gain' AS gain,
    (verdict ->> '$.last_good.step')::BIGINT AS last_good_step,
    verdict ->> 'summary' AS summary,
    (verdict ->> 'starting_model')::BOOLEAN AS starting_model,
    (verdict ->> 'attempt')::INTEGER AS attempt,
    nullif((detail ->> 'read_id')::BIGINT, 0) AS read_id,
    detail ->> 'protocol' AS protocol,
    logged_at, run_id, seq
FROM (SELECT *, detail -> 'verdict' AS verdict FROM events WHERE kind = 'verdict_issued')
JOIN runs USING (run_id);

-- Every sample, of unfinished reads too. A baseline that runs share appears once.
CREATE OR REPLACE VIEW read_samples AS
SELECT read_id, sample_rows.*
FROM sample_rows
JOIN (
    SELECT seq, coalesce((detail ->> 'read_id')::BIGINT, seq) AS read_id
    FROM events WHERE kind IN ('samples_graded', 'scores_submitted')
) USING (seq);

CREATE OR REPLACE VIEW samples AS
SELECT
    run, step, case_id, sample, read_samples.score, completion, finish_reason, prompt_tokens, tokens,
    fault, slice, cluster, starting_model, attempt, read_id, protocol, run_id
FROM read_samples JOIN verdicts USING (read_id);

CREATE OR REPLACE VIEW cases AS
SELECT case_id, prompt, answer, slice, cluster, extra, frozen_set, position
FROM case_rows
JOIN (SELECT seq, detail ->> 'fingerprint' AS frozen_set FROM events WHERE kind = 'frozen_set_stored') USING (seq);

CREATE OR REPLACE VIEW leaks AS
SELECT run, step, unnest(detail ->> '$.case_ids[*]') AS case_id, detail ->> 'frozen_set' AS frozen_set, run_id
FROM events JOIN runs USING (run_id) WHERE kind = 'leak_found';
