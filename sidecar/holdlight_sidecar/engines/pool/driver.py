"""The pool as one sampler. It is a child process, since Ray ends a driver that loses its cluster."""

import threading
import time
from collections.abc import Callable, Collection, Sequence

from holdlight_sidecar.checkpoints.weights import Weights
from holdlight_sidecar.engines.interface import Description, EngineSpec, Request, Sample, Workload
from holdlight_sidecar.engines.pool.cluster import Cluster
from holdlight_sidecar.engines.pool.dispatcher import Dispatcher, Load, PoolState
from holdlight_sidecar.engines.pool.weight_transfer import checkpoint_files, model_files
from holdlight_sidecar.engines.pool.worker_slot import WorkerSlot
from holdlight_sidecar.errors import InputError

CHECK_SECONDS = 1.0
# How long the first worker waits for the rest, so that a disagreement stops the start.
OTHER_WORKERS_SECONDS = 120
MOST_LOSSES = 3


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
