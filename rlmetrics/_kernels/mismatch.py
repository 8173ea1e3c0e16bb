"""The sums behind `LogprobMismatch`'s keys, in one pass over every selected token."""

import functools
import math

import torch
from torch import Tensor

from rlmetrics._compile import Compiled
from rlmetrics._kernels.gaps import gap_terms, keep_valid
from rlmetrics._kernels.histograms import count_js_bins, js_bin, js_histogram
from rlmetrics._kernels.tensors import below, block_size
from rlmetrics._kernels.tiles import Tiles, take

_CENTRED = ("pp", "qq", "pq")
_TERMS = (
    *("selected", "sampler_logprob", "abs_gap", "js", "weighted_js", "policy_kl", "chi_square"),
    *("ratio", "ratio_squared", "rare", "unlikely", "kl_rare", "kl_mid", "kl_likely"),
    "abs_prob_gap",
    *_CENTRED,
)
SUMS = (*_TERMS, "gap", "tokens", "p", "q", "mult_error")
_SMALL_BLOCK = 1 << 13


def _block(trainer: Tensor, sampler: Tensor, selected: Tensor) -> tuple[Tensor, ...]:
    """The maths on `[tiles, width]` tokens, eager or compiled.

    Sums are per group: a tile when compiled, since a compiled float32 sum adds its terms one
    after another and drifts on long rows, and else the whole block.
    """
    compiled, tiled = torch.compiler.is_compiling(), selected.shape
    if not compiled:
        trainer, sampler, selected = (x.reshape(1, -1) for x in (trainer, sampler, selected))
    # Where calls cost more than memory traffic, all terms are stacked and summed by one call.
    at_once = not compiled and (not selected.is_cpu or selected.numel() <= _SMALL_BLOCK)
    terms: dict[str, Tensor] = {}

    def add(**values: Tensor) -> None:
        terms.update(values if at_once else {name: x.sum(-1) for name, x in values.items()})

    trainer, sampler, valid = keep_valid(trainer, sampler, selected)
    gap = trainer - sampler
    size = gap.abs()
    add(selected=selected, sampler_logprob=sampler, abs_gap=size)
    largest, gap_sum = size.amax(-1), gap.sum(-1, dtype=torch.float64)  # this sum cancels

    r, inverse, r_minus_one, gen_kl, policy_kl, js, weighted_js = gap_terms(gap)
    add(js=js, weighted_js=weighted_js, policy_kl=policy_kl)
    add(chi_square=r_minus_one * r_minus_one)
    bins = js_bin(js)
    mult_error = torch.maximum(r, inverse).mul_(valid)
    r.mul_(valid)
    add(ratio=r, ratio_squared=r * r)

    rare, unlikely = below(sampler, math.log(0.01)), below(sampler, math.log(0.5))
    kl_rare, kl_unlikely = gen_kl * rare, gen_kl * unlikely
    add(rare=rare, unlikely=unlikely, kl_rare=kl_rare)
    add(kl_mid=kl_unlikely - kl_rare, kl_likely=gen_kl.sub_(kl_unlikely))

    p, q = trainer.exp_().mul_(valid), sampler.exp().mul_(valid)
    # |p - q|, without subtracting two nearly equal numbers.
    add(abs_prob_gap=r_minus_one.abs_().div_(r.clamp(min=1)).mul_(torch.maximum(p, q)))
    # The probabilities are centred, so that their spread survives when all are near 1.
    count = valid.sum(-1, keepdim=True)
    divisor = count.clamp(min=1)
    p_mean, q_mean = p.sum(-1, keepdim=True) / divisor, q.sum(-1, keepdim=True) / divisor
    p.addcmul_(valid, p_mean, value=-1)
    q.addcmul_(valid, q_mean, value=-1)
    add(pp=p * p, qq=q * q, pq=p * q)

    stacked = torch.stack([terms[name] for name in _TERMS])
    sums = stacked.sum(-1) if at_once else stacked
    means = torch.stack([count, p_mean, q_mean])[..., 0]
    per_tile = torch.stack([mult_error.view(tiled).sum(1), valid.view(tiled).sum(1)])
    return sums, gap_sum, means, largest, bins, per_tile, mult_error, valid


_compiled_block = Compiled(_block)


def mismatch_sums(
    tiles: Tiles,
    trainer: Tensor,
    sampler: Tensor,
    *,
    segments: Tensor | None,
    num_samples: int,
    compile: bool,
) -> dict[str, Tensor]:
    """Reduce tiled log-probs, in the working dtype, to `SUMS`, the histogram and the extremes.

    `segments` holds each token's sample if the row is packed. Otherwise each row is a sample.
    """
    device = trainer.device
    run = _compiled_block if compile else _block
    # Summed errors and valid tokens, per tile or per packed sample.
    size = len(trainer) if segments is None else num_samples
    errors = torch.zeros(2, size, dtype=torch.float64, device=device)
    results, bin_counts = [], []

    for chosen in tiles.blocks(block_size(device)):
        selected = take(tiles.mask, chosen).to(trainer.dtype)  # compiled code reads bytes slowly
        block = run(take(trainer, chosen), take(sampler, chosen), selected)
        *reduced, bins, per_tile, error, valid = block
        results.append(reduced)
        bin_counts.append(count_js_bins(bins))
        if segments is None:
            errors[:, chosen] = per_tile.double()
        else:
            per_token = torch.stack([error, valid]).view(2, -1).double()
            errors.scatter_add_(1, take(segments, chosen).view(1, -1).expand(2, -1), per_token)

    terms, gaps, means, largest = (torch.cat(part, dim=-1) for part in zip(*results, strict=True))
    sums = terms.sum(1, dtype=torch.float64)
    counts, centres = means.double().split_with_sizes([1, 2])
    weighted = counts * centres
    p, q = weighted.sum(1).unbind()
    products = torch.cat([weighted * centres, weighted[:1] * centres[1:]])
    sums[-len(_CENTRED) :].add_(products.sum(1))  # undoes the centring
    if segments is None:
        errors = errors.view(2, num_samples, -1).sum(2)
    mult_error, tokens = errors.sum(1).unbind()
    return dict(zip(_TERMS, sums.unbind(), strict=True)) | {
        "gap": gaps.sum(),
        "tokens": tokens,
        "p": p,
        "q": q,
        "mult_error": mult_error,
        "worst_sample": (errors[0] / errors[1].clamp(min=1)).amax(),
        "largest_gap": largest.amax(),
        "js_histogram": js_histogram(functools.reduce(torch.add, bin_counts), tokens),
    }
