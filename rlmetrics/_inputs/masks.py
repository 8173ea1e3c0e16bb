"""Masks that have a width of their own, such as a prompt's, read without padding them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlmetrics._devices import move
from rlmetrics._inputs.call import Call
from rlmetrics._inputs.ragged import Ragged, Rows, locate_slots
from rlmetrics._inputs.rows import to_rows
from rlmetrics._inputs.samples import Samples, is_not_binary


class RaggedMask(NamedTuple):
    """A ragged bool mask without its filler rows' tokens, and where each of its slots lies."""

    flags: Ragged
    rows: Tensor
    positions: Tensor
    counts: Tensor
    width: int | Tensor


Mask = Tensor | RaggedMask


def read_mask(name: str, value: Any) -> Rows:
    """Convert a mask. Rows that are all of one length become a padded tensor."""
    mask = to_rows(name, value)
    return mask.stacked() if isinstance(mask, Ragged) and mask.is_rectangular else mask


def check_ragged(name: str, mask: Ragged, samples: Samples) -> RaggedMask:
    """Check a ragged mask of any dtype that has a row per sample, and count its tokens."""
    samples.admit(name, mask)
    values, lengths = move(mask.values, samples.device), move(mask.lengths, samples.device)
    rows, positions = locate_slots(lengths, len(values))
    kept = samples.keep[rows] & (positions < lengths[rows])
    if values.dtype != torch.bool:
        samples.refuse_if(name, (is_not_binary(values) & kept).any())
    flags = values.bool() & kept
    counts = torch.zeros_like(lengths).scatter_add_(0, rows, flags.long())
    width = lengths.amax() if mask.longest is None else mask.longest
    return RaggedMask(Ragged(flags, lengths, None), rows, positions, counts, width)


def read_prompt_mask(value: Any, call: Call) -> None:
    mask = read_mask("prompt_mask", value)
    if isinstance(mask, Ragged):
        call.require_rows("prompt_mask", mask.shape)
        call.unjoined["prompt_mask"] = mask
    else:
        mask = mask if mask.ndim > 1 else torch.atleast_2d(mask)
        call.require_rows("prompt_mask", mask.shape)
        call.columns["prompt_mask"] = mask.flatten(1)


def has_padded_prompt(call: Call) -> Tensor | None:
    """Flag the samples whose row of `prompt_mask` has a zero, or is shorter than the longest row.

    Columns after the last that any row of the call uses are no padding: a mask over the whole
    sequence has the response there.
    """
    if "prompt_mask" in call.unjoined:
        checked = check_ragged("prompt_mask", call.unjoined["prompt_mask"], call.samples)
        return checked.counts < checked.width
    if "prompt_mask" not in call.columns:
        return None
    flags = call.samples.binary("prompt_mask", call.column("prompt_mask"), packed=False)
    if not flags.numel():
        return flags.any(1)
    columns = torch.arange(1, flags.shape[1] + 1, dtype=torch.int32, device=call.device)
    return flags.count_nonzero(1) < call.samples.largest_in_call((flags * columns).amax(1))


def width_of(mask: Mask) -> int | Tensor:
    """The padded width. It is a tensor if only the device knows it."""
    return mask.shape[1] if isinstance(mask, Tensor) else mask.width


def uses_first_column(mask: Mask) -> Tensor:
    if isinstance(mask, Tensor):
        return mask[:, :1].any()
    return (mask.flags.values & (mask.positions == 0)).any()


def count_in_both(one: Mask, other: Mask) -> Tensor:
    """Count the slots that two masks of one width both select."""
    if isinstance(one, Tensor):
        return (
            (one & other).count_nonzero()
            if isinstance(other, Tensor)
            else count_in_both(other, one)
        )
    if isinstance(other, RaggedMask):
        found = other.flags.at(one.rows, one.positions)
    elif other.shape[1]:
        found = other[one.rows, one.positions.clamp(max=other.shape[1] - 1)]
    else:
        return one.counts.new_zeros(())
    return (one.flags.values & found).count_nonzero()
