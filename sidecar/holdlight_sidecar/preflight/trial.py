"""A read of the starting model on some of the cases, outside any log."""

import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from holdlight_sidecar.engines.interface import ReadingEngine, Sample
from holdlight_sidecar.reads.sampling import Draw, Graded, Task, once, sample_and_grade
from holdlight_sidecar.reads.setup import ReadSet
from holdlight_sidecar.sets.grading import Grade


@dataclass(frozen=True)
class Trial:
    """A read of the starting model on some of one set's cases."""

    too_long: int
    cases: int
    all_cases: int
    graded: Sequence[Graded]
    seconds: float

    @property
    def samples(self) -> list[Sample]:
        return [each.sample for each in self.graded]

    @property
    def grades(self) -> list[Grade]:
        return [each.grade for each in self.graded]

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


def try_set(
    engine: ReadingEngine,
    read_set: ReadSet,
    too_long: int,
    most: int,
    on_progress: Callable[[int, int], object],
) -> Trial:
    """Reads up to `most` of a set's cases on the loaded weights. Raises as the engine does."""
    chosen, began = chosen_cases(len(read_set.cases), most), time.monotonic()
    draws = [Draw(case, sample) for case in chosen for sample in range(read_set.sampling.samples)]
    graded: list[Graded] = []

    def take(batch: Sequence[Graded]) -> None:
        graded.extend(batch)
        on_progress(len(graded), len(draws))

    sample_and_grade(engine, [Task(read_set, once(draws), take)])
    return Trial(too_long, len(chosen), len(read_set.cases), graded, time.monotonic() - began)
