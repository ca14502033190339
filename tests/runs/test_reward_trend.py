from math import isnan

import pytest

from holdlight.v1 import trainer_pb2 as wire
from holdlight_sidecar.runs.reward_trend import Rewards, reward_trend
from holdlight_sidecar.runs.verdicts import diagnose

NAN = float("nan")


def steps(*means, groups=25, size=4, spread=0.2):
    count = groups * size
    return {
        step: Rewards(unrewarded=count)
        if isnan(mean)
        else Rewards(count, count * mean, count * (mean**2 + spread**2), groups)
        for step, mean in enumerate(means, 1)
    }


def judged(rewards, good_step=4, lost=0.9, *, stays_down=True, since_step=6, **facts):
    verdict = wire.Verdict(state=wire.STATE_HOLD, reward=reward_trend(rewards, good_step, 8, lost), **facts)
    verdict.step, verdict.since_step = 8, since_step
    verdict.reference.level, verdict.versus_reference.delta = 0.8, -0.8 * lost
    diagnose(verdict, stays_down=stays_down)
    return verdict.reward.direction, verdict.diagnosis


@pytest.mark.parametrize(
    ("means", "direction", "diagnosis"),
    [
        ((0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.6, 0.7), "rose", "reward hacking"),
        ((0.1, 0.3, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5), "flat", "reward hacking"),
        ((0.1, 0.1, 0.8, 0.8, 0.7, 0.7, 0.65, 0.65), "flat", "reward hacking"),
        ((0.5, 0.52, 0.5, 0.48, 0.5, 0.52, 0.5, 0.48), "flat", ""),
        ((0.1, 0.3, 0.5, 0.5, 0.6, 0.6, 0.3, 0.2), "fell", "collapse"),
        ((0.1, 0.2, 0.3, 0.4, 0.6, 0.8, 0.9, 0.01), "fell", "collapse"),
        ((0.1, 0.2, 0.3, 0.4, 0.6, 0.8, 0.9, 0.9, 0.01), "fell", "collapse"),
        ((0.1, 0.2, 0.3, 0.4, 0.6, 0.8, NAN, NAN), "missing", "collapse"),
    ],
)
def test_what_the_reward_did_during_a_collapse(means, direction, diagnosis):
    assert judged(steps(*means)) == (direction, diagnosis)


def test_a_run_that_fell_from_its_start_is_compared_with_its_first_steps():
    assert judged(steps(0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8), good_step=0) == ("rose", "reward hacking")


def test_a_dip_is_no_hack_whatever_the_reward_did():
    assert judged(steps(0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8), stays_down=False) == ("rose", "")


def test_a_reward_that_may_have_shared_a_small_fall_is_no_hack():
    assert judged(steps(0.1, 0.3, 0.7, 0.7, 0.68, 0.7, 0.67, 0.68, spread=0.45), lost=0.1) == ("flat", "")


@pytest.mark.parametrize("bonus", [0, 1, -3])
def test_an_honest_reward_that_falls_with_the_score_is_no_hack_however_long_it_stays_down(bonus):
    means = [bonus + mean for mean in (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, *[0.58] * 14)]
    trend = reward_trend(steps(*means, groups=400), 7, 21, 0.17)
    assert (trend.direction, trend.stayed_high) == ("fell", False)


def test_one_fallen_read_is_a_hack_only_with_a_cause_in_the_rollouts():
    rewards = steps(0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8)
    assert judged(rewards, since_step=8) == ("rose", "")
    assert judged(rewards, since_step=8, cause="It says less.") == ("rose", "reward hacking")


def test_a_small_fall_is_no_collapse():
    assert judged(steps(0.7, 0.7, 0.7, 0.7, 0.5, 0.5, 0.5, 0.5), lost=0.15) == ("fell", "")


def test_rollouts_that_ended_before_the_fall_say_nothing_of_it():
    assert reward_trend(steps(0.1, 0.3, 0.5, 0.7, 0.7), 4, 8, 0.9) is None


def test_many_rollouts_of_few_prompts_show_no_rise():
    means = 0.5, 0.5, 0.5, 0.5, 0.6, 0.6, 0.6, 0.6
    assert judged(steps(*means, groups=200, size=1))[0] == "rose"
    assert judged(steps(*means, groups=2, size=100))[0] == "flat"


def test_the_figure_quoted_is_the_latest():
    assert reward_trend(steps(0.3, 0.3, 0.3, 0.3, 0.4, 0.5, 0.6, 0.9), 4, 8, 0.9).after == pytest.approx(0.9)


def test_without_rewards_nothing_is_said():
    assert reward_trend(steps(NAN, NAN, NAN, NAN, NAN), 4, 8, 0.9) is None
