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
from holdlight_sidecar.reads.opening import open_engine
from holdlight_sidecar.reads.protocol import in_log_order
from holdlight_sidecar.reads.starting_model import StartingModel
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
    frozen = load_frozen(settings.frozen, settings)
    grader = settings.grader or suggest_grader(frozen.cases)
    with GraderPool(grader, workers=settings.grader_workers, timeout=settings.grader_timeout) as graders:
        logger.info(
            "frozen set", cases=len(frozen.cases), fingerprint=frozen.fingerprint, grader=graders.identity
        )
        cases = in_log_order(frozen)
        with open_engine(settings, [case.prompt for case in cases], engine_output) as opened:
            yield Reading(frozen, cases, graders, opened.start, opened.name, opened.engine)
