-- Views hold no data, so each release replaces them. docs/log.md describes them.

-- A name with a '#' of its own is always numbered, so that it cannot pass for a later launch of another.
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
        nullif(detail ->> 'group', '') AS "group",
        coalesce((detail -> 'config')::MAP(VARCHAR, VARCHAR), MAP {}) AS config,
        logged_at AS started_at,
        row_number() OVER (PARTITION BY detail ->> 'name' ORDER BY seq) AS launch
    FROM events WHERE kind = 'run_started'
);

CREATE OR REPLACE VIEW rollouts AS
SELECT run, step, prompt, completion, reward, parts, logged_at, run_id, seq, position
FROM rollout_rows
JOIN (SELECT seq, run_id, step, logged_at FROM events WHERE kind = 'rollouts_logged') USING (seq)
JOIN runs USING (run_id);

-- Each upload of rollouts. One that was logged with no attempt is of the latest that had begun.
CREATE OR REPLACE VIEW uploads AS
SELECT
    run_id, step, coalesce(nullif((detail ->> 'attempt')::BIGINT, 0), latest) AS attempt,
    (detail ->> 'count')::BIGINT AS rollouts, (detail ->> 'rewarded')::BIGINT AS rewarded,
    (detail ->> 'reward_sum')::DOUBLE AS reward_sum, seq
FROM (
    SELECT *, count(*) FILTER (kind = 'attempt_started') OVER (PARTITION BY run_id ORDER BY seq) + 1 AS latest
    FROM events WHERE kind IN ('rollouts_logged', 'attempt_started')
)
WHERE kind = 'rollouts_logged';

CREATE OR REPLACE VIEW rewards AS
SELECT run, step, sum(rollouts)::BIGINT AS rollouts, sum(reward_sum) / nullif(sum(rewarded), 0) AS reward, attempt, run_id
FROM uploads JOIN runs USING (run_id)
GROUP BY run, run_id, attempt, step;

CREATE OR REPLACE VIEW verdicts AS
SELECT
    run, step,
    -- Releases with one set to a run did not name it. A revision is of the run's verdict, and of no set's.
    if(kind = 'verdict_issued', coalesce(
        nullif(verdict ->> 'set', ''), if((detail ->> 'protocol') LIKE 'submitted:%', 'scores', 'frozen')
    ), NULL) AS "set",
    lower((verdict ->> 'state')[7:]) AS state,
    coalesce((verdict ->> 'stop')::BOOLEAN, false) AS stop,
    coalesce(nullif(verdict ->> 'role', ''), 'guard') AS role,
    if((detail ->> 'interim')::BOOLEAN, NULL, coalesce(lower((detail ->> '$.run_verdict.state')[7:]), state)) AS run_state,
    verdict ->> 'reason' AS reason,
    (verdict ->> '$.score.value')::DOUBLE AS score,
    (verdict ->> '$.reference.level')::DOUBLE AS reference,
    (verdict ->> '$.versus_reference.delta')::DOUBLE AS delta,
    (verdict ->> '$.versus_reference.low')::DOUBLE AS delta_low,
    (verdict ->> '$.versus_reference.high')::DOUBLE AS delta_high,
    (verdict ->> '$.versus_baseline.delta')::DOUBLE AS over_baseline,
    verdict ->> 'gain' AS gain,
    (verdict ->> '$.texture.no_answer_share')::DOUBLE AS no_answer_share,
    (verdict ->> '$.last_good.step')::BIGINT AS last_good_step,
    verdict ->> 'summary' AS summary,
    (verdict ->> 'starting_model')::BOOLEAN AS starting_model,
    (verdict ->> 'attempt')::INTEGER AS attempt,
    nullif((detail ->> 'read_id')::BIGINT, 0) AS read_id,
    detail ->> 'protocol' AS protocol,
    logged_at, run_id, seq
FROM (SELECT *, detail -> 'verdict' AS verdict FROM events WHERE kind IN ('verdict_issued', 'verdict_revised'))
JOIN runs USING (run_id);

-- Every sample, of unfinished reads too. A baseline that runs share appears once.
CREATE OR REPLACE VIEW read_samples AS
SELECT read_id, sample_rows.*
FROM sample_rows
JOIN (
    SELECT seq, coalesce((detail ->> 'read_id')::BIGINT, seq) AS read_id
    FROM events WHERE kind IN ('samples_graded', 'scores_submitted')
) USING (seq);

-- A read can be judged more than once, so only its first verdict is joined.
CREATE OR REPLACE VIEW samples AS
SELECT
    run, step, "set", case_id, sample, score, prompt, reasoning, completion, found_answer, finish_reason,
    prompt_tokens, tokens, fault, slice, cluster, starting_model, attempt, read_id, protocol, run_id,
    coalesce(weight, 1) AS weight
