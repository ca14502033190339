"""Checkpoints that are announced and whose files are still to come, from a trainer, its disk or a URL."""

import shutil
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from holdlight.staging import is_url, superseded, unstage
from holdlight.v1 import events_pb2 as events
from holdlight_sidecar.checkpoints.remote import Incoming, RemoteFolder, Unavailable
from holdlight_sidecar.checkpoints.store import CheckpointStore, failed
from holdlight_sidecar.errors import BadCheckpoint
from holdlight_sidecar.journal import Journal
from holdlight_sidecar.log.writer import WriteFailed
from holdlight_sidecar.runs.state import Checkpoint, State

SILENCE_SECONDS = 600
# Left free for the log.
SPARE_BYTES = 2**30
RETRY_SECONDS = (1, 5)
LOOK_SECONDS = 0.2


def is_fetched(checkpoint: Checkpoint) -> bool:
    """Whether the sidecar gets an awaited checkpoint's files itself, rather than from the trainer."""
    return is_url(checkpoint.announced.path) or bool(checkpoint.announced.staged_path)


class CheckpointTransfers:
    """A run has a thread for as long as any of its checkpoints is awaited, so that each wait ends."""

    def __init__(self, journal: Journal, store: CheckpointStore, max_bytes: float) -> None:
        self._journal, self._store, self._max_bytes = journal, store, max_bytes
        self._lock, self._concluding = threading.Lock(), threading.Lock()
        self._heard_at: dict[str, float] = {}
        """By watched run: when its trainer last sent files."""
        self._incoming: dict[int, Incoming] = {}
        journal.listeners.append(self._notice)
        for run_id in filter(self.awaited, journal.snapshot(lambda state: list(state.runs))):
            self._watch(run_id)

    def awaited(self, run_id: str) -> list[Checkpoint]:
        """Copies of a run's checkpoints whose files are still to come, oldest first."""

        def take(state: State) -> list[Checkpoint]:
            kept = state.runs[run_id].kept.values() if run_id in state.runs else []
            return [one.snapshot() for one in kept if one.is_awaited and one.files.run_ids[0] == run_id]

        return self._journal.snapshot(take)

    def is_awaited(self, run_id: str, checkpoint: Checkpoint) -> bool:
        return any(each.id == checkpoint.id for each in self.awaited(run_id))

    @contextmanager
    def receiving(self, checkpoint: Checkpoint, sizes: Mapping[str, int]) -> Iterator[Incoming]:
        """Refuses what would not fit beside the others that are coming in."""
        incoming = Incoming(self._store.path(checkpoint.announced), sizes)
        if (size := sum(incoming.sizes.values())) > self._max_bytes:
            raise BadCheckpoint(f"it has {size / 1e9:,.3g} GB, which is over the sidecar's --receive-gb")
        with self._lock:
            coming = self._incoming | {checkpoint.id: incoming}
            needed = sum(each.missing_bytes for each in coming.values())
            if needed + SPARE_BYTES > shutil.disk_usage(self._store.folder).free:
                raise BadCheckpoint(f"the sidecar's disk has no room for its {size / 1e9:,.3g} GB")
            self._incoming = coming
        try:
            yield incoming
        finally:
            with self._lock:
                if self._incoming.get(checkpoint.id) is incoming:
                    del self._incoming[checkpoint.id]

    def heard_from(self, run_id: str) -> None:
        with self._lock:
            if run_id in self._heard_at:
                self._heard_at[run_id] = time.monotonic()

    def conclude(self, run_id: str, checkpoint: Checkpoint, problem: Exception | None = None) -> None:
        """Log that the files are here, or why they never will be."""
        announced = checkpoint.announced
        self._log(
            run_id, checkpoint, failed(announced, problem) if problem else self._store.received(announced)
        )

    def skip(self, run_id: str, checkpoint: Checkpoint) -> None:
        outcome = failed(checkpoint.announced, BadCheckpoint("it was given up for a newer one"))
        skipped = events.Event(run_id=run_id, step=checkpoint.step)
        skipped.checkpoint_skipped.checkpoint_id = checkpoint.id
        self._log(run_id, checkpoint, outcome, skipped)

    def _log(
        self, run_id: str, checkpoint: Checkpoint, outcome: events.CheckpointAnnounced, *more: events.Event
    ) -> None:
        arrived = events.CheckpointArrived(checkpoint_id=checkpoint.id, checkpoint=outcome)
        with self._concluding:
            if self.is_awaited(run_id, checkpoint):
                folder = checkpoint.announced.folder
                self._journal.append(
                    events.Event(run_id=run_id, step=checkpoint.step, checkpoint_arrived=arrived), *more
                )
                unstage(checkpoint.announced.staged_path)
                if outcome.failure:
                    self._store.remove(folder)

    def _notice(self, _: State, records: Sequence[events.Record]) -> None:
        for record in records:
            if record.event.checkpoint_announced.awaited:
                self._watch(record.event.run_id)

    def _watch(self, run_id: str) -> None:
        with self._lock:
            if run_id not in self._heard_at:
                self._heard_at[run_id] = 0
                threading.Thread(target=self._attend, args=[run_id], name="transfers", daemon=True).start()

    def _attend(self, run_id: str) -> None:
        since: dict[int, float] = {}
        while not self._journal.stopped.done():
            with self._lock:
                if not (waiting := self.awaited(run_id)):
                    del self._heard_at[run_id]
                    return
            since = {each.id: since.get(each.id, time.monotonic()) for each in waiting}
            with suppress(WriteFailed):
                if fetched := self._skip_superseded(run_id):
                    self._fetch(run_id, fetched[0])
                    continue
                for each in waiting:
                    if time.monotonic() - max(since[each.id], self._heard_at[run_id]) > SILENCE_SECONDS:
                        silence = f"the trainer sent none of its files for {SILENCE_SECONDS / 60:g} minutes"
                        self.conclude(run_id, each, BadCheckpoint(silence))
            time.sleep(LOOK_SECONDS)

    def _skip_superseded(self, run_id: str) -> list[Checkpoint]:
        """Returns those that are still to be fetched."""
        fetched = list(filter(is_fetched, self.awaited(run_id)))
        for place in reversed(superseded([each.announced.winner for each in fetched])):
            self.skip(run_id, fetched.pop(place))
        return fetched

    def _fetch(self, run_id: str, checkpoint: Checkpoint) -> None:
        if not checkpoint.announced.staged_path:
            problem = self._download(run_id, checkpoint)
        elif problem := self._store.copy_staged(checkpoint.announced):
            self._skip_superseded(run_id)  # the trainer gives up its links to those too
        self.conclude(run_id, checkpoint, problem)

    def _download(self, run_id: str, checkpoint: Checkpoint) -> Exception | None:
        announced = checkpoint.announced
        for pause in (*RETRY_SECONDS, None):
            try:
                # The roots may have changed since it was announced.
                self._store.require_allowed(announced.path)
                remote = RemoteFolder(announced.path, announced.called_at_us)
                # No checksum could vouch for what an earlier attempt left.
                for file in self._store.path(announced).iterdir():
                    file.unlink()
                with self.receiving(checkpoint, remote.sizes) as incoming:
                    for chunk in remote.chunks():
                        if not self.is_awaited(run_id, checkpoint):
                            return BadCheckpoint("it is no longer needed")
                        incoming.write(*chunk)
                break
            except (BadCheckpoint, OSError) as error:
                if pause is None or not isinstance(error, Unavailable):
                    return error
                time.sleep(pause)
        return None
