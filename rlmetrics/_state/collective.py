"""The one collective, and what else the library needs to know of `torch.distributed`."""

import copy
from collections import deque
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
import torch.distributed as dist
from torch import Tensor

# Enough for every metric at once. It depends on no setting, so ranks whose settings differ still
# complete their first collective, and can then be told so.
FIRST_ENVELOPE = 72 * 1024
_SIZE_BYTES = 8
# An envelope that grew goes back to a smaller size after this many exchanges that would have fit.
_PATIENCE = 256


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


class Envelope:
    """The buffer of the all-gather. Messages that fit its agreed size take one collective.

    Every envelope says how much its rank needs. If one needs more, all ranks see that, move to
    the same larger size, and gather once more.
    """

    def __init__(self, first_size: int = FIRST_ENVELOPE) -> None:
        self._first_size = self.size = first_size
        self._recent: deque[int] = deque(maxlen=_PATIENCE)

    def gather(self, message: bytes, group: Any = None) -> tuple[npt.NDArray[np.uint8], list[int]]:
        """Return `[ranks, size]` with each rank's message at the start of a row, and the sizes."""
        rows = self._gather_once(message, group)
        sizes = rows[:, -_SIZE_BYTES:].copy().view("<i8")[:, 0].tolist()
        needed = max(sizes) + _SIZE_BYTES
        self._recent.append(needed)
        if needed > self.size:
            self.size = self._with_room(needed)
            rows = self._gather_once(message, group)
        elif self.size > self._first_size and len(self._recent) == _PATIENCE:
            self.size = min(self.size, self._with_room(max(self._recent)))
        return rows, sizes

    def _with_room(self, needed: int) -> int:
        """A quarter more, so that data whose size wavers does not outgrow it again."""
        return max(self._first_size, (needed * 5 // 4 + 1023) // 1024 * 1024)

    def _gather_once(self, message: bytes, group: Any) -> npt.NDArray[np.uint8]:
        room = self.size - _SIZE_BYTES
        filled = bytearray(self.size)
        filled[: min(room, len(message))] = message[:room]
        filled[room:] = len(message).to_bytes(_SIZE_BYTES, "little")
        envelope = torch.frombuffer(filled, dtype=torch.uint8).to(_wire_device(group))
        return _all_gather(envelope, group).cpu().numpy().reshape(-1, self.size)


def _all_gather(envelope: Tensor, group: Any) -> Tensor:
    rows = envelope.new_empty(world_size(group) * len(envelope))  # gloo wants a flat output
    # torch 2.13 renamed the function and warns on the old name.
    all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    all_gather(rows, envelope, group=group)
    return rows


def _wire_device(group: Any) -> torch.device:
    types = [entry.split(":")[0] for entry in dist.get_backend_config(group).split(",")]
    if "cpu" in types:
        return torch.device("cpu")
    bound: torch.device | None = getattr(group or dist.group.WORLD, "bound_device_id", None)
    return bound or torch.device(types[0])


class HoldsProcessGroup:
    """A mixin that lets an object be copied and pickled, which its `process_group` cannot be.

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


class Peers(HoldsProcessGroup):
    """The ranks that a tracker reduces over.

    Attributes:
        alone: The job has one rank of its own, whatever the default process group holds.
    """

    def __init__(self, process_group: Any = None) -> None:
        self.process_group = check_group(process_group)
        self.alone = False

    @property
    def count(self) -> int:
        return 1 if self.alone and self.process_group is None else world_size(self.process_group)

    @property
    def is_first(self) -> bool:
        return self.count == 1 or rank(self.process_group) == 0

    def global_rank(self, index: int) -> int:
        group = self.process_group
        return index if group is None else dist.get_global_rank(group, index)
