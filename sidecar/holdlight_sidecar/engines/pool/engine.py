"""The pool as the reader sees it: one more engine process, with messages about its workers."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib import util
from pathlib import Path
from typing import TypeVar

import structlog

from holdlight_sidecar.checkpoints.starting_model import StartingModel
from holdlight_sidecar.checkpoints.weights import Weights, starting_weights
from holdlight_sidecar.child import ChildDied, ChildError
from holdlight_sidecar.engines.interface import Description, EngineSpec, Request, Sample, Workload
from holdlight_sidecar.engines.process import EngineProcess
from holdlight_sidecar.engines.settings import EngineSettings, SamplingSettings
from holdlight_sidecar.errors import InputError

RAY = "ray"
_POOL = "holdlight_sidecar.engines.pool.driver:Pool"
# Otherwise Ray finds the machine's address by its route to a public one, and swaps it for 127.0.0.1.
# A driver takes its address from its node in any case.
_NO_ADDRESS_LOOKUP = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

_Settings = TypeVar("_Settings", EngineSettings, SamplingSettings)

logger = structlog.get_logger()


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
