"""Rows of different lengths, held end to end so that their size follows their tokens."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from rlmetrics._devices import move
from rlmetrics._tensors import locate_in_rows


@dataclass(frozen=True)
class Ragged:
    """One argument that came as a row per sample.

    Attributes:
        values: The rows, joined. If only the device knows their lengths, spare slots may follow.
        lengths: Int64 `[rows]`. It is on the CPU unless `longest` is `None`.
        longest: The largest length, or `None` if only the device knows it.
        missing: Bool `[rows]` on the CPU, if any row was `None`. Such a row has length 0 here.
        overflows: A bool scalar, true if the rows had to be cut to fit into `values`.
        from_table: It was a table's column, which holds padded rows as often as ragged ones.
    """

    values: Tensor
    lengths: Tensor
    longest: int | None
    missing: Tensor | None = None
    overflows: Tensor | None = None
    from_table: bool = False

    @property
    def shape(self) -> tuple[int, int | None]:
        """The shape that padding would give."""
        return len(self.lengths), self.longest

    @property
    def is_rectangular(self) -> bool:
        rows, longest = self.shape
        return longest is not None and self.missing is None and rows * longest == len(self.values)

    def stacked(self) -> Tensor:
        """View rows that are all of one length as `[rows, length]`."""
        assert self.longest is not None
        return self.values.view(len(self.lengths), self.longest)

    def or_missing(self, holds: Tensor) -> Tensor:
        """Excuse the missing rows from a condition on each row's length."""
        return holds if self.missing is None else holds | move(self.missing, holds.device)

    def at(self, rows: Tensor, positions: Tensor) -> Tensor:
        """Look values up, on the indices' device: 0 outside a row, and NaN in a missing one."""
        device = rows.device
        lengths = move(self.lengths, device)
        inside = (positions >= 0) & (positions < lengths[rows])
        index = ((lengths.cumsum(0) - lengths)[rows] + positions).where(inside, len(self.values))
        found = torch.nn.functional.pad(move(self.values, device), (0, 1))[index]
        if self.missing is not None:
            found.masked_fill_(move(self.missing, device)[rows], math.nan)
        return found

    def scatter(self, slots: Tensor) -> Tensor:
        """Fill the true `[rows, width]` slots in order. A missing row is NaN throughout."""
        values = move(self.values, slots.device)
        found = values.new_zeros(slots.shape).masked_scatter_(slots, values)
        if self.missing is not None:
            found.masked_fill_(move(self.missing, slots.device)[:, None], math.nan)
        return found


Rows: TypeAlias = Tensor | Ragged
"""A per-token argument, padded or not."""


def locate_slots(lengths: Tensor, slots: int) -> tuple[Tensor, Tensor]:
    """Return the row of each slot of joined rows, and its position within that row."""
    return locate_in_rows(torch.arange(slots, device=lengths.device), lengths, lengths.cumsum(0))


def stored(rows: Rows) -> Tensor:
    return rows.values if isinstance(rows, Ragged) else rows


def describe_shape(shape: Sequence[int | None]) -> str:
    return f"{shape[0]} jagged rows" if None in shape else f"shape {list(shape)}"


def describe(rows: Rows) -> str:
    if isinstance(rows, Tensor) or rows.longest is None or rows.is_rectangular:
        return describe_shape(rows.shape)
    lengths = rows.lengths[:8].tolist()
    if rows.missing is not None:
        lengths = [None if gone else n for n, gone in zip(lengths, rows.missing[:8], strict=True)]
    more = ", ..." if len(rows.lengths) > 8 else ""
    return f"{len(rows.lengths)} rows of lengths [{', '.join(map(str, lengths))}{more}]"
