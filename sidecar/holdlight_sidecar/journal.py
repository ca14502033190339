"""The journal is the log's one writer: it commits what waits, folds it, and logs what the state calls for."""

import queue
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

import structlog

from holdlight.v1.events_pb2 import Event, Record
from holdlight_sidecar.log.reader import LogDamaged
from holdlight_sidecar.log.schema import ROW_GROUP_ROWS, Entry, kind_of
from holdlight_sidecar.log.writer import LogWriter, WriteFailed
from holdlight_sidecar.runs import fold
from holdlight_sidecar.runs.evidence import EvidenceCache
from holdlight_sidecar.runs.judge import Explain, Judge
from holdlight_sidecar.runs.state import State

MAX_COMMIT_SUBMISSIONS = 512
MAX_COMMIT_BYTES = 16 * 2**20
MAX_COMMIT_ROWS = 2 * ROW_GROUP_ROWS
# A pause this long is taken for the end of a step's uploads.
IDLE_SECONDS = 0.01
# While uploads come faster than they are committed, a commit waits for the next: so long, and so long in all.
GATHER_SECONDS, MAX_GATHER_SECONDS = 0.003, 0.1
REOPEN_SECONDS = 1.0
_WARNING_KINDS = frozenset({"rollouts_logged", "attempt_started", "run_continued"})
_UNTIDY_KINDS = frozenset({"checkpoint_announced", "checkpoint_arrived", "verdict_issued", "run_ended"})

logger = structlog.get_logger()
Observer = Callable[[State, Record], None]
Listener = Callable[[State, Sequence[Record]], None]
T = TypeVar("T")


@dataclass
class _Submission:
    entries: Sequence[Entry]
    epoch: int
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
        keep_bytes: float,
        observers: Iterable[Observer] = (),
        explain: Explain | None = None,
    ) -> None:
        self.log = log
        self.evidence = EvidenceCache(log)
        self.listeners: list[Listener] = []
        self.epoch = 0
        """Rises when a commit fails, so that no later upload of a stream is stored ahead of a lost one."""
        self.acknowledged: dict[str, int] = {}
        """The highest number from each sender that is durable and has had its verdict. It needs no lock."""
        self._state = State(checkpoint_folder)
        self._judge = Judge(self._state, self.evidence, keep_bytes, explain)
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

    def submit(self, entries: Sequence[Entry], epoch: int | None = None) -> Future[list[Record]]:
        """Stores all the entries, or none if the first is a resend. Fails with `WriteFailed`."""
        submission = _Submission(entries, self.epoch if epoch is None else epoch)
        # Past cancelling: whatever is submitted gets stored.
        submission.done.set_running_or_notify_cancel()
        self._unstored[submission.done] = sum(entry.size for entry in entries)
        submission.done.add_done_callback(self._unstored.pop)
        self._waiting.put(submission)
        if self.stopped.done():
            self._refuse_the_rest()
        return submission.done

    def append(self, *entries: Entry | Event) -> list[Record]:
        """Returns once they are durable and any verdict on them is too."""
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
        """What can share a commit. Stopping at a judged event makes each verdict a function of the log."""
        batch, size, rows, deadline = [], 0, 0, 0.0
        while (submission := self._next()) is not None:
            if submission.epoch == self.epoch:
                batch.append(submission)
            else:
                submission.done.set_exception(WriteFailed("an earlier write failed"))
            judged = kind_of(submission.entries[-1].event) in fold.JUDGED_KINDS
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
        numbers: dict[str, int] = {}
        fresh: list[Sequence[Entry]] = []
        for submission in batch:
            first = submission.entries[0].event
            stored = numbers.get(first.sender) or self._state.durable.get(first.sender, 0)
            is_resend = bool(first.sender) and first.number <= stored
            numbers[first.sender] = max(stored, first.number)
            fresh.append(() if is_resend else submission.entries)
        records = self._commit([entry for entries in fresh for entry in entries])
        self._settle(records)
        for submission, entries in zip(batch, fresh, strict=True):
            submission.done.set_result(records[: len(entries)])
            records = records[len(entries) :]

    def _settle(self, records: Sequence[Record]) -> None:
        if due := self._state.due:
            records = [*records, *self._commit(list(map(Entry, self._answer(due))))]
        self._commit([Entry(Event(selection_made=each)) for each in self._state.unlogged_rollbacks])
        for run_id in {each.event.run_id: None for each in records if kind_of(each.event) in _WARNING_KINDS}:
            self._commit(list(map(Entry, self._judge.warnings(self._state.runs[run_id]))))
        for run_id in {each.event.run_id: None for each in records if kind_of(each.event) in _UNTIDY_KINDS}:
            self._commit(list(map(Entry, self._tidy(run_id))))

    def _answer(self, due: Record) -> list[Event]:
        """A fault in one run's evidence fails that run's read, and never the sidecar."""
        try:
            return self._judge.answer(due)
        except WriteFailed:
            raise
        except LogDamaged as error:
            return self._judge.answer_with_fault(due, "log_damaged", str(error))
        except Exception:
            logger.exception("judging failed", seq=due.seq)
            return self._judge.answer_with_fault(due, "internal_error", "the sidecar's own log has the error")

    def _tidy(self, run_id: str) -> list[Event]:
        """After a fault every checkpoint is kept, which loses nothing."""
        try:
            return self._judge.tidy(self._state.runs[run_id])
        except WriteFailed:
            raise
        except Exception:
            logger.exception("choosing the checkpoints to keep failed", run=run_id)
            return []

    def _commit(self, entries: Sequence[Entry]) -> list[Record]:
        if not entries:
            return []
        records = self.log.append(entries)
        self._fold(records)
        return records

    def _catch_up(self) -> None:
        for records in self.log.records(self._state.seq):
            self._fold(records)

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
                self._catch_up()
            except WriteFailed:
                continue
            return True
        return False
