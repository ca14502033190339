"""A sidecar's parts, put together in an order that refuses bad input before anything is written."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version

import structlog

from holdlight.v1 import events_pb2 as events
from holdlight_sidecar.checkpoints.keeper import Keeper
from holdlight_sidecar.checkpoints.store import CheckpointStore
from holdlight_sidecar.journal import Journal, Observer
from holdlight_sidecar.log.folder import DataFolder
from holdlight_sidecar.log.writer import LogWriter
from holdlight_sidecar.reads.reader import Reader
from holdlight_sidecar.reads.setup import HarnessSet, Reading, ReadSet, frozen_set_entry, prepare_reading
from holdlight_sidecar.runs.state import NO_ENGINE, State
from holdlight_sidecar.server.ingest import Ingest
from holdlight_sidecar.server.narration import narrate
from holdlight_sidecar.sets.harness.harnesses import cases_in
from holdlight_sidecar.sets.leaks import LeakIndex
from holdlight_sidecar.sets.load import FrozenSet
from holdlight_sidecar.settings import Settings
from holdlight_sidecar.views.why import HoldExplainer

logger = structlog.get_logger()


@dataclass(frozen=True)
class Sidecar:
    """The parts that the services use. A sidecar with no model has no reader."""

    folder: DataFolder
    journal: Journal
    ingest: Ingest
    reader: Reader | None


@contextmanager
def assemble(settings: Settings, observers: Sequence[Observer] = ()) -> Iterator[Sidecar]:
    folder = DataFolder(settings.data.expanduser())
    with ExitStack() as stack:
        reading = (
            stack.enter_context(prepare_reading(settings, folder.engine_output)) if settings.model else None
        )
        if reading is None:
            logger.info("no --model: recording rollouts and judging submitted scores")
        journal, store = stack.enter_context(_open_journal(folder, settings, observers))
        journal.listeners.append(narrate)
        journal.append(events.Event(sidecar_started=_started(settings, reading)))
        keeper = stack.enter_context(closing(Keeper(journal, store)))
        ingest = Ingest(store, settings)

        def keep_cases(frozen: FrozenSet) -> None:
            if journal.snapshot(lambda state: frozen.fingerprint not in state.frozen_sets):
                journal.append(frozen_set_entry(frozen))
            if carried := list(_carried_leaks(journal, frozen, ingest.look_for_leaks(frozen))):
                journal.append(*carried)

        for frozen in _known_cases(journal, reading.sets if reading else []):
            keep_cases(frozen)
        reader = Reader(journal, store, keeper, reading, keep_cases) if reading else None
        yield Sidecar(folder, journal, ingest, reader)


def _carried_leaks(journal: Journal, frozen: FrozenSet, index: LeakIndex) -> Iterator[events.Event]:
    """A case that a run has trained on has leaked in every set that has it, under whatever id."""
    stored, leaks = journal.snapshot(
        lambda state: (
            dict(state.frozen_sets),
            [(run.id, run.step, dict(run.leaked)) for run in state.runs.values()],
        )
    )

    @cache
    def prompts_of(fingerprint: str) -> dict[str, str]:
        cases = journal.log.cases(stored[fingerprint], ["case_id", "prompt"]).to_pydict()
        return {case_id: prompt or "" for case_id, prompt in zip(*cases.values(), strict=True)}

    for run_id, step, leaked in leaks:
        others = leaked.keys() & stored.keys() - {frozen.fingerprint}
        places = index.find(prompts_of(other).get(case, "") for other in others for case in leaked[other])
        if fresh := {frozen.cases[place].id for place in places}.difference(
            leaked.get(frozen.fingerprint, ())
        ):
            leak = events.LeakFound(frozen_set=frozen.fingerprint, case_ids=sorted(fresh))
            yield events.Event(run_id=run_id, step=step, leak_found=leak)


def _known_cases(journal: Journal, sets: Sequence[ReadSet | HarnessSet]) -> Iterator[FrozenSet]:
    """The cases of each set. A command's are known only if an earlier read of it is in the log."""
    stored = journal.snapshot(lambda state: dict(state.frozen_sets))
    for each in sets:
        if isinstance(each, ReadSet):
            yield each.frozen
        elif each.harness.cases:
            yield each.stored_as(each.harness.cases)
        elif seq := stored.get(each.fingerprint):
            yield each.stored_as(cases_in(journal.log.cases(seq, ["case_id", "prompt"])))


@contextmanager
def _open_journal(
    folder: DataFolder, settings: Settings, observers: Sequence[Observer]
) -> Iterator[tuple[Journal, CheckpointStore]]:
    """Become the folder's writer, and delete the checkpoints that the log has released, and only those."""
    with folder.claim(), LogWriter(folder.database) as log, ThreadPoolExecutor(1) as deleting:
        store = CheckpointStore(folder.checkpoints, settings.checkpoint_root)
        unaccounted = store.folders()

        def delete_released(_: State, record: events.Record) -> None:
            """It sees the whole log, so it also finishes a deletion that a kill cut short."""
            event = record.event
            unaccounted.discard(event.checkpoint_announced.folder)
            if name := event.checkpoint_released.folder:
                deleting.submit(store.remove, name)

        journal = Journal(
            log, str(store.folder), settings.keep_gb * 1e9, [*observers, delete_released], HoldExplainer(log)
        )
        if unaccounted:
            logger.warning(
                "some kept checkpoints are not in this log; they are left alone, for you to move or delete",
                folder=str(store.folder),
                names=" ".join(sorted(unaccounted)),
            )
        try:
            yield journal, store
        finally:
            journal.close()


def _started(settings: Settings, reading: Reading | None) -> events.SidecarStarted:
    """The event that puts the sets' settings in the log, so that a verdict is a function of the log alone."""
    fingerprints = {each.name: each.fingerprint for each in reading.sets} if reading else {}

    def declared(name: str, own: Settings) -> events.SetDeclared:
        return events.SetDeclared(
            name=name,
            source="harness" if name in settings.harnesses else "frozen" if own.frozen else "submitted",
            frozen_set=fingerprints.get(name),
            **{
                field: getattr(own, field)
                for field in ("role", "every", "tolerance", "budget", "pass_at", "patience")
            },
        )

    return events.SidecarStarted(
        version=version("holdlight"),
        engine=reading.engine_name if reading else NO_ENGINE,
        model=settings.model,
        sets=[declared(name, own) for name, own in settings.for_sets().items()],
        other_sets=declared("", settings),
    )
