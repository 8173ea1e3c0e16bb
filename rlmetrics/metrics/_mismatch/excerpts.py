"""The tokens around the worst token of each of the worst samples, as entries of a `Lowest` field.

A token is one float64 that holds a whole number. From the highest bit down:

    its id plus 1, 21; is compared, 1; exists, 1; minus each log-prob as float16, 15 and 15
"""

import math
from typing import NamedTuple

import numpy as np

from rlmetrics._arrays import (
    AnyArray,
    add_times,
    as_array,
    as_tensor,
    at_least,
    at_most,
    cast,
    fill,
    joined,
    largest_of,
    numbers,
    padded,
    stacked,
)
from rlmetrics._diagnosis.token_facts import ReadTokens, TokenFacts
from rlmetrics._inputs.samples import Samples
from rlmetrics._state.fields import Array
from rlmetrics.metrics._mismatch.worst_tokens import Worst

EXCERPTS, EXCERPT_TOKENS = 4, 64
HEAD = ("key", "row", "first_position")
_MAX_IDS = 1 << 21


class Windows(NamedTuple):
    first_position: AnyArray
    slots: AnyArray  # flat
    exists: AnyArray  # [excerpts, EXCERPT_TOKENS]


def place_windows(
    facts: TokenFacts, centres: Worst, samples: Samples, first_slots: AnyArray
) -> Windows:
    """Choose the slots around each centre, within its sample."""
    start = first_slots[centres.sample]
    if samples.spans is None:
        mask = as_array(facts.mask.index_select(0, as_tensor(centres.sample)))
        length = largest_of(numbers(start, 1, mask.shape[1] + 1) * mask, 1)
    else:
        length = as_array(samples.spans.long())[centres.sample]
    last = at_most(centres.slot - start + EXCERPT_TOKENS // 2, length)
    first = at_least(last - EXCERPT_TOKENS, 0)
    position = first[:, None] + numbers(first, EXCERPT_TOKENS)
    # Offsets that will be refused must not lead outside the tensors before that.
    slots = (start[:, None] + position) % facts.mask.numel()
    return Windows(first, slots.reshape(-1), position < length[:, None])


def excerpt_entries(centres: Worst, windows: Windows, tokens: ReadTokens) -> AnyArray:
    """Return `[HEAD + EXCERPT_TOKENS, EXCERPTS]`. Spare entries are inf."""
    packed = add_times(tokens.sampler_bits, tokens.trainer_bits, 1 << 15) + (3 << 30)
    packed = fill(packed, tokens.is_left_out, 1 << 30)
    if (ids := tokens.token_ids) is not None:
        packed = add_times(packed, at_most(at_least(ids + 1, 0), _MAX_IDS) % _MAX_IDS, 1 << 32)
    head = stacked([centres.key, centres.sample, windows.first_position])
    entries = joined([head, (packed.reshape(windows.exists.shape) * windows.exists).T])
    return padded(fill(cast(entries, "float64"), centres.is_spare, math.inf), EXCERPTS, math.inf)


def unpack_tokens(stored: Array) -> list[tuple[int | None, float | None, float | None]]:
    """Each token's id, and the trainer's and the sampler's log-prob if it was compared."""
    bits = stored.astype(np.int64)
    bits = bits[bits >> 30 & 1 > 0]
    trainer, sampler = (
        (0 - (x & 0x7FFF).astype(np.uint16).view(np.float16).astype(float)).tolist()
        for x in (bits >> 15, bits)
    )
    return [
        ((x >> 32) - 1 if x >> 32 else None, t if x >> 31 & 1 else None, s if x >> 31 & 1 else None)
        for x, t, s in zip(bits.tolist(), trainer, sampler, strict=True)
    ]
