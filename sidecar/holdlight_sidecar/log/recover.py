"""Copying all that is readable in a damaged log into a new one. The damaged one is only read.

DuckDB refuses a whole block for one wrong byte, and a block can hold thousands of events. So a scratch copy
is given checksums that fit, and the hash chain, which is exact to the event, decides what is kept.
"""

import itertools
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
from google.protobuf.json_format import ParseDict, ParseError
from google.protobuf.message import DecodeError

from holdlight.v1.events_pb2 import Event, Record
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.log import chain, database
from holdlight_sidecar.log.chain import StoredEvent
from holdlight_sidecar.log.folder import DataFolder
from holdlight_sidecar.log.reader import LogDamaged, LogScanner, record_of
from holdlight_sidecar.log.schema import ROW_GROUP_ROWS, Entry, kind_of
from holdlight_sidecar.log.verify import CheckedEvent, archives, check_events, last_seq
from holdlight_sidecar.log.writer import LogWriter, stored_form

COMMIT_BYTES = 16 * 2**20
# DuckDB's 1.4 file format: a main header and two alternating ones, then blocks. Each begins with a checksum:
# the exclusive or of a seed and of each later 64-bit word times a factor.
_HEADER_BYTES = 4096
# Logs that release 0.1.0 began have larger blocks, as this word of the alternating headers says.
_BLOCK_SIZE_WORD, _EARLY_BLOCK_BYTES = 5, 2**18
_CHECKSUM_SEED, _CHECKSUM_FACTOR = np.uint64(5381), np.uint64(0xBF58476D1CE4E5B9)
_BAD_WAL_ENTRY = re.compile(r"position (\d+) computed checksum (\d+) does not match stored checksum (\d+)")


@dataclass
class Recovery:
    """What a recovery kept and what it could not."""

    events: int = 0
    lost_events: int = 0
    lost_rollouts: int = 0
    lost_samples: int = 0
    lost_cases: int = 0
    lost_end: bool = False
    """The latest events may be gone, and how many is not known."""
    runs_with_gaps: set[str] = field(default_factory=set)
    """The ids of the runs whose evidence may be incomplete."""


def recover(
    old: DataFolder, new: DataFolder, follows: Callable[[Record], bool], on_event: Callable[[int, int], None]
) -> Recovery:
    """`follows` is given each event in turn, and says whether it makes sense after those that were kept."""
    scratch, partial = new.path / "damaged.duckdb", new.path / "recovering.duckdb"
    salvage = _Salvage(follows)
    recovery = salvage.recovery
    try:
        database.remove(partial)
        lost_end = _make_openable(old.database, scratch)
        with LogWriter(partial) as log, closing(_DamagedLog(scratch)) as source:
            _copy(source, log, salvage, on_event)
            if lost_end:
                salvage.lose_end()
            for run_id in sorted(recovery.runs_with_gaps):
                log.append([Entry(Event(run_id=run_id, history_lost={}))])
        if not recovery.events:
            raise _nothing_readable(old.database)
        if old.checkpoints.is_dir():
            shutil.copytree(old.checkpoints, new.checkpoints, copy_function=_link_or_copy, dirs_exist_ok=True)
        database.move(partial, new.database)
        return recovery
    finally:
        database.remove(scratch)
        database.remove(partial)


def _link_or_copy(source: str, target: str) -> None:
    Path(target).unlink(missing_ok=True)
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


class _DamagedLog(LogScanner):
    """A log whose wrong bytes can cause any error, even one after which DuckDB must be opened again."""

    def select(self, sql: str, parameters: Sequence[object]) -> Iterator[pa.RecordBatch]:
        try:
            yield from super().select(sql, parameters)
        except (InputError, duckdb.Error, UnicodeError) as error:
            try:
                list(super().select("FROM log_format", []))
            except (InputError, duckdb.Error):
                self.reopen()
            raise LogDamaged from error


class _Salvage:
    """Decides, event by event, what the new log gets, and keeps the account of what is lost."""

    def __init__(self, follows: Callable[[Record], bool]) -> None:
        self.recovery = Recovery()
        self._follows = follows
        self._open_runs: set[str] = set()
        self._logged_at_us = 0

    def keep(self, checked: CheckedEvent) -> tuple[StoredEvent, pa.Table | None]:
        recovery, stored = self.recovery, _trusted(checked)
        record = stored and record_of(stored.seq, stored.logged_at_us, stored.body)
        if record and record.event.HasField("frozen_set_stored") and checked.rows_problem:
            # With the event gone too, the next sidecar that is given the set stores it again.
            recovery.lost_cases += record.event.frozen_set_stored.cases
        elif stored and record and self._follows(record):
            self._note(record)
            if not checked.rows_problem:
                return stored, checked.rows
            self._lose_rows(record.event)
            return stored._replace(rows_hash=b""), None
        else:
            recovery.lost_events += 1
            recovery.runs_with_gaps |= self._open_runs
        # Later events refer to earlier ones by seq, so an empty one keeps the place.
        return stored_form(Record(seq=checked.seq, logged_at_us=self._logged_at_us), b""), None

    def lose_end(self) -> None:
        self.recovery.lost_end = True
        self.recovery.runs_with_gaps |= self._open_runs

    def _note(self, record: Record) -> None:
        self.recovery.events += 1
        self._logged_at_us = record.logged_at_us
        if record.event.HasField("run_ended") and not record.event.run_ended.failure:
            self._open_runs.discard(record.event.run_id)
        elif record.event.run_id:
            self._open_runs.add(record.event.run_id)

    def _lose_rows(self, event: Event) -> None:
        self.recovery.lost_rollouts += event.rollouts_logged.count
        if samples := event.samples_graded.count + event.scores_submitted.count:
            self.recovery.lost_samples += samples
            # A baseline belongs to no one run.
            self.recovery.runs_with_gaps |= {event.run_id} if event.run_id else self._open_runs


