"""Masks from token ids."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor


def build_generation_mask(
    token_ids: Tensor, eos_token_id: int | Sequence[int], pad_token_id: int | None = None
) -> tuple[Tensor, Tensor]:
    """Return the `generation_mask` and the `truncated` flags of generated token ids.

    A generation runs up to and including its first stop id, so the pad id may be one of those.
    It is truncated if it has tokens but no stop id.

    Args:
        token_ids: `[batch, length]`, without the prompt.
        eos_token_id: The stop id, or several.
        pad_token_id: If it is no stop id, it is left out at both ends of each row.

    >>> mask, truncated = build_generation_mask(torch.tensor([[5, 0, 0], [5, 6, 7]]), 0)
    >>> mask.int().tolist(), truncated.tolist()
    ([[1, 1, 0], [1, 1, 1]], [False, True])
    """
    if not isinstance(token_ids, Tensor) or token_ids.is_floating_point():
        kind = token_ids.dtype if isinstance(token_ids, Tensor) else type(token_ids).__name__
        raise TypeError(f"`token_ids` must be an integer tensor, got {kind}.")
    if token_ids.ndim != 2:
        raise ValueError(f"`token_ids` has shape {list(token_ids.shape)}. Pass [batch, length].")
    stops = eos_token_id.tolist() if hasattr(eos_token_id, "tolist") else eos_token_id
    stop_ids: list[Any] = list(stops) if isinstance(stops, list | tuple | set) else [stops]
    if not stop_ids or not all(isinstance(stop, Integral) and int(stop) >= 0 for stop in stop_ids):
        raise ValueError(f"`eos_token_id` must be a token id or several, got {eos_token_id!r}.")

    is_stop = torch.stack([token_ids == stop for stop in stop_ids]).any(0)
    mask = is_stop.cumsum(1) - is_stop.long() == 0
    if pad_token_id is not None and pad_token_id not in stop_ids:
        real = token_ids != pad_token_id
        seen = real.cumsum(1)
        mask &= real | ((seen > 0) & (seen < seen[:, -1:]))
    return mask, mask.any(1) & ~is_stop.any(1)
