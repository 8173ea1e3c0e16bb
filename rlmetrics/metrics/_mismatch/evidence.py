"""What a call keeps for the diagnosis: a sample of raw tokens, and a hash of each sample.

The sample of tokens is the same however the data was cut or padded. A sample's tokens are cut into
stretches, and a hash of its log-probs gives each stretch a priority. The tokens with the lowest
priorities are kept, in every call and every merge. Copies of a sample have the same keys, and so
count once.

A token is two float64 that hold whole numbers. From the highest bit down:

    key      priority 26, position 17, turn 2, padding 2, place in its pack 2, lag 3
    payload  minus the sampler's log-prob 15, gap 16, entropy 11, hash of the token's id 11

The first three of the payload are float16, the entropy without its last four bits.
"""

import math

import numpy as np
import torch
from torch import Tensor

from rlmetrics._diagnosis.token_sample import TOKEN_HASHES, SampledTokens
from rlmetrics._inputs.samples import Samples
from rlmetrics._state.fields import Array, Lowest, Tally
from rlmetrics._state.layout import Layout
from rlmetrics._state.snapshot import Snapshot
from rlmetrics._state.table import Table, TableName
from rlmetrics._tensors import padded, scrambled
from rlmetrics.metrics._mismatch.sums import MismatchSums
from rlmetrics.metrics._mismatch.tokens import PickedTokens, Tiles, TokenFacts
from rlmetrics.metrics._mismatch.worst_tokens import (
    EXCERPTS,
    WORST_TOKENS,
    excerpt_entries,
    find_worst,
    place_windows,
    worst_entries,
)

_SAMPLE_SIZE = 2816  # as many tokens as leave a snapshot under 64 KB
TOKEN_SAMPLE = Lowest("token_sample", (2, _SAMPLE_SIZE))
# With more distinct samples than this, those with the lowest hashes stand for all.
HASHES = Tally("sample_hashes", (512,))

_STRETCH = 32
_POSITIONS = 1 << 17
_PRIORITIES = 1 << 26
_STRETCH_STEP = 41_475_559  # the golden ratio of that range, which scatters a sample's stretches
_NO_KEY = 1 << 52  # above all keys
_UNKNOWN = 0x7FF  # as an entropy, or as the hash of an id


def keep_evidence(
    facts: TokenFacts, samples: Samples, tiles: Tiles, sums: MismatchSums, flags: Tensor | int
) -> dict[str, Tensor]:
    """Fill the fields that hold tokens and hashes. All their tokens are read at once."""
    counts = sums.per_sample["selected"].long()
    of_logprobs, of_contents = scrambled(scrambled(sums.checksums & 0xFFFFFFFF) + counts)
    first_slots = samples.first_slots(tiles.length)

    keys, owners = _choose_sample(counts, of_logprobs, flags, facts.mask.numel())
    sampled = _slots_of(keys, owners, counts, sums.places, samples)
    worst, centres = find_worst(facts, tiles, sums.largest_per_tile, samples)
    windows = place_windows(facts, centres, samples, first_slots)
    of_sample, of_worst, of_windows = facts.pick(sampled, worst.slot, windows.slots)
    return {
        HASHES.name: _tally_hashes(of_contents, sums.per_sample["tokens"]),
        TOKEN_SAMPLE.name: _sample_entries(keys, of_sample),
        WORST_TOKENS.name: worst_entries(worst, of_worst, first_slots),
        EXCERPTS.name: excerpt_entries(centres, windows, of_windows),
    }


def sample_flags(
    is_padded: Tensor | None, lag: Tensor | None, pack_places: Tensor | None
) -> Tensor | int:
    """Each sample's low bits of the key. In each part, 0 is unknown, as for a negative lag.

    A place in a pack is 1 for its first sample, and 2 for the others.
    """
    flags: Tensor | int = 0
    if is_padded is not None:
        flags = (is_padded + 1) * 32
    if pack_places is not None:
        flags = torch.add(flags, pack_places, alpha=8)
    if lag is not None:
        flags = flags + lag.ceil().clamp_(-1, 6).long() + 1
    return flags