def _copy(
    source: _DamagedLog, log: LogWriter, salvage: _Salvage, on_event: Callable[[int, int], None]
) -> None:
    last, size = last_seq(source.select), 0
    waiting: list[tuple[StoredEvent, pa.Table | None]] = []
    for checked in check_events(source.select, 1, last):
        on_event(checked.seq, last)
        waiting.append(salvage.keep(checked))
        size += checked.rows.nbytes if checked.rows else 0
        if size >= COMMIT_BYTES or len(waiting) == ROW_GROUP_ROWS or checked.seq == last:
            log.store(waiting)
            log.compact()
            waiting, size = [], 0
    with suppress(LogDamaged):
        if listed := archives(source.select):
            log.insert({"archives": pa.Table.from_pylist(list(map(asdict, listed)))})


def _trusted(checked: CheckedEvent) -> StoredEvent | None:
    """The event, if its hash confirms it or its two copies, `body` and `detail`, agree."""
    if not (stored := checked.event) or not checked.event_problem:
        return stored
    with suppress(DecodeError, ParseError, TypeError, ValueError):
        event = Event.FromString(stored.body)
        rebuilt = stored_form(
            Record(seq=stored.seq, logged_at_us=stored.logged_at_us, event=event), stored.rows_hash
        )
        if chain.link(checked.previous_hash, rebuilt) == checked.hash:
            return rebuilt
        fields = getattr(event, kind_of(event), None)
        agrees = fields is not None and ParseDict(json.loads(stored.detail), type(fields)()) == fields
        if agrees and rebuilt._replace(detail=stored.detail) == stored:
            return stored
    return None


def _make_openable(damaged: Path, scratch: Path) -> bool:
    """Copy the log so that DuckDB opens it. Returns whether its latest events may be lost."""
    _copy_with_fitting_checksums(damaged, scratch)
    wal = database.wal_of(damaged).read_bytes() if database.wal_of(damaged).exists() else b""
    if _refusal(scratch, b""):
        _use_earlier_header(scratch)
        if _refusal(scratch, b""):
            raise _nothing_readable(damaged)
        return True
    if not (refusal := _refusal(scratch, wal)):
        return False
    # The entries of the write-ahead log have checksums too.
    at = 0
    while refusal and (bad := _BAD_WAL_ENTRY.search(refusal)):
        computed, stored = (int(each).to_bytes(8, "little") for each in (bad[2], bad[3]))
        if (at := wal.find(stored, max(at + 1, int(bad[1]) - 8))) < 0:
            break
        wal = wal[:at] + computed + wal[at + 8 :]
        refusal = _refusal(scratch, wal)
    if not refusal:
        # DuckDB stops silently at an entry that makes no sense, and then the last byte changes nothing.
        return _last_event(scratch, wal[:-1]) == _last_event(scratch, wal)
    opens, refused = 0, len(wal)
    while refused - opens > 1:
        middle = (opens + refused) // 2
        opens, refused = (opens, middle) if _refusal(scratch, wal[:middle]) else (middle, refused)
    database.wal_of(scratch).write_bytes(wal[:opens])
    return True


def _refusal(scratch: Path, wal: bytes) -> str:
    """Give the copy this write-ahead log. Returns why DuckDB then refuses it, or nothing if it opens."""
    database.wal_of(scratch).write_bytes(wal)
    try:
        database.open_for_reading(scratch).close()
    except (InputError, duckdb.Error, UnicodeError) as error:
        return repr(error.__context__ or error)
    return ""


def _last_event(scratch: Path, wal: bytes) -> int:
    database.wal_of(scratch).write_bytes(wal)
    with closing(_DamagedLog(scratch)) as log:
        return last_seq(log.select)


def _copy_with_fitting_checksums(damaged: Path, scratch: Path) -> None:
    scratch.touch(0o600)
    with damaged.open("rb") as source, scratch.open("wb") as copy:
        headers = np.frombuffer(source.read(3 * _HEADER_BYTES).ljust(3 * _HEADER_BYTES, b"\0"), "<u8")
        is_early = _EARLY_BLOCK_BYTES in headers.reshape(3, -1)[1:, _BLOCK_SIZE_WORD]
        source.seek(0)
        block_bytes = _EARLY_BLOCK_BYTES if is_early else database.BLOCK_BYTES
        for size in itertools.chain([_HEADER_BYTES] * 3, itertools.repeat(block_bytes)):
            if not (block := source.read(size)):
                break
            words = np.frombuffer(block.ljust(size, b"\0"), "<u8")[1:]
            checksum = np.bitwise_xor.reduce(words * _CHECKSUM_FACTOR) ^ _CHECKSUM_SEED
            copy.write(checksum.tobytes() + words.tobytes())


def _use_earlier_header(scratch: Path) -> None:
    """Each header describes the file as one compaction left it, and has that compaction's number."""
    with scratch.open("r+b") as file:
        file.seek(_HEADER_BYTES)
        headers = [file.read(_HEADER_BYTES) for _ in range(2)]
        file.seek(_HEADER_BYTES)
        file.write(2 * min(headers, key=lambda header: int.from_bytes(header[8:16], "little")))


def _nothing_readable(damaged: Path) -> InputError:
    return InputError(
        f"{damaged}: no event in it can be read; restore a copy, or give the sidecar a new --data folder"
    )
