"""Small calls of tokens, rewards and own values whose tensors are on an accelerator.

Each is held for the price of one copy per tensor. Their values cannot be looked at, so a form whose
values could be wrong is either checked per call when they are joined, or not held at all.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlmetrics._devices import common_device, move
from rlmetrics._inputs.samples import is_not_binary
from rlmetrics._tracker import small_calls
from rlmetrics._tracker.small_calls import SmallCall
from rlmetrics.metrics._spec import MetricSpec

_MASKS = ("prompt_mask", "generation_mask", "env_mask")
_LENGTHS = ("prompt_lengths", "generation_lengths", "env_lengths")
_FLAGS = ("truncated", "passed", "sample_mask")


def recognise(spec: MetricSpec, arguments: Mapping[str, Any]) -> SmallCall | None:
    if type(spec) not in small_calls.JOINED_AS_NUMBERS or arguments.get("values", 0) is None:
        return None
    given: dict[Any, Any] = {name: x for name, x in arguments.items() if x is not None}
    group_size = given.pop("group_size", None)
    for name in given.keys() & {"by", "parts"}:
        if type(entries := given.pop(name)) is not dict:
            return None
        given |= {(name, key): x for key, x in entries.items() if x is not None}
    first = next((x for name, x in given.items() if type(name) is str), None)
    if first is None or not small_calls.is_plain(first) or first.is_cpu:
        return None
    device, count = first.device, len(first) if first.ndim else 1
    size = 1 if group_size is None else group_size
    if (
        not 0 < count <= small_calls.MAX_SAMPLES
        or type(size) is not int
        or size < 1
        or count % size
    ):
        return None
    columns = {name: _column(name, x, count, device) for name, x in given.items()}
    if any(x is None for x in columns.values()) or common_device([first]) != device:
        return None
    masks = {name: columns.pop(name) for name in _MASKS if name in columns}
    # Masks of one width are joined, since padding them would change `padding_fraction`.
    kind = tuple(
        (name, None) if type(x) is list else (name, x.dtype, x.shape[1:])
        for name, x in (columns | masks).items()
    )
    width = max((mask.shape[1] for mask in masks.values()), default=1)
    return SmallCall(
        (device, group_size, kind), device, count, width, count, masks, columns, group_size, True
    )


def _column(name: Any, value: Any, count: int, device: torch.device) -> Any:
    """An argument with one entry per sample, or `None` if its form is not joined."""
    is_label = name == "group_ids" or (type(name) is tuple and name[0] == "by")
    is_number = name in ("values", "rewards") or (type(name) is tuple and not is_label)
    if not isinstance(value, Tensor):
        if is_label:
            return small_calls.labels_of(value, count)
        numbers, check = small_calls.numbers_of(value, count), small_calls.VALUE_CHECKS.get(name)
        is_valid = is_number or (name != "weight" and check and all(map(check, numbers or ())))
        return numbers if is_valid else None
    if not small_calls.is_plain(value) or value.device != device:
        return None
    if name in _MASKS:
        fits = value.ndim == 2 and len(value) == count
        return value if fits and 0 < value.numel() <= small_calls.MAX_SLOTS else None
    if name == "weight":
        return value[None] if count == 1 and not value.ndim and value.dtype != torch.bool else None
    if not value.ndim and (is_label or name == "values"):
        value = value.expand(count)
    elif value.shape == (count, 1) and is_number and name != "values":
        value = value[:, 0]
    is_whole = value.dtype in small_calls.WHOLE_DTYPES and (is_label or name in _LENGTHS)
    is_known = is_number or is_whole or (name in _FLAGS and value.dtype == torch.bool)
    return value if is_known and value.shape == (count,) else None


def join(calls: Sequence[SmallCall]) -> tuple[dict[Any, Any], dict[str, Tensor]]:
    """Return the joined columns, and for each checked argument a bool per call that refuses it."""
    first, device = calls[0], calls[0].device
    columns: dict[Any, Any] = {n: torch.cat([c.tokens[n] for c in calls]) for n in first.tokens}
    for name, piece in first.samples.items():
        pieces = [call.samples[name] for call in calls]
        is_list = type(piece) is list
        columns[name] = list(itertools.chain(*pieces)) if is_list else torch.cat(pieces)
    is_bad = {}
    for name, column in columns.items():
        if name in _MASKS and column.dtype != torch.bool:
            is_bad[name], columns[name] = is_not_binary(column).any(1), column.bool()
        elif name in _LENGTHS and type(column) is not list:
            is_bad[name] = column < 0
        elif name == "weight":
            is_bad[name] = ~((column >= 0) & (column < math.inf))
    if not is_bad:
        return columns, {}
    counts = [call.count for call in calls]
    call_of = move(torch.from_numpy(np.arange(len(calls)).repeat(counts)), device)
    keep = columns.get("sample_mask", [True] * sum(counts))
    keep = move(torch.from_numpy(np.array(keep, bool)), device) if type(keep) is list else keep
    found = (torch.stack(list(is_bad.values())) & keep).long()
    faults = found.new_zeros(len(found), len(calls)).index_add_(1, call_of, found) > 0
    columns["sample_mask"] = keep & ~faults.any(0)[call_of]
    return columns, dict(zip(is_bad, faults, strict=True))
