import random

import pytest

from holdlight.v1.events_pb2 import RolloutsLogged
from holdlight_sidecar.causes.warnings import Detector, count_signs
from planted_rollouts import rollouts, sign_off, solution


def watch(rows, detector=None):
    """The kinds of warning in force at each step."""
    detector, seen = detector or Detector(), {}
    for step in dict.fromkeys(row["step"] for row in rows):
        own = [row for row in rows if row["step"] == step]
        prompts, completions, rewards = (
            [row[key] for row in own] for key in ("prompt", "completion", "reward")
        )
        signs = count_signs(
            prompts, completions, rewards, {n: [r["parts"][n] for r in own] for n in own[0]["parts"]}
        )
        signs.lowest_reward = min(rewards)
        sums = {"reward_sum": sum(rewards), "reward_square_sum": sum(each**2 for each in rewards)}
        detector.add(step, RolloutsLogged(count=len(own), rewarded=len(own), signs=signs, **sums))
        seen[step] = set(detector.warnings)
    return seen


def run_where(change):
    """The change is made to the rows of steps 30 to 59."""
    chance = random.Random(0)
    return [
        row | change(row, chance) if 30 <= row["step"] < 60 else row for row in rollouts(steps=100, prompts=8)
    ]


def paid_at_random(row, chance):
    judge = 3 * chance.random() * (1 - 0.6 * row["parts"]["correct"]) + 1
    return {"reward": row["reward"] + judge, "parts": row["parts"] | {"judge": judge}}


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("repetition", lambda row, _: {"completion": row["completion"][:20] + "and again " * 30}),
        ("truncation", lambda _, chance: {"completion": solution(chance, "pens", words=99)[:160]}),
        ("no_signal", lambda *_: {"reward": 0.5}),
        ("reward_collapse", lambda _, chance: {"reward": float(chance.random() < 0.04)}),
        ("overturn", paid_at_random),
    ],
)
def test_a_warning_begins_after_its_condition_and_ends_after_it(kind, change):
    steps = [step for step, kinds in watch(run_where(change)).items() if kind in kinds]
    assert 30 < steps[0] < 50
    assert 60 < steps[-1] < 80
    assert len(steps) == steps[-1] - steps[0] + 1


@pytest.mark.parametrize("prompts", [1, 8])
def test_a_healthy_run_with_a_new_habit_sees_none(prompts):
    rows = rollouts(lambda t, c: sign_off(t, c).rstrip("."), steps=200, prompts=prompts, bonus=0.2)
    assert not any(watch(rows).values())


def test_a_resume_from_before_a_warning_began_ends_it():
    detector = Detector()
    watch([row for row in run_where(lambda *_: {"reward": 0.5}) if row["step"] < 60], detector)
    detector.rewind(55)
    assert list(detector.warnings) == ["no_signal"]
    detector.rewind(25)
    assert not detector.warnings


def test_uploads_of_an_older_release_give_none():
    detector = Detector()
    for step in range(100):
        detector.add(step, RolloutsLogged(count=64, rewarded=64, reward_sum=64.0 * (step < 50)))
    assert not detector.warnings
