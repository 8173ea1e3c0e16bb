"""The policy's per-token arguments, beside advantages that may be per sample."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from rlmetrics._devices import move
from rlmetrics._inputs.ragged import Ragged, Rows
from rlmetrics._inputs.rows import to_rows
from rlmetrics._inputs.tokens import TokenBatch, read_tokens


def read_policy(
    given: Mapping[str, Any], mask: Any, sample_mask: Any, cu_seqlens: Any
) -> TokenBatch:
    """Read the inputs, and spread per-sample `advantages` over their samples' tokens."""
    if "advantages" not in given:
        return read_tokens(given, mask, sample_mask, cu_seqlens)
    others = {name: value for name, value in given.items() if name != "advantages"}
    rows = to_rows("advantages", given["advantages"], may_miss_rows=True)
    per_token = {**given, "advantages": rows}
    advantages = _flat_or_column(rows)
    if advantages is None:
        return read_tokens(per_token, mask, sample_mask, cu_seqlens)
    if not others and mask is None:
        if cu_seqlens is None:  # nothing tells the lengths, so each sample counts once
            per_token = {"advantages": advantages.reshape(-1, 1)}
        return read_tokens(per_token, mask, sample_mask, cu_seqlens)

    batch = read_tokens(others, mask, sample_mask, cu_seqlens, [advantages])
    count = batch.samples.count
    came_as_one_row = cu_seqlens is not None or count == 1
    if came_as_one_row and batch.mask.shape == (1, *advantages.shape) and len(advantages) != count:
        return read_tokens(per_token, mask, sample_mask, cu_seqlens)  # one flat row of tokens
    per_sample = batch.samples.vector("advantages", advantages.flatten())
    batch.values["advantages"] = batch.samples.per_token(per_sample).expand(batch.mask.shape)
    return batch


def _flat_or_column(rows: Rows) -> Tensor | None:
    """Return values that have the shape `[n]` or `[n, 1]`, and so may be one per sample."""
    if not isinstance(rows, Ragged):
        return rows if rows.ndim == 1 or rows.shape[1:] == (1,) else None
    if rows.longest != 1 or not rows.or_missing(rows.lengths == 1).all():
        return None
    if rows.missing is None:
        return rows.stacked()
    return rows.scatter(move(~rows.missing[:, None], rows.values.device))
