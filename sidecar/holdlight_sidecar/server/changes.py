"""A commit changes the state. These wake the streams that wait for it, and find the verdicts that changed."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from holdlight.v1.events_pb2 import Record
from holdlight.verdict import Verdict
from holdlight_sidecar.runs.state import RunState, State, Told
from holdlight_sidecar.runs.track import NO_VERDICT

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


@dataclass(frozen=True)
class Transition:
    """A run's verdict before a change, and after it."""

    run: RunState
    before: Verdict
    after: Verdict


def transition(state: State, record: Record) -> Transition | None:
    """`record` is the last that was folded into `state`."""
    run = state.runs.get(record.event.run_id)
    if not (run and run.verdicts and run.verdicts[-1].seq == record.seq):
        return None
    before, after = run.verdicts[-2] if len(run.verdicts) > 1 else Told(0, NO_VERDICT, ()), run.verdicts[-1]
    if len({(told.own.state, told.own.stop, told.brief.unguarded) for told in (before, after)}) == 1:
        return None
    return Transition(run, Verdict.from_wire(before.whole), Verdict.from_wire(after.whole))
