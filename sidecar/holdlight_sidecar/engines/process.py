"""The engine as the reader sees it: a child process that is started again when it is lost."""

import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import structlog

from holdlight_sidecar.checkpoints.weights import Weights
from holdlight_sidecar.child import Child, ChildDied, ChildTimeout
from holdlight_sidecar.engines.interface import Description, EngineSpec, Request, Sample, Served, Workload
from holdlight_sidecar.engines.placement import GpuClaim, engine_environment
from holdlight_sidecar.engines.settings import SamplingSettings

SAMPLER = "holdlight_sidecar.engines.sampler:Sampler"
# A large model takes far longer to load and compile than to make progress.
START_SECONDS = 3600

logger = structlog.get_logger()


class EngineProcess:
    """A `ReadingEngine` whose `sampler` runs in a child process."""

    def __init__(
        self, spec: EngineSpec, workloads: Sequence[Workload], output: Path, sampler: str = SAMPLER
    ) -> None:
        self.output = output
        self.starts = 0
        self.stalled_seconds = 0.0
        """How long the engine had been on one step when `finished` last returned."""
        self._spec, self._workloads, self._sampler = spec, workloads, sampler
        self._timeout = spec.settings.engine_timeout
        self._gpus = GpuClaim(spec.settings)
        self._child: Child | None = None
        self._description: Description | None = None
        self._loaded: Weights | None = None
        self._wanted = spec.start
        self._has_others = False
        self._said: set[str] = set()
        self._stopped = False
        self._spawning = threading.Lock()
        self._calling, self._next_to_call = threading.Lock(), threading.Lock()

    @property
    def up(self) -> bool:
        return self._description is not None and self._child is not None and self._child.alive

    def describe(self) -> Description:
        return self._running()

    def load(self, weights: Weights) -> None:
        self._running()
        self._wanted = weights
        if weights != self._loaded or self._has_others:
            self._loaded, self._has_others = None, False
            # vLLM may have to start afresh for them.
            extra = START_SECONDS if self._spec.name == "vllm" else 0
            notes: list[str] | None = self._call("load", weights, extra_seconds=extra)
            self._loaded = weights
            for note in sorted(set(notes or ()) - self._said):
                self._said.add(note)
                logger.warning(note)

    def load_beside(self, adapter: Weights) -> int:
        self._require_weights()
        number: int = self._call("load_beside", adapter)
        self._has_others |= bool(number)
        return number

    def add(self, requests: Sequence[Request]) -> None:
        self._require_weights()
        self._call("add", requests)

    def abort(self, ids: Collection[int]) -> None:
        if self.up:
            self._call("abort", list(ids))

    def finished(self, timeout: float) -> list[Sample]:
        reply: tuple[list[Sample], float] = self._call("finished", timeout, extra_seconds=timeout)
        samples, self.stalled_seconds = reply
        if not samples and self.stalled_seconds > self._timeout:
            self.discard()
            raise ChildTimeout(f"no progress in {self._timeout:g} s")
        return samples

    @contextmanager
    def serve(self, sampling: SamplingSettings, seed: int, policy_prompt: str = "") -> Iterator[Served]:
        self._require_weights()
        child, served = self._child, self._call("begin_serving", sampling, seed, policy_prompt)
        try:
            yield served
        finally:
            if child is self._child and self.up:
                self._call("end_serving", served.key)

    def discard(self) -> None:
        self._description = self._loaded = None
        if self._child:
            self._child.kill()

    def stop(self) -> None:
        with self._spawning:
            self._stopped = True
        self.discard()

    def _require_weights(self) -> None:
        """Only `load` and `describe` restart the engine, since a new one holds the starting model."""
        if self._loaded != self._wanted:
            raise ChildDied("no weights are loaded")

    def _call(self, method: str, *args: object, extra_seconds: float = 0) -> Any:
        if self._child is None:
            raise ChildDied("the engine is not running")
        # Locks are not fair: with one alone, a thread that polls `finished` could shut the others out.
        with self._next_to_call:
            self._calling.acquire()
        try:
            return self._child.call(method, *args, timeout=self._timeout + extra_seconds)
        finally:
            self._calling.release()

    def _environment(self) -> dict[str, str]:
        return engine_environment(self._spec.settings)

    def _running(self) -> Description:
        if self._child and self._description and self._child.alive:
            return self._description
        self.discard()
        self._gpus.require_free()
        with self._spawning:
            if self._stopped:
                raise ChildDied("the sidecar is stopping")
            environment = self._environment()
            self._child = Child(
                self._sampler, self._spec, self._workloads, env=environment, output=self.output
            )
            self.starts += 1
        description: Description = self._call("describe", extra_seconds=START_SECONDS)
        self._description, self._loaded = description, self._spec.start
        return description
