"""The engine as the reader sees it: a child process that is started again when it is lost.

On Ray, that process is the driver of a pool of workers.
"""

import os
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib import util
from pathlib import Path
from typing import Any, TypeVar

import structlog

from holdlight_sidecar.checkpoints.starting_model import StartingModel
from holdlight_sidecar.checkpoints.weights import Weights, starting_weights
from holdlight_sidecar.child import Child, ChildDied, ChildError, ChildTimeout
from holdlight_sidecar.engines.interface import Description, EngineSpec, Request, Sample, Served, Workload
from holdlight_sidecar.engines.placement import GpuClaim, engine_environment
from holdlight_sidecar.engines.settings import EngineSettings, SamplingSettings
from holdlight_sidecar.errors import InputError

SAMPLER = "holdlight_sidecar.engines.sampler:Sampler"
# A large model takes far longer to load and compile than to make progress.
START_SECONDS = 3600

RAY = "ray"
_POOL = "holdlight_sidecar.engines.pool.driver:Pool"
# Otherwise Ray finds the machine's address by its route to a public one, and swaps it for 127.0.0.1.
# A driver takes its address from its node in any case.
_NO_ADDRESS_LOOKUP = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

_Settings = TypeVar("_Settings", EngineSettings, SamplingSettings)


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


def _only(kind: type[_Settings], settings: _Settings) -> _Settings:
    """The sidecar's other settings, its webhook among them, are not sent to the cluster."""
    return kind(**settings.model_dump(include=set(kind.model_fields)))


class PoolEngine(EngineProcess):
    """A `ReadingEngine` whose child process is the driver of a pool of Ray workers."""

    def __init__(
        self, start: StartingModel, settings: EngineSettings, workloads: Sequence[Workload], output: Path
    ) -> None:
        if not util.find_spec("ray"):
            raise InputError("--ray needs Ray: install Holdlight with its [ray] extra, here and on each node")
        if not all(each.prompts for each in workloads):
            raise InputError(
                "a set that a harness reads cannot be served from --ray; give the sidecar GPUs of its own"
                " with --gpu, or send the harness's log with `holdlight submit`"
            )
        spec = EngineSpec(RAY, start.folder, starting_weights(start), _only(EngineSettings, settings))
        workloads = [replace(each, sampling=_only(SamplingSettings, each.sampling)) for each in workloads]
        super().__init__(spec, workloads, output, _POOL)

    def describe(self) -> Description:
        with self._relaying(at_first=not self.starts):
            return super().describe()

    def load(self, weights: Weights) -> None:
        with self._relaying():
            super().load(weights)

    def load_beside(self, adapter: Weights) -> int:
        return 0  # a worker that is replaced gets only the loaded weights

    def add(self, requests: Sequence[Request]) -> None:
        distinct = {id(each.sampling): each.sampling for each in requests}
        plain = {key: _only(SamplingSettings, sampling) for key, sampling in distinct.items()}
        super().add([replace(each, sampling=plain[id(each.sampling)]) for each in requests])

    def finished(self, timeout: float) -> list[Sample]:
        with self._relaying():
            return super().finished(timeout)

    def _environment(self) -> dict[str, str]:
        return _NO_ADDRESS_LOOKUP | dict(os.environ) | {"RAY_USAGE_STATS_ENABLED": "0"}

    @contextmanager
    def _relaying(self, *, at_first: bool = False) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if at_first:
                raise
            self._relay_messages()
            raise ChildDied(str(error)) from None  # The pool's own words quote no case.
        self._relay_messages()

    def _relay_messages(self) -> None:
        if self.up:
            with suppress(ChildError):
                for is_warning, sentence in self._call("messages"):
                    (logger.warning if is_warning else logger.info)(sentence)
