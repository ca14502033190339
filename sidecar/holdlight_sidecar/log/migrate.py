"""Bringing a log of an older format up to date: on disk for a writer, and only in memory for a reader."""

import hashlib

import duckdb

from holdlight_sidecar.log.schema import FORMAT_VERSION, VIEWS_SQL

_DIGEST = hashlib.sha256(f"{FORMAT_VERSION} {VIEWS_SQL}".encode()).hexdigest()
_VIEWS = f"{VIEWS_SQL}\nCREATE OR REPLACE VIEW views_digest AS SELECT '{_DIGEST}' AS digest;"
_ARCHIVES = (
    "CREATE TABLE archives (first_seq BIGINT NOT NULL, last_seq BIGINT NOT NULL, path VARCHAR NOT NULL);"
)
# Adding a column rewrites no row, so this is quick on a log of any size.
_FROM_FORMAT_1 = f"""
    ALTER TABLE sample_rows ADD COLUMN reasoning VARCHAR USING COMPRESSION zstd;
    ALTER TABLE sample_rows ADD COLUMN found_answer VARCHAR;
    ALTER TABLE sample_rows ADD COLUMN prompt VARCHAR USING COMPRESSION zstd;
    {_ARCHIVES}
    UPDATE log_format SET version = {FORMAT_VERSION};
"""
_OVER_FORMAT_1 = f"""
    CREATE VIEW sample_rows AS
    SELECT *, NULL::VARCHAR AS reasoning, NULL::VARCHAR AS found_answer, NULL::VARCHAR AS prompt
    FROM log.sample_rows;
    {_ARCHIVES}
"""


def upgrade_file(database: duckdb.DuckDBPyConnection, version: int) -> None:
    """Store the present tables and views in one transaction, so that a kill leaves the old or the new."""
    if not _is_up_to_date(database):
        database.execute(f"USE log; BEGIN; {_FROM_FORMAT_1 if version == 1 else ''} {_VIEWS} COMMIT")


def upgrade_in_memory(database: duckdb.DuckDBPyConnection, version: int) -> None:
    """Define the present tables and views in the memory catalog, which queries search before the file."""
    if not _is_up_to_date(database):
        database.execute(f"{_OVER_FORMAT_1 if version == 1 else ''} {_VIEWS}")


def _is_up_to_date(database: duckdb.DuckDBPyConnection) -> bool:
    """Defining the views takes as long as opening the file, which a viewer does for every query."""
    try:
        return database.execute("FROM log.views_digest").fetchall() == [(_DIGEST,)]
    except duckdb.CatalogException:
        return False
