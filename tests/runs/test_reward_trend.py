import pytest

from holdlight_sidecar.runs.verdicts import reward_trend


def steps(*means, count=25, spread=0.2):
    return {step: [count, count * mean, count * (mean**2 + spread**2)] for step, mean in enumerate(means, 1)}


@pytest.mark.parametrize(
    ("rewards", "good_step", "direction"),
    [
        (steps(0.1, 0.3, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5), 4, "rose"),
        (steps(0.1, 0.1, 0.8, 0.8, 0.7, 0.7, 0.65, 0.65), 4, "rose"),
        (steps(0.5, 0.52, 0.5, 0.48, 0.5, 0.52, 0.5, 0.48), 4, "flat"),
        (steps(0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.6, 0.7), 4, "rose"),
        (steps(0.5, 0.5, 0.5, 0.5, 0.575, 0.575, 0.575, 0.575), 4, "rose"),
        (steps(0.1, 0.3, 0.5, 0.5, 0.6, 0.6, 0.3, 0.2), 4, "fell"),
        (steps(0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8), 0, "rose"),
        (steps(*[0.1] * 8, spread=0), 4, "flat"),
    ],
)
def test_what_the_reward_did_since_the_last_good_read(rewards, good_step, direction):
    assert reward_trend(rewards, good_step, 8).direction == direction


def test_without_rewards_nothing_is_said():
    assert reward_trend({1: [0, 0, 0], 5: [0, 0, 0]}, 4, 8) is None
