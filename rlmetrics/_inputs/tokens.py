"""Per-token arguments, lined up with each other and with their mask."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlmetrics._inputs.convert import Data, Rows, common_device, move, to_rows, to_tensor
from rlmetrics._inputs.samples import Samples


class TokenBatch(NamedTuple):
    """Values and a bool mask, all `[rows, length]` and on one device."""

    values: dict[str, Tensor]
    mask: Tensor
    samples: Samples


class RightPadded(NamedTuple):
    """Stands for the mask that selects each row's first `generation_lengths` slots."""

    generation_lengths: Any


def read_tokens(
    values: Mapping[str, Any], mask: Any, sample_mask: Any = None, cu_seqlens: Any = None
) -> TokenBatch:
    """Read arguments that hold one value per token. A flat argument is one row."""
    given = {name: to_rows(name, value) for name, value in values.items()}
    ends = None
    if isinstance(mask, RightPadded):
        ends = to_tensor("generation_lengths", mask.generation_lengths)
        first = next(iter(given.values())).tensor
        mask = _prefixes(ends, torch.atleast_1d(first).shape[-1], common_device([first, ends]))
    if mask is not None:
        given["mask"] = to_rows("mask", mask)
    spans = {} if cu_seqlens is None else _pack_ragged(given)
    has_padded_mask = mask is not None and given["mask"].lengths is None
    name, shape = _common_shape(given, has_padded_mask)
    device = common_device([*(rows.tensor for rows in given.values()), sample_mask, cu_seqlens])
    samples = Samples(name, shape, device, sample_mask, cu_seqlens)
    if ends is not None:
        samples.require(next(iter(values)), samples.vector("generation_lengths", ends) <= shape[1])
    if samples.spans is not None:
        for name, lengths in spans.items():
            samples.require(name, samples.vector(name, lengths) == samples.spans)
    tensors = {name: torch.atleast_2d(move(rows.tensor, device)) for name, rows in given.items()}

    ragged = {name: rows.lengths for name, rows in given.items() if rows.lengths is not None}
    if mask is not None:
        selected = samples.binary("mask", tensors.pop("mask"), packed=cu_seqlens is not None)
    elif ragged:
        selected = _prefixes(next(iter(ragged.values())), shape[1], device)
    else:
        selected = torch.ones(shape, dtype=torch.bool, device=device)
    if has_padded_mask:
        for name, lengths in ragged.items():
            if any(length != shape[1] for length in lengths) or not lengths:
                tensors[name] = _place(name, tensors[name], lengths, selected, samples)
    return TokenBatch(tensors, samples.select(selected), samples)


def _pack_ragged(given: dict[str, Rows]) -> dict[str, list[int]]:
    """Join ragged arguments into one row beside the packed ones, and return their rows' lengths."""
    spans = {}
    width = max(
        (r.tensor.shape[-1] for r in given.values() if r.lengths is None and r.tensor.ndim),
        default=0,
    )
    for name, (tensor, lengths) in given.items():
        if lengths is not None and len(lengths) != 1:  # a single row is packed already
            rows = [row[:length] for row, length in zip(tensor, lengths, strict=True)]
            rest = tensor.new_zeros(max(0, width - sum(lengths)))
            given[name], spans[name] = Rows(torch.cat([*rows, rest])), lengths
    return spans


def _common_shape(given: Mapping[str, Rows], has_padded_mask: bool) -> tuple[str, torch.Size]:
    """Return the `[rows, length]` of all arguments, and the name of one that has that shape."""
    padded = [name for name, rows in given.items() if rows.lengths is None]
    ragged = [name for name in given if name not in padded]
    first = (padded + ragged)[0]
    shape = torch.atleast_2d(given[first].tensor).shape

    def refuse(one: str, other: str) -> ValueError:
        return ValueError(
            f"`{one}` has {given[one].describe()}, but `{other}` has {given[other].describe()}. "
            "Pass one value per token in each, lined up; nothing is broadcast or trimmed."
        )

    for name in padded:
        if torch.atleast_2d(given[name].tensor).shape != shape:
            raise refuse(first, name)
    if len(shape) > 2:
        raise ValueError(
            f"`{first}` has shape {list(shape)}. Pass [batch, length], with one value per token."
        )
    for name in ragged:
        rows, width = given[name].tensor.shape
        # Only a padded mask can say where shorter rows belong.
        fits = width <= shape[1] if has_padded_mask else width == shape[1]
        if rows != shape[0] or (rows and not fits):
            raise refuse(first, name)
        if not has_padded_mask and given[name].lengths != given[ragged[0]].lengths:
            raise refuse(ragged[0], name)
    return first, shape


def _prefixes(lengths: Data, width: int, device: torch.device) -> Tensor:
    ends = move(to_tensor("lengths", lengths), device)
    return torch.arange(width, device=device) < ends[..., None]


def _place(name: str, values: Tensor, lengths: list[int], mask: Tensor, samples: Samples) -> Tensor:
    """Lay ragged rows out under a padded mask.

    A row with one value per selected token fills those slots, wherever they are. Any other row
    starts at the first slot, and must then cover every selected one.
    """
    values = torch.nn.functional.pad(values, (0, mask.shape[1] - values.shape[1]))
    covered = _prefixes(lengths, mask.shape[1], mask.device)
    fills = mask.sum(1) == covered.sum(1)
    samples.require(name, fills | (covered | ~mask).all(1))
    return values.gather(1, (mask.cumsum(1) - 1).clamp(min=0)).where(fills[:, None], values)
