"""Turns: the runs of ones in a generation mask."""

from typing import NamedTuple

import torch
from torch import Tensor

from rlmetrics._inputs.masks import Mask
from rlmetrics._inputs.samples import Samples


class OneTurn:
    """Stands for a generation mask that an adapter does not have: no hole in `mask` is a turn."""


class Turns(NamedTuple):
    per_token: Tensor  # its turn, from 0
    per_sample: Tensor  # its number of turns


def count_turns(mask: Mask, samples: Samples) -> Tensor:
    """Count each sample's turns."""
    if isinstance(mask, Tensor):
        return samples.per_sample(_starts(mask, samples.segments))
    starts = _starts(mask.flags.values[None], mask.rows[None])[0]
    return torch.zeros_like(mask.counts).scatter_add_(0, mask.rows, starts.long())


def number_turns(mask: Tensor, samples: Samples) -> Turns | None:
    """On a CPU, where looking costs no wait, it returns `None` if no sample has several turns."""
    starts = _starts(mask, samples.segments)
    # This count and maximum are several times faster than a sum of bools per row.
    has_rows = mask.is_cpu and samples.segments is None
    if has_rows and starts.count_nonzero() <= starts.view(torch.uint8).amax(1).sum():
        return None
    turns = samples.per_sample(starts)
    if mask.is_cpu and not (turns > 1).any():
        return None
    begun = starts.cumsum(1, dtype=torch.int32)
    if samples.segments is not None:
        begun -= samples.per_token(turns.cumsum(0) - turns)
    return Turns(begun.sub_(1).clamp_(min=0), turns)


def _starts(mask: Tensor, segments: Tensor | None) -> Tensor:
    """Mark the first token of each run. A run ends with its packed sample."""
    goes_on = mask[:, :-1]
    if segments is not None:
        goes_on = goes_on & (segments[:, 1:] == segments[:, :-1])
    starts = mask.view(torch.uint8).clone(memory_format=torch.contiguous_format)
    starts[:, 1:].gt_(goes_on.view(torch.uint8))
    return starts.view(torch.bool)
