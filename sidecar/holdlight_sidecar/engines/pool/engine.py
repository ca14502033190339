"""The pool as the reader sees it: one more engine process, with news of its workers."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import util
from pathlib import Path

import structlog

from holdlight_sidecar.checkpoints.starting_model import StartingModel
from holdlight_sidecar.checkpoints.weights import Weights, starting_weights
from holdlight_sidecar.child import ChildDied, ChildError
from holdlight_sidecar.engines.interface import Description, Draw, EngineSpec, Sample
from holdlight_sidecar.engines.process import EngineProcess
from holdlight_sidecar.engines.settings import ReadSettings
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.sets.case import Prompt

RAY = "ray"
_POOL = "holdlight_sidecar.engines.pool.driver:Pool"
# Otherwise Ray finds the machine's address by its route to a public one, and swaps it for 127.0.0.1.
# A driver takes its address from its node in any case.
_NO_ADDRESS_LOOKUP = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

logger = structlog.get_logger()


class PoolEngine(EngineProcess):
    def __init__(
        self, start: StartingModel, settings: ReadSettings, prompts: Sequence[Prompt], output: Path
    ) -> None:
        if not util.find_spec("ray"):
            raise InputError("--ray needs Ray: install Holdlight with its [ray] extra, here and on each node")
        # The sidecar's other settings, its webhook among them, stay here.
        sent = ReadSettings(**settings.model_dump(include=set(ReadSettings.model_fields)))
        super().__init__(EngineSpec(RAY, start.folder, starting_weights(start), sent), prompts, output, _POOL)

    def describe(self) -> Description:
        with self._relaying(at_first=not self.starts):
            return super().describe()

    def load(self, weights: Weights) -> None:
        with self._relaying():
            super().load(weights)

    def sample(self, draws: Sequence[Draw], policy_prompt: str) -> Iterator[list[Sample]]:
        with self._relaying():
            yield from super().sample(draws, policy_prompt)

    def _environment(self) -> dict[str, str]:
        return _NO_ADDRESS_LOOKUP | dict(os.environ) | {"RAY_USAGE_STATS_ENABLED": "0"}

    @contextmanager
    def _relaying(self, *, at_first: bool = False) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if at_first:
                raise
            self._relay_news()
            raise ChildDied(str(error)) from None  # The pool's own words quote no case.
        self._relay_news()

    def _relay_news(self) -> None:
        if self._child and self.up:
            with suppress(ChildError):
                for is_warning, sentence in self._child.call("news", timeout=self._timeout):
                    (logger.warning if is_warning else logger.info)(sentence)
