"""Masks from token ids."""

from collections.abc import Sequence
from numbers import Integral

import torch
from torch import Tensor

from rlmetrics import _checks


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
    stops = [eos_token_id] if isinstance(eos_token_id, Integral) else eos_token_id
    stop_ids = [
        _checks.count("eos_token_id", stop, least=0)
        for stop in _checks.items("eos_token_id", stops)
    ]
    if not stop_ids:
        raise ValueError("`eos_token_id` is empty. Pass at least one stop id.")

    is_stop = torch.stack([token_ids == stop for stop in stop_ids]).any(0)
    mask = is_stop.cumsum(1) - is_stop.long() == 0
    if pad_token_id is not None and pad_token_id not in stop_ids:
        real = token_ids != pad_token_id
        seen = real.cumsum(1)
        mask &= real | ((seen > 0) & (seen < seen[:, -1:]))
    return mask, mask.any(1) & ~is_stop.any(1)
