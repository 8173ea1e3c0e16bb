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
    turns = samples.per_sample(starts)
    if mask.is_cpu and not (turns > 1).any():
        return None
    return Turns(samples.running_count(starts).sub_(1).clamp_(min=0), turns)


def _starts(mask: Tensor, segments: Tensor | None) -> Tensor:
    """Mark the first token of each run. A run ends with its packed sample."""
    goes_on = mask[:, :-1]
    if segments is not None:
        goes_on = goes_on & (segments[:, 1:] == segments[:, :-1])
    return mask > torch.nn.functional.pad(goes_on, (1, 0)) if mask.numel() else mask
