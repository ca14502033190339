"""The GRPO objective: tensors in, tensors out."""

from typing import Literal

import torch
from torch import Tensor


def group_advantages(rewards: Tensor, group_size: int) -> Tensor:
    """How far each reward lies from its group's mean, in the group's standard deviations.

    A missing reward (NaN) is left out of both, and its own advantage is zero.
    """
    groups = rewards.view(-1, group_size)
    centred = groups - groups.nanmean(dim=1, keepdim=True)
    scored = groups.isfinite().sum(dim=1, keepdim=True)
    spread = (centred.square().nansum(dim=1, keepdim=True) / (scored - 1)).sqrt()
    # Rounding in the mean must not give a group of equal rewards something to learn.
    return torch.where(spread > 1e-9, centred / (spread + 1e-4), 0.0).nan_to_num().flatten().float()


def token_shares(lengths: Tensor, average: Literal["token", "completion"]) -> Tensor:
    """For each completion, the share of the whole batch's loss that one of its tokens carries.

    Fixing the shares first makes the gradient the same however the batch is cut up.
    """
    tokens = lengths.sum() if average == "token" else lengths * len(lengths)
    return (lengths > 0) / tokens.clamp(min=1)


def token_losses(
    log_probs: Tensor,
    sampled_log_probs: Tensor,
    reference_log_probs: Tensor | None,
    advantages: Tensor,
    clip: float,
    kl: float,
) -> Tensor:
    """The clipped surrogate for each token, plus the KL penalty if there is a reference."""
    ratio = (log_probs - sampled_log_probs).exp()
    advantage = advantages[:, None]
    losses = -torch.min(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)
    if reference_log_probs is None:
        return losses
    gap = reference_log_probs - log_probs
    # Weighting by the ratio makes this the gradient of the KL itself, not only of its estimate.
    return losses + kl * ratio * (gap.exp() - gap - 1)
