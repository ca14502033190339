"""The series that carry a `frozen_set` label."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import pyarrow as pa
from prometheus_client.core import CounterMetricFamily as Count
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import Metric

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.journal import Journal
from holdlight_sidecar.log.writer import WriteFailed
from holdlight_sidecar.runs.state import State
from holdlight_sidecar.views.ledger import KINDS
from holdlight_sidecar.views.wear import Wear, wear


class WearMetrics:
    """The ledger is read again only when a selection or a set is new, and never under the journal's lock."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._seen: tuple[int, ...] = ()
        self._sets: list[Wear] = []

    def query(self, sql: str, parameters: Sequence[object] = ()) -> pa.Table:
        return pa.Table.from_batches(list(self._journal.log.query(sql, parameters)))

    def collect(self, shown_runs: set[str]) -> Iterator[Metric]:
        """For the sidecar's own sets, and the submitted and harness sets that exported runs use."""

        def take(state: State) -> tuple[tuple[int, ...], set[str]]:
            read = sum(bool(track.reads) for run in state.runs.values() for track in run.sets)
            declared = {each.frozen_set for each in state.sets.values()}
            return (len(state.selections), len(state.frozen_sets), read), declared

        seen, declared = self._journal.snapshot(take)
        if seen != self._seen:
            with suppress(InputError, WriteFailed):  # a log that cannot be read must not take the states too
                self._sets, self._seen = wear(self), seen
        labels = ["frozen_set"]
        selections = Count("holdlight_frozen_selections", "Choices made on the set", labels=[*labels, "kind"])
        optimism = Gauge("holdlight_frozen_optimism", "What choosing alone adds to a margin", labels=labels)
        worn_out = Gauge("holdlight_frozen_worn_out", "1 once the set needs replacing", labels=labels)
        names = Gauge("holdlight_frozen_info", "What runs call the set", labels=[*labels, "set"])
        for each in self._sets:
            if each.frozen_set not in declared and (each.source or shown_runs.isdisjoint(each.run_ids)):
                continue
            name = each.frozen_set[:16]
            for kind in KINDS:
                selections.add_metric([name, kind], each.ledger.by_kind.get(kind, 0))
            for called in each.names:
                names.add_metric([name, called], 1)
            optimism.add_metric([name], each.ledger.optimism)
            worn_out.add_metric([name], each.ledger.replace)
        yield from (selections, optimism, worn_out, names)
