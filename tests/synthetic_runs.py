"""Runs with made-up scores, sent through the public client so that a real sidecar judges them."""

import numpy as np

import holdlight

CASES = 400
RISES = [0.4, 0.6, 0.7, 0.7, 0.7]
HACKS = [0.4, 0.7, 0.7, 0.7, 0.2, 0.1]
_DIFFICULTY = (np.random.default_rng(0).permutation(CASES) + 0.5) / CASES


def read(run, step, level, reward=None):
    """The same cases are hard at every read, so a level is met exactly and differences are tight."""
    if reward is not None:
        rewards = reward + np.linspace(-0.05, 0.05, 8)
        run.rollouts(step, prompts=["What is 2 + 2?"] * 8, completions=["4"] * 8, rewards=rewards)
    run.scores(
        step,
        case_ids=[f"case-{number}" for number in range(CASES)],
        scores=(level > _DIFFICULTY).astype(float),
        slices=["even", "odd"] * (CASES // 2),
    )
    return run.wait(step, timeout=60)


def play(sidecar, name, levels, *, end=True, **options):
    """A read every ten steps, while the training reward climbs."""
    run = holdlight.connect(sidecar.address, run=name, **options)
    for index, level in enumerate(levels):
        read(run, 10 * index, level, reward=0.1 + 0.15 * index)
    assert run.flush()
    if end:
        run.close(timeout=60)
    return run
