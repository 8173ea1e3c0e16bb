"""A module's local gradients, and how each is split over the ranks."""

import math
import sys
from collections import defaultdict
from typing import Any

from torch import Tensor, nn


def local_gradients(module: nn.Module) -> dict[int, list[Tensor]]:
    """Group this rank's gradients by the number of shards that they are split into.

    A replicated gradient has one shard. The result is empty if there are no gradients.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"`module` must be a torch.nn.Module, got a {type(module).__name__}.")
    flat_shards = _fsdp1_shards(module)
    # FSDP1 may leave a rank with no part of any gradient, and that rank still counts.
    groups: dict[int, list[Tensor]] = defaultdict(list, {n: [] for n in flat_shards.values()})
    for parameter in module.parameters():
        gradient: Any = parameter.grad
        if gradient is None:
            continue
        shards = flat_shards.get(id(parameter), 1)
        if hasattr(gradient, "placements"):
            gradient, shards = _local_shard(gradient)
        elif gradient.is_sparse:
            gradient = gradient.coalesce().values()
        groups[shards].append(gradient)
    return groups


def _local_shard(gradient: Any) -> tuple[Tensor, int]:
    if any(placement.is_partial() for placement in gradient.placements):
        # The norm of a sum does not follow from the norms of its terms, so a gradient that is
        # still a partial sum, as under sequence parallelism, has to be reduced first.
        from torch.distributed.tensor import Replicate

        whole = [Replicate() if p.is_partial() else p for p in gradient.placements]
        gradient = gradient.redistribute(placements=whole)
    sizes = zip(gradient.device_mesh.shape, gradient.placements, strict=True)
    return gradient.to_local(), math.prod(n for n, split in sizes if not split.is_replicate())


def _fsdp1_shards(module: nn.Module) -> dict[int, int]:
    """FSDP1's gradients are plain tensors, so only their wrappers know how they are split."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None:
        return {}
    shards = {}
    # Outer wrappers come first, so the innermost one has the last word.
    for wrapper in fsdp.FullyShardedDataParallel.fsdp_modules(module):
        sharded = wrapper.sharding_strategy != fsdp.ShardingStrategy.NO_SHARD
        for parameter in wrapper.parameters():
            if parameter not in wrapper._ignored_params:
                shards[id(parameter)] = wrapper.process_group.size() if sharded else 1
    return shards
