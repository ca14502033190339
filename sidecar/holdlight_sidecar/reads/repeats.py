"""One checkpoint sampled and graded several times over, outside any run."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from holdlight_sidecar.checkpoints.weights import checkpoint_weights, starting_weights
from holdlight_sidecar.reads.sampling import Draw, Graded, Task, grade, once, sample_and_grade
from holdlight_sidecar.reads.setup import Reading, ReadSet


def repeated_scores(
    reading: Reading, checkpoint: Path | None, samples: int, gradings: int, advance: Callable[[int], object]
) -> NDArray[np.float64]:
    """The first set's scores by case, sample and grading. A sample's seed is the same for any checkpoint."""
    start, read_set = reading.start, reading.sets[0]
    assert isinstance(read_set, ReadSet)
    reading.engine.load(checkpoint_weights(start, checkpoint) if checkpoint else starting_weights(start))
    draws = [Draw(case, sample) for case in range(len(read_set.cases)) for sample in range(samples)]
    scores = np.full((len(read_set.cases), samples, gradings), np.nan)

    def take(first: Sequence[Graded]) -> None:
        again = (grade(read_set, [(each.draw, each.sample) for each in first]) for _ in range(gradings - 1))
        for grading, batch in enumerate([first, *again]):
            for draw, _, mark in batch:
                scores[draw.case, draw.sample, grading] = mark.score
        advance(len(first))

    sample_and_grade(reading.engine, [Task(read_set, once(draws), take)])
    return scores
