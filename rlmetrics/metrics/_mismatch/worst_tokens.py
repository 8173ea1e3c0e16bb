"""The tokens with the largest gaps, and excerpts around the worst token of the worst samples.

Both are entries of a `Lowest` field. A key's high bits fall as the gap grows, and its low bits tell
equal gaps apart. An excerpt's token is one float64 that holds a whole number. From the highest bit:

    its id plus 1, 21; is compared, 1; exists, 1; minus each log-prob as float16, 15 and 15

Text fits in no field, so the samples' ids and slices lie in tables of labels: one per axis, and one
for the ids. An item there is a worst token's key, or an excerpt's plus `_KEY_LIMIT`.
"""

import itertools
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlmetrics._devices import move
from rlmetrics._diagnosis.result import WorstToken
from rlmetrics._inputs.samples import Samples
from rlmetrics._state.fields import Array, Lowest
from rlmetrics._state.layout import FieldTotals
from rlmetrics._state.measurement import DeviceRows, Labels
from rlmetrics._state.sketch import COUNT
from rlmetrics._state.snapshot import Snapshot
from rlmetrics._state.table import Label, Table, TableName
from rlmetrics._tensors import padded
from rlmetrics.functional._gaps import keep_valid
from rlmetrics.metrics._mismatch.tokens import PickedTokens, Tiles, TokenFacts

_TOKENS, _SAMPLES, _EXCERPT_LENGTH = 16, 4, 64
_COLUMNS = ("key", "row", "position", "turn", "token_id", "trainer", "sampler")
_HEAD = ("key", "row", "first_position")
WORST_TOKENS = Lowest("worst_tokens", (len(_COLUMNS), _TOKENS))
EXCERPTS = Lowest("excerpts", (len(_HEAD) + _EXCERPT_LENGTH, _SAMPLES))
WORST = "worst"  # the metric's name in the tables of labels
IDS = "\0ids"

_TAGS = 1 << 22
_KEY_LIMIT = _TAGS << 31
_MAX_IDS = 1 << 21
_BITS_OF_MINUS_ONE = -0x40800000  # as a float32
_calls = itertools.count()


class LargeGaps(NamedTuple):
    """The places of tokens with large gaps. Where there were too few, the rest are spare."""

    key: Tensor
    is_spare: Tensor
    slot: Tensor
    sample: Tensor


class Windows(NamedTuple):
    """The places of the excerpts' tokens."""

    first_position: Tensor
    slots: Tensor  # flat
    exists: Tensor  # [excerpts, _EXCERPT_LENGTH]


