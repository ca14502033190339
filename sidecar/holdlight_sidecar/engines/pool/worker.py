"""The Ray actor. It keeps the same engine process that a sidecar would, on the GPUs that Ray gave it."""

from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from holdlight_sidecar.checkpoints.weights import Weights
from holdlight_sidecar.child import ChildDied
from holdlight_sidecar.engines.interface import Description, EngineSpec, Request, Sample, Workload
from holdlight_sidecar.engines.placement import choose_engine
from holdlight_sidecar.engines.pool.weight_transfer import FileSet, LocalCopies
from holdlight_sidecar.engines.process import EngineProcess

# Ray passes a worker's output on to the driver, whose own is the engine's log.
_OUTPUT = Path("/dev/stderr")


class Worker:
    """An engine process on one node, and the weights that were copied there for it."""

    def __init__(self, always_copy: bool) -> None:
        self._copies = LocalCopies(always_copy=always_copy)
        self._unfinished: set[int] = set()

    def version(self) -> str:
        return version("holdlight")

    def expect(self, files: FileSet, model: FileSet) -> list[str]:
        return self._copies.expect(files, model)

    def receive(self, folder: Path, name: str, chunk: bytes) -> None:
        self._copies.receive(folder, name, chunk)

    def start(self, spec: EngineSpec, workloads: Sequence[Workload], gpus: Sequence[object]) -> Description:
        settings = spec.settings.model_copy(update={"gpu": ",".join(map(str, gpus)) or None})
        name, _ = choose_engine(settings)
        here = EngineSpec(
            name, self._copies.folder(spec.model_folder), self._copies.weights(spec.start), settings
        )
        self._engine = EngineProcess(here, workloads, _OUTPUT)
        return self._engine.describe()

    def load(self, weights: Weights) -> Description:
        """Loading restarts an engine that was lost, so it is described again."""
        self._engine.abort(self._unfinished)  # Loading the same weights again would leave them running.
        self._unfinished = set()
        self._engine.load(self._copies.weights(weights))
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
