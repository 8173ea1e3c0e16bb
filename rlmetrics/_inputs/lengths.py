"""Token counts per sample, from masks or from lengths."""

import functools
import itertools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlmetrics._devices import common_device
from rlmetrics._inputs.call import Call
from rlmetrics._inputs.convert import to_tensor
from rlmetrics._inputs.masks import (
    Mask,
    check_ragged,
    count_in_both,
    read_mask,
    uses_first_column,
    width_of,
)
from rlmetrics._inputs.ragged import Ragged, Rows, stored
from rlmetrics._inputs.rows import to_rows
from rlmetrics._inputs.samples import Samples, is_count
from rlmetrics._inputs.shapes import as_packed

_ORDER = ("prompt", "generation", "env")


class LengthBatch(NamedTuple):
    """What the parts of a batch hold. Filler rows add nothing to any field.

    Attributes:
        lengths: Each part's `[samples]` token counts.
        totals: Each part's tokens over all samples.
        num_samples: The samples that count.
        overlaps: Under keys such as `"prompt_generation"`, the tokens that two masks of one
            sequence both select. A pair that cannot be of one sequence has 0, or no key.
        slots: The masks' slots, or `None` if all parts came as lengths.
        filled_slots: Those of the slots that hold a token.
        generation_mask: The checked mask, if that part came as one.
        truncated: A bool per sample, if that was given.
    """

    lengths: dict[str, Tensor]
    totals: dict[str, Tensor]
    num_samples: Tensor
    samples: Samples
    overlaps: dict[str, Tensor]
    slots: Tensor | None
    filled_slots: Tensor | None
    generation_mask: Mask | None
    truncated: Tensor | None


def read_lengths(
    parts: Mapping[str, tuple[Any, Any]], truncated: Any, sample_mask: Any, cu_seqlens: Any
) -> Call:
    """Read the parts of a sequence, each given as a `(mask, lengths)` pair with one of them set."""
    given, lengths = {}, {}
    for part, (mask, length) in parts.items():
        if (mask is None) == (length is None):
            got = "neither" if mask is None else "both"
            raise ValueError(f"Pass one of `{part}_mask` and `{part}_lengths`; got {got}.")
        if mask is None:
            lengths[part] = to_tensor(f"{part}_lengths", length)
        else:
            given[part] = _read_mask(part, mask, packed=cu_seqlens is not None)
    tensors = [*map(stored, given.values()), *lengths.values()]
    device = common_device([*tensors, sample_mask, cu_seqlens])

    packed = cu_seqlens is not None and bool(given)
    if given:
        part, first = next(iter(given.items()))
        shape = _packed_shape(given, cu_seqlens) if packed else first.shape
        call = Call(f"{part}_mask", shape, device, sample_mask, cu_seqlens)
    else:  # lengths are per sample already, so packing changes nothing
        part, first = next(iter(lengths.items()))
        if not first.ndim:
            raise ValueError(f"`{part}_lengths` is a single number. Pass one length per sample.")
        call = Call(f"{part}_lengths", first.shape, device, sample_mask)

    for part, length in lengths.items():
        call.read_column(f"{part}_lengths", length)
        if length.dtype == torch.bool:
            raise TypeError(
                f"`{part}_lengths` is a bool tensor. Pass token counts, or pass it as a mask."
            )
    for part, mask in given.items():
        name = f"{part}_mask"
        if not packed:
            call.require_rows(name, mask.shape)
        if packed or isinstance(mask, Ragged):
            call.unjoined[name] = mask
        else:  # only masks of one width are joined, since padding them would change the slots
            call.columns[name], call.options[name] = mask, mask.shape[1]
    if truncated is not None:
        call.read_column("truncated", truncated)
    return call


