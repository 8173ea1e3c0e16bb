"""A metric's arguments in any form, under any names, as one batch."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlmetrics._devices import common_device, move
from rlmetrics._inputs.bad_values import is_row_fault
from rlmetrics._inputs.call import Call
from rlmetrics._inputs.convert import By, Data, from_column, to_list, to_tensor
from rlmetrics._inputs.ragged import Ragged
from rlmetrics._inputs.rows import is_row, to_rows
from rlmetrics._inputs.samples import one_each
from rlmetrics._inputs.tokens import read_tokens


class Batch(NamedTuple):
    """What `read_batch` returns. `call` is for `MetricSpec.reduce`.

    Attributes:
        values: Each argument as `[rows, length]`, on one device. A row may hold several samples,
            so compute token by token. What lies outside the mask is arbitrary.
        mask: A bool tensor of that shape, true for the tokens that count.
    """

    values: dict[str, Tensor]
    mask: Tensor
    call: Call


def read_batch(
    values: Mapping[str, Data | float],
    mask: Data | None = None,
    *,
    by: By | None = None,
    sample_mask: Data | None = None,
    cu_seqlens: Data | None = None,
) -> Batch:
    """Read a call's arguments into `batch.values` and `batch.mask`, all of one shape.

    Args:
        values: The arguments, under the names by which errors call them. One with a value per token
            is padded, ragged or packed. A flat one has a value per sample, unless it fills a packed
            row. It is repeated for each of the sample's tokens if any argument or the mask has
            tokens, and else counts once. Half precision is widened to float32.
        mask: Which values count. By default, all do.
        by: Axes to slice by, each with a string or integer per sample, or one for all.
        sample_mask: False for filler rows.
        cu_seqlens: The samples' offsets in a packed row.

    >>> batch = read_batch({"logprobs": [[-1.0, -2.0], [-3.0]], "reward": [1.0, 0.0]})
    >>> (batch.values["logprobs"] * batch.values["reward"])[batch.mask].tolist()
    [-1.0, -2.0, -0.0]
    """
    if not isinstance(values, Mapping) or not values:
        raise TypeError(
            f'`read_batch` takes a dict of named arguments, as {{"logprobs": logprobs}}; got '
            f"{values!r:.60}."
        )
    if taken := values.keys() & {"mask", "sample_mask", "cu_seqlens"}:
        raise ValueError(f"Pass `{min(taken)}` to `read_batch` on its own, not among the values.")
    per_token = {n: x for n, x in values.items() if form_of(x, cu_seqlens) == "per token"}
    flat = {name: to_tensor(name, x) for name, x in values.items() if name not in per_token}
    if per_token or (mask is not None and form_of(mask, cu_seqlens) == "per token"):
        call = read_tokens(per_token, mask, sample_mask, cu_seqlens, list(flat.values()))
        shape = next(iter(call.tokens.values())).shape
        for name, x in flat.items():
            call.tokens[name] = call.samples.per_token(_each(name, x, call)).expand(shape)
    else:
        call = read_per_sample(flat, mask, sample_mask)
    tensors = {name: call.tokens[name] for name in values}
    for name, x in tensors.items():
        if x.is_floating_point() and x.itemsize < 4:
            tensors[name] = x.float()
        if name in call.faults and not is_row_fault(name):  # it is named like one of ours
            call.samples.refuse_if("values", call.faults.pop(name))
    return Batch(tensors, call.selected(), call.read_by(by))


def form_of(values: Any, cu_seqlens: Any) -> Literal["scalar", "per sample", "per token"]:
    """Flat values are per sample, unless they fill a packed row."""
    if (
        getattr(values, "ndim", None) == 0
        or isinstance(values, str)
        or not hasattr(values, "__len__")
    ):
        return "scalar"
    if isinstance(values, Tensor) and values.is_nested:
        return "per token"
    items = listed(values)
    is_list = isinstance(items, list | tuple)
    if any(map(is_row, items)) if is_list else getattr(items, "ndim", 1) > 1:
        return "per token"
    fills_row = cu_seqlens is not None and len(items) != len(cu_seqlens) - 1
    return "per token" if fills_row else "per sample"


def read_per_sample(
    values: Mapping[str, Tensor], mask: Any, sample_mask: Any, beside: Sequence[Any] = ()
) -> Call:
    """Read flat arguments as `[samples, 1]`. `beside` is as for `read_tokens`."""
    first = max(values, key=lambda name: values[name].ndim)
    device = common_device([*values.values(), mask, sample_mask, *beside])
    call = Call(first, values[first].shape or (1,), device, sample_mask)
    if mask is not None:
        flags = to_rows("mask", mask)
        if isinstance(flags, Ragged):
            flags = flags.values.new_empty([size or 0 for size in flags.shape])  # to be refused
        flags = one_each("mask", torch.atleast_1d(flags), call.count, call.describe)
        call.tokens["mask"] = move(flags, device)[:, None]
    for name, x in values.items():
        call.tokens[name] = _each(name, x, call)[:, None]
    return call


def _each(name: str, values: Tensor, call: Call) -> Tensor:
    """Read one value per sample, or one for all."""
    if values.shape != (call.count,):
        values = values if values.ndim else values.expand(call.count)
        values = one_each(name, values, call.count, call.describe)
    return move(values, call.device)


def listed(values: Any) -> Any:
    """List what may hold nulls: objects, a masked array, an Arrow or a nullable pandas column."""
    dtype = getattr(values, "dtype", None)
    is_array = isinstance(values, np.ndarray) and values.ndim > 0
    may_hold_nulls = is_array and (dtype == np.dtype(object) or np.ma.isMaskedArray(values))
    if may_hold_nulls or hasattr(dtype, "na_value") or getattr(values, "null_count", 0):
        return to_list(values)
    return from_column(values)
