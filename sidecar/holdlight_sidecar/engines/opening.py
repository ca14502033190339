"""The engine that the settings describe."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import structlog

from holdlight_sidecar.checkpoints.starting_model import ServedModel, StartingModel
from holdlight_sidecar.checkpoints.weights import starting_weights
from holdlight_sidecar.engines.interface import EngineSpec, ReadingEngine, Workload
from holdlight_sidecar.engines.placement import choose_engine, require_allotted, unused_gpu_advice
from holdlight_sidecar.engines.process import RAY, EngineProcess, PoolEngine
from holdlight_sidecar.engines.settings import EngineSettings
from holdlight_sidecar.errors import InputError

logger = structlog.get_logger()


@dataclass(frozen=True)
class OpenedEngine:
    """An engine, its name, and the starting model that it reads."""

    name: str
    start: StartingModel
    engine: ReadingEngine
    """It starts on first use."""


@contextmanager
def open_engine(
    settings: EngineSettings, workloads: Sequence[Workload], output: Path
) -> Iterator[OpenedEngine]:
    if not settings.model:
        raise InputError("give --model")
    if target := settings.endpoint_target():
        from holdlight_sidecar.engines.endpoint_engine import EndpointEngine  # aiohttp is slow to import

        logger.info("sampling on an endpoint", url=target.shown, model=target.model)
        engine = EndpointEngine(target, workloads, output)
        opened = OpenedEngine("endpoint", ServedModel(target.model, target.shown), engine)
    else:
        opened = _from_weights(settings.model, settings, workloads, output)
    try:
        yield opened
    finally:
        opened.engine.stop()


def _from_weights(
    model: str, settings: EngineSettings, workloads: Sequence[Workload], output: Path
) -> OpenedEngine:
    if settings.ray:
        logger.info(
            "starting engines on Ray", model=model, address=settings.ray, workers=settings.ray_workers
        )
        start = StartingModel(model, with_code=settings.trust_remote_code)
        return OpenedEngine(RAY, start, PoolEngine(start, settings, workloads, output))
    if settings.gpu:
        require_allotted("--gpu", settings.gpu)
    name, advice = choose_engine(settings)
    if name != "vllm" and not all(each.prompts for each in workloads):
        cure = advice or "leave out --engine transformers"
        raise InputError(f"a set that a harness reads needs vLLM, not the transformers engine; {cure}")
    logger.info(f"starting the {name} engine", model=model, gpu=settings.gpu or "none")
    if advice:
        logger.info(advice)
    if unused := unused_gpu_advice(settings):
        logger.warning(unused)
    start = StartingModel(model, with_code=settings.trust_remote_code)
    spec = EngineSpec(name, start.folder, starting_weights(start), settings)
    return OpenedEngine(name, start, EngineProcess(spec, workloads, output))
