"""The sums behind the mismatch's keys, in one pass over every selected token."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlmetrics._compile import Compiled
from rlmetrics._diagnosis.evidence import LARGEST_WEIGHING_GAP
from rlmetrics._diagnosis.histograms import count_js_bins, js_histogram
from rlmetrics._inputs.samples import Samples
from rlmetrics._tensors import below, joined, outside, sum_by_segment, working_dtype, zero_unless
from rlmetrics.functional._gaps import gap_terms, keep_valid
from rlmetrics.metrics._mismatch.tokens import TileBlock, Tiles, TokenFacts

# These terms are also needed per sample or per turn. The others only over all tokens.
SLICED = ("tokens", "js", "gen_kl", "abs_gap", "doubt")
_LOCAL = (*SLICED, "mult_error", "selected")
ENTROPY = ("given_entropy", "entropy_tokens")
DRAW_SUMS = ("excess", "excess_squared", "entropy")
_CENTRED = ("pp", "qq", "pq", "dd")
_GLOBAL = (
    *("sampler_logprob", "weighted_js", "policy_kl", "chi_square", "outside"),
    *("ratio", "ratio_squared", "rare", "unlikely", "kl_rare", "kl_mid", "kl_likely"),
    *("abs_prob_gap", *_CENTRED),
)
SUMS = (*_LOCAL, *_GLOBAL[:-1], "gap", "p", "q")
TURN_SLICES = 4  # the last holds all later turns too
_SMALL_BLOCK, _SMALL_DEVICE_BLOCK = 1 << 13, 1 << 18
_NO_ENTROPY = 64.0  # more than any vocabulary gives


class MismatchSums(NamedTuple):
    """A call's float64 sums under their fields' names, and what the evidence is chosen by."""

    whole: dict[str, Tensor]
    per_sample: dict[str, Tensor]
    per_turn: dict[str, Tensor]
    largest_per_tile: Tensor
    checksums: Tensor  # [2, samples]: one chooses the sample of tokens, the other finds copies
    places: Tensor  # [rows, length]: the count of a sample's selected tokens up to each slot


class _BlockTerms(NamedTuple):
    """The terms of a block of `[tiles, width]` tokens, as far as one fused loop can sum them.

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


def _block_terms(
    selected: Tensor,
    used: Tensor | None,
    trainer: Tensor,
    sampler: Tensor,
    entropy: Tensor | None,
    token_ids: Tensor | None,
    places: Tensor | None,
    *,
    gap_bounds: tuple[float, float],
    is_packed: bool,
    per_token: bool,
    with_draws: bool,
) -> tuple[Any, ...]:
    """The one definition of the maths, eager or compiled. It returns `_BlockTerms`' entries.

    `selected` holds only the `used` tiles. Compiled, the others' are read where they lie.
    """
    if used is not None:
        trainer, sampler = trainer.index_select(0, used), sampler.index_select(0, used)
        entropy, token_ids, places = (
            None if x is None else x.index_select(0, used) for x in (entropy, token_ids, places)
        )
    compiled, tiled = torch.compiler.is_compiling(), selected.shape
    entropies, hashes = [], None
    if entropy is not None:
        known = entropy.abs().lt_(math.inf).mul_(selected)
        entropies = [x if is_packed else x.sum(-1) for x in (zero_unless(known, entropy), known)]
        del known
    if token_ids is not None and places is not None:
        hashes = _hash_terms(token_ids, places, selected)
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
        draws = _draw_terms(trainer.view(tiled), gap.view(tiled), valid.view(tiled), entropy)
        entropies += [x if is_packed else x.sum(-1) for x in draws]
        del draws
    size = gap.abs()
    add(sampler_logprob=sampler, outside=outside(gap, *gap_bounds))
    add_local(selected=selected, tokens=valid, abs_gap=size)
    largest, gap_sums = size.view(tiled).amax(-1), gap.view(tiled).sum(-1, dtype=torch.float64)

    r, inverse, r_minus_one, gen_kl, policy_kl, js, weighted_js = gap_terms(gap)
    add(weighted_js=weighted_js, policy_kl=policy_kl, chi_square=r_minus_one * r_minus_one)
    del size, policy_kl, weighted_js  # a trainer has no memory to spare
    add_local(js=js, gen_kl=gen_kl, mult_error=inverse.clamp_(min=r).mul_(valid))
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
    add(pq=p * q)
    add(pp=p.mul_(p), qq=q.mul_(q), dd=d.mul_(d))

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


