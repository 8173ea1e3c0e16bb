"""The tokens with the largest gaps, as entries of a `Lowest` field."""

import itertools
import math
import os
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlmetrics._arrays import (
    AnyArray,
    add_times,
    as_array,
    at_most,
    bits_of,
    cast,
    fill,
    joined,
    largest_of,
    library_of,
    numbers,
    padded,
    stacked,
    top,
)
from rlmetrics._diagnosis.token_facts import ReadTokens, TokenFacts
from rlmetrics._inputs.samples import Samples
from rlmetrics.functional._gaps import keep_valid
from rlmetrics.metrics._mismatch.tiles import Tiles

WORST_TOKENS = 16
# A key's high bits fall as the gap grows. Its low bits tell equal gaps apart.
COLUMNS = ("key", "row", "position", "turn", "token_id", "trainer", "sampler")
_TAGS = 1 << 22
KEYS = _TAGS << 31
_calls = itertools.count()


class Worst(NamedTuple):
    """Tokens with large gaps. Where there were too few, the rest are spare."""

    key: AnyArray
    is_spare: AnyArray
    slot: AnyArray
    sample: AnyArray


def find_worst(
    facts: TokenFacts, tiles: Tiles, largest: AnyArray, samples: Samples, worst_samples: int
) -> tuple[Worst, Worst]:
    """Find the worst tokens, and the worst one of each of the `worst_samples`.

    `largest` has each tile's largest gap, so only a few tiles are read again.
    """
    tile = top(largest, WORST_TOKENS, largest=True)[1]
    count = len(tile)
    if samples.segments is None:
        in_rows = largest.reshape(-1, tiles.per_row)
        rows = top(largest_of(in_rows, 1), worst_samples, largest=True)[1]
        tile = joined([tile, add_times(in_rows[rows].argmax(1), rows, tiles.per_row)])
    column = add_times(numbers(tile, tiles.width), tile[:, None] % tiles.per_row, tiles.width)
    slots = add_times(column, tile[:, None] // tiles.per_row, tiles.length)
    if tiles.length % tiles.width:  # a row's last tile reaches past its end
        slots = at_most(slots, facts.mask.numel() - 1)
        sizes = fill(facts.gap_sizes(slots), column >= tiles.length, -1)
    else:
        sizes = facts.gap_sizes(slots)

    gap, chosen = top(sizes[:count].reshape(-1), WORST_TOKENS, largest=True)
    slot, ends = slots.reshape(-1)[chosen], len(gap)
    if samples.segments is None:
        sample_gap = largest_of(sizes[count:], 1)
        slot = joined([slot, slots[count:, 0] + sizes[count:].argmax(1)])
        sample = slot // tiles.length
    else:
        sample_gap, centre = _worst_of_packed(facts, samples.segments, samples.count, worst_samples)
        slot = joined([slot, centre])
        sample = as_array(samples.segments)[0][slot]
    gap = joined([gap, sample_gap])
    both = _keys(gap), gap < 0, slot, sample
    return Worst(*(x[:ends] for x in both)), Worst(*(x[ends:] for x in both))


def worst_entries(worst: Worst, tokens: ReadTokens, first_slots: AnyArray) -> AnyArray:
    """Return `[COLUMNS, WORST_TOKENS]`, given each sample's first slot. Spare entries are inf."""
    library = library_of(worst.key)
    turn = library.zeros_like(worst.key) if tokens.turns is None else tokens.turns
    token = library.full_like(worst.key, -1) if tokens.token_ids is None else tokens.token_ids
    position = worst.slot - first_slots[worst.sample]
    integers = stacked([worst.key, worst.sample, position, turn, token])
    logprobs = stacked([tokens.trainer, tokens.sampler])
    entries = joined([cast(integers, "float64"), cast(logprobs, "float64")])
    return padded(fill(entries, worst.is_spare, math.inf), WORST_TOKENS, math.inf)


def _worst_of_packed(
    facts: TokenFacts, segments: Tensor, samples: int, wanted: int
) -> tuple[AnyArray, AnyArray]:
    """A tile may hold several packed samples, so this reads every token. Returns gaps and slots."""
    trainer, sampler, valid = keep_valid(facts.trainer, facts.sampler, facts.mask.view(torch.uint8))
    sizes = trainer.sub_(sampler).abs_().add_(valid.sub_(1)).float()[0]  # -1 if left out
    # The bits of a gap go above those of its slot, so that one maximum finds both.
    both = torch.arange(len(sizes), device=sizes.device).add_(
        sizes.view(torch.int32), alpha=1 << 32
    )
    none = bits_of(np.float32(-1), "float32").item() << 32
    worst = both.new_full((samples,), none).scatter_reduce_(0, segments[0], both, "amax")
    worst = worst.topk(min(wanted, samples)).values
    return as_array((worst >> 32).int().view(torch.float32)), as_array(worst & 0xFFFFFFFF)


def _keys(gaps: AnyArray) -> AnyArray:
    """Float32 gaps of 0 or more get keys below `KEYS`."""
    room = 2 * WORST_TOKENS
    first_tag = (os.getpid() * 7919 + next(_calls)) * room % _TAGS
    highest = 0x7FFFFFFF * _TAGS + first_tag
    return add_times(numbers(gaps, highest, highest + len(gaps)), bits_of(gaps, "float32"), -_TAGS)
