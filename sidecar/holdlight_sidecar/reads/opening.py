"""The engine that the settings describe."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import structlog

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.frozen.case import Prompt
from holdlight_sidecar.reads.engine_process import EngineProcess
from holdlight_sidecar.reads.engines.interface import EngineSpec
from holdlight_sidecar.reads.placement import choose_engine
from holdlight_sidecar.reads.settings import ReadSettings
from holdlight_sidecar.reads.starting_model import StartingModel
from holdlight_sidecar.reads.weights import starting_weights

logger = structlog.get_logger()


@dataclass(frozen=True)
class OpenedEngine:
    name: str
    start: StartingModel
    engine: EngineProcess
    """It starts on first use."""


@contextmanager
def open_engine(settings: ReadSettings, prompts: Sequence[Prompt], output: Path) -> Iterator[OpenedEngine]:
    if not settings.model:
        raise InputError("give --model")
    name, advice = choose_engine(settings)
    logger.info(f"starting the {name} engine", model=settings.model, gpu=settings.gpu or "none")
    if advice:
        logger.info(advice)
    start = StartingModel(settings.model, with_code=settings.trust_remote_code)
    engine = EngineProcess(EngineSpec(name, start.folder, starting_weights(start), settings), prompts, output)
    try:
        yield OpenedEngine(name, start, engine)
    finally:
        engine.stop()
