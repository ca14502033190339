"""Deciding when to redraw, so that a verdict shows at once and a busy log does not take a whole core."""

import asyncio
import time
from collections.abc import Callable, Sequence

from holdlight.v1.events_pb2 import Record

GAP_SECONDS = 0.1
BULK_SECONDS = 0.5
# These can arrive by the hundred, and wait to be drawn together.
_BULK = ("rollouts_logged", "samples_graded", "scores_submitted", "checkpoint_released")


class Pace:
    """A timer that gathers requests to redraw into one."""

    def __init__(self, redraw: Callable[[], object]) -> None:
        self._redraw = redraw
        self._timer: asyncio.TimerHandle | None = None
        self._due = self._last = 0.0

    def now(self) -> None:
        self._within(0)

    def after(self, records: Sequence[Record]) -> None:
        bulk = all(record.event.WhichOneof("kind") in _BULK for record in records)
        self._within(BULK_SECONDS if bulk else max(self._last + GAP_SECONDS - time.monotonic(), 0))

    def _within(self, seconds: float) -> None:
        due = time.monotonic() + seconds
        if self._timer and self._due <= due:
            return
        if self._timer:
            self._timer.cancel()
        self._due, self._timer = due, asyncio.get_running_loop().call_later(seconds, self._fire)

    def _fire(self) -> None:
        self._timer, self._last = None, time.monotonic()
        self._redraw()
