"""Small tensor helpers that the maths shares. None of them waits for a device."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor


def require_same_shape(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"`{name}` must be a tensor, got a {type(tensor).__name__}.")
    if len({tensor.shape for tensor in tensors.values()}) > 1:
        shapes = ", but ".join(f"`{n}` has shape {list(t.shape)}" for n, t in tensors.items())
        raise ValueError(f"{shapes}. Pass the same shape; nothing is broadcast or trimmed.")


def working_dtype(*tensors: Tensor) -> torch.dtype:
    """Half precision is widened before any arithmetic, and float64 is kept."""
    return torch.float64 if any(t.dtype == torch.float64 for t in tensors) else torch.float32


def below(x: Tensor, limit: float) -> Tensor:
    """`x < limit` as 0 or 1 in `x`'s dtype. CPU kernels on bools are several times slower."""
    if torch.compiler.is_compiling():
        return (x < limit).to(x.dtype)
    return torch.lt(x.detach(), limit, out=torch.empty_like(x))


def outside(x: Tensor, low: float, high: float) -> Tensor:
    """Whether `x` is below `low` or above `high`, in the same form."""
    if torch.compiler.is_compiling():
        return ((x < low) | (x > high)).to(x.dtype)
    return x.clamp(low, high).ne_(x)


def select(condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    """`where` for a condition of 0 or 1 and finite values. Eagerly, lerp is the faster spelling."""
    if torch.compiler.is_compiling():
        return torch.where(condition > 0, if_true, if_false)
    return torch.lerp(if_false, if_true, condition)


def zero_unless(condition: Tensor, values: Tensor) -> Tensor:
    """Zero the values, finite or not, where a condition of 0 or 1 is 0."""
    if torch.compiler.is_compiling():
        return torch.where(condition > 0, values, 0)
    return values.nan_to_num(0, 0, 0).mul_(condition)


def block_size(device: torch.device) -> int:
    """Tokens per block. A CPU wants them in its cache; a GPU wants few kernel launches."""
    return 1 << 18 if device.type == "cpu" else 1 << 20


def blocks(shape: Sequence[int], tokens: int) -> Iterator[tuple[slice, slice]]:
    """Cut `[rows, length]` into blocks of at most `tokens`, of whole rows where those fit."""
    rows, length = shape
    if length:
        height = max(1, tokens // length)
        for top in range(0, rows, height):
            for left in range(0, length, tokens):
                yield slice(top, top + height), slice(left, left + tokens)


def is_finite(values: Tensor) -> Tensor:
    """`isfinite` in two operator calls, where it takes four."""
    return values.abs() < math.inf


def locate_in_rows(slots: Tensor, lengths: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """For rows laid end to end, return each slot's row and its position within that row.

    `ends` is the running sum of `lengths`. Slots beyond the last row go with it.
    """
    rows = torch.searchsorted(ends[:-1], slots, right=True)
    return rows, slots - (ends - lengths)[rows]


def masked_sum(values: Tensor, mask: Tensor, axis: int | None = None) -> Tensor:
    """The selected values' sum in float64."""
    return values.where(mask, 0).sum(axis, dtype=torch.float64)


def masked_max(values: Tensor, mask: Tensor, axis: int | None = None) -> Tensor:
    """The largest selected value in float64, or -inf if there is none."""
    return _filled(values, mask, axis, -math.inf).amax(axis or 0)


def masked_min(values: Tensor, mask: Tensor, axis: int | None = None) -> Tensor:
    """The smallest selected value in float64, or inf if there is none."""
    return _filled(values, mask, axis, math.inf).amin(axis or 0)


def _filled(values: Tensor, mask: Tensor, axis: int | None, value: float) -> Tensor:
    values = values.double().where(mask, value)
    values = values.flatten() if axis is None else values
    return values if values.shape[-1] else padded(values, 1, value)


def masked_moments(values: Tensor, mask: Tensor) -> Tensor:
    """Count, mean and summed squared deviation of the selected values, along the last axis."""
    values, count = values.double(), mask.sum(-1, dtype=torch.float64)
    mean = masked_sum(values, mask, -1) / count.clamp(min=1)
    deviations = (values - mean[..., None]).square_()
    return torch.stack([count, mean, masked_sum(deviations, mask, -1)], -1)


def padded(values: Tensor, length: int, value: float) -> Tensor:
    """The values, with their last axis filled up to `length`."""
    if missing := length - values.shape[-1]:
        return torch.nn.functional.pad(values, (0, missing), value=value)
    return values


def joined(pieces: list[Tensor], axis: int = 0) -> Tensor:
    """`cat`, without the copy of a single piece."""
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, axis)


def scrambled(integers: Tensor) -> Tensor:
    """int64 values with their bits mixed, for a hash."""
    product = integers * 0x2545F4914F6CDD1D  # it wraps around
    return product ^ (product >> 32)


def sum_by_segment(terms: Sequence[Tensor], segments: Tensor, count: int) -> Tensor:
    """Add up `[terms, ...]` tensors to float64 `[all terms, count]`. `segments` come in runs."""
    segments, terms = segments.flatten(), [x.flatten(1) for x in terms]
    totals = segments.new_zeros(sum(map(len, terms)), count, dtype=torch.float64)
    if segments.is_cpu:  # finding the runs costs no wait, and halves the time of the sums
        index = segments.numpy()
        starts = np.flatnonzero(np.r_[True, index[1:] != index[:-1]])
        runs = np.concatenate([np.add.reduceat(x.numpy(), starts, 1, np.float64) for x in terms])
        return totals.index_add_(1, segments[starts], torch.from_numpy(runs))
    for into, values in zip(totals.split([len(x) for x in terms]), terms, strict=True):
        into.scatter_add_(1, segments.expand_as(values), values.double())
    return totals
