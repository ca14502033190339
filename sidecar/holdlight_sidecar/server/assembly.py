"""A sidecar's parts, put together in an order that refuses bad input before anything is written."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.metadata import version

import structlog

from holdlight.v1 import events_pb2 as events
from holdlight.v1 import trainer_pb2 as wire
from holdlight_sidecar.checkpoints.store import CheckpointStore
from holdlight_sidecar.journal import Journal, Observer
from holdlight_sidecar.log.folder import DataFolder
from holdlight_sidecar.log.writer import LogWriter
from holdlight_sidecar.reads import protocol
from holdlight_sidecar.reads.attempts import Attempts
from holdlight_sidecar.reads.reader import Reader
from holdlight_sidecar.reads.sampling import Sampling
from holdlight_sidecar.reads.setup import Reading, prepare_reading
from holdlight_sidecar.runs.evidence import Rule
from holdlight_sidecar.runs.judge import Judge
from holdlight_sidecar.runs.state import NO_ENGINE
from holdlight_sidecar.server.ingest import Ingest
from holdlight_sidecar.server.narration import narrate
from holdlight_sidecar.settings import Settings

logger = structlog.get_logger()


@dataclass(frozen=True)
class Sidecar:
    folder: DataFolder
    journal: Journal
    ingest: Ingest
    reader: Reader | None


@contextmanager
def _open_journal(
    folder: DataFolder, settings: Settings, observers: Sequence[Observer]
) -> Iterator[tuple[Journal, CheckpointStore]]:
    """Be the folder's writer."""
    with folder.claim(), LogWriter(folder.database) as log, ThreadPoolExecutor(1) as deleting:
        store = CheckpointStore(folder.checkpoints, settings.checkpoint_root)
        rule = Rule(settings.tolerance, settings.budget)
        journal = Journal(
            log, lambda state: Judge(state, log, rule, str(store.folder), settings.keep_gb * 1e9), observers
        )

        def delete_released(records: Sequence[events.Record]) -> None:
            for record in records:
                if name := record.event.checkpoint_released.folder:
                    deleting.submit(store.remove, name)

        with journal.changed:
            journal.listeners.append(delete_released)
            runs = journal.state.runs.values()
            store.remove_all_but({each.announced.folder for run in runs for each in run.checkpoints.values()})
        try:
            yield journal, store
        finally:
            journal.close()


@contextmanager
def assemble(settings: Settings, observers: Sequence[Observer] = ()) -> Iterator[Sidecar]:
    folder = DataFolder(settings.data.expanduser())
    scale = wire.Scale(
        low=settings.score_low, high=settings.score_high, lower_is_better=settings.lower_is_better
    )
    with ExitStack() as stack:
        reading = (
            stack.enter_context(prepare_reading(settings, folder.engine_output)) if settings.model else None
        )
        if reading is None:
            logger.info("no --model: recording rollouts and judging submitted scores")
        journal, store = stack.enter_context(_open_journal(folder, settings, observers))
        journal.listeners.append(lambda records: narrate(journal.state, records))
        started = events.SidecarStarted(
            version=version("holdlight"),
            engine=reading.engine_name if reading else NO_ENGINE,
            model=settings.model,
        )
        journal.append(events.Event(sidecar_started=started))
        reader = _reader(settings, reading, scale, journal, store) if reading else None
        yield Sidecar(
            folder,
            journal,
            Ingest(store, scale, reading.frozen if reading else None, settings.rollout_text_share),
            reader,
        )


def _reader(
    settings: Settings,
    reading: Reading,
    scale: wire.Scale,
    journal: Journal,
    store: CheckpointStore,
) -> Reader:
    frozen, start = reading.frozen, reading.start
    if frozen.fingerprint not in journal.state.frozen_sets:
        journal.append(protocol.frozen_set_entry(frozen))
    given = events.ProtocolDeclared(
        frozen_set=frozen.fingerprint, grader=reading.graders.identity, scale=scale
    )
    attempts = Attempts(
        start,
        store,
        reading.engine,
        Sampling(journal, reading.cases, reading.engine, reading.graders, settings),
        lambda description: protocol.declare(given, description, settings, start.digest),
    )
    return Reader(journal, attempts)