_compiled_block_terms = Compiled(_block_terms)


def _draw_terms(trainer: Tensor, gap: Tensor, valid: Tensor, entropy: Tensor) -> list[Tensor]:
    """The terms of `DRAW_SUMS`, which show whether tokens come from their reported distribution.

    A token drawn from a distribution has, on average, a log-prob of minus its entropy. Weighting
    the excess by the ratio turns draws from the sampler into draws from the trainer.
    """
    is_known = below(entropy.abs(), _NO_ENTROPY).mul_(valid)
    entropy = zero_unless(is_known, entropy).clamp_(min=0)
    excess = gap.clamp(max=LARGEST_WEIGHING_GAP).exp_().mul_(is_known.mul_(trainer + entropy))
    return [excess, excess * excess, entropy]


def _hash_terms(contents: Tensor, places: Tensor, selected: Tensor) -> Tensor:
    """Each token's int32 share of a checksum of its sample's contents in their order.

    The contents are the token ids, or without those the bits of the log-probs. Ids are better,
    since an engine's log-probs may differ between copies. `places` keep padding out of it.
    """
    mixed = torch.add(contents.int(), places, alpha=0x3C6EF372)  # all these products wrap
    mixed *= 0x2C1B3C6D
    mixed ^= mixed >> 15
    mixed *= 0x297A2D39
    mixed *= selected.int()
    return mixed


class _BlockSums(NamedTuple):
    """What is kept of a block. `local` and `checksums` are per tile, or per packed sample."""

    sums: Tensor
    largest_gap: Tensor
    js_counts: Tensor
    per_turn: Tensor | None
    local: Tensor  # float64 [_LOCAL, the block's entropies and the gap; tiles or samples]
    checksums: Tensor


def mismatch_sums(
    facts: TokenFacts,
    samples: Samples,
    tiles: Tiles,
    *,
    gap_bounds: tuple[float, float],
    with_draws: bool,
    compile: bool,
) -> MismatchSums:
    """Add up all terms: over the call, per sample and per turn.

    Only slices need `with_draws`, since the sample of tokens does not know whose they are.
    """
    places = samples.running_count(facts.mask)
    per_block = [
        _sum_block(block, facts, places, samples, gap_bounds, with_draws, compile)
        for block in tiles.blocks
    ]
    local, checksums = [x.local for x in per_block], [x.checksums for x in per_block]
    if samples.segments is None:
        shape = -1, tiles.rows, tiles.per_row
        totals, hashes = (tiles.lay_out(x).reshape(shape).sum(2) for x in (local, checksums))
    else:
        totals, hashes = _added(local), _added(checksums).long()
    names = list(_LOCAL)
    if facts.entropy is not None:
        names += [*ENTROPY, *DRAW_SUMS] if with_draws else ENTROPY
    names.append("gap")
    per_sample = dict(zip(names, totals, strict=True))
    whole = dict(zip(names, totals.sum(1), strict=True))
    whole |= _uncentred(joined([x.sums for x in per_block], -1).double(), whole)
    whole |= _over_samples(per_sample)
    largest_per_tile = tiles.lay_out([x.largest_gap for x in per_block])
    whole["largest_gap"] = largest_per_tile.amax()
    whole["js_histogram"] = js_histogram(_added([x.js_counts for x in per_block]), whole["tokens"])
    per_turn = {}
    if by_turn := [x.per_turn for x in per_block if x.per_turn is not None]:
        per_turn = dict(zip(SLICED, _added(by_turn), strict=True))
    return MismatchSums(whole, per_sample, per_turn, largest_per_tile, hashes, places)


