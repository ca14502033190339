"""The frozen set, graders and engine that the settings describe."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import structlog

from holdlight_sidecar.checkpoints.starting_model import StartingModel
from holdlight_sidecar.engines.interface import ReadingEngine, Workload
from holdlight_sidecar.engines.opening import open_engine
from holdlight_sidecar.engines.settings import SamplingSettings
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.reads.protocol import in_log_order
from holdlight_sidecar.sets.case import Case
from holdlight_sidecar.sets.grading import GraderPool, Graders, suggest_grader
from holdlight_sidecar.sets.load import FrozenSet, load_frozen
from holdlight_sidecar.settings import Settings

logger = structlog.get_logger()


@dataclass(frozen=True)
class Reading:
    frozen: FrozenSet
    cases: list[Case]
    """In the order that the engine numbers them."""
    graders: Graders
    start: StartingModel
    engine_name: str
    engine: ReadingEngine
    """It starts on first use."""
    sampling: SamplingSettings


def start_graders(settings: Settings, cases: Sequence[Case], output: Path) -> Graders:
    if target := settings.judge_target():
        from holdlight_sidecar.sets.judge.grader import ModelJudge  # aiohttp is slow to import

        return ModelJudge(target, settings, (settings.score_low, settings.score_high), output)
    grader = settings.grader or suggest_grader(cases)
    return GraderPool(grader, workers=settings.grader_workers, timeout=settings.grader_timeout)


@contextmanager
def prepare_reading(settings: Settings, engine_output: Path) -> Iterator[Reading]:
    if not (settings.model and settings.frozen):
        raise InputError("give --model and --frozen")
    frozen = load_frozen(settings.frozen, settings)
    with closing(start_graders(settings, frozen.cases, engine_output)) as graders:
        logger.info(
            "frozen set", cases=len(frozen.cases), fingerprint=frozen.fingerprint, grader=graders.identity
        )
        cases = in_log_order(frozen)
        with open_engine(
            settings, [Workload([case.prompt for case in cases], settings)], engine_output
        ) as opened:
            yield Reading(frozen, cases, graders, opened.start, opened.name, opened.engine, settings)
