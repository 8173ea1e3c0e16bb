"""Rectangular tensors from whatever container the data came in."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

Data: TypeAlias = Tensor | npt.NDArray[Any] | Sequence[Any]
"""A tensor, a NumPy array, or lists of numbers, which may be ragged and hold `None`."""
By: TypeAlias = Mapping[str, Data | str | int | None]
"""Axes to slice by: for each, one string or integer per sample, or one for the whole call."""

# torch can store these, but can neither compare nor add them.
_WIDE_UNSIGNED = {torch.uint16, torch.uint32, torch.uint64}
_NO_COLUMNS = (list, Tensor, np.ndarray, tuple, str, bytes, memoryview)


def to_tensor(name: str, value: Any) -> Tensor:
    """Convert rectangular data. `None` inside a list, and a masked entry, become NaN."""
    if isinstance(value, Tensor):
        if type(value) is not Tensor and hasattr(value, "placements"):
            raise TypeError(
                f"`{name}` is a DTensor. Pass `{name}.to_local()` if it is replicated or split by "
                f"sample, and `{name}.full_tensor()` otherwise."
            )
        dtype = value.dtype
        if dtype.is_complex or value.is_nested or value.layout is not torch.strided:
            raise TypeError(f"`{name}` must be a dense real tensor, got {value.type()}.")
        if dtype in _WIDE_UNSIGNED:
            return value.long()
        return value.detach() if value.requires_grad or type(value) is not Tensor else value
    try:
        if value is None or isinstance(value, str):
            raise TypeError(f"got {value!r}")
        items = from_column(value)
        if isinstance(items, list | tuple):
            if items and isinstance(items[0], Tensor) and all(map(torch.is_tensor, items)):
                return to_tensor(name, torch.stack(list(items)))
            return torch.from_numpy(np.array(items, dtype=np.float64))
        if getattr(getattr(items, "dtype", None), "kind", None) == "m":  # durations, in any unit
            items = np.asarray(items) / np.timedelta64(1, "s")
        if isinstance(items, np.ma.MaskedArray):
            items = np.ma.filled(items.astype(np.float64), np.nan)
        kind = items.dtype.kind if isinstance(items, np.ndarray) else "O"
        # As an int64, an unsigned length that fell below 0 is negative again, and is refused.
        wanted = None if kind in "bif" else np.int64 if kind == "u" else np.float64
        # The copy also serves read-only arrays and negative strides, which torch refuses.
        return torch.from_numpy(np.array(items, dtype=wanted, order="C"))
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"`{name}` must be a tensor, a NumPy array or lists of numbers; this "
            f"{type(value).__name__} could not be read as one: {error}"
        ) from None


def to_list(column: Any) -> Any:
    """List an array's or a column's items, with `None` for its nulls and its masked entries."""
    if hasattr(column, "to_pylist"):
        return column.to_pylist()
    if hasattr(column, "isna") and getattr(column, "ndim", None) == 1:
        return [None if null else x for x, null in zip(column.tolist(), column.isna(), strict=True)]
    return column.tolist() if hasattr(column, "tolist") else from_column(column)


def from_column(value: Any) -> Any:
    """List the items of a pandas, Arrow or `datasets` column by position, with `None` for nulls.

    Anything else is returned as it is, and so is a column that NumPy can read as numbers.
    """
    if isinstance(value, _NO_COLUMNS):
        return value
    if isinstance(value, Sequence):
        return list(value)
    is_pandas = hasattr(value, "isna") and hasattr(value, "to_numpy")
    if (is_pandas or hasattr(value, "to_pylist")) and (items := np.asarray(value)).dtype == object:
        if is_pandas:  # its nulls may be NaN or pd.NA
            items = items.copy()
            items[np.asarray(value.isna())] = None
        return items.tolist()
    return value