def _sum_block(
    block: TileBlock,
    facts: TokenFacts,
    places: Tensor,
    samples: Samples,
    gap_bounds: tuple[float, float],
    with_draws: bool,
    compile: bool,
) -> _BlockSums:
    def cut(values: Tensor | None, dtype: torch.dtype) -> Any:
        return None if values is None else block.cut(values).to(dtype)

    dtype, is_packed = working_dtype(facts.trainer, facts.sampler), samples.segments is not None
    used = block.used
    if compile and used is None and facts.mask.is_cpu:  # so that one compilation serves both
        used = torch.arange(block.size, device="cpu")
    # Bytes convert to floats faster than bools, and compiled code reads both slowly.
    selected = block.take(facts.mask.view(torch.uint8))
    terms = _BlockTerms._make(
        (_compiled_block_terms if compile else _block_terms)(
            selected.to(dtype),
            used,
            cut(facts.trainer, dtype),
            cut(facts.sampler, dtype),
            cut(facts.entropy, dtype),
            cut(facts.token_ids, torch.int64),
            None if facts.token_ids is None else block.cut(places),
            gap_bounds=gap_bounds,
            is_packed=is_packed,
            per_token=is_packed or facts.turns is not None,
            with_draws=with_draws,
        )
    )
    js_counts, per_turn = count_js_bins(terms.js), None
    local, bits = terms.local, terms.magnitudes.view(torch.int32)
    if (hashes := terms.hashes) is None:
        hashes = _hash_terms(bits, block.take(places), selected)
        hashes = hashes if is_packed else hashes.sum(-1, dtype=torch.int32)
    if facts.turns is not None:
        per_turn = _sum_by_turn(local[: len(SLICED)], block.take(facts.turns))
    if samples.segments is None:
        local = local if facts.turns is None else local.sum(-1)
        narrow = joined([local, *(x[None] for x in terms.entropies)])
        local = torch.cat([narrow.double(), terms.gaps[None]])
        checksums = torch.stack([bits.sum(-1, dtype=torch.int32), hashes])
    else:
        others = (x[None] for x in (*terms.entropies, terms.gaps, bits, hashes))
        by_sample = sum_by_segment([local, *others], block.take(samples.segments), samples.count)
        local, checksums = by_sample[:-2], by_sample[-2:]
    return _BlockSums(terms.sums, terms.largest_gap, js_counts, per_turn, local, checksums)


def _added(per_block: list[Tensor]) -> Tensor:
    return sum(per_block[1:], per_block[0])


def _sum_by_turn(terms: Tensor, turns: Tensor) -> Tensor:
    """Add up `[terms, tiles, width]` to `[terms, TURN_SLICES]`. A scatter would queue on a GPU."""
    is_in, per_tile = torch.empty_like(terms[0]), terms.new_empty(TURN_SLICES, *terms.shape[:2])
    for turn, sums in enumerate(per_tile):
        (torch.eq if turn < TURN_SLICES - 1 else torch.ge)(turns, turn, out=is_in)
        torch.sum(terms * is_in, -1, out=sums)
    return per_tile.sum(-1, dtype=torch.float64).T


def _uncentred(groups: Tensor, whole: dict[str, Tensor]) -> dict[str, Tensor]:
    """Name the global sums, and put each group's means back into those that were centred."""
    sums, counts, means, gap_means = groups[:-4], groups[-4], groups[-3:-1], groups[-1]
    weighted = counts * means
    mean_gap = whole["gap"] / whole["tokens"].clamp(min=1)
    between = counts * (gap_means - mean_gap) ** 2
    centred = sums[-len(_CENTRED) :]
    centred += torch.cat([weighted * means, weighted[:1] * means[1:], between[None]])
    found = dict(zip((*_GLOBAL, "p", "q"), torch.cat([sums, weighted]).sum(1), strict=True))
    found["gaps"] = torch.stack([whole["tokens"], mean_gap, found.pop("dd")])
    return found


def _over_samples(per_sample: dict[str, Tensor]) -> dict[str, Tensor]:
    """The fields whose terms are whole samples."""
    tokens, gap = per_sample["tokens"], per_sample["gap"]
    ratio, squared = torch.stack([gap, 2 * gap]).masked_fill_(tokens == 0, -math.inf).logsumexp(1)
    return {
        "worst_sample": (per_sample["mult_error"] / tokens.clamp(min=1)).amax(),
        "compared_samples": tokens.clamp(max=1).sum(),
        "sample_ratio": ratio,
        "sample_ratio_squared": squared,
    }
