"""Fields: named float64 entries, each with one rule for merging.

A rule has three methods:

    merge_calls   calls, as tensors on any device and without a wait
    merge         data that came one after another, as NumPy arrays on the host
    merge_peers   ranks that ran side by side, also on the host

The last two differ only for times and gradients. float64 holds counts exactly up to 2^53.
"""

import bisect
import math
import sys
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

Array: TypeAlias = npt.NDArray[Any]

_FEW_ENTRIES = 1 << 14


class Grouping:
    """The rows that merge with each other. In this one, all of them become one row."""

    def sum(self, rows: Array) -> Array:
        return np.asarray(rows.sum(0))

    def max(self, rows: Array) -> Array:
        return np.asarray(rows.max(0))

    def per_row(self, merged: Array) -> Array:
        """Give each row the value of its group."""
        return merged


@dataclass(frozen=True)
class ByIndex(Grouping):
    """A grouping that merges row `i` into group `index[i]`. None of the `count` is empty."""

    index: Array
    count: int

    def sum(self, rows: Array) -> Array:
        if rows.size > _FEW_ENTRIES:  # torch is slower to start, and faster once it runs
            zeros = torch.zeros(self.count, rows.shape[1], dtype=torch.float64, device="cpu")
            return zeros.index_add_(0, torch.from_numpy(self.index), torch.from_numpy(rows)).numpy()
        return self._reduce(np.add, rows)

    def max(self, rows: Array) -> Array:
        return self._reduce(np.maximum, rows)

    def per_row(self, merged: Array) -> Array:
        return merged.take(self.index, axis=0)

    @cached_property
    def _order_and_starts(self) -> tuple[Array, Array]:
        sizes = np.bincount(self.index, minlength=self.count)
        narrow = self.index.astype(np.min_scalar_type(self.count))  # which sorts by counting
        return narrow.argsort(kind="stable"), sizes.cumsum() - sizes

    def _reduce(self, function: np.ufunc, rows: Array) -> Array:
        order, starts = self._order_and_starts
        return function.reduceat(rows.take(order, axis=0), starts)


ALL_ROWS = Grouping()


@dataclass(frozen=True)
class Field:
    """A named part of a row. Its rules merge `[rows, ..., size]` along the first axis."""

    name: str
    shape: tuple[int, ...] = ()

    empty: ClassVar[float] = 0.0
    # Whether one call of the rule can serve several adjacent fields.
    joins_neighbours: ClassVar[bool] = True

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def merge_calls(self, rows: Tensor) -> Tensor:
        raise NotImplementedError

    def merge(self, rows: Array, by: Grouping) -> Array:
        raise NotImplementedError

    def merge_peers(self, rows: Array, by: Grouping) -> Array:
        return self.merge(rows, by)

    def stored(self, value: Any) -> Any:
        """Convert a value to what is stored, or back."""
        return value


class Sum(Field):
    """A field that adds its terms up, as `Sum("tokens")`. A key reads it as a float."""

    def merge_calls(self, rows: Tensor) -> Tensor:
        return rows.sum(0)

    def merge(self, rows: Array, by: Grouping) -> Array:
        return by.sum(rows)


class Max(Field):
    """A field that keeps its largest term, as `Max("longest")`. A key reads it as a float."""

    empty = -math.inf

    def merge_calls(self, rows: Tensor) -> Tensor:
        return rows.amax(0)

    def merge(self, rows: Array, by: Grouping) -> Array:
        return by.max(rows)


class Min(Max):
    """A field that keeps its smallest term, as `Min("shortest")`. A key reads it as a float."""

    # It is stored negated, so that one maximum serves all extremes.

    def stored(self, value: Any) -> Any:
        return -value


