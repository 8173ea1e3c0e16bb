"""The sums behind the mismatch's keys, in one pass over every selected token."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlmetrics._arrays import (
    AnyArray,
    as_array,
    as_tensor,
    at_least,
    at_most,
    cast,
    fill,
    joined,
    largest_of,
    log_sum_exp,
    stacked,
)
from rlmetrics._compile import Compiled
from rlmetrics._diagnosis.draws import DRAW_SUMS, draw_terms
from rlmetrics._diagnosis.histograms import count_js_bins, js_bin, js_histogram
from rlmetrics._diagnosis.token_facts import TokenFacts
from rlmetrics._inputs.samples import Samples
from rlmetrics._tensors import below, outside, sum_by_segment, working_dtype, zero_unless
from rlmetrics.functional._gaps import gap_terms, keep_valid
from rlmetrics.metrics._mismatch.copies import hash_terms, token_places
from rlmetrics.metrics._mismatch.tiles import TileBlock, Tiles

# These terms are also needed per sample or per turn. The others only over all tokens.
SLICED = ("tokens", "js", "gen_kl", "abs_gap", "doubt")
_LOCAL = (*SLICED, "mult_error", "selected")
ENTROPY = ("given_entropy", "entropy_tokens")
_CENTRED = ("pp", "qq", "pq", "dd")
_GLOBAL = (
    *("sampler_logprob", "weighted_js", "policy_kl", "chi_square", "outside"),
    *("ratio", "ratio_squared", "rare", "unlikely", "kl_rare", "kl_mid", "kl_likely"),
    *("abs_prob_gap", *_CENTRED),
)
SUMS = (*_LOCAL, *_GLOBAL[:-1], "gap", "p", "q")
TURN_SLICES = 4  # the last holds all later turns too
_SMALL_BLOCK, _SMALL_DEVICE_BLOCK = 1 << 13, 1 << 18


class MismatchSums(NamedTuple):
    """All values are float64, but for the gaps per tile and the checksums."""

    whole: dict[str, AnyArray]
    per_sample: dict[str, AnyArray]
    per_turn: dict[str, AnyArray]
    largest_per_tile: AnyArray
    checksums: (
        AnyArray  # [2, samples]: the first chooses the diagnosis's tokens, the second finds copies
    )


class _Block(NamedTuple):
    """What a block of `[tiles, width]` tokens gives.

    A group is a tile when compiled, since a compiled float32 sum adds its terms one after another
    and drifts on long rows. Otherwise it is the whole block. The last four are per tile, or keep
    the axis of the width if the row is packed. With turns, `local` keeps it too.
    """

    sums: Tensor  # [_GLOBAL, and the count and the means of p, q and d; groups]
    largest_gap: Tensor  # [tiles]
    # The bits of these two are read outside, since that would keep a CPU's compiled loop scalar.
    js: Tensor
    magnitudes: Tensor
    local: Tensor  # [_LOCAL, tiles]
    gaps: Tensor  # float64 per tile. Their sum cancels, and so needs the digits.
    entropies: list[Tensor]  # for `ENTROPY` and then `DRAW_SUMS`, as far as they are wanted
    hashes: Tensor | None  # int32, whose sum is exact in any order


def _block(
    trainer: Tensor,
    sampler: Tensor,
    selected: Tensor,
    entropy: Tensor | None,
    token_ids: Tensor | None,
    places: Tensor | None,
    *,
    gap_bounds: tuple[float, float],
    is_packed: bool,
    per_token: bool,
    with_draws: bool,
) -> tuple[Any, ...]:
    """The one definition of the maths, eager or compiled."""
    compiled, tiled = torch.compiler.is_compiling(), selected.shape
    entropies, hashes = [], None
    if entropy is not None:
        known = below(entropy.abs(), math.inf).mul_(selected)
        entropies = [x if is_packed else x.sum(-1) for x in (zero_unless(known, entropy), known)]
        del known
    if token_ids is not None and places is not None:
        hashes = hash_terms(token_ids, places, selected)
        hashes = hashes if is_packed else hashes.sum(-1, dtype=torch.int32)
    if not compiled:
        trainer, sampler, selected = (x.reshape(1, -1) for x in (trainer, sampler, selected))
    # Where calls cost more than memory traffic, all terms are stacked and summed by one call.
    at_once = not compiled and selected.numel() <= (
        _SMALL_BLOCK if selected.is_cpu else _SMALL_DEVICE_BLOCK
    )
    terms: dict[str, Tensor] = {}

    def add(**values: Tensor) -> None:
        terms.update(values if at_once else {name: x.sum(-1) for name, x in values.items()})

    def add_local(**values: Tensor) -> None:
        for name, x in values.items():
            terms[name] = x if at_once or per_token else x.view(tiled).sum(-1)

    trainer, sampler, valid = keep_valid(trainer, sampler, selected)
    gap = trainer - sampler
    if entropy is not None and with_draws:
        draws = draw_terms(trainer.view(tiled), gap.view(tiled), valid.view(tiled), entropy)
        entropies += [x if is_packed else x.sum(-1) for x in draws]
        del draws
    size = gap.abs()
    add(sampler_logprob=sampler, outside=outside(gap, *gap_bounds))
    add_local(selected=selected, tokens=valid, abs_gap=size)
    largest, gap_sums = size.view(tiled).amax(-1), gap.view(tiled).sum(-1, dtype=torch.float64)

    r, inverse, r_minus_one, gen_kl, policy_kl, js, weighted_js = gap_terms(gap)
    add(weighted_js=weighted_js, policy_kl=policy_kl, chi_square=r_minus_one * r_minus_one)
    del size, policy_kl, weighted_js  # a trainer has no memory to spare
    add_local(js=js, gen_kl=gen_kl, mult_error=torch.maximum(r, inverse).mul_(valid))
    del inverse
    r.mul_(valid)
    add(ratio=r, ratio_squared=r * r)

    rare, unlikely = below(sampler, math.log(0.01)), below(sampler, math.log(0.5))
    kl_rare, kl_unlikely = gen_kl * rare, gen_kl * unlikely
    add(rare=rare, unlikely=unlikely, kl_rare=kl_rare)
    del rare, unlikely
    add(kl_mid=kl_unlikely - kl_rare, kl_likely=gen_kl - kl_unlikely)
    del kl_rare, kl_unlikely, gen_kl

    magnitudes = (trainer + sampler).abs_().float().view(tiled)
    p, q = trainer.exp_().mul_(valid), sampler.exp().mul_(valid)
    del trainer, sampler
    add_local(doubt=valid - q)
    # |p - q|, without subtracting two nearly equal numbers.
    add(abs_prob_gap=r_minus_one.abs_().div_(r.clamp(min=1)).mul_(torch.maximum(p, q)))
    del r, r_minus_one
    # These are centred, so that a spread survives beside a mean, as when all are near 1.
    count = valid.sum(-1)
    gap_sum = (gap_sums if compiled else gap_sums.sum(0, keepdim=True)).to(gap.dtype)
    means = torch.stack([p.sum(-1), q.sum(-1), gap_sum]) / count.clamp(min=1)
    p.addcmul_(valid, means[0, :, None], value=-1)
    q.addcmul_(valid, means[1, :, None], value=-1)
    d = torch.addcmul(gap, valid, means[2, :, None], value=-1)
    add(pp=p * p, qq=q * q, pq=p * q, dd=d.mul_(d))

    gaps = gap.view(tiled) if is_packed else gap_sums
    del p, q, d, gap
    sums, local = (torch.stack([terms.pop(name) for name in names]) for names in (_GLOBAL, _LOCAL))
    local = local.view(-1, *tiled) if at_once or per_token else local
    return (
        torch.cat([sums.sum(-1) if at_once else sums, count[None], means]),
        largest,
        local[_LOCAL.index("js")] if per_token else js.view(tiled),
        magnitudes,
        local.sum(-1) if at_once and not per_token else local,
        gaps,
        entropies,
        hashes,
    )


def _block_of(
    selected: Tensor, used: Tensor | None, *tiles: Any, **options: Any
) -> tuple[Any, ...]:
    """Compiled, this reads the used tiles where they lie, and copies none."""
    trainer, sampler, *hints = (
        x if x is None or used is None else x.index_select(0, used) for x in tiles
    )
    return _block(trainer, sampler, selected, *hints, **options)


_compiled_block = Compiled(_block_of)


class _Reduced(NamedTuple):
    """What is kept of a block. `local` and `checksums` are per tile, or per packed sample."""

    sums: AnyArray
    largest_gap: AnyArray
    js_counts: AnyArray
    per_turn: AnyArray
    local: AnyArray  # float64 [_LOCAL, the block's entropies and the gap; places]
    checksums: AnyArray


def mismatch_sums(
    facts: TokenFacts,
    samples: Samples,
    tiles: Tiles,
    *,
    gap_bounds: tuple[float, float],
    with_draws: bool,
    compile: bool,
) -> MismatchSums:
    """Only slices need `with_draws`: the sample of tokens does not know whose they are."""
    places = token_places(facts.mask, samples)
    options = {"gap_bounds": gap_bounds, "with_draws": with_draws}
    reduced = (_reduce(block, facts, places, samples, options, compile) for block in tiles.blocks)
    sums, largest, js_counts, by_turn, local, checksums = map(list, zip(*reduced, strict=True))
    if samples.segments is None:
        shape = -1, tiles.rows, tiles.per_row
        totals, hashes = (tiles.lay_out(x).reshape(shape).sum(2) for x in (local, checksums))
    else:
        totals, hashes = _added(local), cast(_added(checksums), "int64")
    of_entropy = () if facts.entropy is None else (*ENTROPY, *DRAW_SUMS * with_draws)
    names = *_LOCAL, *of_entropy, "gap"
    per_sample = dict(zip(names, totals, strict=True))
    whole = dict(zip(names, totals.sum(1), strict=True))
    whole |= _uncentred(cast(joined(sums, -1), "float64"), whole) | _over_samples(per_sample)
    largest_per_tile = tiles.lay_out(largest)
    whole["largest_gap"] = largest_of(largest_per_tile)
    whole["js_histogram"] = js_histogram(_added(js_counts), whole["tokens"])
    per_turn = {} if facts.turns is None else dict(zip(SLICED, _added(by_turn), strict=True))
    return MismatchSums(whole, per_sample, per_turn, largest_per_tile, hashes)


def _reduce(
    tiles: TileBlock,
    facts: TokenFacts,
    places: Tensor,
    samples: Samples,
    options: dict[str, Any],
    compile: bool,
) -> _Reduced:
    def cut(values: Tensor | None, dtype: torch.dtype) -> Any:
        return None if values is None else tiles.cut(values).to(dtype)

    dtype, is_packed = working_dtype(facts.trainer, facts.sampler), samples.segments is not None
    used = tiles.used
    if compile and used is None and facts.mask.is_cpu:  # so that one compilation serves both
        used = torch.arange(tiles.size, device="cpu")
    # Bytes convert to floats faster than bools, and compiled code reads both slowly.
    selected = tiles.take(facts.mask.view(torch.uint8))
    block = _Block(
        *(_compiled_block if compile else _block_of)(
            selected.to(dtype),
            used,
            *(cut(values, dtype) for values in (facts.trainer, facts.sampler, facts.entropy)),
            cut(facts.token_ids, torch.int64),
            None if facts.token_ids is None else tiles.cut(places),
            is_packed=is_packed,
            per_token=is_packed or facts.turns is not None,
            **options,
        )
    )
    js_counts, per_turn = count_js_bins(js_bin(block.js)), None
    terms, bits = block.local, block.magnitudes.view(torch.int32)
    if (hashes := block.hashes) is None:
        shares = hash_terms(*map(as_array, (bits, tiles.take(places), selected)))
        hashes = as_tensor(shares if is_packed else shares.sum(-1, dtype=shares.dtype))
    if facts.turns is not None:
        per_turn = as_array(_sum_by_turn(terms[: len(SLICED)], tiles.take(facts.turns)))
    if samples.segments is None:
        terms = terms if facts.turns is None else terms.sum(-1)
        narrow = joined([as_array(terms), *(as_array(x)[None] for x in block.entropies)])
        local = joined([cast(narrow, "float64"), as_array(block.gaps)[None]])
        checksums = stacked([as_array(x) for x in (bits.sum(-1, dtype=torch.int32), hashes)])
    else:
        others = (x[None] for x in (*block.entropies, block.gaps, bits, hashes))
        by_sample = sum_by_segment([terms, *others], tiles.take(samples.segments), samples.count)
        local, checksums = by_sample[:-2], by_sample[-2:]
    small = (as_array(x) for x in (block.sums, block.largest_gap, js_counts))
    return _Reduced(*small, per_turn, local, checksums)  # type: ignore[call-arg]


def _added(per_block: list[AnyArray]) -> AnyArray:
    return sum(per_block[1:], per_block[0])


def _sum_by_turn(terms: Tensor, turns: Tensor) -> Tensor:
    """Add up `[terms, tiles, width]` to `[terms, TURN_SLICES]`. A scatter would queue on a GPU."""
    is_in, per_tile = torch.empty_like(terms[0]), terms.new_empty(TURN_SLICES, *terms.shape[:2])
    for turn, sums in enumerate(per_tile):
        (torch.eq if turn < TURN_SLICES - 1 else torch.ge)(turns, turn, out=is_in)
        torch.sum(terms * is_in, -1, out=sums)
    return per_tile.sum(-1, dtype=torch.float64).T


def _uncentred(groups: AnyArray, whole: dict[str, AnyArray]) -> dict[str, AnyArray]:
    """Name the global sums, and put each group's means back into those that were centred."""
    sums, counts, means, gap_means = groups[:-4], groups[-4], groups[-3:-1], groups[-1]
    weighted = counts * means
    mean_gap = whole["gap"] / at_least(whole["tokens"], 1)
    between = counts * (gap_means - mean_gap) ** 2
    centred = sums[-len(_CENTRED) :]
    centred += joined([weighted * means, weighted[:1] * means[1:], between[None]])
    found = dict(zip((*_GLOBAL, "p", "q"), joined([sums, weighted]).sum(1), strict=True))
    found["gaps"] = stacked([whole["tokens"], mean_gap, found.pop("dd")])
    return found


def _over_samples(per_sample: dict[str, AnyArray]) -> dict[str, AnyArray]:
    tokens = per_sample["tokens"]
    log_ratios = fill(stacked([per_sample["gap"], 2 * per_sample["gap"]]), tokens == 0, -math.inf)
    ratio, squared = log_sum_exp(log_ratios.T)
    return {
        "worst_sample": largest_of(per_sample["mult_error"] / at_least(tokens, 1)),
        "compared_samples": at_most(tokens, 1).sum(),
        "sample_ratio": ratio,
        "sample_ratio_squared": squared,
    }
