"""A sidecar's parts, put together in an order that refuses bad input before anything is written."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.metadata import version

import structlog

from holdlight.v1 import events_pb2 as events
from holdlight.v1 import trainer_pb2 as wire
from holdlight_sidecar.frozen.grading import GraderPool, suggest_grader
from holdlight_sidecar.frozen.load import FrozenSet, load_frozen
from holdlight_sidecar.journal import Journal, Observer
from holdlight_sidecar.log.folder import DataFolder
from holdlight_sidecar.log.writer import LogWriter
from holdlight_sidecar.reads import protocol
from holdlight_sidecar.reads.engine_process import EngineProcess
from holdlight_sidecar.reads.engines.interface import EngineSpec
from holdlight_sidecar.reads.placement import choose_engine
from holdlight_sidecar.reads.reader import Reader
from holdlight_sidecar.reads.sampling import Sampling
from holdlight_sidecar.reads.starting_model import StartingModel
from holdlight_sidecar.reads.store import CheckpointStore
from holdlight_sidecar.reads.weights import starting_weights
from holdlight_sidecar.runs.evidence import Rule
from holdlight_sidecar.runs.judge import Judge
from holdlight_sidecar.runs.state import NO_ENGINE
from holdlight_sidecar.server.ingest import Ingest
from holdlight_sidecar.server.narration import narrate
from holdlight_sidecar.server.settings import Settings

logger = structlog.get_logger()


@dataclass(frozen=True)
class Sidecar:
    folder: DataFolder
    journal: Journal
    ingest: Ingest
    reader: Reader | None


@dataclass(frozen=True)
class _Reading:
    engine: str
    frozen: FrozenSet
    graders: GraderPool
    start: StartingModel


@contextmanager
def open_journal(
    folder: DataFolder, settings: Settings, observers: Sequence[Observer] = ()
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
        reading = _prepare_reading(settings, stack)
        journal, store = stack.enter_context(open_journal(folder, settings, observers))
        journal.listeners.append(lambda records: narrate(journal.state, records))
        started = events.SidecarStarted(
            version=version("holdlight"),
            engine=reading.engine if reading else NO_ENGINE,
            model=settings.model,
        )
        journal.append(events.Event(sidecar_started=started))
        reader = reading and _reader(settings, reading, scale, folder, journal, store)
        yield Sidecar(folder, journal, Ingest(store, scale, reading.frozen if reading else None), reader)


def _prepare_reading(settings: Settings, stack: ExitStack) -> _Reading | None:
    if not (settings.model and settings.frozen):
        logger.info("no --model: recording rollouts and judging submitted scores")
        return None
    engine, advice = choose_engine(settings)
    frozen = load_frozen(settings.frozen, settings)
    grader = settings.grader or suggest_grader(frozen.cases)
    graders = stack.enter_context(
        GraderPool(grader, workers=settings.grader_workers, timeout=settings.grader_timeout)
    )
    logger.info(
        "frozen set", cases=len(frozen.cases), fingerprint=frozen.fingerprint, grader=graders.identity
    )
    logger.info(
        f"starting the {engine} engine",
        model=settings.model,
        on=f"GPU {settings.gpu}" if settings.gpu else "CPU",
    )
    if advice:
        logger.info(advice)
    return _Reading(
        engine, frozen, graders, StartingModel(settings.model, with_code=settings.trust_remote_code)
    )


def _reader(
    settings: Settings,
    reading: _Reading,
    scale: wire.Scale,
    folder: DataFolder,
    journal: Journal,
    store: CheckpointStore,
) -> Reader:
    frozen, start = reading.frozen, reading.start
    if frozen.fingerprint not in journal.state.frozen_sets:
        journal.append(protocol.frozen_set_entry(frozen))
    cases = protocol.in_log_order(frozen)
    spec = EngineSpec(reading.engine, start.folder, starting_weights(start), settings)
    engine = EngineProcess(spec, [case.prompt for case in cases], folder.engine_output)
    given = events.ProtocolDeclared(
        frozen_set=frozen.fingerprint, grader=reading.graders.identity, scale=scale
    )
    return Reader(
        journal,
        start,
        store,
        engine,
        Sampling(journal, cases, engine, reading.graders),
        lambda description: protocol.declare(given, description, settings, start.digest),
    )
