"""Rewards, with their parts, their verdicts and their groups."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlmetrics import _validate
from rlmetrics._devices import common_device, move
from rlmetrics._inputs.call import Call, entries_of
from rlmetrics._inputs.convert import to_tensor
from rlmetrics._inputs.samples import Samples, one_each
from rlmetrics._inputs.slices import group_ids_of
from rlmetrics._tensors import is_finite
from rlmetrics.metrics._own_values.spec import check_name

MAX_PARTS = 256


class RewardBatch(NamedTuple):
    """Each tensor has one entry per sample. The rewards are float64."""

    rewards: Tensor
    valid: Tensor
    passed: Tensor
    group_ids: Tensor | None
    has_group: Tensor | bool
    parts: dict[str, Tensor]
    samples: Samples


def read_rewards(
    rewards: Any,
    group_size: Any,
    group_ids: Any,
    parts: Any,
    passed: Any,
    sample_mask: Any,
) -> Call:
    values = per_sample("rewards", rewards)
    if values.ndim != 1:
        raise ValueError(
            f"`rewards` has shape {list(values.shape)}. Pass one reward per sample, with "
            "shape [batch]: sum per-token rewards, or flatten groups and give `group_size`."
        )
    if group_size is not None and group_ids is not None:
        raise ValueError("Pass one of `group_size` and `group_ids`; got both.")
    if group_size is not None and len(values) % _validate.count("group_size", group_size):
        raise ValueError(
            f"`rewards` has {len(values)} samples, which `group_size={group_size}` does not "
            "divide. Record whole groups with their samples adjacent, or pass `group_ids`."
        )
    parts = {} if parts is None else parts
    if not isinstance(parts, Mapping) or len(parts) > MAX_PARTS:
        raise TypeError(
            f"`parts` must be a dict of at most {MAX_PARTS} named rewards, as "
            f'{{"format": scores}}, got a {type(parts).__name__}.'
        )
    device = common_device([values, sample_mask, passed, group_ids, *parts.values()])
    call = Call("rewards", values.shape, device, sample_mask)
    call.columns["rewards"], call.options["group_size"] = values, group_size
    if passed is not None:
        call.read_column("passed", per_sample("passed", passed))
    call.read_labels("group_ids", group_ids)
    for name, part in parts.items():
        if part is not None:
            argument = f"parts[{name!r}]"
            part = one_each(argument, per_sample(argument, part), call.count, call.describe)
            call.columns["parts", check_name("parts", name)] = part
    return call


def checked_rewards(call: Call, pass_threshold: float) -> RewardBatch:
    """Check the values of a call from `read_rewards`, and judge its samples."""
    samples, given = call.samples, call.column("rewards")
    values = given.double()
    is_there = is_finite(values)
    if "passed" not in call.columns:
        # Compared in the rewards' own precision, where 0.1 is not above a threshold of 0.1.
        verdicts = (given if given.is_floating_point() else values) > pass_threshold
    elif (verdicts := call.column("passed")).dtype != torch.bool:
        # A sample without a reward needs no verdict.
        samples.require("passed", (verdicts == 0) | (verdicts == 1) | ~is_there)
    samples.drop_refused()
    ids = has_group = None
    if "group_ids" in call.labels:
        ids, has_group = group_ids_of(call.labels["group_ids"], call.device)
    return RewardBatch(
        values,
        samples.keep & is_there,
        verdicts.bool(),
        ids,
        True if has_group is None else has_group,
        {name: move(part, call.device) for name, part in entries_of(call.columns, "parts")},
        samples,
    )


def per_sample(name: str, values: Any) -> Tensor:
    """Convert one value per sample. A reward model gives them as `[batch, 1]`."""
    tensor = to_tensor(name, values)
    return tensor[:, 0] if tensor.shape[1:] == (1,) else tensor
