"""The engine as the reader sees it: a child process that is started again when it is lost."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue

from holdlight_sidecar.batching import gathered
from holdlight_sidecar.checkpoints.weights import Weights
from holdlight_sidecar.child import Child, ChildDied
from holdlight_sidecar.engines.interface import Description, Draw, EngineSpec, Sample
from holdlight_sidecar.engines.placement import engine_environment, require_idle_gpus
from holdlight_sidecar.sets.case import Prompt

SAMPLER = "holdlight_sidecar.engines.sampler:Sampler"
# A large model takes far longer to load and compile than to make progress.
START_SECONDS = 3600


class EngineProcess:
    """Its methods raise `ChildError`. One thread uses it; any may `stop` it or read `up` and `starts`."""

    def __init__(
        self, spec: EngineSpec, prompts: Sequence[Prompt], output: Path, sampler: str = SAMPLER
    ) -> None:
        self.output = output
        self.starts = 0
        self._spec, self._prompts, self._sampler = spec, prompts, sampler
        self._timeout = spec.settings.engine_timeout
        self._child: Child | None = None
        self._description: Description | None = None
        self._loaded: Weights | None = None
        self._wanted = spec.start
        self._stopped = False
        self._spawning = threading.Lock()

    @property
    def up(self) -> bool:
        return self._description is not None and self._child is not None and self._child.alive

    def describe(self) -> Description:
        return self._running()[1]

    def load(self, weights: Weights) -> None:
        # vLLM sets room aside for adapters when it starts, and is slower with it, so it waits for the first.
        if self._spec.name == "vllm" and weights.adapter_rank > self._spec.adapter_rank:
            self._spec = replace(self._spec, adapter_rank=weights.adapter_rank)
            self.discard()
        child, _ = self._running()
        self._wanted = weights
        if weights != self._loaded:
            self._loaded = None
            child.call("load", weights, timeout=self._timeout)
            self._loaded = weights

    def sample(self, draws: Sequence[Draw], policy_prompt: str) -> Iterator[list[Sample]]:
        """Never restarts the engine, which would then sample the starting model."""
        if self._child is None or self._loaded != self._wanted:
            raise ChildDied("no weights are loaded")
        return _ahead(self._child, self._child.stream("sample", draws, policy_prompt, timeout=self._timeout))

    def discard(self) -> None:
        self._description = self._loaded = None
        if self._child:
            self._child.kill()

    def stop(self) -> None:
        with self._spawning:
            self._stopped = True
        self.discard()

    def _environment(self) -> dict[str, str]:
        return engine_environment(self._spec.settings)

    def _running(self) -> tuple[Child, Description]:
        if self._child and self._description and self._child.alive:
            return self._child, self._description
        self.discard()
        require_idle_gpus(self._spec.settings)
        with self._spawning:
            if self._stopped:
                raise ChildDied("the sidecar is stopping")
            environment = self._environment()
            self._child = Child(self._sampler, self._spec, self._prompts, env=environment, output=self.output)
            self.starts += 1
        description: Description = self._child.call("describe", timeout=max(self._timeout, START_SECONDS))
        self._description, self._loaded = description, self._spec.start
        return self._child, description


def _ahead(child: Child, batches: Iterator[list[Sample]]) -> Iterator[list[Sample]]:
    """A slow grader never stalls the engine, and gets all that has come since its last batch."""
    arrived: SimpleQueue[list[Sample] | None] = SimpleQueue()
    with ThreadPoolExecutor(1, thread_name_prefix="engine") as thread:
        work = thread.submit(lambda: list(map(arrived.put, batches)))
        work.add_done_callback(lambda _: arrived.put(None))
        try:
            yield from gathered(arrived)
        finally:
            if not work.done():
                child.kill()
    work.result()
