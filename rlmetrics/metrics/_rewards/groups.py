"""What a group of rewards contributes to the per-group keys."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rlmetrics._arrays import masked_max, masked_min, masked_moments, padded

# Up to this k, pass@k is a product of k fractions, which is exact where it can be. Beyond it,
# log-gamma keeps the memory from growing with k, at an error of about 1e-16 n log n.
_LONGEST_PRODUCT = 16


class Groups(NamedTuple):
    """One entry per group, from its valid rewards."""

    moments: Tensor
    largest: Tensor
    smallest: Tensor
    passes: Tensor


def summarise_rows(rewards: Tensor, valid: Tensor, passed: Tensor) -> Groups:
    """Summarise `[groups, size]` float64 rewards."""
    return Groups(
        masked_moments(rewards, valid),
        masked_max(rewards, valid, axis=1),
        masked_min(rewards, valid, axis=1),
        (valid & passed).sum(1),
    )


def group_fields(groups: Groups, ks: Sequence[int], largest: int) -> dict[str, Tensor]:
    """Return what each group adds to each field. No group has more than `largest` samples."""
    size, mean, deviation = groups.moments.T
    is_there = size > 0
    # Equal extremes, not a zero deviation: the mean of equal rewards may be rounded.
    flat = groups.largest == groups.smallest
    fields = {
        "groups": is_there,
        "flat_groups": flat,
        "passing_groups": (groups.passes == size) & is_there,
        "failing_groups": (groups.passes == 0) & is_there,
        "group_std": (deviation / size)
        .sqrt()
        .where(~flat & is_there & (deviation == deviation), 0),
    }
    fields["judged_groups"], fields["grouped_samples"] = fields["groups"], size
    fields["group_means"] = torch.stack([size * size, mean, torch.zeros_like(mean)], -1)
    if possible := [k for k in ks if k <= largest]:
        large = torch.stack([size >= k for k in possible], -1)
        chances = _pass_chances(size, size - groups.passes, possible).where(large, 0)
        per_k = {"pass_chances": chances, "pass_squares": chances * chances, "large_groups": large}
        fields |= {name: padded(x, len(ks), 0) for name, x in per_k.items()}
    return fields


def _pass_chances(size: Tensor, failures: Tensor, ks: Sequence[int]) -> Tensor:
    """The chance that k draws without replacement hold a pass, as `[groups, len(ks)]`."""
    all_fail = []
    if short := [k for k in ks if k <= _LONGEST_PRODUCT]:
        drawn = torch.arange(max(short), device=size.device)
        next_fails = (failures[:, None] - drawn).clamp(min=0) / (size[:, None] - drawn)
        products = next_fails.cumprod(1)
        all_fail += [products[:, k - 1] for k in short]
    for k in ks[len(short) :]:
        log = _log_factorial(failures) - _log_factorial(size)
        log += _log_factorial(size - k) - _log_factorial(failures - k)
        all_fail.append(log.exp().where(failures >= k, 0))
    return 1 - torch.stack(all_fail, -1)


def _log_factorial(values: Tensor) -> Tensor:
    return (values + 1).lgamma()