FROM read_samples
LEFT JOIN (
    SELECT read_id, one ->> 'sampled' AS case_id, 1 + json_array_length(one, 'skipped')::INTEGER AS weight
    FROM (
        SELECT (detail ->> 'read_id')::BIGINT AS read_id, unnest(detail -> '$.groups[*]') AS one
        FROM events WHERE kind = 'read_finished'
    )
) USING (read_id, case_id)
JOIN (
    SELECT run, step, "set", starting_model, attempt, read_id, protocol, run_id
    FROM verdicts WHERE "set" <> '*'
    QUALIFY seq = min(seq) OVER (PARTITION BY run_id, "set", read_id)
) USING (read_id);

CREATE OR REPLACE VIEW warnings AS
SELECT
    run, step,
    detail ->> '$.warning.kind' AS kind,
    (detail ->> 'active')::BOOLEAN AS active,
    detail ->> '$.warning.text' AS text,
    (detail ->> '$.warning.since_step')::BIGINT AS since_step,
    logged_at, run_id, seq
FROM events JOIN runs USING (run_id) WHERE events.kind = 'warning_changed';

CREATE OR REPLACE VIEW cases AS
SELECT case_id, prompt, answer, slice, cluster, extra, frozen_set, position
FROM case_rows
JOIN (SELECT seq, detail ->> 'fingerprint' AS frozen_set FROM events WHERE kind = 'frozen_set_stored') USING (seq);

CREATE OR REPLACE VIEW leaks AS
SELECT run, step, unnest(detail ->> '$.case_ids[*]') AS case_id, detail ->> 'frozen_set' AS frozen_set, run_id
FROM events JOIN runs USING (run_id) WHERE kind = 'leak_found';

CREATE OR REPLACE VIEW launches AS
SELECT
    sweep, seed, launched.logged_at AS launched_at,
    (exited.detail ->> 'code')::INTEGER AS code,
    nullif(exited.detail ->> 'reason', '') AS reason,
    (exited.detail ->> 'seconds')::DOUBLE AS seconds,
    (exited.detail ->> 'cost')::DOUBLE AS cost,
    launched.seq
FROM (
    SELECT
        detail ->> 'sweep' AS sweep, (detail ->> 'seed')::BIGINT AS seed, kind, logged_at, seq,
        lead(seq) OVER (PARTITION BY sweep, seed ORDER BY seq) AS next_seq
    FROM events WHERE kind IN ('seed_launched', 'seed_exited')
) AS launched
LEFT JOIN (FROM events WHERE kind = 'seed_exited') AS exited ON exited.seq = next_seq
WHERE launched.kind = 'seed_launched';

-- One row for each call, abandoned attempts' too. A round's fingerprint is the sum of its rows, modulo 2^64.
CREATE OR REPLACE VIEW rounds AS
SELECT
    run, step, (detail ->> 'sampled')::UBIGINT AS sampled, (detail ->> 'proposed')::UBIGINT AS proposed,
    (detail ->> 'cost')::DOUBLE AS cost, run_id, seq
FROM events JOIN runs USING (run_id) WHERE kind = 'round_logged';

CREATE OR REPLACE VIEW latencies AS
SELECT
    timed.detail ->> 'sweep' AS sweep, run, announced.step,
    unnest((timed.detail -> 'seconds')::DOUBLE[]) AS seconds,
    timed.detail ->> 'protocol' AS protocol, announced.run_id, timed.seq
FROM (FROM events WHERE kind = 'requests_timed') AS timed
LEFT JOIN (FROM events WHERE kind = 'checkpoint_announced') AS announced
    ON announced.seq = (timed.detail ->> 'checkpoint_id')::BIGINT
LEFT JOIN runs ON runs.run_id = announced.run_id;

CREATE OR REPLACE VIEW selections AS
SELECT
    made ->> 'kind' AS kind, nullif(made ->> 'sweep', '') AS sweep, made ->> 'chosen' AS chosen,
    json_array_length(made, 'options') AS options, (made ->> 'noise')::DOUBLE AS noise,
    nullif(made ->> 'frozen_set', '') AS frozen_set, logged_at, seq
FROM (
    SELECT if(kind = 'selection_made', detail::JSON, detail -> 'selection') AS made, logged_at, seq
    FROM events WHERE kind IN ('selection_made', 'verdict_issued')
)
WHERE made IS NOT NULL;

CREATE OR REPLACE VIEW ratings AS
SELECT
    detail ->> 'sweep' AS sweep, detail ->> 'candidate' AS candidate,
    (detail ->> 'editability')::INTEGER AS editability, detail ->> 'author' AS author, logged_at, seq
FROM events WHERE kind = 'candidate_rated';

CREATE OR REPLACE VIEW shipments AS
SELECT
    nullif(detail ->> 'sweep', '') AS sweep, detail ->> 'candidate' AS candidate, detail ->> 'axis' AS axis,
    detail ->> 'owner' AS owner, detail ->> 'note' AS note, (detail ->> 'override')::BOOLEAN AS override,
    detail ->> '$.flags[*]' AS flags, logged_at, seq
FROM events WHERE kind = 'candidate_shipped';
