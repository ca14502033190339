"""Waking the event loop's streams after a commit."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from holdlight.v1.events_pb2 import Record
from holdlight_sidecar.runs.state import State

EVERYTHING = None


class Changes:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._watchers: dict[str | None, set[asyncio.Event]] = defaultdict(set)

    def announce(self, _: State, records: Sequence[Record]) -> None:
        """Called on the journal's thread."""
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._wake, {record.event.run_id for record in records})

    @contextmanager
    def watch(self, run_id: str | None) -> Iterator[asyncio.Event]:
        changed = asyncio.Event()
        self._watchers[run_id].add(changed)
        try:
            yield changed
        finally:
            self._watchers[run_id].discard(changed)

    def _wake(self, run_ids: set[str]) -> None:
        for run_id in (*run_ids, EVERYTHING):
            for changed in self._watchers.get(run_id, ()):
                changed.set()


async def next_change(changed: asyncio.Event, timeout: float) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(changed.wait(), timeout)
    changed.clear()
