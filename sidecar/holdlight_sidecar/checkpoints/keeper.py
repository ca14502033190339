"""The keeper turns the hard links of kept checkpoints into copies, beside the reads rather than before them.

Until it has, a trainer that saves in place could spoil the files, so no verdict names them as the last good.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import structlog

from holdlight.v1 import events_pb2 as events
from holdlight_sidecar.checkpoints.store import CheckpointStore
from holdlight_sidecar.errors import BadCheckpoint
from holdlight_sidecar.journal import Journal
from holdlight_sidecar.log.writer import WriteFailed
from holdlight_sidecar.runs.checkpoints import holders
from holdlight_sidecar.runs.state import Checkpoint, FileState, RunState, State

_MAY_LEAVE_LINKS = ("checkpoint_announced", "verdict_issued")

logger = structlog.get_logger()


class Keeper:
    """The reader hands it each checkpoint that it loads. It finds the kept ones that no read will load."""

    def __init__(self, journal: Journal, store: CheckpointStore) -> None:
        self._journal, self._store = journal, store
        self._threads = ThreadPoolExecutor(2, "keeper")
        self._prefetching = ThreadPoolExecutor(1, "prefetch")
        self._prefetched = 0
        self._lock = threading.Lock()
        self._under_way: dict[int, Future[str]] = {}
        journal.listeners.append(self._notice)
        journal.snapshot(lambda state: self._secure_unread(list(state.runs.values())))

    def secure(self, checkpoint: Checkpoint, digest: Callable[[], str] = str) -> Future[str]:
        """Gives the weights' digest, or nothing if the files were lost, once the outcome is in the log."""
        with self._lock:
            self._under_way = {each: work for each, work in self._under_way.items() if not work.done()}
            if checkpoint.id not in self._under_way:
                self._under_way[checkpoint.id] = self._threads.submit(
                    self._secure, checkpoint.snapshot(), digest
                )
            return self._under_way[checkpoint.id]

    def prefetch(self, checkpoint: Checkpoint) -> None:
        """Bring the files of the next checkpoint into memory while the engine is busy with this one."""
        if checkpoint.id != self._prefetched:
            self._prefetched = checkpoint.id
            self._prefetching.submit(self._store.prefetch, checkpoint.announced)

    def close(self) -> None:
        """Copies that have not begun are left to the next start."""
        self._journal.listeners.remove(self._notice)
        for threads in (self._threads, self._prefetching):
            threads.shutdown(wait=False, cancel_futures=True)

    def _notice(self, state: State, records: Sequence[events.Record]) -> None:
        run_ids = {each.event.run_id for each in records if each.event.WhichOneof("kind") in _MAY_LEAVE_LINKS}
        self._secure_unread([state.runs[each] for each in run_ids])

    def _secure_unread(self, runs: Sequence[RunState]) -> None:
        for run in runs:
            for checkpoint in run.kept.values():
                is_wanted = checkpoint.id in run.checkpoints or checkpoint is run.start
                if (
                    checkpoint.files.state is FileState.LINKED
                    and is_wanted
                    and checkpoint.id not in run.pending
                ):
                    self.secure(checkpoint)

    def _secure(self, checkpoint: Checkpoint, digest: Callable[[], str]) -> str:
        def keeping(state: State) -> str | None:
            return next((run.id for run in holders(state, checkpoint.id)), None)

        if self._journal.snapshot(keeping) is None:
            return ""
        secured, cause = events.CheckpointSecured(checkpoint_id=checkpoint.id), ""
        try:
            self._store.detach(checkpoint.announced)
            secured.weights_digest = digest()
        except (BadCheckpoint, OSError) as error:
            secured.lost, cause = True, str(error)
        # It may have been released meanwhile, and then its loss is none.
        if (run_id := self._journal.snapshot(keeping)) and (not checkpoint.is_owned or secured.lost):
            if secured.lost:
                logger.warning("cannot keep a checkpoint", step=checkpoint.step, cause=cause)
            with suppress(WriteFailed):
                self._journal.append(
                    events.Event(run_id=run_id, step=checkpoint.step, checkpoint_secured=secured)
                )
        return secured.weights_digest
