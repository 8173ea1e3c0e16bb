"""A sample of raw tokens for the diagnosis, which is the same however the data was cut or padded.

A sample's tokens are cut into stretches, and a hash of its log-probs gives each stretch a priority.
The tokens with the lowest priorities are kept, in every call and every merge. Copies of a sample
have the same keys, and so count once.

A token is two float64 that hold whole numbers. From the highest bit down:

    key      priority 26, position 17, turn 2, padding 2, place in its pack 2, lag 3
    payload  minus the sampler's log-prob 15, gap 16, entropy 11, hash of the token's id 11

The first three of the payload are float16, the entropy without its last four bits.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlmetrics._arrays import (
    AnyArray,
    add_times,
    as_array,
    at_most,
    cast,
    fill,
    library_of,
    numbers,
    padded,
    stacked,
    top,
)
from rlmetrics._diagnosis.token_facts import ReadTokens
from rlmetrics._state.fields import Array

SAMPLE_TOKENS = 2816  # as many as leave a snapshot under 64 KB
_STRETCH = 32
_POSITIONS = 1 << 17
_PRIORITIES = 1 << 26
_STRETCH_STEP = 41_475_559  # the golden ratio of that range, which scatters a sample's stretches
_MANY_ROWS = 2 * SAMPLE_TOKENS // _STRETCH
_NO_KEY = 1 << 52  # above all keys
TOKEN_HASHES = _UNKNOWN = 0x7FF


def sample_flags(
    is_padded: Tensor | None, lag: Tensor | None, pack_places: Tensor | None
) -> AnyArray:
    """Each sample's low bits of the key. In each part, 0 is unknown, as for a negative lag.

    A place in a pack is 1 for its first sample, and 2 for the others.
    """
    flags: AnyArray = 0
    if is_padded is not None:
        flags = (as_array(is_padded) + 1) * 32
    if pack_places is not None:
        flags = add_times(flags, as_array(pack_places), 8)
    if lag is not None:
        flags = flags + as_array(lag.ceil().clamp_(-1, 6).long()) + 1
    return flags


def choose_sample(
    mask: Tensor, counts: AnyArray, hashes: AnyArray, flags: AnyArray
) -> tuple[AnyArray, AnyArray]:
    """Return the keys, without the turns, and the slots of the tokens with the lowest priorities.

    `counts`, `hashes` and `flags` have one entry per sample.
    """
    library = library_of(counts)
    first_keys = add_times(flags, hashes & (_PRIORITIES - 1), 1 << 26)
    lengths = fill(at_most(counts, _POSITIONS), _is_copy(first_keys), 0)

    stretches = (lengths + (_STRETCH - 1)) // _STRETCH
    ends = stretches.cumsum(0)
    most = len(counts) + mask.numel() // _STRETCH
    if mask.is_cpu:  # where looking costs no wait
        most = max(1, int(ends[-1]))
    number = numbers(counts, most)
    sample = library.searchsorted(ends[:-1], number, side="right")
    stretch = number - (ends - stretches)[sample]
    tokens_left = add_times(lengths[sample], stretch, -_STRETCH)
    keys = add_times(first_keys[sample], stretch, _STRETCH_STEP << 26 | _STRETCH << 9)
    keys = fill(keys & (_NO_KEY - 1), tokens_left <= 0, _NO_KEY)

    # Each sample has one short stretch at most. Four more are for those of equal priority.
    wanted = SAMPLE_TOKENS // _STRETCH + min(len(counts), SAMPLE_TOKENS) + 4
    keys, chosen = top(keys, wanted, largest=False)
    offsets = numbers(counts, _STRETCH)
    keys = add_times(keys[:, None], offsets, 1 << 9)
    keys = fill(keys, offsets >= tokens_left[chosen][:, None], _NO_KEY)
    keys, places = top(keys.reshape(-1), min(SAMPLE_TOKENS, mask.numel()), largest=False)
    owners, positions = sample[chosen[places // _STRETCH]], keys >> 9 & (_POSITIONS - 1)
    return keys, _slots_of(mask, counts, owners, positions)


def sample_entries(keys: AnyArray, tokens: ReadTokens) -> AnyArray:
    """Return `[2, SAMPLE_TOKENS]`. Spare entries are inf."""
    if tokens.turns is not None:
        keys = add_times(keys, at_most(tokens.turns, 3), 1 << 7)
    entropy, token = _UNKNOWN, _UNKNOWN
    if tokens.entropy_bits is not None:
        entropy = at_most((tokens.entropy_bits + 8) >> 4, _UNKNOWN)
    if tokens.token_ids is not None:
        token = tokens.token_ids % TOKEN_HASHES
    payload = add_times(tokens.gap_bits & 0xFFFF, tokens.sampler_bits, 1 << 16)
    payload = add_times(add_times(token, entropy, 1 << 11), payload, 1 << 22)
    entries = fill(cast(stacked([keys, payload]), "float64"), keys >= _NO_KEY, math.inf)
    return padded(entries, SAMPLE_TOKENS, math.inf)


class SampledTokens(NamedTuple):
    """One entry per token. Flags are -1, and floats NaN, where they are not known."""

    sample: Array
    position: Array  # among its sample's selected tokens
    turn: Array
    is_padded: Array
    follows_in_pack: Array
    lag: Array
    sampler: Array
    gap: Array  # infinite for an invalid token
    entropy: Array
    token: Array


def read_sampled(stored: Array) -> SampledTokens:
    key, payload = stored.compress(stored[0] < math.inf, axis=1).astype(np.int64)
    position = (key >> 9) % _POSITIONS

    def half(bits: Array) -> Array:
        return bits.astype(np.uint16).view(np.float16).astype(np.float64)

    entropy, token = (payload >> 11) & _UNKNOWN, payload & _UNKNOWN
    is_known = entropy < 0x7C0
    return SampledTokens(
        sample=((key >> 26) - position // _STRETCH * _STRETCH_STEP) % _PRIORITIES,
        position=position,
        turn=(key >> 7) & 3,
        is_padded=((key >> 5) & 3) - 1,
        follows_in_pack=((key >> 3) & 3) - 1,
        lag=(key & 7) - 1,
        sampler=-half(payload >> 38),
        gap=half((payload >> 22) & 0xFFFF),
        entropy=np.where(is_known, half(is_known * entropy << 4), np.nan),
        token=np.where(token == _UNKNOWN, -1, token),
    )


def _is_copy(values: AnyArray) -> AnyArray:
    ordered, order = top(values, len(values), largest=False)
    is_copy = library_of(values).zeros_like(values, dtype=bool)
    is_copy[order[1:]] = ordered[1:] == ordered[:-1]
    return is_copy


def _slots_of(mask: Tensor, counts: AnyArray, samples: AnyArray, positions: AnyArray) -> AnyArray:
    """Find the slots of the selected tokens with these positions in these samples."""
    if mask.is_cpu and len(mask) > _MANY_ROWS:  # only the rows that were chosen are read
        rows, samples = np.unique(samples, return_inverse=True)
        slots = _slots_in(torch.from_numpy(mask.numpy()[rows]), counts[rows], samples, positions)
        return rows[slots // mask.shape[1]] * mask.shape[1] + slots % mask.shape[1]
    return _slots_in(mask, counts, samples, positions)


def _slots_in(mask: Tensor, counts: AnyArray, samples: AnyArray, positions: AnyArray) -> AnyArray:
    ordinals = (counts.cumsum(0) - counts)[samples] + positions
    if not mask.is_cpu:
        return _search_slots(mask, ordinals)
    slots = np.flatnonzero(mask.numpy())  # ten times as fast as torch's count and search
    return slots.take(ordinals, mode="clip") if len(slots) else ordinals * 0


def _search_slots(mask: Tensor, ordinals: Tensor) -> Tensor:
    return torch.searchsorted(mask.flatten().cumsum(0)[:-1], ordinals, right=True)
