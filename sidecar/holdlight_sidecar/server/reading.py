"""The frozen set, graders and engine that the settings describe."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import structlog

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.frozen.case import Case
from holdlight_sidecar.frozen.grading import GraderPool, suggest_grader
from holdlight_sidecar.frozen.load import FrozenSet, load_frozen
from holdlight_sidecar.reads.engine_process import EngineProcess
from holdlight_sidecar.reads.engines.interface import EngineSpec
from holdlight_sidecar.reads.placement import choose_engine
from holdlight_sidecar.reads.protocol import in_log_order
from holdlight_sidecar.reads.starting_model import StartingModel
from holdlight_sidecar.reads.weights import starting_weights
from holdlight_sidecar.server.settings import Settings

logger = structlog.get_logger()


@dataclass(frozen=True)
class Reading:
    frozen: FrozenSet
    cases: list[Case]
    """In the order that the engine numbers them."""
    graders: GraderPool
    start: StartingModel
    engine_name: str
    engine: EngineProcess
    """It starts on first use."""


@contextmanager
def prepare_reading(settings: Settings, engine_output: Path) -> Iterator[Reading]:
    if not (settings.model and settings.frozen):
        raise InputError("give --model and --frozen")
    name, advice = choose_engine(settings)
    frozen = load_frozen(settings.frozen, settings)
    grader = settings.grader or suggest_grader(frozen.cases)
    with GraderPool(grader, workers=settings.grader_workers, timeout=settings.grader_timeout) as graders:
        logger.info(
            "frozen set", cases=len(frozen.cases), fingerprint=frozen.fingerprint, grader=graders.identity
        )
        logger.info(f"starting the {name} engine", model=settings.model, gpu=settings.gpu or "none")
        if advice:
            logger.info(advice)
        start, cases = (
            StartingModel(settings.model, with_code=settings.trust_remote_code),
            in_log_order(frozen),
        )
        spec = EngineSpec(name, start.folder, starting_weights(start), settings)
        engine = EngineProcess(spec, [case.prompt for case in cases], engine_output)
        try:
            yield Reading(frozen, cases, graders, start, name, engine)
        finally:
            engine.stop()
