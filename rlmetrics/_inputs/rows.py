"""Per-token arguments from lists of rows, tables' columns and nested tensors."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlmetrics._devices import common_device, move, state_device
from rlmetrics._inputs.convert import from_column, to_tensor
from rlmetrics._inputs.ragged import Ragged, Rows, locate_slots

_FLAT_ROWS = "Each row must be a flat list with one number per token."


def to_rows(name: str, value: Any, *, may_miss_rows: bool = False) -> Rows:
    """Convert per-token data, whose rows may differ in length. Nothing is padded."""
    if isinstance(value, Tensor):
        if not value.is_nested:
            return to_tensor(name, value)
        if value.layout == torch.jagged:
            return _from_jagged(name, value)
        value = value.unbind()
    elif isinstance(value, Ragged):
        return value
    elif isinstance(value, np.ndarray) and value.dtype == object:
        value = value.tolist()
    items = from_column(value)
    if not isinstance(items, list | tuple) or (items and not any(map(is_row, items))):
        return to_tensor(name, items)
    return replace(from_list(name, items, may_miss_rows), from_table=items is not value)


def from_list(name: str, items: Sequence[Any], may_miss_rows: bool) -> Ragged:
    """Join a list of rows. With `may_miss_rows`, a row may be `None`."""
    is_missing = [may_miss_rows and row is None for row in items]
    present = {index: row for index, row in enumerate(items) if not is_missing[index]}
    rows = list(present.values())
    values = _join_alike(name, rows)
    if values is None:
        rows = [_read_row(f"{name}[{index}]", row) for index, row in present.items()]
        dtype = torch.float64 if len({row.dtype for row in rows}) > 1 else rows[0].dtype
        device = common_device(rows)
        values = torch.cat([move(row, device).to(dtype) for row in rows])
    lengths = np.zeros(len(items), dtype=np.int64)
    lengths[list(present)] = [len(row) for row in rows]
    missing = None
    if len(rows) < len(items):
        missing = torch.from_numpy(np.array(is_missing))
        values = values if values.is_floating_point() else values.float()  # to hold NaN
    return Ragged(values, torch.from_numpy(lengths), int(lengths.max(initial=0)), missing)


def is_row(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def _join_alike(name: str, rows: list[Any]) -> Tensor | None:
    """Join flat rows of one kind in one call. `None` means that they must be read one by one."""
    if not rows:
        return torch.zeros(0, dtype=torch.float32, device="cpu")
    kinds = set(map(type, rows))
    joined: Any
    if kinds <= {list, tuple} and not any(row and torch.is_tensor(row[0]) for row in rows):
        joined = list(itertools.chain.from_iterable(rows))
    elif kinds == {np.ndarray} and all(row.ndim == 1 for row in rows):
        dtypes = {row.dtype for row in rows}
        joined = np.concatenate(rows) if len(dtypes) == 1 else list(itertools.chain(*rows))
    elif kinds == {Tensor} and {(row.ndim, row.dtype, row.device, row.layout) for row in rows} == {
        (1, rows[0].dtype, rows[0].device, torch.strided)
    }:
        joined = torch.cat(rows)
    else:
        return None
    try:
        values = to_tensor(name, joined)
    except TypeError:
        return None  # reading the rows one by one names the bad one
    return values if values.ndim == 1 else None


def _read_row(name: str, value: Any) -> Tensor:
    row = to_tensor(name, value)
    if row.ndim != 1:
        raise ValueError(f"`{name}` has shape {list(row.shape)}. {_FLAT_ROWS}")
    return row


def _from_jagged(name: str, nested: Any) -> Ragged:
    if nested.ndim != 2:
        raise ValueError(f"`{name}` is nested, with {nested.ndim} dimensions. {_FLAT_ROWS}")
    if not nested.size(0):
        return from_list(name, [], may_miss_rows=False)
    device = state_device(nested.device)
    values = move(to_tensor(name, nested.values()), device)
    offsets = move(nested.offsets(), device).long()
    # A view with holes, as from `torch.nested.narrow`, has lengths beside its offsets.
    has_holes = nested.lengths() is not None
    lengths = move(nested.lengths(), device).long() if has_holes else offsets.diff()
    longest, overflows = None, None
    if _costs_no_wait(lengths):
        slots, longest = int(lengths.sum()), int(lengths.max())
        if not has_holes:
            return Ragged(values[int(offsets[0]) : int(offsets[-1])], lengths, longest)
    else:
        # Only rows that share values can hold more tokens than there are values.
        slots, ends = len(values), lengths.cumsum(0)
        overflows = ends[-1] > slots
        lengths = ends.clamp(max=slots) - (ends - lengths).clamp(max=slots)
    rows, positions = locate_slots(lengths, slots)
    joined = values[(offsets[rows] + positions).clamp(max=len(values) - 1)]
    return Ragged(joined, lengths, longest, overflows=overflows)


def _costs_no_wait(tensor: Tensor) -> bool:
    """Whether the host can read a tensor at once, and so refuse bad lengths at the call."""
    return tensor.is_cpu


def have_one_layout(first: Any, second: Any) -> bool:
    """Whether two per-token entries have the same shape, as far as the host can tell."""
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        if not first.is_nested or not second.is_nested:
            return not (first.is_nested or second.is_nested) and first.shape == second.shape
        if not first.is_cpu:
            return first.layout == torch.jagged and first.shape == second.shape
    try:
        one, other = to_rows("mask", first), to_rows("mask", second)
    except (TypeError, ValueError):
        return False
    if isinstance(one, Ragged) and isinstance(other, Ragged):
        return one.lengths.is_cpu and other.lengths.is_cpu and one.lengths.equal(other.lengths)
    are_rectangular = all(not isinstance(x, Ragged) or x.is_rectangular for x in (one, other))
    return are_rectangular and tuple(one.shape) == tuple(other.shape)
