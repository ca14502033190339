"""The pool as one sampler. It is a child process, since Ray ends a driver that loses its cluster."""

import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, dataclass, field

from holdlight_sidecar.checkpoints.weights import Weights
from holdlight_sidecar.child import ChildDied, ChildError, ChildTimeout
from holdlight_sidecar.engines.interface import Description, EngineSpec, Request, Sample, Workload
from holdlight_sidecar.engines.pool.cluster import Cluster, WorkerHandle
from holdlight_sidecar.engines.pool.dispatcher import Dispatcher
from holdlight_sidecar.engines.pool.weight_transfer import FileSet, checkpoint_files, model_files
from holdlight_sidecar.engines.process import START_SECONDS
from holdlight_sidecar.errors import InputError

CHECK_SECONDS = 1.0
# How long the first worker waits for the rest, so that a disagreement stops the start.
OTHER_WORKERS_SECONDS = 120
MOST_LOSSES = 3
LONGEST_PAUSE = 300
# An idle worker is checked, so that its replacement is warm before the next read.
IDLE_SECONDS = 10
# How often an idle worker looks whether another has stalled, and a busy one whether it has new requests.
LOOK_SECONDS = 0.25
_PARTS = {"engine": "engine", "dtype": "dtype", "workloads": "prompts"}


@dataclass(eq=False)
class Load:
    """One request to hold some weights. A worker samples only while it holds the current one."""

    weights: Weights
    files: FileSet
    losses: int = 0
    refusal: str = ""
    """Why an engine would not load them."""
    files_changed: bool = False
    """The files have changed or gone, so no more workers can load them."""


@dataclass
class PoolState:
    """What the driver and the threads of its worker slots share."""

    load: Load
    dispatcher: Dispatcher
    """The requests for the current load."""
    samples: list[Sample] = field(default_factory=list)
    """Accepted, and not yet passed on."""
    description: Description | None = None
    """The first worker's, which all must share."""
    starting: set[object] = field(default_factory=set)
    ready: dict[object, Load | None] = field(default_factory=dict)
    """What each admitted worker holds."""
    empty_since: float = field(default_factory=time.monotonic)
    start_failure: str = ""
    """The latest since the pool was last emptied."""
    disagreement: str = ""
    messages: list[tuple[bool, str]] = field(default_factory=list)
    """Sentences for the operator, each with whether it is a warning."""
    changed: threading.Condition = field(default_factory=threading.Condition)

    def tell(self, sentence: str, *, warning: bool) -> None:
        """The engine's log has it at once, and the sidecar's messages after the current call."""
        print(sentence, flush=True)
        self.messages.append((warning, sentence))
        self.changed.notify_all()

    @property
    def loaded(self) -> bool:
        return self.load in self.ready.values()


class Pool:
    """The same calls as a `Sampler`'s, shared among workers.

    An InputError means that the pool is at fault, and any other error that the weights are.
    """

    def __init__(self, spec: EngineSpec, workloads: Sequence[Workload]) -> None:
        self._settings = spec.settings
        self._cluster = Cluster(spec.settings)
        self._start = Load(spec.start, model_files(spec))
        self._state = PoolState(self._start, Dispatcher(self._cluster.capacity))
        for _ in range(spec.settings.ray_workers):
            slot = WorkerSlot(self._state, self._cluster, spec, workloads, self._start)
            threading.Thread(target=slot.keep_filled, daemon=True).start()

    def describe(self) -> Description:
        state = self._state
        with state.changed:
            self._wait_until(lambda: state.ready)
            state.changed.wait_for(lambda: state.disagreement or not state.starting, OTHER_WORKERS_SECONDS)
            if state.disagreement:
                raise InputError(
                    f"--ray {self._settings.ray}: {state.disagreement}; install the same packages on every"
                    " node and give --dtype, or choose like nodes with --ray-resource"
                )
            assert state.description
            return state.description

    def load(self, weights: Weights) -> None:
        """Returns once one worker holds them. The others join in as they do."""
        state, load = self._state, Load(weights, checkpoint_files(weights, self._start.files))
        with state.changed:
            state.load, state.dispatcher, state.samples = load, Dispatcher(self._cluster.capacity), []
            state.changed.notify_all()
            self._wait_until(lambda: state.loaded or load.refusal)
            if not state.loaded:
                raise RuntimeError(load.refusal)

    def add(self, requests: Sequence[Request]) -> None:
        with self._state.changed:
            self._state.dispatcher.add(requests)
            self._state.changed.notify_all()

    def abort(self, ids: Collection[int]) -> None:
        state, unwanted = self._state, set(ids)
        with state.changed:
            state.dispatcher.abort(unwanted)
            state.samples = [sample for sample in state.samples if sample.id not in unwanted]

    def finished(self, timeout: float) -> tuple[list[Sample], float]:
        """The pool itself never stalls: a worker that does is replaced."""
        state = self._state
        with state.changed:
            if not state.changed.wait_for(lambda: state.samples, timeout) and state.dispatcher.unfinished:
                self._raise_if_stuck()
            samples, state.samples = state.samples, []
        return samples, 0

    def messages(self) -> list[tuple[bool, str]]:
        with self._state.changed:
            messages, self._state.messages = self._state.messages, []
        return messages

    def _wait_until(self, condition: Callable[[], object]) -> None:
        while not self._state.changed.wait_for(condition, CHECK_SECONDS):
            self._raise_if_stuck()

    def _raise_if_stuck(self) -> None:
        state = self._state
        if state.dispatcher.most_losses >= MOST_LOSSES:
            raise InputError(f"{MOST_LOSSES} workers were lost on the same cases")
        if not state.loaded and state.load.files_changed:
            raise InputError("the weights' files changed before a worker could load them")
        if not state.loaded and state.load.losses >= max(MOST_LOSSES, self._settings.ray_workers + 1):
            raise InputError(f"{state.load.losses} workers were lost while loading the weights")
        if not (state.ready or state.starting):
            if state.start_failure:
                raise InputError(f"--ray {self._settings.ray}: {state.start_failure}")
            if time.monotonic() - state.empty_since > self._settings.ray_wait:
                raise InputError(self._cluster.shortage())


@dataclass(eq=False)
class WorkerSlot:
    """One place in the pool. A thread runs `keep_filled` for as long as the driver lives."""

    state: PoolState
    cluster: Cluster
    spec: EngineSpec
    workloads: Sequence[Workload]
    start: Load
    pause: float = 0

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
        description = worker.start(self.spec, self.workloads, self.start.files)
        if not self.start.files.is_here():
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
        due = time.monotonic() + IDLE_SECONDS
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
                state.changed.wait(LOOK_SECONDS if dispatcher.unfinished else IDLE_SECONDS)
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
            worker.deliver(load.files, self.start.files)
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
