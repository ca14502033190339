-- The tables of the present format. Rows are only ever inserted. migrate.py brings older logs up to it.
CREATE TABLE log_format (version INTEGER NOT NULL);

CREATE TABLE events (
    seq BIGINT NOT NULL,
    logged_at TIMESTAMP NOT NULL,  -- UTC
    kind VARCHAR NOT NULL,
    run_id VARCHAR NOT NULL,
    step BIGINT NOT NULL,
    detail VARCHAR NOT NULL USING COMPRESSION zstd,  -- the body again as JSON, for SQL
    body BLOB NOT NULL,  -- holdlight.v1.Event
    rows_hash BLOB NOT NULL,  -- of the rows below that have this seq
    hash BLOB NOT NULL  -- of the previous hash and the columns above
);

CREATE TABLE rollout_rows (
    seq BIGINT NOT NULL,
    position INTEGER NOT NULL,
    prompt VARCHAR USING COMPRESSION zstd,
    completion VARCHAR USING COMPRESSION zstd,
    reward DOUBLE,
    parts MAP(VARCHAR, DOUBLE)
);

CREATE TABLE sample_rows (
    seq BIGINT NOT NULL,
    position INTEGER NOT NULL,
    case_id VARCHAR,
    sample INTEGER,
    completion VARCHAR USING COMPRESSION zstd,
    finish_reason VARCHAR,
    prompt_tokens INTEGER,
    tokens INTEGER,
    score DOUBLE,
    fault VARCHAR,
    slice VARCHAR,
    cluster VARCHAR,
    reasoning VARCHAR USING COMPRESSION zstd,
    found_answer VARCHAR,  -- empty where the grader found none, null where it does not say
    prompt VARCHAR USING COMPRESSION zstd  -- of an episode that has no frozen case
);

CREATE TABLE case_rows (
    seq BIGINT NOT NULL,
    position INTEGER NOT NULL,
    case_id VARCHAR,
    prompt VARCHAR,
    answer VARCHAR,
    slice VARCHAR,
    cluster VARCHAR,
    extra VARCHAR
);

-- The Parquet files that hold the text of these events' rollouts. The chain need not cover this table,
-- since what it points to is checked against each event's rows_hash.
CREATE TABLE archives (first_seq BIGINT NOT NULL, last_seq BIGINT NOT NULL, path VARCHAR NOT NULL);
