"""The series of the sidecar and of its frozen sets, and the endpoint that serves them all."""

import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import pyarrow as pa
from prometheus_client import CollectorRegistry, ProcessCollector, disable_created_metrics, start_http_server
from prometheus_client.core import CounterMetricFamily as Count
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import InfoMetricFamily, Metric

from holdlight.channel import split_address
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.journal import Journal
from holdlight_sidecar.log.writer import WriteFailed
from holdlight_sidecar.runs.state import State
from holdlight_sidecar.server.assembly import Sidecar
from holdlight_sidecar.server.metrics.runs import Tally, run_metrics, shown_runs
from holdlight_sidecar.server.webhook import Webhook
from holdlight_sidecar.views.wear import KINDS, Wear, wear


class WearMetrics:
    """The series that carry a `frozen_set` label.

    The ledger is read again only when a selection or a set is new, and never under the journal's lock.
    """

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


@dataclass(eq=False)
class Collector:
    """It gathers every series at each scrape."""

    sidecar: Sidecar
    tally: Tally
    webhook: Webhook | None

    def __post_init__(self) -> None:
        self._wear = WearMetrics(self.sidecar.journal)

    def collect(self) -> Iterator[Metric]:
        def take(state: State) -> tuple[list[Metric], set[str]]:
            shown = {each.run.id for each in shown_runs(state, self.tally, time.time())}
            return list(self._from_the_log(state)), shown

        folded, shown = self.sidecar.journal.snapshot(take)
        yield from folded
        yield from self._wear.collect(shown)
        yield from self._disk()
        yield from self._health()

    def _from_the_log(self, state: State) -> Iterator[Metric]:
        tally = self.tally
        yield from run_metrics(state, tally, time.time())
        about = {"version": state.sidecar.version, "engine": state.sidecar.engine}
        yield InfoMetricFamily("holdlight_build", "The sidecar's version and engine", about)
        yield Count("holdlight_events", "Events in the log", state.seq)
        yield Count("holdlight_read_samples", "Completions that the engine sampled", tally.samples)
        yield Count("holdlight_read_tokens", "Tokens that the engine generated", tally.tokens)
        yield from tally.read_seconds.collect()
        yield from tally.swap_seconds.collect()
        kept = sum(files.size for files in state.files.values())
        yield Gauge("holdlight_checkpoints_size_bytes", "Size of the kept checkpoints", kept)

    def _disk(self) -> Iterator[Metric]:
        database, size = self.sidecar.folder.database, 0
        for file in (database, database.with_name(f"{database.name}.wal")):
            with suppress(OSError):  # DuckDB removes its write-ahead file as it goes
                size += file.stat().st_size
        yield Gauge("holdlight_log_size_bytes", "Size of the log, with its write-ahead file", size)
        with suppress(OSError):  # a lost disk must not take the states with it
            free = shutil.disk_usage(database.parent).free
            yield Gauge("holdlight_disk_free_bytes", "Free space on the data folder's disk", free)

    def _health(self) -> Iterator[Metric]:
        yield Count("holdlight_log_write_failures", "Commits that failed", self.sidecar.journal.epoch)
        if self.sidecar.reader:
            engine = self.sidecar.reader.engine
            yield Gauge("holdlight_engine_up", "1 while the engine is loaded and alive", engine.up)
            yield Count("holdlight_engine_starts", "Times that the engine was started", engine.starts)
        if self.webhook:
            messages = Count("holdlight_webhook_messages", "Webhook messages", labels=["outcome"])
            for outcome, count in self.webhook.outcomes.items():
                messages.add_metric([outcome], count)
            yield messages


@contextmanager
def expose(address: str, collector: Collector) -> Iterator[str]:
    """Yields the address with its real port, or "off"."""
    if address == "off":
        yield address
        return
    # The counts go back to the start of the log, so this process's start is not when they were created.
    disable_created_metrics()  # type: ignore[no-untyped-call]
    registry = CollectorRegistry()
    registry.register(collector)
    ProcessCollector(namespace="holdlight", registry=registry)
    host, port = split_address(address)
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        raise InputError(f"--metrics {address}: {error.strerror}; choose another address, or off") from None
    with server:
        try:
            yield f"{address.rpartition(':')[0]}:{server.server_port}"
        finally:
            server.shutdown()
