"""Operations that work alike on a NumPy array and on a device's tensor.

On a few thousand numbers, an operation costs NumPy a fraction of what it costs torch. So code that
takes many small steps gets its inputs from `as_array`, and is written once for both libraries.
Nothing here waits for a device.
"""

import math
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

AnyArray: TypeAlias = Any
"""A NumPy array on the host, or a tensor."""


def fits_numpy(tensor: Tensor) -> bool:
    """NumPy has neither bfloat16 nor the floats of one byte."""
    return tensor.itemsize > 2 or tensor.dtype is torch.float16 or not tensor.is_floating_point()


def as_array(tensor: Tensor) -> AnyArray:
    """View a CPU tensor as a NumPy array. A device's tensor is returned as it is."""
    if not tensor.is_cpu:
        return tensor
    return (tensor if fits_numpy(tensor) else tensor.float()).numpy()


def as_tensor(values: AnyArray) -> Tensor:
    return values if isinstance(values, Tensor) else torch.from_numpy(np.asarray(values))


def library_of(values: AnyArray) -> Any:
    return torch if isinstance(values, Tensor) else np


def cast(values: AnyArray, dtype: str) -> AnyArray:
    if isinstance(values, Tensor):
        return values.to(getattr(torch, dtype))
    return values.astype(dtype, copy=False)


def bits_of(values: AnyArray, dtype: str) -> AnyArray:
    """Round to a float type, and return the bits as signed int64."""
    same_size = getattr(library_of(values), dtype.replace("float", "int"))
    return cast(cast(values, dtype).view(same_size), "int64")


def numbers(like: AnyArray, *bounds: int) -> AnyArray:
    """`arange` in the library and on the device of `like`."""
    if isinstance(like, Tensor):
        return torch.arange(*bounds, device=like.device)
    return np.arange(*bounds, dtype=np.int64)


def fill(values: AnyArray, where: AnyArray, value: float) -> AnyArray:
    """Overwrite some of the values in place, and return them all."""
    if isinstance(values, Tensor):
        return values.masked_fill_(where, value)
    np.copyto(values, value, where=where)
    return values


def unless(values: AnyArray, keep: AnyArray, value: float) -> AnyArray:
    """Return a copy in which what is not kept has this value."""
    return library_of(values).where(keep, values, value)


def add_times(first: AnyArray, second: AnyArray, factor: int) -> AnyArray:
    """`first + second * factor`, in one kernel."""
    if isinstance(second, Tensor):
        return torch.add(first, second, alpha=factor)
    return first + second * factor


def at_least(values: AnyArray, limit: AnyArray) -> AnyArray:
    return values.clamp(min=limit) if isinstance(values, Tensor) else np.maximum(values, limit)


def at_most(values: AnyArray, limit: AnyArray) -> AnyArray:
    return values.clamp(max=limit) if isinstance(values, Tensor) else np.minimum(values, limit)


def largest_of(values: AnyArray, axis: int = 0) -> AnyArray:
    return values.amax(axis) if isinstance(values, Tensor) else values.max(axis)


def masked_sum(values: AnyArray, mask: AnyArray, axis: int | None = None) -> AnyArray:
    """The selected values' sum in float64."""
    if isinstance(values, Tensor):
        return values.where(mask, 0).sum(axis, dtype=torch.float64)
    return np.add.reduce(values, axis, np.float64, where=mask)


def masked_max(values: AnyArray, mask: AnyArray, axis: int | None = None) -> AnyArray:
    """The largest selected value in float64, or -inf if there is none."""
    if isinstance(values, Tensor):
        return _filled(values, mask, axis, -math.inf).amax(axis or 0)
    return np.maximum.reduce(values, axis, np.float64, where=mask, initial=-math.inf)


def masked_min(values: AnyArray, mask: AnyArray, axis: int | None = None) -> AnyArray:
    """The smallest selected value in float64, or inf if there is none."""
    if isinstance(values, Tensor):
        return _filled(values, mask, axis, math.inf).amin(axis or 0)
    return np.minimum.reduce(values, axis, np.float64, where=mask, initial=math.inf)


def _filled(values: Tensor, mask: Tensor, axis: int | None, value: float) -> Tensor:
    values = values.double().where(mask, value)
    values = values.flatten() if axis is None else values
    return values if values.shape[-1] else padded(values, 1, value)


def masked_moments(values: AnyArray, mask: AnyArray) -> AnyArray:
    """Count, mean and summed squared deviation of the selected values, along the last axis."""
    values, count = cast(values, "float64"), mask.sum(-1, dtype=library_of(values).float64)
    mean = masked_sum(values, mask, -1) / at_least(count, 1)
    deviations = values - mean[..., None]
    deviations *= deviations
    return columns([count, mean, masked_sum(deviations, mask, -1)])


def top(values: AnyArray, k: int, *, largest: bool) -> tuple[AnyArray, AnyArray]:
    """Return up to `k` of the largest or the smallest values, from the extreme on, and where."""
    k = min(k, len(values))
    if isinstance(values, Tensor):
        found, places = (
            values.topk(k, largest=largest) if k < len(values) else values.sort(descending=largest)
        )
        return found, places
    keys = -values if largest else values
    if len(keys) > 4 * k:
        some = keys.argpartition(k - 1)[:k]
        order = some[keys[some].argsort()]
    else:
        order = keys.argsort()[:k]
    return values[order], order


def padded(values: AnyArray, length: int, value: float) -> AnyArray:
    """Fill the last axis up to `length`."""
    if not (missing := length - values.shape[-1]):
        return values
    if isinstance(values, Tensor):
        return torch.nn.functional.pad(values, (0, missing), value=value)
    return np.concatenate([values, np.full((*values.shape[:-1], missing), value)], -1)


def joined(pieces: list[AnyArray], axis: int = 0) -> AnyArray:
    return pieces[0] if len(pieces) == 1 else library_of(pieces[0]).concatenate(pieces, axis)


def stacked(rows: list[AnyArray]) -> AnyArray:
    return torch.stack(rows) if isinstance(rows[0], Tensor) else np.array(rows)


def columns(values: list[AnyArray]) -> AnyArray:
    """Stack along a new last axis."""
    if isinstance(values[0], Tensor):
        return torch.stack(values, -1)
    return np.concatenate([x[..., None] for x in values], -1)


def log_sum_exp(values: AnyArray) -> AnyArray:
    return values.logsumexp(0) if isinstance(values, Tensor) else np.logaddexp.reduce(values)


def scrambled(integers: AnyArray) -> AnyArray:
    """Mix the bits of int64 values, for a hash."""
    product = integers * 0x2545F4914F6CDD1D  # it wraps around
    return product ^ (product >> 32)
