"""A table holds rows of one layout on the host, each under a key that nobody had to declare."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from rlmetrics._state.fields import Array, ByIndex
from rlmetrics._state.layout import FieldTotals, Layout

Label: TypeAlias = str | int | None
"""A slice's value, or a text to count. `None` pools the slices that got no place of their own."""

WHOLE = ""
_MANY_ROWS = 256
_ZERO = np.zeros(1, dtype=np.int64)


class TableName(NamedTuple):
    metric: str
    part: str = ""  # empty for the metric's main fields
    axis: str = ""  # empty for all the data


def label_order(label: Label) -> tuple[int, Label]:
    """Integers by value, then strings, then the pool."""
    return (2, "") if label is None else (int(isinstance(label, str)), label)


@dataclass(eq=False, slots=True)
class Table:
    """Row `i` has the key `(labels[codes[i]], items[i])`. Rows with equal keys merge.

    An item tells apart the rows of one label: a group's id, or a bucket of a quantile sketch.
    Tables and their arrays are shared, so they are never changed in place.
    """

    layout: Layout
    rows: Array
    labels: tuple[Label, ...]
    codes: Array
    items: Array

    @classmethod
    def single(cls, layout: Layout, row: Array, label: Label = WHOLE, item: int = 0) -> "Table":
        return cls(layout, row[None], (label,), _ZERO, _ZERO + item if item else _ZERO)

    def with_layout(self, layout: Layout) -> "Table":
        """Match the fields by name. One that this table lacks is empty."""
        if layout == self.layout:
            return self
        rows = layout.convert(self.rows, self.layout)
        return Table(layout, rows, self.labels, self.codes, self.items)

    @classmethod
    def concat(cls, tables: Sequence["Table"]) -> "Table":
        """Put tables of one layout below each other, without merging any rows."""
        if len(tables) == 1:
            return tables[0]
        starts = np.cumsum([0, *(len(table.labels) for table in tables[:-1])])
        return cls(
            tables[0].layout,
            np.concatenate([table.rows for table in tables]),
            tuple(label for table in tables for label in table.labels),
            np.concatenate([t.codes + start for t, start in zip(tables, starts, strict=True)]),
            np.concatenate([table.items for table in tables]),
        )

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def is_plain(self) -> bool:
        """Whether it is one row for all the data, as a metric's main table is."""
        return len(self.rows) == 1 and self.labels == (WHOLE,) and not self.items[0]

    def merged(self, *, peers: bool = False) -> "Table":
        """Merge the rows with equal keys. The result is sorted, and has no unused label."""
        if len(self.rows) == len(self.labels) == 1:
            return self
        if len(self) > _MANY_ROWS and (period := self._period()):
            # Ranks that hold the same keys in the same order merge without looking any up.
            by_rank = self.rows.reshape(-1, period, self.layout.size)
            with np.errstate(all="ignore"):
                rows = self.layout.merge(by_rank, peers=peers)
            codes, items = self.codes[:period], self.items[:period]
            return Table(self.layout, rows, self.labels, codes, items).merged(peers=peers)
        labels, codes = self._sorted_labels()
        if len(self) <= 1:
            return Table(self.layout, self.rows, labels, codes, self.items)
        if len(labels) == 1 and not self.items.any():
            with np.errstate(all="ignore"):
                row = self.layout.merge(self.rows, peers=peers)
            return Table.single(self.layout, row, labels[0])
        items, item_index = _number(self.items) if self.items.any() else (_ZERO, 0)
        keys, index = _number(codes * len(items) + item_index)
        if len(keys) == len(self):  # nothing merges
            rows = np.empty_like(self.rows)
            rows[index] = self.rows
        else:
            with np.errstate(all="ignore"):  # sums of huge values overflow, and are left out later
                rows = self.layout.merge(self.rows, ByIndex(index, len(keys)), peers=peers)
        return Table(self.layout, rows, labels, keys // len(items), items[keys % len(items)])

    def _period(self) -> int | None:
        """After how many rows the keys repeat, if they do, and if that is more than one."""
        again = np.flatnonzero((self.codes == self.codes[0]) & (self.items == self.items[0]))
        if len(again) < 2 or (period := int(again[1])) == 1 or len(self) % period:
            return None
        repeats = all((x[period:] == x[:-period]).all() for x in (self.codes, self.items))
        return period if repeats else None

    def _sorted_labels(self) -> tuple[tuple[Label, ...], Array]:
        """Return the labels in use, once each and in order, and the rows' codes for them."""
        if len(self) and len(self.labels) == 1:
            return self.labels[:1], np.zeros(len(self), dtype=np.int64)
        if not len(self):
            return (), self.codes
        codes, place = _number(self.codes)
        used = [self.labels[code] for code in codes.tolist()]
        labels = tuple(sorted(set(used), key=label_order))
        position = {label: index for index, label in enumerate(labels)}
        return labels, np.array([position[label] for label in used], dtype=np.int64)[place]

    def where(self, keep: Array) -> "Table":
        return Table(self.layout, self.rows[keep], self.labels, self.codes[keep], self.items[keep])

    def relabelled(self, labels: Sequence[Label]) -> "Table":
        """Replace each label. Rows that now have equal keys are not yet merged."""
        return Table(self.layout, self.rows, tuple(labels), self.codes, self.items)

    def by_label(self) -> dict[Label, "Table"]:
        """Split a merged table."""
        if len(self.labels) == 1:
            return {self.labels[0]: self}
        bounds = np.searchsorted(self.codes, np.arange(len(self.labels) + 1)).tolist()
        zeros = np.zeros_like(self.codes)
        return {
            label: Table(self.layout, self.rows[a:b], (label,), zeros[a:b], self.items[a:b])
            for label, a, b in zip(self.labels, bounds, bounds[1:], strict=False)
        }

    def totals(self) -> FieldTotals:
        """Read a table of one row."""
        return self.layout.read(self.rows[0])


def _number(values: Array) -> tuple[Array, Array]:
    """Return the distinct integers in order, and each value's place among them."""
    low, high = int(values.min()), int(values.max())
    if high - low > 4 * len(values) + 256:
        distinct, places = np.unique(values, return_inverse=True)
        return distinct, places
    # Counting is many times faster than sorting, and a narrow range is the usual case.
    seen = np.bincount(values - low) > 0
    return np.flatnonzero(seen) + low, (seen.cumsum() - 1)[values - low]
