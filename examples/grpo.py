"""The formulas of GRPO, shared by the examples."""

import torch
from torch import Tensor


def group_advantages(rewards: Tensor, group_size: int) -> Tensor:
    """Standardise each reward among the samples of the same prompt."""
    groups = rewards.view(-1, group_size)
    centred = groups - groups.mean(1, keepdim=True)
    return (centred / (groups.std(1, keepdim=True) + 1e-4)).flatten()


def advantages_by_id(rewards: Tensor, group_ids: Tensor) -> tuple[Tensor, Tensor]:
    """The same for groups of any size and order, and whether each sample's group has variance."""
    peers = group_ids[:, None] == group_ids
    sizes = peers.sum(1)
    gaps = (rewards[:, None] - rewards) * peers  # exactly 0 in a group of equal rewards
    centred = gaps.sum(1) / sizes
    variance = (centred.square() * peers).sum(1) / (sizes - 1).clamp(min=1)
    return centred / (variance.sqrt() + 1e-4), gaps.any(1)


def clipped_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, mask: Tensor, clip: float = 0.2
) -> Tensor:
    ratio = (logprobs - old_logprobs).exp()
    gain = advantages[:, None]
    objective = torch.minimum(ratio * gain, ratio.clamp(1 - clip, 1 + clip) * gain)
    return -objective.where(mask, 0).sum() / mask.sum()
