"""Every sum behind `LogprobMismatch`, in one pass over the tokens."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from rlmetrics._compile import Tiled
from rlmetrics.functional._histograms import (
    BAND_EDGES,
    GAP_TABLE,
    JS_BINS,
    LEVELS,
    gap_level,
    js_bin,
)
from rlmetrics.functional._logprobs import gap_terms, keep_valid
from rlmetrics.functional._tensors import below, block_size, blocks, working_dtype

# In the order in which _token_sums, _moment_sums and _neighbour_sums return them.
SUMS = (
    *("selected", "js", "weighted_js", "policy_kl", "kl_rare", "kl_mid", "kl_likely"),
    *("ratio", "ratio_squared", "chi_square", "abs_gap", "abs_prob_gap", "sampler_logprob"),
    *("sampler_logprob_squared", "gap_squared", "gap_by_sampler_logprob"),
    *("gap", "p", "q", "pp", "qq", "pq"),
    *("pairs", "abs_prob_gap_if_late", "abs_prob_gap_if_early"),
)
_CELLS = math.prod(GAP_TABLE)


class _Tokens(NamedTuple):
    """Per-token values that are reduced by sequence, by bin or in float64. All are 0 if invalid."""

    valid: Tensor
    gap: Tensor
    p: Tensor  # the trainer's probability
    q: Tensor  # the sampler's
    mult_error: Tensor
    js_bin: Tensor
    cell: Tensor


def _token_sums(trainer: Tensor, sampler: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, _Tokens]:
    """The elementwise maths, eager or compiled: sums and the largest gap per tile, and tokens."""
    selected = mask.to(trainer.dtype)
    trainer, sampler, valid = keep_valid(trainer, sampler, selected)
    gap = trainer - sampler
    size = gap.abs()
    terms = gap_terms(gap)
    ratio = terms.ratio * valid
    p, q = trainer.exp().mul_(valid), sampler.exp().mul_(valid)
    uncertain, unlikely, uncommon, rare = (below(sampler, math.log(edge)) for edge in BAND_EDGES)
    kl_rare, kl_unlikely = terms.gen_kl * rare, terms.gen_kl * unlikely

    sums = [
        selected.sum(-1),
        terms.js.sum(-1),
        terms.weighted_js.sum(-1),
        terms.policy_kl.sum(-1),
        kl_rare.sum(-1),
        (kl_unlikely - kl_rare).sum(-1),
        (terms.gen_kl - kl_unlikely).sum(-1),
        ratio.sum(-1),
        (ratio * ratio).sum(-1),
        (terms.ratio_minus_one * terms.ratio_minus_one).sum(-1),
        size.sum(-1),
        (p - q).abs_().sum(-1),
        sampler.sum(-1),
        (sampler * sampler).sum(-1),
        (gap * gap).sum(-1),
        (gap * sampler).sum(-1),
    ]
    mult_error = torch.maximum(terms.ratio, terms.inverse_ratio).mul_(valid)
    band = uncertain.add_(unlikely).add_(uncommon).add_(rare)
    row = below(gap, 0).add_(band, alpha=2).int()
    cell = gap_level(size, torch.minimum(p, q)).add_(row, alpha=LEVELS)
    tokens = _Tokens(valid, gap, p, q, mult_error, js_bin(terms.js).long(), cell.long())
    return torch.stack(sums), size.amax(-1), tokens


_tiled_token_sums = Tiled(_token_sums)


def _moment_sums(tokens: _Tokens) -> list[Tensor]:
    """Sums that are subtracted from each other later, and so need float64."""
    p, q = tokens.p.flatten().double(), tokens.q.flatten().double()
    return [tokens.gap.sum(dtype=torch.float64), p.sum(), q.sum(), p.dot(p), q.dot(q), p.dot(q)]


def _neighbour_sums(tokens: _Tokens, segments: Tensor | None) -> list[Tensor]:
    """How well the probabilities would agree if one side were moved by a token."""
    pairs = tokens.valid[:, 1:] * tokens.valid[:, :-1]
    if segments is not None:
        pairs *= segments[:, 1:] == segments[:, :-1]
    late = (tokens.p[:, 1:] - tokens.q[:, :-1]).abs_().mul_(pairs)
    early = (tokens.p[:, :-1] - tokens.q[:, 1:]).abs_().mul_(pairs)
    return [pairs.sum(), late.sum(), early.sum()]


def mismatch_sums(
    trainer: Tensor,
    sampler: Tensor,
    mask: Tensor,
    *,
    num_samples: int,
    segments: Tensor | None,
    padded: Tensor | None,
    compile: bool,
) -> dict[str, Tensor]:
    """Reduce `[rows, length]` log-probs to `SUMS`, the histograms and the extremes.

    Args:
        segments: For a packed row, the sample of each token. Otherwise each row is a sample.
        padded: Per sample, whether its prompt was padded, if that is known.
    """
    device, dtype = mask.device, working_dtype(trainer, sampler)
    sizes = [JS_BINS, 2 * _CELLS, num_samples, num_samples]
    zeros = torch.zeros(sum(sizes), dtype=torch.float64, device=device)
    js_histogram, tables, sample_errors, sample_tokens = zeros.split(sizes)
    table_start = None if padded is None else padded.long() * _CELLS
    compile = compile and _tiled_token_sums.can_compile
    sums, largest = [], []

    for at in blocks(mask.shape, block_size(device, compiled=compile)):
        selected = mask[at].view(torch.uint8)  # bytes convert to floats faster than bools do
        tile_sums, tile_largest, flat = _tiled_token_sums(
            trainer[at].to(dtype), sampler[at].to(dtype), selected, compile=compile
        )
        tokens = _Tokens(*(_unflatten(values, selected.shape) for values in flat))
        samples = None if segments is None else segments[at]
        others = torch.stack(_moment_sums(tokens)), torch.stack(_neighbour_sums(tokens, samples))
        sums.append(torch.cat([tile_sums.sum(-1, dtype=torch.float64), *others]))
        largest.append(tile_largest)

        counts = tokens.valid.flatten().double()
        if samples is None:
            sample_errors[at[0]].add_(tokens.mult_error.sum(1))
            sample_tokens[at[0]].add_(tokens.valid.sum(1))
        else:
            sample_errors.scatter_add_(0, samples[0], tokens.mult_error[0].double())
            sample_tokens.scatter_add_(0, samples[0], counts)
        if table_start is not None:
            tokens.cell.add_(table_start[at[0], None] if samples is None else table_start[samples])
        js_histogram.scatter_add_(0, tokens.js_bin.flatten(), counts)
        tables.scatter_add_(0, tokens.cell.flatten(), counts)

    if not sums:
        return {}
    tables = tables.view(2, *GAP_TABLE)
    found = dict(zip(SUMS, torch.stack(sums).sum(0).unbind(), strict=True)) | {
        "tokens": sample_tokens.sum(),
        "mult_error": sample_errors.sum(),
        "worst_sample": (sample_errors / sample_tokens.clamp(min=1)).amax(),
        "largest_gap": torch.cat(largest).amax(),
        "js_histogram": js_histogram,
        "gap_table": tables.sum(0),
    }
    if padded is not None:
        found["gaps_by_padding"] = tables.sum(2)
    return found


def _unflatten(values: Tensor, shape: torch.Size) -> Tensor:
    if values.numel() > shape.numel():
        values = values.view(-1)[: shape.numel()]
    return values.view(shape)
