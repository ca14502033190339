"""The Ray actor. It keeps the same engine process that a sidecar would, on the GPUs that Ray gave it."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from holdlight_sidecar.checkpoints.weights import Weights
from holdlight_sidecar.child import ChildDied
from holdlight_sidecar.engines.interface import Description, Draw, EngineSpec, Sample
from holdlight_sidecar.engines.placement import choose_engine
from holdlight_sidecar.engines.pool.weight_transfer import Depot, Parcel
from holdlight_sidecar.engines.process import EngineProcess
from holdlight_sidecar.sets.case import Prompt

# Ray passes a worker's output on to the driver, whose own is the engine's log.
_OUTPUT = Path("/dev/stderr")


class Worker:
    def __init__(self, always_copy: bool) -> None:
        self._depot = Depot(always_copy=always_copy)
        self._batches: Iterator[list[Sample]] = iter(())

    def version(self) -> str:
        return version("holdlight")

    def expect(self, parcel: Parcel, model: Parcel) -> list[str]:
        return self._depot.expect(parcel, model)

    def receive(self, folder: Path, name: str, chunk: bytes) -> None:
        self._depot.receive(folder, name, chunk)

    def start(self, spec: EngineSpec, prompts: Sequence[Prompt], gpus: Sequence[object]) -> Description:
        settings = spec.settings.model_copy(update={"gpu": ",".join(map(str, gpus)) or None})
        name, _ = choose_engine(settings)
        here = EngineSpec(
            name, self._depot.folder(spec.model_folder), self._depot.weights(spec.start), settings
        )
        self._engine = EngineProcess(here, prompts, _OUTPUT)
        return self._engine.describe()

    def load(self, weights: Weights) -> Description:
        """Loading can restart the engine, so it is described again."""
        self._engine.load(self._depot.weights(weights))
        return self._engine.describe()

    def require_engine(self) -> None:
        if not self._engine.up:
            raise ChildDied("its engine has ended")

    def begin(self, draws: Sequence[Draw], policy_prompt: str) -> list[Sample] | None:
        began = time.monotonic()
        self._batches = self._engine.sample(draws, policy_prompt)
        if len(draws) == 1:
            self._batches = (
                [replace(sample, seconds=time.monotonic() - began) for sample in batch]
                for batch in self._batches
            )
        return self.advance()

    def advance(self) -> list[Sample] | None:
        """What has been sampled since the last call, or None at the end."""
        return next(self._batches, None)
