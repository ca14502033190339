"""Opening the DuckDB file, locked down so that no query reaches another file or loads an extension."""

import time
from contextlib import suppress
from pathlib import Path

import duckdb

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.log import migrate
from holdlight_sidecar.log.schema import FORMAT_VERSION, ROW_GROUP_ROWS, STORAGE_VERSION, TABLES_SQL

# Viewers of a finished log hold it for one query at a time.
LOCK_WAIT_SECONDS = 60
# Each column of each row group leaves part of a block empty, and row groups are small.
BLOCK_BYTES = 2**15
_WRITING = f"ROW_GROUP_SIZE {ROW_GROUP_ROWS}, STORAGE_VERSION '{STORAGE_VERSION}'"
# Names are looked up in memory first, where a reader has the present views of an older log.
SEARCH_PATH = "SET search_path = 'memory.main,log.main'"
MEMORY_LIMIT, SHED_TO = "1GB", "48MB"
_CONFIG: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "memory_limit": MEMORY_LIMIT,
    # Nothing is ever deleted, and merging small row groups would compress their text a second time.
    "max_vacuum_tasks": 0,
}


class LogBusy(InputError):
    """Another process has the file open."""


def create(path: Path) -> None:
    """Build an empty log under another name first, so that a kill leaves either a whole one or none."""
    partial = path.with_suffix(".unfinished.duckdb")
    for leftover in path.parent.glob(f"{partial.name}*"):
        leftover.unlink()
    with _attach(partial, f"{_WRITING}, BLOCK_SIZE {BLOCK_BYTES}") as database:
        database.execute(TABLES_SQL)
        database.execute("INSERT INTO log_format VALUES (?)", [FORMAT_VERSION])
    partial.chmod(0o600)
    partial.replace(path)


def open_for_reading(path: Path) -> duckdb.DuckDBPyConnection:
    """Open a log of any released format as if it had the present one, and leave its file as it is."""
    database, version = _open_read_only(path)
    migrate.upgrade_in_memory(database.execute(SEARCH_PATH), version)
    return database


def _open_read_only(path: Path) -> tuple[duckdb.DuckDBPyConnection, int]:
    if not path.is_file():
        raise InputError(f"{path.parent}: no log here; give --data the folder that `holdlight serve` used")
    database = _attach(path, "READ_ONLY")
    try:
        [(version,)] = database.execute("SELECT version FROM log_format").fetchall()
    except (duckdb.Error, ValueError):
        database.close()
        raise InputError(f"{path}: not a Holdlight log; choose another --data folder") from None
    if version > FORMAT_VERSION:
        database.close()
        raise InputError(
            f"{path}: log format {version} is newer than this release's {FORMAT_VERSION}; upgrade Holdlight"
        )
    return database, version


def open_for_writing(path: Path) -> duckdb.DuckDBPyConnection:
    if not path.exists():
        create(path)
    deadline = time.monotonic() + LOCK_WAIT_SECONDS
    while True:
        try:
            # Read-only first: a log from a newer format must be refused untouched.
            database, version = _open_read_only(path)
            database.close()
            database = _attach(path, _WRITING)
            migrate.upgrade_file(database, version)
            return database
        except LogBusy:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)


def shed_cache(database: duckdb.DuckDBPyConnection) -> None:
    """DuckDB keeps blocks until it reaches its limit. No query may run meanwhile, or it could run out."""
    with suppress(duckdb.OutOfMemoryException):
        database.execute(f"SET memory_limit = '{SHED_TO}'")
    database.execute(f"SET memory_limit = '{MEMORY_LIMIT}'")


def _attach(path: Path, options: str) -> duckdb.DuckDBPyConnection:
    database = duckdb.connect(config=_CONFIG | {"temp_directory": f"{path}.tmp"})
    quoted = str(path.absolute()).replace("'", "''")
    try:
        database.execute(f"ATTACH '{quoted}' AS log (TYPE duckdb, {options}); USE log")
    except duckdb.Error as error:
        database.close()
        if "Could not set lock" in str(error):
            raise LogBusy(f"{path}: another process has it open; close that one") from None
        raise InputError(f"{path}: cannot be opened ({error})") from None
    database.execute("SET enable_external_access = false; SET allowed_configs = ['memory_limit']")
    database.execute("SET lock_configuration = true")
    return database
