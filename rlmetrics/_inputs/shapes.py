"""Checks that per-token arguments fit each other, and finds the shape that they share."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from rlmetrics._devices import move
from rlmetrics._inputs.call import Call
from rlmetrics._inputs.convert import to_tensor
from rlmetrics._inputs.ragged import Ragged, Rows, describe


def shape_of(rows: Rows) -> tuple[int | None, ...]:
    """The shape with padding, where a flat argument is one row."""
    return (1, 1, *rows.shape)[-2:] if len(rows.shape) < 2 else tuple(rows.shape)


def mismatch(given: Mapping[str, Rows], one: str, other: str) -> ValueError:
    return ValueError(
        f"`{one}` has {describe(given[one])}, but `{other}` has {describe(given[other])}. "
        "Pass one value per token in each, lined up; nothing is broadcast or trimmed."
    )


def common_shape(given: Mapping[str, Rows], has_padded_mask: bool) -> tuple[str, tuple[int, int]]:
    """Return the `[rows, length]` of all arguments, and the name of one that has that shape."""
    padded = [name for name, rows in given.items() if isinstance(rows, Tensor)]
    first = padded[0] if padded else next(iter(given))
    source, shape = given[first], shape_of(given[first])
    for name in padded:
        if given[name].shape != shape and shape_of(given[name]) != shape:
            raise mismatch(given, first, name)
    if len(shape) > 2:
        raise ValueError(
            f"`{first}` has shape {list(shape)}. Pass [batch, length], with one value per token."
        )
    count, width = shape[0] or 0, shape[1] or 0
    if isinstance(source, Ragged) and source.longest is None:  # a single row, packed already
        width = len(source.values)
    for name, rows in given.items():
        if isinstance(rows, Ragged):
            # Only a padded mask can say where shorter rows belong.
            may_be_shorter = has_padded_mask or rows.missing is not None
            longest = width if rows.longest is None else rows.longest
            fits = longest <= width if may_be_shorter else longest == width
            if len(rows.lengths) != count or (count and not fits):
                raise mismatch(given, first, name)
    return first, (count, width)


def as_packed(given: Mapping[str, Rows], cu_seqlens: Any) -> dict[str, Rows]:
    """Replace each ragged argument by an empty stand-in with the shape that it has once joined."""
    joined = {
        name: rows
        for name, rows in given.items()
        if isinstance(rows, Ragged) and len(rows.lengths) != 1  # a single row is packed already
    }
    if not joined:
        return dict(given)
    width = max(
        (r.shape[-1] for r in given.values() if isinstance(r, Tensor) and r.ndim), default=0
    )
    vague = [rows.longest is None or rows.missing is not None for rows in joined.values()]
    if not width and any(vague):
        count = len(next(iter(joined.values())).lengths)
        spans = to_tensor("cu_seqlens", cu_seqlens).flatten().diff()
        width = shared_lengths([r for r in joined.values() if len(r.lengths) == count], spans)[1]
    sizes = {
        n: width if r.longest is None else max(width, len(r.values)) for n, r in joined.items()
    }
    return dict(given) | {name: torch.empty(size, device="meta") for name, size in sizes.items()}


def require_same_lengths(given: Mapping[str, Ragged], call: Call) -> None:
    """Compare the rows' lengths at the call where the host knows them, and else on the device."""
    names = list(given)
    for index, name in enumerate(names):
        for earlier in names[:index]:
            one, other = given[earlier], given[name]
            on_host = one.longest is not None and other.longest is not None
            device = one.lengths.device if on_host else call.device
            same = move(one.lengths, device) == move(other.lengths, device)
            differ = ~one.or_missing(other.or_missing(same)).all()
            if not on_host:  # it is the values that fail to fit their mask
                blamed = earlier if name == "mask" else name
                call.faults[blamed] = differ | call.faults.get(blamed, False)
            elif differ:
                raise mismatch(given, earlier, name)
            if one.missing is None:
                break  # the remaining ones were compared with this one


def shared_lengths(given: Collection[Ragged], fallback: Tensor | None = None) -> tuple[Tensor, int]:
    """Return the rows' lengths, and a number of slots that holds them all.

    A missing row takes its length from another argument, or else from a `fallback` on the CPU.
    """
    if complete := [rows for rows in given if rows.missing is None]:
        best = min(complete, key=lambda rows: rows.longest is None)
        return best.lengths, len(best.values)
    lengths = torch.stack([rows.lengths for rows in given]).amax(0)
    if fallback is not None and fallback.is_cpu and fallback.shape == lengths.shape:
        unknown = torch.stack([rows.missing for rows in given if rows.missing is not None]).all(0)
        lengths = fallback.long().clamp(min=0).where(unknown, lengths)
    return lengths, int(lengths.sum())
