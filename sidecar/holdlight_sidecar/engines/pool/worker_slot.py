"""One place in the pool: a thread that keeps a worker there, loaded and busy, and replaces it when lost."""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from holdlight_sidecar.child import ChildDied, ChildError, ChildTimeout
from holdlight_sidecar.engines.interface import Description, EngineSpec, Workload
from holdlight_sidecar.engines.pool.cluster import Cluster, WorkerHandle
from holdlight_sidecar.engines.pool.dispatcher import Load, PoolState
from holdlight_sidecar.engines.pool.weight_transfer import FileSet
from holdlight_sidecar.engines.process import START_SECONDS
from holdlight_sidecar.errors import InputError

LONGEST_PAUSE = 300
# An idle worker is checked, so that its replacement is warm before the next read.
CHECK_SECONDS = 10
# How often an idle worker looks whether another has stalled, and a busy one whether it has new requests.
LOOK_SECONDS = 0.25
_PARTS = {"engine": "engine", "dtype": "dtype", "workloads": "prompts"}


@dataclass(eq=False)
class WorkerSlot:
    """One place in the pool. A thread runs `keep_filled` for as long as the driver lives."""

    state: PoolState
    cluster: Cluster
    spec: EngineSpec
    workloads: Sequence[Workload]
    start: Load
    pause: float = 0

    @property
    def model(self) -> FileSet:
        return self.start.files

    def keep_filled(self) -> None:
        while True:
            worker = WorkerHandle(self.cluster)
            try:
                self._start(worker)
                while True:
                    self._take_turn(worker)
            except Exception as error:
                self._lose(worker, error)
            worker.kill()
            time.sleep(self.pause)
            self.pause = min(LONGEST_PAUSE, max(2, 2 * self.pause))

    def _start(self, worker: WorkerHandle) -> None:
        state = self.state
        worker.wait_for_room()
        with state.changed:
            state.starting.add(worker)
        description = worker.start(self.spec, self.workloads, self.model)
        if not self.model.is_here():
            raise InputError(f"the files of --model {self.spec.settings.model} have changed")
        with state.changed:
            self._require_same(description, worker)
            state.starting.remove(worker)
            state.ready[worker] = self.start
            state.tell(f"a worker is ready on {worker.where}", warning=False)

    def _require_same(self, description: Description, worker: WorkerHandle) -> None:
        self.state.description = self.state.description or description
        ours, theirs = asdict(self.state.description), asdict(description)
        if parts := [f"{_PARTS[k]} {theirs[k]}, not {ours[k]}" for k in _PARTS if theirs[k] != ours[k]]:
            problem = f"it would sample under another protocol ({'; '.join(parts)})"
            self.state.disagreement = f"the worker on {worker.where} differs from the first: {problem}"
            raise InputError(problem)

    def _take_turn(self, worker: WorkerHandle) -> None:
        state = self.state
        due = time.monotonic() + CHECK_SECONDS
        with state.changed:
            while True:
                load, dispatcher, held = state.load, state.dispatcher, state.ready[worker]
                must_load = held is not load and not load.files_changed
                if held is load:
                    workers = len(state.ready) + len(state.starting)
                    to_abort, to_add = dispatcher.take(worker, workers, time.monotonic())
                must_sample = held is load and (to_abort or dispatcher.has_work(worker))
                if must_sample or must_load or time.monotonic() > due:
                    break
                state.changed.wait(LOOK_SECONDS if dispatcher.unfinished else CHECK_SECONDS)
        if must_sample:
            samples, stalled_seconds = worker.call("exchange", to_abort, to_add, LOOK_SECONDS)
            with state.changed:
                if dispatcher is state.dispatcher:
                    state.samples += dispatcher.accept(worker, samples, time.monotonic() - stalled_seconds)
                    state.changed.notify_all()
            self.pause = 0 if samples else self.pause
        elif must_load:
            self._load(worker, load)
        else:
            worker.call("require_engine")

    def _load(self, worker: WorkerHandle, load: Load) -> None:
        state = self.state
        with state.changed:
            state.ready[worker] = None
        try:
            worker.deliver(load.files, self.model)
            description = worker.call("load", load.weights, at_least=START_SECONDS)
        except (ChildError, InputError, OSError) as error:
            with state.changed:
                load.files_changed, load.losses = not load.files.is_here(), load.losses + 1
                load.refusal = str(error) if type(error) is ChildError else load.refusal
                state.changed.notify_all()
            if isinstance(error, OSError) and load.files_changed:  # Its engine was not touched.
                return
            raise
        # The reader has checked the files only up to the first worker's load, and this may be long after.
        intact = load.files.is_here()
        with state.changed:
            self._require_same(description, worker)
            state.ready[worker], load.files_changed = load if intact else None, not intact
            state.changed.notify_all()

    def _lose(self, worker: WorkerHandle, error: Exception) -> None:
        state = self.state
        with state.changed:
            if worker in state.ready:
                # An engine's own message may quote a prompt.
                plain = isinstance(error, ChildDied | ChildTimeout | InputError)
                messages = f"lost the worker on {worker.where}: {error if plain else 'it raised an error'}"
                del state.ready[worker]
                if not state.ready:
                    state.empty_since, state.start_failure = time.monotonic(), ""
            else:
                messages = state.start_failure = f"refused a worker on {worker.where}: {error}"
                state.starting.discard(worker)
            state.dispatcher.lose(worker)
            state.tell(messages, warning=True)
