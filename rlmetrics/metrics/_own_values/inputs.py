"""A user's own values: one number, one per sample, or one per token."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlmetrics._inputs.batch import form_of, listed, read_per_sample
from rlmetrics._inputs.call import Call
from rlmetrics._inputs.convert import to_tensor
from rlmetrics._inputs.rows import is_row
from rlmetrics._inputs.tokens import read_tokens

# Takes the place of `None` in a list, which must stay apart from NaN: only that is invalid.
_MISSING = -1.2345678901234567e308


def read_values(values: Any, mask: Any, sample_mask: Any, cu_seqlens: Any, weight: Any) -> Call:
    """Read any form as `[rows, length]`. `weight` only helps to choose the device."""
    form = form_of(values, cu_seqlens)
    if form == "per sample" and cu_seqlens is not None and mask is not None:
        form = form_of(mask, cu_seqlens)  # a packed row may have as many slots as samples
    if isinstance(values, str):
        raise TypeError(f"`values` must be a number, a tensor or lists of numbers, got {values!r}.")
    if form == "scalar" and not hasattr(values, "ndim"):
        values = [values]
    values, has_missing, missing_rows = _mark_missing(listed(values))
    if form == "per token":
        call = read_tokens({"values": values}, mask, sample_mask, cu_seqlens, [weight])
        if missing_rows and len(missing_rows) == call.count:
            call.columns["is_missing"] = torch.from_numpy(np.array(missing_rows))
    else:
        flat = to_tensor("values", values).reshape(-1)
        call = read_per_sample({"values": flat}, mask, sample_mask, [weight])
    call.options["has_missing"] = has_missing
    return call


def selected_values(call: Call) -> Tensor:
    """The mask of the values that count, which leaves out the missing ones."""
    selected = call.selected()
    if call.options["has_missing"]:
        selected = selected & (call.tokens["values"] != _MISSING)
    if "is_missing" in call.columns:
        selected = selected & ~call.samples.per_token(call.column("is_missing"))
    return selected


def _mark_missing(values: Any) -> tuple[Any, bool, list[bool]]:
    """Return the values with `_MISSING`, whether any is, and which rows are `None` if some are."""
    if not isinstance(values, list | tuple):
        return values, False, []
    rows = values if any(map(is_row, values)) else [values]
    holed = [isinstance(row, list | tuple) and any(x is None for x in row) for row in rows]
    marked = [
        [_MISSING if x is None else x for x in row] if has_hole else row
        for row, has_hole in zip(rows, holed, strict=True)
    ]
    missing_rows = [row is None for row in rows]
    found = marked if rows is values else marked[0]
    return found, any(holed), missing_rows if any(missing_rows) else []
