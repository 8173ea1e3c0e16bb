"""Operations that work alike on a NumPy array and on a tensor."""

from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from rlmetrics import _tensors

AnyArray: TypeAlias = Any
"""A NumPy array on the host, or a tensor."""


def as_array(tensor: Tensor) -> AnyArray:
    return tensor


def as_tensor(values: AnyArray) -> Tensor:
    return values if isinstance(values, Tensor) else torch.from_numpy(np.asarray(values))


def library_of(values: AnyArray) -> Any:
    return torch if isinstance(values, Tensor) else np


def cast(values: AnyArray, dtype: str) -> AnyArray:
    if isinstance(values, Tensor):
        return values.to(getattr(torch, dtype))
    return values.astype(dtype, copy=False)


def numbers(like: AnyArray, *bounds: int) -> AnyArray:
    """`arange` in the library and on the device of `like`."""
    if isinstance(like, Tensor):
        return torch.arange(*bounds, device=like.device)
    return np.arange(*bounds, dtype=np.int64)


def unless(values: AnyArray, keep: AnyArray, value: float) -> AnyArray:
    """Return a copy in which what is not kept has this value."""
    return library_of(values).where(keep, values, value)


def at_least(values: AnyArray, limit: AnyArray) -> AnyArray:
    return values.clamp(min=limit) if isinstance(values, Tensor) else np.maximum(values, limit)


def _on_tensors(function: Any) -> Any:
    def call(values: AnyArray, *others: Any, **options: Any) -> AnyArray:
        if isinstance(values, Tensor):
            return function(values, *others, **options)
        given = (as_tensor(x) if isinstance(x, np.ndarray) else x for x in (values, *others))
        return function(*given, **options).numpy()

    return call


masked_sum, masked_max = _on_tensors(_tensors.masked_sum), _on_tensors(_tensors.masked_max)
masked_min, padded = _on_tensors(_tensors.masked_min), _on_tensors(_tensors.padded)
masked_moments = _on_tensors(_tensors.masked_moments)


def joined(pieces: list[AnyArray], axis: int = 0) -> AnyArray:
    return pieces[0] if len(pieces) == 1 else library_of(pieces[0]).concatenate(pieces, axis)


def columns(values: list[AnyArray]) -> AnyArray:
    """Stack along a new last axis."""
    if isinstance(values[0], Tensor):
        return torch.stack(values, -1)
    return np.concatenate([x[..., None] for x in values], -1)