def count_lengths(call: Call) -> LengthBatch:
    """Check the values of a call from `read_lengths`, and count its tokens."""
    samples, read = call.samples, {name: call.column(name) for name in call.columns} | call.unjoined
    given = {part: read[f"{part}_mask"] for part in _ORDER if f"{part}_mask" in read}
    masks = {part: _checked(f"{part}_mask", mask, samples) for part, mask in given.items()}
    lengths = {part: read[f"{part}_lengths"] for part in _ORDER if f"{part}_lengths" in read}
    for part, length in lengths.items():
        samples.require(f"{part}_lengths", is_count(length))
    cut = samples.flags("truncated", read["truncated"]) if "truncated" in read else None
    samples.drop_refused()

    counts = {part: length.where(samples.keep, 0).long() for part, length in lengths.items()}
    for part, mask in masks.items():
        if isinstance(mask, Tensor):
            masks[part] = selected = samples.select(mask)
            counts[part] = samples.per_sample(selected)
        else:
            counts[part] = mask.counts
    totals = {part: count.sum() for part, count in counts.items()}
    num_samples = samples.keep.sum()

    overlaps: dict[str, Tensor] = {}
    slots = filled = None
    if samples.segments is not None:
        overlaps = {f"{a}_{b}": count_in_both(masks[a], masks[b]) for a, b in _pairs(masks)}
        inside = samples.select(torch.ones_like(samples.segments, dtype=torch.bool)).sum()
        was_joined = all(isinstance(mask, Ragged) for mask in given.values())  # so has no padding
        slots = inside if was_joined else samples.per_token(samples.keep).sum()
        # Parts given as lengths may lie in the packed row too.
        filled = torch.minimum(functools.reduce(torch.add, totals.values()), inside)
    elif masks:
        overlaps, width = _compare(masks)
        slots = num_samples * width
        filled = functools.reduce(torch.add, (totals[part] for part in masks))
    generated = masks.get("generation")
    return LengthBatch(
        counts, totals, num_samples, samples, overlaps, slots, filled, generated, cut
    )


def _read_mask(part: str, value: Any, *, packed: bool) -> Rows:
    mask = (to_rows if packed else read_mask)(f"{part}_mask", value)
    if isinstance(mask, Ragged):
        if packed and len(mask.lengths) == 1:  # a single row is packed already
            row = mask.values[None]
            if mask.longest is None:
                row = row * (torch.arange(row.shape[1], device=row.device) < mask.lengths)
            return row
        return mask
    if packed and mask.ndim == 1:
        return mask[None]
    if mask.ndim != 2:
        raise ValueError(
            f"`{part}_mask` has shape {list(mask.shape)}. Pass [batch, length], one packed row "
            f"with `cu_seqlens`, or token counts as `{part}_lengths`."
        )
    return mask


def _packed_shape(given: Mapping[str, Rows], cu_seqlens: Any) -> list[int | None]:
    shapes = {part: [1, *m.shape][-2:] for part, m in as_packed(given, cu_seqlens).items()}
    first = next(iter(shapes.values()))
    for part, shape in shapes.items():
        if shape != first and first[0] == 1:  # `Samples` refuses a first mask of several rows
            raise ValueError(
                f"`{part}_mask` has shape {shape}, but the packed row has shape {first}. With "
                "`cu_seqlens`, every mask covers the whole row."
            )
    return first


def _checked(name: str, mask: Rows, samples: Samples) -> Mask:
    packed = samples.segments is not None
    if isinstance(mask, Ragged):
        if not packed:
            return check_ragged(name, mask, samples)
        samples.admit(name, mask)
        mask = samples.join(name, mask)
    return samples.binary(name, mask, packed=packed)


def _pairs(masks: Mapping[str, Mask]) -> Iterable[tuple[str, str]]:
    return itertools.combinations([part for part in _ORDER if part in masks], 2)


def _compare(masks: Mapping[str, Mask]) -> tuple[dict[str, Tensor], int | Tensor]:
    """Return the overlaps, and the slots per row, where masks of one tensor count once.

    Equal widths may be chance. A part that has a tensor of its own starts in the first column,
    where a part that follows another in the same tensor never does.
    """
    follows = functools.cache(lambda part: ~uses_first_column(masks[part]))
    overlaps = {}
    width: Any = sum(width_of(mask) for mask in masks.values())
    for earlier, later in _pairs(masks):
        same = width_of(masks[earlier]) == width_of(masks[later])
        if same is False:
            continue
        both = count_in_both(masks[earlier], masks[later])
        one_sequence = follows(later)
        if (earlier, later) == ("prompt", "env") and "generation" in masks:
            # Env tokens lie among the generated ones, so they are in the prompt's tensor only
            # if those are.
            one_sequence = one_sequence & follows("generation")
        if same is not True:
            one_sequence = one_sequence & same
        overlaps[f"{earlier}_{later}"] = both * one_sequence
        if "generation" in (earlier, later):
            is_possible = one_sequence if earlier == "prompt" else same
            shared = both == 0 if is_possible is True else (both == 0) & is_possible
            width = width - shared * width_of(masks[later])
    return overlaps, width
