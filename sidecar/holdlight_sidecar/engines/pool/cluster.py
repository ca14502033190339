"""The Ray actor that keeps an engine on one node, and the driver's calls to Ray and to that actor."""

import logging
import socket
import threading
from collections import defaultdict, deque
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from holdlight.channel import split_address
from holdlight_sidecar.checkpoints.weights import Weights
from holdlight_sidecar.child import ChildDied, ChildError, ChildTimeout
from holdlight_sidecar.engines.interface import Description, EngineSpec, Request, Sample, Workload
from holdlight_sidecar.engines.placement import choose_engine
from holdlight_sidecar.engines.pool.weight_transfer import FileSet, LocalCopies
from holdlight_sidecar.engines.process import START_SECONDS, EngineProcess
from holdlight_sidecar.engines.settings import EngineSettings
from holdlight_sidecar.errors import InputError

# Ray passes a worker's output on to the driver, whose own is the engine's log.
_OUTPUT = Path("/dev/stderr")
CONNECT_SECONDS = 10
CHUNK_BYTES = 8 * 2**20
CHUNKS_IN_FLIGHT = 3
CHUNK_SECONDS = 120
# Most that a GPU or a CPU samples together without each sample taking much longer.
GPU_CAPACITY, CPU_CAPACITY = 256, 32


class Worker(LocalCopies):
    """The actor keeps the engine process that a sidecar would, and the weights that were copied for it."""

    def __init__(self, always_copy: bool) -> None:
        super().__init__(always_copy=always_copy)
        self._unfinished: set[int] = set()

    def place(self) -> tuple[str, str, list[Any]]:
        return ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address(), ray.get_gpu_ids()

    def version(self) -> str:
        return version("holdlight")

    def start(self, spec: EngineSpec, workloads: Sequence[Workload], gpus: Sequence[object]) -> Description:
        settings = spec.settings.model_copy(update={"gpu": ",".join(map(str, gpus)) or None})
        name, _ = choose_engine(settings)
        here = EngineSpec(name, self.folder(spec.model_folder), self.weights(spec.start), settings)
        self._engine = EngineProcess(here, workloads, _OUTPUT)
        return self._engine.describe()

    def load(self, weights: Weights) -> Description:
        """Loading restarts an engine that was lost, so it is described again."""
        self._engine.abort(self._unfinished)  # Loading the same weights again would leave them running.
        self._unfinished = set()
        self._engine.load(self.weights(weights))
        return self._engine.describe()

    def require_engine(self) -> None:
        if not self._engine.up:
            raise ChildDied("its engine has ended")

    def exchange(
        self, to_abort: Sequence[int], to_add: Sequence[Request], timeout: float
    ) -> tuple[list[Sample], float]:
        """In one trip, changes its requests and returns the new samples and the length of any stall."""
        if to_abort:
            self._engine.abort(to_abort)
        if to_add:
            self._engine.add(to_add)
        samples = self._engine.finished(timeout)
        self._unfinished.difference_update(to_abort)
        self._unfinished.update(request.id for request in to_add)
        self._unfinished.difference_update(sample.id for sample in samples)
        return samples, self._engine.stalled_seconds


class Cluster:
    """The Ray cluster that the driver has joined, and what each worker needs from it."""

    def __init__(self, settings: EngineSettings) -> None:
        self.settings = settings
        address = settings.ray or "auto"
        try:
            if address != "auto":  # Ray itself would keep trying for minutes.
                socket.create_connection(split_address(address), CONNECT_SECONDS).close()
            ray.init(address, logging_level=logging.WARNING)
        except (OSError, RuntimeError, ValueError, RayError) as error:
            raise InputError(
                f"--ray {address}: cannot join a cluster there ({error}); give the head's HOST:PORT,"
                " and run the sidecar on a machine that is one of the nodes"
            ) from None
        gpus = int("GPU" in ray.cluster_resources()) if settings.ray_gpus is None else settings.ray_gpus
        self.capacity = settings.ray_shard or (GPU_CAPACITY if gpus else CPU_CAPACITY)
        self._needs = {"CPU": settings.ray_cpus, "GPU": gpus, **settings.ray_resource}
        self.actors = ray.remote(Worker).options(
            num_cpus=settings.ray_cpus,
            num_gpus=gpus,
            resources=settings.ray_resource,
            scheduling_strategy="SPREAD",
        )
        self.sending: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        """By node. Its workers take turns, so that the later ones link to the first one's copy."""

    def shortage(self) -> str:
        free = ray.available_resources()
        needs = [f"{n:g} {name} ({free.get(name, 0):g} free in all)" for name, n in self._needs.items() if n]
        return (
            f"--ray {self.settings.ray}: no node has room for a worker, which needs {', '.join(needs)};"
            " change --ray-gpus, --ray-cpus or --ray-resource, or raise --ray-wait"
        )


class WorkerHandle:
    """One worker's actor. Its methods raise what the engine there does, and `ChildDied` if it is gone."""

    def __init__(self, cluster: Cluster) -> None:
        self.where = "a node"
        self._cluster = cluster
        self._actor = cluster.actors.remote(cluster.settings.ray_copy_weights)

    def wait_for_room(self) -> None:
        self._node, address, self._gpus = self._get(self._actor.place.remote(), None)
        self.where = f"node {address} ({self._node[:8]})"

    def start(self, spec: EngineSpec, workloads: Sequence[Workload], model: FileSet) -> Description:
        if (theirs := self.call("version")) != version("holdlight"):
            raise InputError(f"it has Holdlight {theirs}; install {version('holdlight')}, as the sidecar has")
        self.deliver(model, model)
        description: Description = self.call("start", spec, workloads, self._gpus, at_least=START_SECONDS)
        return description

    def deliver(self, files: FileSet, model: FileSet) -> None:
        with self._cluster.sending[self._node]:
            for name in self._get(self._actor.expect.remote(files, model), CHUNK_SECONDS):
                self._send(files, name)

    def call(self, method: str, *args: object, at_least: float = 0) -> Any:
        timeout = max(at_least, self._cluster.settings.engine_timeout)
        return self._get(getattr(self._actor, method).remote(*args), timeout)

    def kill(self) -> None:
        ray.kill(self._actor)

    def _send(self, files: FileSet, name: str) -> None:
        sent: deque[Any] = deque()
        with (files.folder / name).open("rb") as file:
            while chunk := file.read(CHUNK_BYTES):
                sent.append(self._actor.receive.remote(files.folder, name, chunk))
                if len(sent) == CHUNKS_IN_FLIGHT:
                    self._get(sent.popleft(), CHUNK_SECONDS)
        self._get(list(sent), CHUNK_SECONDS)
        self._get(self._actor.receive.remote(files.folder, name, b""), CHUNK_SECONDS)

    def _get(self, reference: Any, timeout: float | None) -> Any:
        try:
            return ray.get(reference, timeout=timeout)
        except GetTimeoutError:
            raise ChildTimeout(f"no reply in {timeout:g} s") from None
        except RayTaskError as error:
            print(error, flush=True)
            if isinstance(cause := error.cause, ChildError | InputError):
                raise cause from None
            how = cause.strerror if isinstance(cause, OSError) else type(cause).__name__
            raise ChildDied(f"it failed with {how}") from None
        except RayError as error:
            print(error, flush=True)
            missing = "No module named 'holdlight" in str(error)
            raise ChildDied(
                "Holdlight is not installed there" if missing else "Ray reports it dead"
            ) from None
