"""Scores with a known level, for driving a sidecar that has no model."""

import numpy as np

CASES = 400


def scores_at(level, step=0):
    """Each case keeps its difficulty, and a few flip from read to read."""
    difficulty = np.random.default_rng(0).permutation(CASES) / CASES
    return (difficulty + np.random.default_rng(step + 1).normal(0, 0.02, CASES) < level).astype(float)


def submit(run, step, level):
    run.scores(step, case_ids=range(CASES), scores=scores_at(level, step))
    return run.wait(step, timeout=30)


def submit_all(run, levels, first_step=0):
    return [submit(run, step, level) for step, level in enumerate(levels, first_step)]