def _choose_sample(
    counts: Tensor, hashes: Tensor, flags: Tensor | int, slots: int
) -> tuple[Tensor, Tensor]:
    """Return the keys, without the turns, and the samples of the tokens with the lowest priorities.

    `counts`, `hashes` and `flags` have one entry per sample. The call has this many `slots`.
    """
    first_keys = torch.add(flags, hashes & (_PRIORITIES - 1), alpha=1 << 26)
    lengths = counts.clamp(max=_POSITIONS).masked_fill_(_is_copy(first_keys), 0)

    stretches = (lengths + (_STRETCH - 1)) // _STRETCH
    ends = stretches.cumsum(0)
    number = torch.arange(len(counts) + slots // _STRETCH, device=counts.device)
    sample = torch.searchsorted(ends[:-1], number, right=True)
    stretch = number.sub_((ends - stretches).take(sample))
    tokens_left = lengths.take(sample).sub_(stretch, alpha=_STRETCH)
    keys = first_keys.take(sample).add_(stretch, alpha=_STRETCH_STEP << 26 | _STRETCH << 9)
    keys = keys.bitwise_and_(_NO_KEY - 1).masked_fill_(tokens_left <= 0, _NO_KEY)

    # Each sample has one short stretch at most. Four more are for those of equal priority.
    wanted = _SAMPLE_SIZE // _STRETCH + min(len(counts), _SAMPLE_SIZE) + 4
    keys, chosen = keys.topk(min(wanted, len(keys)), largest=False)
    offsets = torch.arange(_STRETCH, device=counts.device)
    keys = torch.add(keys[:, None], offsets, alpha=1 << 9)
    keys.masked_fill_(offsets >= tokens_left.take(chosen)[:, None], _NO_KEY)
    keys, kept = keys.flatten().topk(min(_SAMPLE_SIZE, slots), largest=False)
    return keys, sample.take(chosen).take(kept // _STRETCH)


def _is_copy(values: Tensor) -> Tensor:
    """Whether each value has come before."""
    ordered, order = values.sort(stable=True)
    is_copy = torch.zeros_like(values, dtype=torch.bool)
    return is_copy.scatter_(0, order[1:], ordered[1:] == ordered[:-1])


def _slots_of(
    keys: Tensor, owners: Tensor, counts: Tensor, places: Tensor, samples: Samples
) -> Tensor:
    """The slots of the tokens with these keys, in these samples."""
    dtype = torch.int32 if places.numel() < 1 << 31 else torch.int64
    before = (counts.cumsum(0) - counts).to(dtype)
    running = (places + samples.per_token(before)).flatten()  # over the whole call
    ordinals = before.take(owners).add_(keys >> 9 & (_POSITIONS - 1))
    return torch.searchsorted(running[:-1], ordinals, right=True)


def _sample_entries(keys: Tensor, tokens: PickedTokens) -> Tensor:
    """The field `TOKEN_SAMPLE`. Spare entries are inf."""
    if tokens.turns is not None:
        keys = torch.add(keys, tokens.turns.clamp(max=3), alpha=1 << 7)
    payload = torch.add(tokens.gap_bits & 0xFFFF, tokens.sampler_bits, alpha=1 << 16)
    entropy: Tensor | int = _UNKNOWN
    if tokens.entropy_bits is not None:
        entropy = ((tokens.entropy_bits + 8) >> 4).clamp_(max=_UNKNOWN)
    token = _UNKNOWN if tokens.token_ids is None else tokens.token_ids % TOKEN_HASHES
    payload = torch.add(token, torch.add(entropy, payload, alpha=1 << 11), alpha=1 << 11)
    entries = torch.stack([keys, payload]).double().masked_fill_(keys >= _NO_KEY, math.inf)
    return padded(entries, _SAMPLE_SIZE, math.inf)


def read_sampled(stored: Array) -> SampledTokens:
    """Unpack the field `token_sample` on the host."""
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
        entropy=np.where(is_known, half(np.where(is_known, entropy, 0) << 4), np.nan),
        token=np.where(token == _UNKNOWN, -1, token),
    )


def _tally_hashes(hashes: Tensor, counts: Tensor) -> Tensor:
    """The field `HASHES`: the samples under each. One with no valid token copies nothing."""
    keys = (hashes & (Tally.KEYS - 1)).masked_fill_(counts == 0, Tally.KEYS).sort().values
    # At the first of equal keys, this is their number. It is lower at the others.
    following = torch.searchsorted(keys, keys, right=True)
    following -= torch.arange(len(keys), device=keys.device)
    entries = following.clamp_(max=Tally.COUNTS - 1).add_(keys, alpha=Tally.COUNTS).double()
    entries.masked_fill_(keys == Tally.KEYS, math.inf)
    entries[1:].masked_fill_(keys[1:] == keys[:-1], math.inf)
    return padded(entries.sort().values[: HASHES.size], HASHES.size, math.inf)


def close_copies(snapshot: Snapshot, name: TableName, layout: Layout) -> Snapshot:
    """Once a step has been gathered, turn its hashes into sums, which merge across steps."""
    table = snapshot.tables.get(name)
    if table is None:
        return snapshot
    row, spans = table.rows[0].copy(), layout.spans
    entries = row[spans[HASHES.name]]
    if len(counts := entries[np.isfinite(entries)] % Tally.COUNTS):
        is_whole = len(counts) < HASHES.size
        samples = counts.sum() if is_whole else row[spans["compared_samples"]]
        row[spans["hashed_samples"]] += samples
        row[spans["copies"]] += samples * (1 - len(counts) / counts.sum())
        entries[:] = math.inf
    return Snapshot({**snapshot.tables, name: Table.single(layout, row)})
