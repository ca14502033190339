"""The journal is the log's one writer: it commits what waits, folds it, and logs what the state calls for.

Each event is first folded into a trial state, so none is committed that a restart could not fold.
"""

import queue
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import structlog

from holdlight.v1.events_pb2 import Event, Record
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.log.reader import LogDamaged
from holdlight_sidecar.log.schema import ROW_GROUP_ROWS, Entry, kind_of
from holdlight_sidecar.log.writer import LogWriter, WriteFailed
from holdlight_sidecar.runs import admission, fold
from holdlight_sidecar.runs.admission import Origin
from holdlight_sidecar.runs.evidence import EvidenceCache
from holdlight_sidecar.runs.judge import Explain, Judge
from holdlight_sidecar.runs.operating import check_events
from holdlight_sidecar.runs.state import Life, RunState, State

MAX_COMMIT_SUBMISSIONS = 512
MAX_COMMIT_BYTES = 16 * 2**20
MAX_COMMIT_ROWS = 2 * ROW_GROUP_ROWS
# A pause this long is taken for the end of a step's uploads.
IDLE_SECONDS = 0.01
# While uploads come faster than they are committed, a commit waits for the next: so long, and so long in all.
GATHER_SECONDS, MAX_GATHER_SECONDS = 0.003, 0.1
REOPEN_SECONDS = 1.0
_WARNING_KINDS = frozenset({"rollouts_logged", "read_finished", "attempt_started", "run_continued"})
_AWAITED_KINDS = frozenset({"read_finished", "scores_submitted", "attempt_started", "hold_acknowledged"})
_FILE_KINDS = frozenset({"checkpoint_arrived", "checkpoint_secured", "checkpoint_released", "run_continued"})
_REVISING_KINDS = _FILE_KINDS | {"checkpoint_announced", "scores_submitted", "run_ended", "history_lost"}
_UNTIDY_KINDS = _REVISING_KINDS - {"checkpoint_released"} | {"verdict_issued"}

logger = structlog.get_logger()
Observer = Callable[[State, Record], None]
Listener = Callable[[State, Sequence[Record]], None]
T = TypeVar("T")


class CannotFold(InputError):
    """An event made no sense after those before it, and was not stored."""


@dataclass
class _Submission:
    """Entries that are stored together or not at all."""

    entries: Sequence[Entry]
    epoch: int
    origin: Origin
    is_an_operators: bool = False
    done: Future[list[Record]] = field(default_factory=Future)


