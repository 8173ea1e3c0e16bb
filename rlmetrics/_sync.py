"""The one collective, and what else the library needs to know of `torch.distributed`."""

import copy
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def world_size(group: Any = None) -> int:
    return dist.get_world_size(group) if _is_distributed() else 1


def rank(group: Any = None) -> int:
    return dist.get_rank(group) if _is_distributed() else 0


def check_group(group: Any) -> Any:
    if group is not None and not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise ValueError(
            f"`process_group` must be None or a ProcessGroup that holds this rank, got {group!r}."
        )
    return group


def gather(vector: Tensor, group: Any = None) -> Tensor:
    """Return every rank's vector as the rows of one CPU tensor, at the cost of one collective."""
    size = world_size(group)
    if size == 1:
        return vector.cpu()[None]
    vector = vector.to(_wire_device(vector, group))
    rows = vector.new_empty(size * len(vector))  # gloo wants a flat output
    # torch 2.13 renamed the function and warns on the old name.
    all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    all_gather(rows, vector, group=group)
    return rows.cpu().view(size, -1)


def _wire_device(vector: Tensor, group: Any) -> torch.device:
    types = [entry.split(":")[0] for entry in dist.get_backend_config(group).split(",")]
    if "cpu" in types:
        return torch.device("cpu")
    bound: torch.device | None = getattr(group or dist.group.WORLD, "bound_device_id", None)
    return vector.device if vector.device.type in types else bound or torch.device(types[0])


class HoldsProcessGroup:
    """Lets an object with a `process_group` be copied and pickled, which the group cannot be.

    A copy shares the group. A pickle leaves it out, since it means nothing in another process.
    """

    process_group: Any

    def __getstate__(self) -> dict[str, Any]:
        inherited = getattr(super(), "__getstate__", self.__dict__.copy)
        return {**inherited(), "process_group": None}

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = memo[id(self)] = object.__new__(type(self))
        restore = getattr(twin, "__setstate__", twin.__dict__.update)
        restore(copy.deepcopy(self.__getstate__(), memo))
        twin.process_group = self.process_group
        return twin
