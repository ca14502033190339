"""A read of the starting model on some of the cases, outside any log."""

import random
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from holdlight_sidecar.checkpoints.weights import starting_weights
from holdlight_sidecar.engines.interface import Description, Request, Sample, sample_all
from holdlight_sidecar.reads.setup import Reading
from holdlight_sidecar.sets.grading import Grade


@dataclass(frozen=True)
class Trial:
    engine: Description
    start_seconds: float
    cases: int
    all_cases: int
    samples: Sequence[Sample]
    grades: Sequence[Grade]
    """One for each sample."""
    seconds: float

    @property
    def partial(self) -> bool:
        return self.cases < self.all_cases

    @property
    def basis(self) -> str:
        if self.partial:
            return f"an estimate from {self.cases:,} of {self.all_cases:,} cases"
        return f"all {self.cases:,} cases"


def chosen_cases(total: int, most: int) -> list[int]:
    """At random, since files are often sorted by difficulty, and the same ones every time."""
    return sorted(random.Random(0).sample(range(total), min(total, most)))


def try_reading(
    reading: Reading, most: int, samples: int, on_progress: Callable[[int, int], object]
) -> Trial:
    """Raises as the engine does."""
    began = time.monotonic()
    description = reading.engine.describe()
    reading.engine.load(starting_weights(reading.start))
    ready = time.monotonic()
    chosen = chosen_cases(len(reading.cases), most)
    draws = [
        Request(
            case * samples + sample,
            reading.cases[case].prompt,
            reading.sampling,
            zlib.crc32(f"{reading.cases[case].id}:{sample}".encode()),
        )
        for case in chosen
        for sample in range(samples)
    ]
    taken: list[Sample] = []
    grades: list[Grade] = []
    for batch in sample_all(reading.engine, draws):
        said = [(reading.cases[s.id // samples], s.completion) for s in batch if s.completion is not None]
        graded = iter(reading.graders.grade(said))
        grades += [Grade(None, each.fault) if each.completion is None else next(graded) for each in batch]
        taken += batch
        on_progress(len(taken), len(draws))
    seconds = time.monotonic() - ready
    return Trial(description, ready - began, len(chosen), len(reading.cases), taken, grades, seconds)
