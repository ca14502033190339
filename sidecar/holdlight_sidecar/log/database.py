"""Opening the DuckDB file, locked down so that no query reaches another file or loads an extension."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import duckdb

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.log import migrate
from holdlight_sidecar.log.schema import FORMAT_VERSION, ROW_GROUP_ROWS, STORAGE_VERSION, TABLES_SQL

# Viewers of a finished log hold it for one query at a time.
LOCK_WAIT_SECONDS = 60
# Each column of each row group leaves part of a block empty, and row groups are small.
BLOCK_BYTES = 2**15
MEMORY_LIMIT = "1.5GB"
# DuckDB's cache fills whatever it is given, and a pass over the log reads each block once.
SCAN_MEMORY_LIMIT = "500MB"
# Outside its limit, DuckDB keeps about 1 kB for each block that it has used, until the file is closed.
REOPEN_EVERY_BYTES = 2**30
# Names are looked up in memory first, where a reader has the present views of an older log.
SEARCH_PATH = "SET search_path = 'memory.main,log.main'"

_WRITING = f"ROW_GROUP_SIZE {ROW_GROUP_ROWS}, STORAGE_VERSION '{STORAGE_VERSION}'"
_CONFIG: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    # Each thread of a scan holds a row group, and the other cores are the trainer's.
    "threads": min(4, os.cpu_count() or 1),
    # Nothing is ever deleted, and merging small row groups would compress their text a second time.
    "max_vacuum_tasks": 0,
}
# DuckDB has no one class of exception for these.
_BAD_BLOCK = re.compile(r"([\w ]+: )?(Corrupt database file|Could not read (enough bytes )?from file)")


class LogBusy(InputError):
    """Another process has the file open."""


class LogDamaged(InputError):
    """Some of what the log stored cannot be read back."""


def wal_of(path: Path) -> Path:
    """DuckDB's write-ahead log, which has the commits that are not yet in the file itself."""
    return path.with_name(f"{path.name}.wal")


def create(path: Path) -> None:
    """Build an empty log under another name first, so that a kill leaves either a whole one or none."""
    partial = path.with_suffix(".unfinished.duckdb")
    remove(partial)
    with _attach(partial, f"{_WRITING}, BLOCK_SIZE {BLOCK_BYTES}") as database:
        database.execute(TABLES_SQL)
        database.execute("INSERT INTO log_format VALUES (?)", [FORMAT_VERSION])
    partial.chmod(0o600)
    partial.replace(path)


def remove(path: Path) -> None:
    wal_of(path).unlink(missing_ok=True)
    path.unlink(missing_ok=True)


def move(source: Path, target: Path) -> None:
    """Rename a closed log. Closing compacts its write-ahead log into it, unless the disk is full."""
    for wal in map(wal_of, (source, target)):
        if wal.exists():
            raise OSError(f"{wal} was not compacted")
    source.replace(target)
    make_durable(target.parent)


def make_durable(path: Path) -> None:
    """Make a file's contents, or the names in a folder, durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def open_for_reading(path: Path, *, scanning: bool = False) -> duckdb.DuckDBPyConnection:
    """Open a log of any released format as if it had the present one, and leave its file as it is."""
    database, version = _open_read_only(path)
    if scanning:
        database.execute(f"SET memory_limit = '{SCAN_MEMORY_LIMIT}'; SET threads = 2")
    migrate.upgrade_in_memory(database.execute(SEARCH_PATH), version)
    return database


def open_for_writing(path: Path) -> duckdb.DuckDBPyConnection:
    """Create the log if there is none, and bring it up to the present format."""
    if not path.exists():
        create(path)
    deadline = time.monotonic() + LOCK_WAIT_SECONDS
    while True:
        try:
            # Read-only first: a log that is damaged or of a newer format must be refused untouched.
            database, version = _open_read_only(path)
            database.close()
            database = _attach(path, _WRITING)
            break
        except LogBusy:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)
    try:
        migrate.upgrade_file(database, version)
        if version == FORMAT_VERSION:
            return database
        # Until it is opened again, DuckDB appends to an altered table's last blocks, which may be damaged.
        database.close()
    except duckdb.Error as error:
        with suppress(duckdb.Error):
            database.close()
        raise InputError(
            f"{path}: cannot bring the log up to date ({error}); nothing is lost, so free some disk and retry"
        ) from None
    return open_for_writing(path)


@contextmanager
def reporting_damage() -> Iterator[None]:
    """Turn DuckDB's errors about bad blocks into `LogDamaged`. Its message is fit for a trainer to see."""
    try:
        yield
    except (duckdb.Error, OSError) as error:
        if _BAD_BLOCK.match(str(error)):
            raise LogDamaged(
                "part of the log is damaged; `holdlight log verify` names the runs,"
                " and `holdlight log recover` copies all that is readable into a new log"
            ) from error
        raise


def _open_read_only(path: Path) -> tuple[duckdb.DuckDBPyConnection, int]:
    if not path.is_file():
        raise InputError(f"{path.parent}: no log here; give --data the folder that `holdlight serve` used")
    database = _attach(path, "READ_ONLY")
    try:
        with reporting_damage():
            [(version,)] = database.execute("SELECT version FROM log_format").fetchall()
    except (duckdb.Error, ValueError) as error:
        database.close()
        if isinstance(error, LogDamaged):
            raise _damaged(path, "it is damaged") from None
        raise InputError(f"{path}: not a Holdlight log; choose another --data folder") from None
    if version > FORMAT_VERSION:
        database.close()
        raise InputError(
            f"{path}: log format {version} is newer than this release's {FORMAT_VERSION}; upgrade Holdlight"
        )
    return database, version


def _attach(path: Path, options: str) -> duckdb.DuckDBPyConnection:
    database = duckdb.connect(
        config=_CONFIG | {"memory_limit": MEMORY_LIMIT, "temp_directory": f"{path}.tmp"}
    )
    quoted = str(path.absolute()).replace("'", "''")
    try:
        database.execute(f"ATTACH '{quoted}' AS log (TYPE duckdb, {options}); USE log")
    except duckdb.Error as error:
        database.close()
        raise _why_not_opened(path, str(error)) from None
    database.execute("SET enable_external_access = false")
    database.execute("SET allowed_configs = ['memory_limit', 'threads']")
    database.execute("SET lock_configuration = true")
    return database


def _why_not_opened(path: Path, error: str) -> InputError:
    said = error.replace(str(path.absolute()), "")
    if "Could not set lock" in said:
        return LogBusy(f"{path}: another process has it open; close that one")
    if "WAL" in said:
        return _damaged(wal_of(path), "this file of the log's latest events is damaged, or is another log's")
    if "Could not read enough bytes" in said or (path.is_file() and not path.stat().st_size):
        return _damaged(path, "it is cut short, as by a copy that did not finish")
    if "not a valid DuckDB" in said:
        return _damaged(path, "it is damaged, or is no Holdlight log")
    if "Corrupt" in said:
        return _damaged(path, "it is damaged")
    return InputError(f"{path}: cannot be opened ({error})")


def _damaged(file: Path, problem: str) -> LogDamaged:
    return LogDamaged(
        f"{file}: {problem}; restore a copy, or save what is readable with"
        f" `holdlight log recover --data {file.parent} --to NEW_FOLDER`"
    )
