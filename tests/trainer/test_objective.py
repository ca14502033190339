import math

import pytest
import torch

from holdlight_trainer.objective import group_advantages, token_losses, token_shares


def advantages(rewards, group_size):
    return group_advantages(torch.tensor(rewards, dtype=torch.float64), group_size).tolist()


def test_advantages_are_relative_to_the_group():
    assert advantages([1, 2, 3, 110, 120, 130], 3) == pytest.approx([-1, 0, 1, -1, 0, 1], abs=1e-3)


def test_a_missing_reward_is_not_a_zero():
    assert advantages([1, math.nan, 2, 3], 4) == pytest.approx([-1, 0, 0, 1], abs=1e-3)


@pytest.mark.parametrize("rewards", [[0.1, 0.1, 0.1], [math.nan] * 3, [math.nan, 5, math.nan]])
def test_a_group_with_nothing_to_compare_teaches_nothing(rewards):
    assert advantages(rewards, 3) == [0, 0, 0]


def test_token_shares():
    lengths = torch.tensor([1, 3, 0, 4])
    assert token_shares(lengths, "token").tolist() == [1 / 8, 1 / 8, 0, 1 / 8]
    assert token_shares(lengths, "completion").tolist() == pytest.approx([1 / 4, 1 / 12, 0, 1 / 16])


@pytest.mark.parametrize(
    ("ratio", "advantage", "gradient"), [(1.5, 1, 0), (1.5, -1, 1.5), (0.5, -1, 0), (0.5, 1, -0.5)]
)
def test_clipping_stops_only_a_move_that_has_gone_far_enough(ratio, advantage, gradient):
    log_probs = torch.tensor([[math.log(ratio)]], requires_grad=True)
    token_losses(log_probs, torch.zeros(1, 1), None, torch.tensor([advantage]), clip=0.2, kl=0).backward()
    assert log_probs.grad.item() == pytest.approx(gradient)
