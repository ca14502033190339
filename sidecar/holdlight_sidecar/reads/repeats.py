"""One checkpoint sampled and graded several times over, outside any run."""

import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from holdlight_sidecar.checkpoints.weights import checkpoint_weights, starting_weights
from holdlight_sidecar.engines.interface import Request, sample_all
from holdlight_sidecar.reads.setup import Reading


def repeated_scores(
    reading: Reading, checkpoint: Path | None, samples: int, gradings: int, advance: Callable[[int], object]
) -> NDArray[np.float64]:
    """Scores by case, sample and grading. A sample's seed is the same for every checkpoint."""
    start, cases = reading.start, reading.cases
    reading.engine.load(checkpoint_weights(start, checkpoint) if checkpoint else starting_weights(start))
    requests = [
        Request(
            index * samples + sample,
            case.prompt,
            reading.sampling,
            zlib.crc32(f"{case.id}:{sample}".encode()),
        )
        for index, case in enumerate(cases)
        for sample in range(samples)
    ]
    scores = np.full((len(cases), samples, gradings), np.nan)
    for batch in sample_all(reading.engine, requests):
        said = [(divmod(each.id, samples), each.completion) for each in batch if each.completion is not None]
        for grading in range(gradings):
            grades = reading.graders.grade([(cases[case], completion) for (case, _), completion in said])
            for ((case, sample), _), grade in zip(said, grades, strict=True):
                scores[case, sample, grading] = grade.score
        advance(len(batch))
    return scores