@dataclass(frozen=True)
class Moments(Field):
    """A field for a mean and a spread, as `Moments("score")`. A key reads `t["score"].std`.

    It has `count`, `mean`, `variance` and `std`. It stores the count, the mean and the summed
    squared deviation, which unlike a sum of squares keep a small spread beside a large mean.
    """

    shape: tuple[int, ...] = (3,)

    def merge_calls(self, rows: Tensor) -> Tensor:
        counts, means, deviations = rows[..., 0::3], rows[..., 1::3], rows[..., 2::3]
        count = counts.sum(0)
        mean = (counts * means).sum(0) / (count + (count == 0))
        deviation = (deviations + counts * (means - mean) ** 2).sum(0)
        return torch.stack([count, mean, deviation], -1).flatten(-2)

    def merge(self, rows: Array, by: Grouping) -> Array:
        # The copies are read several times, and lie scattered in the rows.
        counts, means, deviations = rows[..., 0::3].copy(), rows[..., 1::3].copy(), rows[..., 2::3]
        count = by.sum(counts)
        mean = by.sum(counts * means) / (count + (count == 0))
        deviation = by.sum(deviations + counts * (means - by.per_row(mean)) ** 2)
        return np.stack([count, mean, deviation], -1).reshape(*count.shape[:-1], -1)


class LogSum(Field):
    """The logarithm of a sum of exponentials, which never overflows."""

    empty = -math.inf

    def merge_calls(self, rows: Tensor) -> Tensor:
        return rows.logsumexp(0)

    def merge(self, rows: Array, by: Grouping) -> Array:
        top = by.max(rows)
        shift = top.clip(min=-1e300)  # of empty rows, so that none subtracts -inf from -inf
        merged: Array = top + np.log(by.sum(np.exp(rows - by.per_row(shift))).clip(min=1))
        return merged


class Worst(Field):
    """The row with the largest first entry, on the host. Later entries break ties."""

    empty = -math.inf
    joins_neighbours = False

    def merge(self, rows: Array, by: Grouping) -> Array:
        return _greatest_row(rows)


class Lowest(Field):
    """`[columns, k]`: the k distinct entries with the lowest first column, in order."""

    empty = math.inf
    joins_neighbours = False

    def merge_calls(self, rows: Tensor) -> Tensor:
        height, k = self.shape
        entries = rows.reshape(len(rows), height, k).transpose(0, 1).flatten(1)
        keys, order = entries[0].sort(stable=True)
        is_new = torch.nn.functional.pad(keys[1:] != keys[:-1], (1, 0), value=True)
        # Copies, and all after the k-th, go to a spare place at the end.
        place = (is_new.cumsum(0) - 1).masked_fill_(~is_new, k).clamp_(max=k)
        kept = entries.new_full((height, k + 1), math.inf)
        kept.index_copy_(1, place, entries.index_select(1, order))
        return kept[:, :k].reshape(rows.shape[1:])

    def merge(self, rows: Array, by: Grouping) -> Array:
        height, k = self.shape
        lists = rows.reshape(len(rows), height, k)
        # Of many sorted lists, only the beginnings matter. Some of those give a bound on the rest.
        depth = 1 + 4 * k // len(rows)
        while len(heads := np.unique(lists[:, 0, :depth])) < k and depth < k:  # some are copies
            depth *= 4
        bound = heads[k - 1] if len(heads) >= k else math.inf
        length = bisect.bisect_left(
            range(k), True, key=lambda i: bool(lists[:, 0, i].min() > bound)
        )
        entries = lists[:, :, :length].transpose(1, 0, 2).reshape(height, -1)
        entries = entries[:, entries[0] <= min(bound, sys.float_info.max)]
        merged = np.full(self.shape, math.inf)
        firsts = np.unique(entries[0], return_index=True)[1][:k]
        merged[:, : len(firsts)] = entries[:, firsts]
        return merged.reshape(rows.shape[1:])