class Journal:
    """The state is its own: other threads take a `snapshot`, which must copy whatever can still change.

    Observers see every record once it is folded, from the first of the log on. Listeners see new commits.
    Both are called on the journal's thread, and may read the state that they are given.
    """

    def __init__(
        self,
        log: LogWriter,
        checkpoint_folder: str,
        keep_bytes: float | None,
        observers: Iterable[Observer] = (),
        explain: Explain | None = None,
    ) -> None:
        """With no `keep_bytes` it releases nothing, as befits a writer that lacks the sidecar's settings."""
        self.log, self._keep_bytes = log, keep_bytes
        self.evidence = EvidenceCache(log)
        self.listeners: list[Listener] = []
        self.epoch = 0
        """Rises when a commit fails, so that no later upload of a stream is stored ahead of a lost one."""
        self.acknowledged: dict[str, int] = {}
        """The highest number from each sender that is durable and has had its verdict. It needs no lock."""
        self._state = State(checkpoint_folder)
        self._trial = State()
        """The state after the events that are about to be committed. Only the writer's thread sees it."""
        self._staged: list[tuple[Sequence[Entry], _Submission | None]] = []
        self._judge = Judge(self._state, self.evidence, explain)
        self._changed = threading.Condition()
        self._unacknowledged: set[str] = set()
        self._observers = list(observers)
        self._waiting: queue.SimpleQueue[_Submission | None] = queue.SimpleQueue()
        self._unstored: dict[Future[list[Record]], int] = {}
        self._closing = False
        self._catch_up()
        self.stopped = ThreadPoolExecutor(1, "journal").submit(self._write)
        """Done once the writer has ended, with its error if it had one."""
        self.stopped.add_done_callback(self._refuse_the_rest)

    def snapshot(self, take: Callable[[State], T]) -> T:
        """What `take` makes of the state. No event is folded meanwhile, so it must be quick."""
        with self._changed:
            return take(self._state)

    def wait_until(self, condition: Callable[[State], bool]) -> None:
        """The condition is looked at after each commit and each `wake`."""
        with self._changed:
            self._changed.wait_for(lambda: condition(self._state))

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def prepare_evidence(self, run_id: str) -> None:
        """Replay a run's history on the caller's thread, so that the writer need not when it next judges."""
        for basis in self.snapshot(lambda state: self.evidence.to_prepare(state, state.runs[run_id])):
            # A fault here will meet the judge too, which fails that read with its reason.
            with suppress(Exception):
                self.evidence.prepare(run_id, basis)

    @property
    def backlog_bytes(self) -> int:
        return sum(list(self._unstored.values()))

    def submit(
        self, entries: Sequence[Entry], epoch: int | None = None, origin: Origin | None = None
    ) -> Future[list[Record]]:
        """Stores all the entries, or none if the first is a resend. Can fail, as `append` can."""
        return self._queue(_Submission(entries, self.epoch if epoch is None else epoch, origin or Origin()))

    def operate(self, events: Sequence[Event]) -> list[Record]:
        """Stores an operator's events, unless they are refused against the state that they would follow."""
        submission = _Submission(list(map(Entry, events)), self.epoch, Origin(), is_an_operators=True)
        return self._queue(submission).result()

    def _queue(self, submission: _Submission) -> Future[list[Record]]:
        # Past cancelling: whatever is submitted gets stored.
        submission.done.set_running_or_notify_cancel()
        self._unstored[submission.done] = sum(entry.size for entry in submission.entries)
        submission.done.add_done_callback(self._unstored.pop)
        self._waiting.put(submission)
        if self.stopped.done():
            self._refuse_the_rest()
        return submission.done

    def append(self, *entries: Entry | Event) -> list[Record]:
        """Returns once they and any verdict on them are durable. Raises `WriteFailed` or `CannotFold`."""
        return self.submit([each if isinstance(each, Entry) else Entry(each) for each in entries]).result()

    def close(self) -> None:
        self._closing = True
        self._waiting.put(None)
        self.stopped.exception()

    def _refuse_the_rest(self, _: object = None) -> None:
        with suppress(queue.Empty):
            while True:
                self._refuse([self._waiting.get_nowait()], WriteFailed("the log is closed"))

    def _refuse(self, submissions: Iterable[_Submission | None], error: WriteFailed) -> None:
        for submission in submissions:
            if submission and not submission.done.done():
                submission.done.set_exception(error)

    def _write(self) -> None:
        batch: list[_Submission] = []
        while True:
            try:
                # A restart may find a read that was logged without its verdict.
                self._settle([])
                if not batch:  # or a recovery may have marked runs whose verdicts do not yet show it
                    for run in [run for run in self._state.runs.values() if run.lacks_history]:
                        self._try(partial(self._judge.revision, run))
                batch, last = self._take()
                self._store(batch)
                if last:
                    return
            except WriteFailed as error:
                self.epoch += 1
                self._refuse(batch, error)
                if not self._recover(error):
                    return
            finally:
                self._refuse(batch, WriteFailed("the log is closed"))

    def _take(self) -> tuple[list[_Submission], bool]:
        """What can share a commit. It does not wait for more once someone is waiting for a verdict."""
        batch, size, rows, deadline = [], 0, 0, 0.0
        while (submission := self._next()) is not None:
            if submission.epoch == self.epoch:
                batch.append(submission)
            else:
                submission.done.set_exception(WriteFailed("an earlier write failed"))
            judged = any(kind_of(entry.event) in _AWAITED_KINDS for entry in submission.entries)
            size += sum(entry.size for entry in submission.entries)
            rows += sum(len(entry.rows or ()) for entry in submission.entries)
            full = rows >= MAX_COMMIT_ROWS or size >= MAX_COMMIT_BYTES or len(batch) == MAX_COMMIT_SUBMISSIONS
            if judged or full:
                return batch, False
            deadline = deadline or time.monotonic() + MAX_GATHER_SECONDS
            # A commit of a whole row group skips the write-ahead log, and costs half as much for each row.
            worth_a_wait = len(batch) > 1 and 0 < rows < ROW_GROUP_ROWS and time.monotonic() < deadline
            if worth_a_wait and self._waiting.empty():
                time.sleep(GATHER_SECONDS)
            if self._waiting.empty():
                return batch, False
        return batch, True

    def _next(self) -> _Submission | None:
        try:
            return self._waiting.get(timeout=IDLE_SECONDS)
        except queue.Empty:
            self.log.compact()
            return self._waiting.get()

    def _store(self, batch: Sequence[_Submission]) -> None:
        for submission in batch:
            try:
                self._admit(submission)
            except InputError as refusal:
                submission.done.set_exception(refusal)
        self._flush()

    def _admit(self, submission: _Submission) -> None:
        """Stage a submission, after whatever must come before it. An event that is judged ends its commit."""
        entries, trial = submission.entries, self._trial
        if submission.is_an_operators:
            check_events(trial, [entry.event for entry in entries])
        first = entries[0].event
        if first.sender and first.number <= trial.durable.get(first.sender, 0):
            self._staged.append(((), submission))
        elif submission.is_an_operators or kind_of(first) not in admission.UPLOADS:
            self._stage(entries, submission)
        else:
            self._admit_upload(submission)
        if self._trial.due:
            self._flush()

    def _admit_upload(self, submission: _Submission) -> None:
        entries, event = submission.entries, submission.entries[0].event
        try:
            if event.run_id not in self._trial.runs:
                raise CannotFold("its run has not started")
            if opening := admission.opening(self._trial, event, submission.origin):
                self._stage([Entry(opening)])
                self._flush()
            admission.admit(self._trial, event, submission.origin)
            # What an abandoned attempt trained on has not leaked into the run's present policy.
            is_abandoned = self._trial.runs[event.run_id].has_abandoned(event)
            self._stage(entries[:1] if is_abandoned else entries, submission)
        except CannotFold as refusal:
            if not event.sender:
                raise
            event.upload_rejected.reason, event.attempt = str(refusal), 0
            self._stage([Entry(event)], submission)

    def _stage(self, entries: Sequence[Entry], submission: _Submission | None = None) -> None:
        """Fold entries into the trial state, and make them part of the next commit."""
        try:
            for entry in entries:
                fold.apply(self._trial, Record(seq=self._trial.seq + 1, event=entry.event))
        except Exception:
            kind = kind_of(entry.event).replace("_", " ")
            logger.exception("an event was refused, since it cannot be folded", kind=kind)
            # The fault may have left the trial state half changed.
            self._trial = fold.fold(self.log.records())
            for staged in (entry for entries, _ in self._staged for entry in entries):
                fold.apply(self._trial, Record(seq=self._trial.seq + 1, event=staged.event))
            raise CannotFold(f"its event ({kind}) does not fit the log, which is as it was") from None
        self._staged.append((entries, submission))

    def _flush(self) -> None:
        """Commit what is staged, log what that calls for, and only then tell those who wait."""
        staged, records = self._staged, self._commit()
        self._settle(records)
        for entries, submission in staged:
            if submission:
                submission.done.set_result(records[: len(entries)])
            records = records[len(entries) :]

    def _settle(self, records: Sequence[Record]) -> None:
        if due := self._state.due:
            records = [*records, *self._answer(due)]
        self._log([Event(selection_made=rollback) for rollback in self._state.unlogged_rollbacks])
        for run in self._runs_in(records, _WARNING_KINDS):
            self._log(self._judge.warnings(run))
        self._revise(records)
        for run in self._runs_in(records, _UNTIDY_KINDS):
            while self._keep_bytes is not None and (
                tidied := self._try(partial(self._judge.tidy, run, self._keep_bytes))
            ):
                self._revise(tidied)

    def _revise(self, records: Sequence[Record]) -> None:
        runs, kinds = self._runs_in(records, _REVISING_KINDS), {kind_of(record.event) for record in records}
        if "sidecar_started" in kinds:
            runs += [run for run in self._state.runs.values() if run.life is not Life.FINISHED]
        # Launches of one name may share files.
        if names := {run.info.name for run in runs if self._state.launches[run.info.name] > 1}:
            runs += [
                run for run in self._state.runs.values() if run.info.name in names and kinds & _FILE_KINDS
            ]
        for run in {run.id: run for run in runs}.values():
            self._try(partial(self._judge.revision, run))

    def _runs_in(self, records: Sequence[Record], kinds: frozenset[str]) -> list[RunState]:
        run_ids = dict.fromkeys(record.event.run_id for record in records if kind_of(record.event) in kinds)
        # The read of a baseline that runs share belongs to none of them.
        return [self._state.runs[run_id] for run_id in run_ids if run_id]

    def _answer(self, due: Record) -> list[Record]:
        """A fault in one run's evidence fails that run's read, and never the sidecar."""
        try:
            return self._log(self._judge.answer(due))
        except WriteFailed:
            raise
        except LogDamaged as error:
            fault = "log_damaged", str(error)
        except Exception:
            logger.exception("judging failed", seq=due.seq)
            fault = "internal_error", "the sidecar's own log has the error"
        return self._log(self._judge.answer(due, fault))

    def _try(self, decide: Callable[[], Sequence[Event]]) -> list[Record]:
        """After a fault the verdict stands and every checkpoint is kept, which loses nothing."""
        try:
            return self._log(decide())
        except WriteFailed:
            raise
        except Exception:
            logger.exception("choosing among a run's checkpoints failed")
            return []

    def _log(self, events: Sequence[Event]) -> list[Record]:
        self._stage(list(map(Entry, events)))
        return self._commit()

    def _commit(self) -> list[Record]:
        entries, self._staged = [entry for entries, _ in self._staged for entry in entries], []
        records = self.log.append(entries) if entries else []
        if records:
            self._fold(records)
        return records

    def _catch_up(self) -> None:
        for records in self.log.records(self._trial.seq):
            for record in records:
                fold.apply(self._trial, record)
            if unseen := [record for record in records if record.seq > self._state.seq]:
                self._fold(unseen)

    def _fold(self, records: Sequence[Record]) -> None:
        with self._changed:
            for record in records:
                fold.apply(self._state, record)
                for observe in self._observers:
                    observe(self._state, record)
            self._unacknowledged |= {record.event.sender for record in records} - {""}
            while self._unacknowledged and not self._state.due:
                sender = self._unacknowledged.pop()
                self.acknowledged[sender] = self._state.durable[sender]
            self._changed.notify_all()
        for listener in self.listeners:
            listener(self._state, records)

    def _recover(self, error: WriteFailed) -> bool:
        """On a full disk a commit can be durable and still fail, so the log itself must say what happened."""
        logger.error("cannot write to the log; nothing is acknowledged until it can", error=str(error))
        while not self._closing:
            time.sleep(REOPEN_SECONDS)
            try:
                self.log.reopen()
                self._trial, self._staged = State(), []
                self._catch_up()
            except WriteFailed:
                continue
            return True
        return False
