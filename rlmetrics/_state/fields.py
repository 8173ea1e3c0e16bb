"""Fields: named float64 entries, each with one rule for merging.

There are two merges. `merge` joins data that came one after another: calls, or steps.
`merge_peers` joins ranks that ran side by side, on the host. They differ only for times and
gradients. float64 holds counts exactly up to 2^53.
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

from rlmetrics._arrays import AnyArray, columns, largest_of, library_of

Array: TypeAlias = npt.NDArray[Any]
Rows: TypeAlias = AnyArray

_FEW_ENTRIES = 1 << 14


class Grouping:
    """Says which rows merge with each other. This one merges all of them into one."""

    def sum(self, rows: Rows) -> Rows:
        return rows.sum(0)

    def max(self, rows: Rows) -> Rows:
        return largest_of(rows)

    def per_row(self, merged: Rows) -> Rows:
        """Give each row the value of its group."""
        return merged


@dataclass(frozen=True)
class ByIndex(Grouping):
    """Merges row `i` into group `index[i]`, on the host. Each of the `count` groups has a row."""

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
    """The rules take `[rows, ..., size]`, and merge along the first axis."""

    name: str
    shape: tuple[int, ...] = ()

    empty: ClassVar[float] = 0.0
    # Whether one call of the rule can serve several adjacent fields.
    joins_neighbours: ClassVar[bool] = True

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @staticmethod
    def merge(rows: Rows, by: Grouping) -> Rows:
        raise NotImplementedError

    @classmethod
    def merge_peers(cls, rows: Rows, by: Grouping) -> Rows:
        return cls.merge(rows, by)

    def stored(self, value: Any) -> Any:
        """Convert a value to what is stored, or back."""
        return value


class Sum(Field):
    """A field that adds its terms up, as `Sum("tokens")`. A key reads it as a float."""

    @staticmethod
    def merge(rows: Rows, by: Grouping) -> Rows:
        return by.sum(rows)


class Max(Field):
    """A field that keeps its largest term, as `Max("longest")`. A key reads it as a float."""

    empty = -math.inf

    @staticmethod
    def merge(rows: Rows, by: Grouping) -> Rows:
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

    @staticmethod
    def merge(rows: Rows, by: Grouping) -> Rows:
        counts, means, deviations = rows[..., 0::3], rows[..., 1::3], rows[..., 2::3]
        if isinstance(rows, np.ndarray):  # each is read several times, and lies scattered
            counts, means = counts.copy(), means.copy()
        count = by.sum(counts)
        mean = by.sum(counts * means) / (count + (count == 0))
        deviation = by.sum(deviations + counts * (means - by.per_row(mean)) ** 2)
        triples = columns([count, mean, deviation])
        return triples.reshape(*count.shape[:-1], -1)


class LogSum(Field):
    """The logarithm of a sum of exponentials, which never overflows."""

    empty = -math.inf

    @staticmethod
    def merge(rows: Rows, by: Grouping) -> Rows:
        library = library_of(rows)
        top = by.max(rows)
        shift = top.clip(min=-1e300)  # of empty rows, so that none subtracts -inf from -inf
        return top + library.log(by.sum(library.exp(rows - by.per_row(shift))).clip(min=1))


class Worst(Field):
    """Keeps the row with the largest first entry. Later entries break ties."""

    empty = -math.inf
    joins_neighbours = False

    @staticmethod
    def merge(rows: Rows, by: Grouping) -> Rows:
        return _greatest_row(rows)


class Lowest(Field):
    """`[columns, k]`: the k distinct entries with the lowest first column, in order."""

    empty = math.inf
    joins_neighbours = False

    def merge(self, rows: Rows, by: Grouping) -> Rows:  # type: ignore[override]
        height, k = self.shape
        lists = rows.reshape(len(rows), height, k)
        if isinstance(rows, Tensor):
            return keep_lowest(lists.transpose(0, 1).flatten(1), k).view(rows.shape[1:])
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

    merge_peers = merge


def keep_lowest(entries: Tensor, k: int) -> Tensor:
    """Return the `[columns, k]` lowest distinct of `[columns, n]`, without waiting for a device."""
    keys, order = entries[0].sort(stable=True)
    is_new = torch.nn.functional.pad(keys[1:] != keys[:-1], (1, 0), value=True)
    # Copies, and all after the k-th, go to a spare place at the end.
    place = (is_new.cumsum(0) - 1).masked_fill_(~is_new, k).clamp_(max=k)
    kept = entries.new_full((len(entries), k + 1), math.inf)
    return kept.index_copy_(1, place, entries.index_select(1, order))[:, :k].contiguous()


class Tally(Field):
    """`[k]`: the k lowest distinct keys in order, each as `key * COUNTS + count`."""

    KEYS: ClassVar[int] = 1 << 33
    COUNTS: ClassVar[int] = 1 << 20
    empty = math.inf
    joins_neighbours = False

    def merge(self, rows: Rows, by: Grouping) -> Rows:  # type: ignore[override]
        if isinstance(rows, Tensor):
            return tally(rows.flatten(), self.size).view(rows.shape[1:])
        entries = rows[rows < min(rows[..., -1].min() + self.COUNTS, math.inf)]
        keys, places = np.unique(entries // self.COUNTS, return_inverse=True)
        counts = np.bincount(places, entries % self.COUNTS).clip(max=self.COUNTS - 1)
        merged = np.full(self.size, math.inf)
        merged[: len(keys)] = (keys * self.COUNTS + counts)[: self.size]
        return merged.reshape(rows.shape[1:])

    merge_peers = merge


def tally(entries: Tensor, k: int) -> Tensor:
    """Merge the entries of a `Tally`, without waiting for a device."""
    entries = entries.sort().values
    keys = entries.div(Tally.COUNTS).floor_().mul_(Tally.COUNTS)
    place = (keys != keys.roll(1)).cumsum(0)
    place = (place - place[:1]).clamp_(max=k)  # all after the k-th go to a spare place
    counts = keys.new_zeros(k + 1).index_add_(0, place, (entries - keys).nan_to_num_(0))
    kept = keys.new_full((k + 1,), math.inf).index_copy_(0, place, keys)
    return kept.add_(counts.clamp_(max=Tally.COUNTS - 1))[:k]


class Slowest(Sum):
    """A duration: steps add up, and of ranks the slowest sets it."""

    @classmethod
    def merge_peers(cls, rows: Rows, by: Grouping) -> Rows:
        return by.max(rows)


class Straggler(Sum):
    """Durations that must all come from one rank: the one with the largest first entry."""

    joins_neighbours = False

    @classmethod
    def merge_peers(cls, rows: Rows, by: Grouping) -> Rows:
        return _greatest_row(rows)


class SlowestPace(Sum):
    """Seconds and steps, from the rank with the most seconds per step."""

    joins_neighbours = False

    @classmethod
    def merge_peers(cls, rows: Rows, by: Grouping) -> Rows:
        return rows[np.where(rows[:, 1], rows[:, 0] / rows[:, 1].clip(min=1), -1).argmax()]


class Headcount(Field):
    """A number of ranks: peers add up, and further steps bring no new ones."""

    @staticmethod
    def merge(rows: Rows, by: Grouping) -> Rows:
        return by.max(rows)

    @classmethod
    def merge_peers(cls, rows: Rows, by: Grouping) -> Rows:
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

    @classmethod
    def merge_peers(cls, rows: Rows, by: Grouping) -> Rows:
        squares, updates, invalid = np.split(rows, 3, axis=1)
        most_updates, most_invalid = updates.max(0), invalid.max(0)
        # If only some shards overflowed, the others' squares hold a part of that update, which
        # cannot be taken out again. The whole slot is then given up.
        all_saw_the_same = ((invalid == most_invalid) | (updates == 0)).all(0)
        kept = most_updates - np.where(all_saw_the_same, most_invalid, most_updates)
        mean_square = squares.sum(0) / (updates - invalid).sum(0).clip(min=1)
        return np.concatenate([mean_square * kept, kept + most_invalid, most_invalid])


def _greatest_row(rows: Array) -> Rows:
    """Compare rows entry by entry, as tuples are. The rows are on the host."""
    return rows[np.lexsort(rows.T[::-1])[-1]]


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
