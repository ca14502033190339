"""Telling the operator early how large the log will get."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import structlog

from holdlight.v1.events_pb2 import Record

# Less would mostly measure the part of the log that is not yet compressed.
FIRST_FORECAST_BYTES = 16 * 2**20
# Each later forecast waits until the log has grown this many times as much.
FORECAST_FACTOR = 4
WARN_DAYS = 14
_DAY_US = 86_400e6

logger = structlog.get_logger()


class GrowthForecast:
    """Projects the log's size from its growth since the first rollouts that this sidecar took."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._latest_steps: dict[str, int] = {}
        self._start: tuple[int, int] | None = None
        self._due_bytes = FIRST_FORECAST_BYTES

    def note(self, records: Sequence[Record]) -> None:
        """Call this before the records are written."""
        steps = {
            each.event.run_id: each.event.step for each in records if each.event.HasField("rollouts_logged")
        }
        # Rollouts come in bursts, so the rate is measured from the start of one step to the start of another.
        if steps.items() <= self._latest_steps.items():
            return
        self._latest_steps |= steps
        now, size = records[0].logged_at_us, self._path.stat().st_size
        if self._start is None or size < self._start[1]:
            self._start, self._due_bytes = (now, size), FIRST_FORECAST_BYTES
        elapsed_us, grown = now - self._start[0], size - self._start[1]
        if grown >= self._due_bytes and elapsed_us > 0:
            self._due_bytes = grown * FORECAST_FACTOR
            self._announce(size, grown * _DAY_US / elapsed_us)

    def _announce(self, size: int, bytes_a_day: float) -> None:
        days_left = shutil.disk_usage(self._path).free / bytes_a_day
        figures = {
            "gb_now": round(size / 1e9, 2),
            "gb_in_a_week": round((size + 7 * bytes_a_day) / 1e9, 1),
            "disk_full_in_days": round(days_left, 1),
        }
        if days_left < WARN_DAYS:
            cure = "move old text with `holdlight log archive`, or lower --rollout-text-share"
            logger.warning("at this rate the log will fill its disk", **figures, cure=cure)
        else:
            logger.info("the log's projected size", **figures)
