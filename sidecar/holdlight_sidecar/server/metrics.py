"""What Prometheus scrapes."""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric

from holdlight.v1 import trainer_pb2 as wire
from holdlight.verdict import STATE_NAMES
from holdlight_sidecar.journal import Journal


class Collector:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    def collect(self) -> Iterator[Metric]:
        states = GaugeMetricFamily("holdlight_state", "1 for a run's current state", labels=["run", "state"])
        with self._journal.changed:
            for run in self._journal.state.runs.values():
                current = run.verdict.state if run.verdict else wire.STATE_UNRESOLVED
                for number, name in STATE_NAMES.items():
                    states.add_metric([run.label, name], number == current)
        yield states
