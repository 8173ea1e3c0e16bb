"""Finds the samples of a step that are copies of each other, from a hash of each."""

import math

import numpy as np
import torch
from torch import Tensor

from rlmetrics._arrays import (
    AnyArray,
    add_times,
    at_most,
    cast,
    fill,
    library_of,
    numbers,
    padded,
    top,
)
from rlmetrics._inputs.samples import Samples
from rlmetrics._state.fields import Tally
from rlmetrics._state.layout import Layout
from rlmetrics._state.snapshot import Snapshot
from rlmetrics._state.table import Table, TableName

# With more distinct samples than this, those with the lowest hashes stand for all.
HASHES = Tally("sample_hashes", (512,))


def token_places(mask: Tensor, samples: Samples) -> Tensor:
    """Number each sample's selected tokens from 1, so that padding does not change its hash."""
    if mask.is_cpu and samples.segments is None:  # where looking costs no wait
        flags = mask.numpy()
        if not (flags[:, 1:] > flags[:, :-1]).any():  # all padding is on the right
            columns = np.arange(1, mask.shape[1] + 1, dtype=np.int32)
            return torch.from_numpy(columns).expand(mask.shape)
    return samples.running_count(mask)


def hash_terms(contents: AnyArray, places: AnyArray, selected: AnyArray) -> AnyArray:
    """Each token's int32 share of a checksum of its sample's contents in their order.

    The contents are the token ids, or without those the bits of the log-probs. Ids are better,
    since an engine's log-probs may differ between copies.
    """
    mixed = add_times(cast(contents, "int32"), places, 0x3C6EF372)  # all these products wrap
    mixed *= 0x2C1B3C6D
    mixed ^= mixed >> 15
    mixed *= 0x297A2D39
    mixed *= cast(selected, "int32")
    return mixed


def tally_hashes(hashes: AnyArray, counts: AnyArray) -> AnyArray:
    """Count the samples under each hash. A sample without tokens copies nothing."""
    library = library_of(hashes)
    keys = fill(hashes & (Tally.KEYS - 1), counts == 0, Tally.KEYS)
    keys = top(keys, len(keys), largest=False)[0]
    # At the first of equal keys, this is their number. It is lower at the others.
    following = library.searchsorted(keys, keys, side="right") - numbers(keys, len(keys))
    entries = cast(add_times(at_most(following, Tally.COUNTS - 1), keys, Tally.COUNTS), "float64")
    entries = fill(entries, keys == Tally.KEYS, math.inf)
    fill(entries[1:], keys[1:] == keys[:-1], math.inf)
    return padded(top(entries, HASHES.size, largest=False)[0], HASHES.size, math.inf)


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