def find_worst(
    facts: TokenFacts, tiles: Tiles, largest: Tensor, samples: Samples
) -> tuple[LargeGaps, LargeGaps]:
    """Find the worst tokens, and the worst one of each of the worst samples.

    `largest` has each tile's largest gap, so only a few tiles are read again.
    """
    tile = _largest(largest, _TOKENS)[1]
    count = len(tile)
    if samples.segments is None:
        in_rows, tile_in_row = largest.view(-1, tiles.per_row).max(1)
        rows = _largest(in_rows, _SAMPLES)[1]
        tile = torch.cat([tile, tile_in_row.take(rows).add_(rows, alpha=tiles.per_row)])
    tile, offsets = tile[:, None], torch.arange(tiles.width, device=tile.device)
    column = torch.add(offsets, tile % tiles.per_row, alpha=tiles.width)
    slots = torch.add(column, tile // tiles.per_row, alpha=tiles.length)
    if tiles.length % tiles.width:  # a row's last tile reaches past its end
        slots.clamp_(max=facts.mask.numel() - 1)
        sizes = facts.gap_sizes(slots).masked_fill_(column >= tiles.length, -1)
    else:
        sizes = facts.gap_sizes(slots)

    gap, chosen = _largest(sizes[:count].flatten(), _TOKENS)
    slot = slots.take(chosen)
    if samples.segments is None:
        sample_gap, offset = sizes[count:].max(1)
        slot = torch.cat([slot, slots[count:, 0] + offset])
        sample = slot // tiles.length
    else:
        sample_gap, centre = _worst_of_packed(facts, samples.segments, samples.count)
        slot = torch.cat([slot, centre])
        sample = samples.segments.take(slot)
    both, end = torch.cat([gap, sample_gap]), len(gap)
    found = _new_keys(both), both < 0, slot, sample
    return LargeGaps(*(x[:end] for x in found)), LargeGaps(*(x[end:] for x in found))


def _largest(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Up to `count` of the largest values, from the largest on, and where they are."""
    return values.topk(min(count, len(values)))


def _worst_of_packed(facts: TokenFacts, segments: Tensor, samples: int) -> tuple[Tensor, Tensor]:
    """The worst samples' largest gaps, and their slots.

    A tile may hold several packed samples, so this reads every token.
    """
    trainer, sampler, valid = keep_valid(facts.trainer, facts.sampler, facts.mask.view(torch.uint8))
    sizes = trainer.sub_(sampler).abs_().add_(valid.sub_(1)).float()[0]  # -1 if left out
    # The bits of a gap go above those of its slot, so that one maximum finds both.
    both = torch.arange(len(sizes), device=sizes.device)
    both.add_(sizes.view(torch.int32), alpha=1 << 32)
    worst = both.new_full((samples,), _BITS_OF_MINUS_ONE << 32)
    worst = _largest(worst.scatter_reduce_(0, segments[0], both, "amax"), _SAMPLES)[0]
    return (worst >> 32).int().view(torch.float32), worst & 0xFFFFFFFF


def _new_keys(gaps: Tensor) -> Tensor:
    """Keys for float32 gaps. Those of 0 or more get keys below `_KEY_LIMIT`."""
    first_tag = (os.getpid() * 7919 + next(_calls)) * 2 * _TOKENS % _TAGS
    highest = 0x7FFFFFFF * _TAGS + first_tag
    keys = torch.arange(highest, highest + len(gaps), device=gaps.device)
    return keys.sub_(gaps.view(torch.int32), alpha=_TAGS)


def worst_entries(worst: LargeGaps, tokens: PickedTokens, first_slots: Tensor) -> Tensor:
    """The field `WORST_TOKENS`, given each sample's first slot. Spare entries are inf."""
    turn = torch.zeros_like(worst.key) if tokens.turns is None else tokens.turns
    token = torch.full_like(worst.key, -1) if tokens.token_ids is None else tokens.token_ids
    position = worst.slot - first_slots.take(worst.sample)
    integers = torch.stack([worst.key, worst.sample, position, turn, token])
    entries = torch.cat([integers.double(), torch.stack([tokens.trainer, tokens.sampler]).double()])
    return padded(entries.masked_fill_(worst.is_spare, math.inf), _TOKENS, math.inf)


def place_windows(
    facts: TokenFacts, centres: LargeGaps, samples: Samples, first_slots: Tensor
) -> Windows:
    """Choose the slots around each centre, within its sample."""
    start, device = first_slots.take(centres.sample), first_slots.device
    if samples.spans is None:
        mask = facts.mask.index_select(0, centres.sample)
        length = (torch.arange(1, mask.shape[1] + 1, device=device) * mask).amax(1)
    else:
        length = samples.spans.long().take(centres.sample)
    last = (centres.slot - start + _EXCERPT_LENGTH // 2).clamp_(max=length)
    first = (last - _EXCERPT_LENGTH).clamp_(min=0)
    position = first[:, None] + torch.arange(_EXCERPT_LENGTH, device=device)
    # Offsets that will be refused must not lead outside the tensors before that.
    slots = (start[:, None] + position) % facts.mask.numel()
    return Windows(first, slots.flatten(), position < length[:, None])


def excerpt_entries(centres: LargeGaps, windows: Windows, tokens: PickedTokens) -> Tensor:
    """The field `EXCERPTS`. Spare entries are inf."""
    packed = torch.add(tokens.sampler_bits, tokens.trainer_bits, alpha=1 << 15).add_(3 << 30)
    packed.masked_fill_(tokens.is_left_out, 1 << 30)
    if tokens.token_ids is not None:
        packed.add_((tokens.token_ids + 1).clamp_(0, _MAX_IDS) % _MAX_IDS, alpha=1 << 32)
    head = torch.stack([centres.key, centres.sample, windows.first_position])
    entries = torch.cat([head, (packed.view_as(windows.exists) * windows.exists).T]).double()
    return padded(entries.masked_fill_(centres.is_spare, math.inf), _SAMPLES, math.inf)


def label_parts(
    worst: Tensor, excerpts: Tensor, axes: Mapping[str, Labels]
) -> Iterator[DeviceRows]:
    """A call's rows for the tables of labels, given its two fields."""
    if not axes:
        return
    both = torch.cat([worst[:2], excerpts[:2]], 1)
    exists = both[0] < math.inf
    key, row = both.where(exists, 0).long()
    key[_TOKENS:] += _KEY_LIMIT
    for axis, (names, codes) in axes.items():
        labels = Labels(names, None if codes is None else codes[move(row, codes.device)])
        yield DeviceRows(TableName(WORST, axis), COUNT, exists.double()[:, None], labels, key)


def one_label_for_all(totals: FieldTotals, label: Label) -> Table:
    """A table of labels that gives this one to all the worst tokens and excerpts."""
    keys = np.concatenate(
        [_kept_keys(totals[WORST_TOKENS.name]), _kept_keys(totals[EXCERPTS.name]) + _KEY_LIMIT]
    )
    return Table(COUNT, np.ones((len(keys), 1)), (label,), np.zeros_like(keys), keys)


def bound_worst(snapshot: Snapshot) -> Snapshot:
    """Drop the labels of tokens that are not among their table's worst, and so not kept."""
    fewer = {
        name: table.where(_lowest_items(table.items)).merged()
        for name, table in snapshot.tables.items()
        if name.metric == WORST and len(table) > _TOKENS + _SAMPLES
    }
    return Snapshot({**snapshot.tables, **fewer}) if fewer else snapshot


def _kept_keys(entries: Array) -> Array:
    keys: Array = entries[0, entries[0] < math.inf].astype(np.int64)
    return keys


def _lowest_items(items: Array) -> Array:
    order, tokens = np.argsort(items), int((items < _KEY_LIMIT).sum())
    return np.concatenate([order[:tokens][:_TOKENS], order[tokens:][:_SAMPLES]])


class _Owners:
    """The sample and the slices of each item, from a snapshot's tables of labels."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._labels = {
            name.part: {
                i: table.labels[c] for i, c in zip(table.items.tolist(), table.codes, strict=True)
            }
            for name, table in snapshot.tables.items()
            if name.metric == WORST
        }
        self._ids = self._labels.pop(IDS, {})

    def sample(self, item: int, row: float) -> str | int:
        return int(row) if (known := self._ids.get(item)) is None else known

    def slices(self, item: int) -> dict[str, str | int]:
        return {a: x for a, found in self._labels.items() if (x := found.get(item)) is not None}


def read_excerpts(excerpts: Array, snapshot: Snapshot) -> list[dict[str, Any]]:
    """The excerpts, as the run record holds them."""
    owners = _Owners(snapshot)
    return [
        {
            "sample": owners.sample(int(entry[0]) + _KEY_LIMIT, entry[1]),
            "slices": owners.slices(int(entry[0]) + _KEY_LIMIT),
            "first_position": int(entry[2]),
            "tokens": _unpack_excerpt(entry[len(_HEAD) :]),
        }
        for entry in excerpts.T
        if entry[0] < math.inf
    ]


def read_worst(worst: Array, snapshot: Snapshot) -> tuple[WorstToken, ...]:
    """The worst tokens, as a diagnosis shows them."""
    owners = _Owners(snapshot)
    return tuple(
        WorstToken(
            sample=owners.sample(int(key), row),
            position=int(position),
            turn=int(turn),
            token_id=int(token) if token >= 0 else None,
            trainer_logprob=trainer,
            sampler_logprob=sampler,
            slices=owners.slices(int(key)),
        )
        for key, row, position, turn, token, trainer, sampler in worst.T.tolist()
        if key < math.inf
    )


def _unpack_excerpt(stored: Array) -> list[tuple[int | None, float | None, float | None]]:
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
