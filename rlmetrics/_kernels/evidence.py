"""The sums that only the diagnosis reads.

A few thousand tokens are enough to name a cause, so a large call gives a sample of its own.
"""

import math

import torch
from torch import Tensor

from rlmetrics._kernels.gaps import keep_valid
from rlmetrics._kernels.tensors import below
from rlmetrics._kernels.tiles import Tiles, take

SAMPLE_TOKENS = 1 << 13

# The gap table counts tokens by the sampler's probability, from the likeliest band to the rarest,
# by the gap's sign, and by the level of the relative gap. Level 0 holds the negligible gaps, and
# each further one starts at twice the size of the one before.
BAND_EDGES = (0.9, 0.5, 0.1, 0.01)
FIRST_EXPONENT = -9
BANDS, LEVELS = len(BAND_EDGES) + 1, 13
GAP_TABLE = (BANDS, 2, LEVELS)

EVIDENCE = (
    *("pairs", "prob_gap_in_place", "prob_gap_if_late", "prob_gap_if_early"),
    *("sum_s", "sum_d", "sum_ss", "sum_dd", "sum_sd"),  # of the sampler's log-prob and the gap
)


def evidence_sums(
    tiles: Tiles,
    trainer: Tensor,
    sampler: Tensor,
    *,
    segments: Tensor | None,
    padded: Tensor | None,
) -> dict[str, Tensor]:
    """Reduce tiled log-probs to `EVIDENCE` and the gap tables.

    `padded` says for each sample whether its prompt was padded, if that is known.
    """
    if padded is not None and segments is not None:
        padded = padded[segments]  # per token
    elif padded is not None:
        padded = padded[:, None].expand(-1, tiles.per_row).reshape(-1, 1)  # per tile
    chosen = tiles.sample(SAMPLE_TOKENS, None if padded is None else padded[:, 0])
    trainer, sampler, valid = keep_valid(*(take(x, chosen) for x in (trainer, sampler, tiles.mask)))
    gap, p, q = trainer - sampler, trainer.exp(), sampler.exp()

    # How well the probabilities agree in place, and would agree if one side moved by a token.
    pairs = valid[:, 1:] * valid[:, :-1]
    if segments is not None:
        segments = take(segments, chosen)
        pairs *= segments[:, 1:] == segments[:, :-1]
    p_next, q_this = p[:, 1:], q[:, :-1]
    moved = torch.stack([p_next, p_next, p[:, :-1]]) - torch.stack([q[:, 1:], q_this, q[:, 1:]])
    products = torch.stack([sampler, gap, sampler * sampler, gap * gap, sampler * gap])
    parts = pairs.sum()[None], moved.abs_().mul_(pairs).sum((1, 2)), products.sum((1, 2))
    sums = torch.cat(parts).double().unbind()

    row = below(gap, 0)
    for edge in BAND_EDGES:
        row.add_(below(q, edge), alpha=2)
    cell = _level(gap, torch.minimum(p, q)).add_(row.int(), alpha=LEVELS).long()
    if padded is not None:
        cell.add_(take(padded, chosen), alpha=math.prod(GAP_TABLE))
    tables = valid.new_zeros(2 * math.prod(GAP_TABLE))
    tables = tables.scatter_add_(0, cell.flatten(), valid.flatten()).view(2, *GAP_TABLE)
    found = dict(zip(EVIDENCE, sums, strict=True)) | {"gap_table": tables.sum(0)}
    return found if padded is None else found | {"gaps_by_padding": tables}


def _level(gap: Tensor, lower_probability: Tensor) -> Tensor:
    """The level of the relative gap, `|d| / (1 - p)`.

    An error `e` in a token's logit moves its log-prob by about `e (1 - p)`. Dividing by that puts
    likely and rare tokens on one scale. The 0.001 keeps rounding on certain tokens small.
    """
    relative = (gap / (1.001 - lower_probability)).float().abs_()
    relative.clamp_(2.0**FIRST_EXPONENT, 2.0 ** (FIRST_EXPONENT + LEVELS - 1))
    # A float32's exponent bits are its base-2 logarithm, rounded down, plus 127.
    return (relative.view(torch.int32) >> 23).sub_(127 + FIRST_EXPONENT)