class Tally(Field):
    """`[k]`: the k lowest distinct keys in order, each as `key * COUNTS + count`."""

    KEYS: ClassVar[int] = 1 << 33
    COUNTS: ClassVar[int] = 1 << 20
    empty = math.inf
    joins_neighbours = False

    def merge_calls(self, rows: Tensor) -> Tensor:
        entries, k = rows.flatten().sort().values, self.size
        keys = entries.div(self.COUNTS).floor_().mul_(self.COUNTS)
        place = (keys != keys.roll(1)).cumsum(0)
        place = (place - place[:1]).clamp_(max=k)  # all after the k-th go to a spare place
        counts = keys.new_zeros(k + 1).index_add_(0, place, (entries - keys).nan_to_num_(0))
        kept = keys.new_full((k + 1,), math.inf).index_copy_(0, place, keys)
        return kept.add_(counts.clamp_(max=self.COUNTS - 1))[:k].view(rows.shape[1:])

    def merge(self, rows: Array, by: Grouping) -> Array:
        entries = rows[rows < min(rows[..., -1].min() + self.COUNTS, math.inf)]
        keys, places = np.unique(entries // self.COUNTS, return_inverse=True)
        counts = np.bincount(places, entries % self.COUNTS).clip(max=self.COUNTS - 1)
        merged = np.full(self.size, math.inf)
        merged[: len(keys)] = (keys * self.COUNTS + counts)[: self.size]
        return merged.reshape(rows.shape[1:])


class Slowest(Sum):
    """A duration: steps add up, and of ranks the slowest sets it."""

    def merge_peers(self, rows: Array, by: Grouping) -> Array:
        return by.max(rows)


class Straggler(Sum):
    """Durations that must all come from one rank: the one with the largest first entry."""

    joins_neighbours = False

    def merge_peers(self, rows: Array, by: Grouping) -> Array:
        return _greatest_row(rows)


class SlowestPace(Sum):
    """Seconds and steps, from the rank with the most seconds per step."""

    joins_neighbours = False

    def merge_peers(self, rows: Array, by: Grouping) -> Array:
        pace = np.where(rows[:, 1], rows[:, 0] / rows[:, 1].clip(min=1), -1)
        return np.asarray(rows[pace.argmax()])


class Headcount(Field):
    """A number of ranks: peers add up, and further steps bring no new ones."""

    def merge_calls(self, rows: Tensor) -> Tensor:
        return rows.amax(0)

    def merge(self, rows: Array, by: Grouping) -> Array:
        return by.max(rows)

    def merge_peers(self, rows: Array, by: Grouping) -> Array:
        return by.sum(rows)


class Ranks(Headcount):
    """Every rank counts in it, also one that recorded nothing."""

    empty = 1.0


class Updates(Sum):
    """`[3, slots]`: squared gradient norms, updates, and updates whose norm was not finite.

    Peers hold shards or copies of the same updates, so their squares are averaged, and their
    updates are not added. All ranks must be merged in one call.
    """

    joins_neighbours = False

    def merge_peers(self, rows: Array, by: Grouping) -> Array:
        squares, updates, invalid = np.split(rows, 3, axis=1)
        most_updates, most_invalid = updates.max(0), invalid.max(0)
        # If only some shards overflowed, the others' squares hold a part of that update, which
        # cannot be taken out again. The whole slot is then given up.
        all_saw_the_same = ((invalid == most_invalid) | (updates == 0)).all(0)
        kept = most_updates - np.where(all_saw_the_same, most_invalid, most_updates)
        mean_square = squares.sum(0) / (updates - invalid).sum(0).clip(min=1)
        return np.concatenate([mean_square * kept, kept + most_invalid, most_invalid])


def _greatest_row(rows: Array) -> Array:
    """The greatest row, when rows are compared entry by entry as tuples are."""
    return np.asarray(rows[np.lexsort(rows.T[::-1])[-1]])


# The names are part of the formats of a snapshot and of a metric's state.
RULES: dict[str, type[Field]] = {
    rule.__name__: rule
    for rule in (
        Sum,
        Max,
        Min,
        Moments,
        LogSum,
        Lowest,
        Tally,
        Worst,
        Slowest,
        Straggler,
        SlowestPace,
        Headcount,
        Ranks,
        Updates,
    )
}
