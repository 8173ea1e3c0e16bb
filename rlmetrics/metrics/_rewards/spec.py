"""Statistics of rewards and of their groups."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from rlmetrics import _validate
from rlmetrics._inputs.call import Call
from rlmetrics._inputs.convert import By, Data
from rlmetrics._inputs.slices import Slices
from rlmetrics._state.fields import Max, Min, Moments, Sum
from rlmetrics._state.layout import FieldTotals, Layout
from rlmetrics._state.measurement import DeviceRows, Measurement
from rlmetrics._state.sketch import COUNT
from rlmetrics._state.snapshot import Snapshot
from rlmetrics._state.table import Table, TableName
from rlmetrics._tensors import masked_max, masked_min, masked_moments
from rlmetrics.metrics._keys import Key
from rlmetrics.metrics._own_values.spec import own_value_spec
from rlmetrics.metrics._rewards.binary import BETWEEN_FAIL_AND_PASS
from rlmetrics.metrics._rewards.groups import group_fields, summarise_rows
from rlmetrics.metrics._rewards.inputs import RewardBatch, checked_rewards, read_rewards
from rlmetrics.metrics._rewards.open_groups import OPEN, OPEN_GROUP, TOO_MANY, fresh_ids, groups_of
from rlmetrics.metrics._spec import BuiltinSpec, main_layout, sums

PART = "reward_part/"
# An entry of the totals, for a slice too: whether it is known of every sample if it passed.
ALL_ARE_JUDGED = "all are judged"
MAX_PASS_KS = 1024
LARGEST_PASS_K = 1 << 20


def _per_group(totals: FieldTotals, total: float, groups: float) -> float | None:
    return None if totals.get(TOO_MANY) else total / groups


def _judged_share(totals: FieldTotals, field: str) -> float | None:
    are_all_judged = totals["judged_groups"] == totals["groups"]
    return _per_group(totals, totals[field], totals["groups"]) if are_all_judged else None


def _pass_at(k: int, place: int) -> Key:
    return Key(
        f"pass_at_{k}",
        "`1 - C(n - c, k) / C(n, k)` for `c` passes among `n`, over groups with `n >= k`",
        lambda t: _per_group(t, t["pass_chances"].item(place), t["large_groups"].item(place)),
        per_slice=True,
    )


def _all_samples_are_placed(totals: FieldTotals) -> bool:
    """False for a state of an earlier release, and for a step with too many groups."""
    return bool(totals["grouped_samples"] + totals["ungrouped"].count == totals["reward"].count)


def _reward_stderr(totals: FieldTotals) -> float | None:
    """A group's mean has the weight `n^2`, and a sample without a group is a group of one."""
    mean, groups = totals["reward"].mean, totals["groups"] + totals["ungrouped"].count
    if not _all_samples_are_placed(totals):
        return None
    parts = [totals[name] for name in ("group_means", "ungrouped") if totals[name].count]
    squares = sum(part.count * (part.variance + (part.mean - mean) ** 2) for part in parts)
    squares *= totals["smallest"] < totals["largest"]  # the mean of equal rewards may be rounded
    return math.sqrt(groups / (groups - 1) * squares) / float(totals["reward"].count)


def _pass_stderr(k: int, place: int) -> Key:
    def value(totals: FieldTotals) -> float | None:
        groups, chances = totals["large_groups"].item(place), totals["pass_chances"].item(place)
        squares = totals["pass_squares"].item(place)
        spread = squares - chances * chances / groups
        stderr = math.sqrt(spread * (spread > 1e-14 * squares) / (groups - 1) / groups)
        return abs(stderr) if _all_samples_are_placed(totals) else None

    meaning = "the groups' sample standard deviation of pass@k, over the root of their number"
    return Key(f"pass_at_{k}_stderr", meaning, value)


_KEYS = (
    Key("reward", "mean reward per sample", lambda t: t["reward"].mean, per_slice=True),
    Key(
        "reward_std",
        "population standard deviation of the rewards",
        lambda t: t["reward"].std,
        per_slice=True,
    ),
    Key(
        "reward_stderr",
        "standard error of the reward: `sqrt(G / (G - 1) * sum((S - n * reward)^2)) / N` over `G` "
        "groups and `N` samples, where a group has `n` samples and the sum `S`. A sample without a "
        "group is a group of one",
        _reward_stderr,
    ),
    Key("reward_min", "smallest reward", lambda t: t["smallest"]),
    Key("reward_max", "largest reward", lambda t: t["largest"]),
    Key(
        "invalid_rewards",
        "rewards that are not finite",
        lambda t: int(t["samples"] - t["reward"].count),
        why_invalid="rewards are NaN or infinite",
    ),
    Key(
        "zero_variance_group_fraction",
        "share of groups whose rewards are all equal",
        lambda t: _per_group(t, t["flat_groups"], t["groups"]),
        per_slice=True,
    ),
    Key(
        "group_reward_std",
        "mean over groups of their population standard deviation",
        lambda t: _per_group(t, t["group_std"], t["groups"]),
    ),
)
_PASSING_GROUP_KEYS = (
    Key(
        "all_pass_group_fraction",
        "share of groups in which every sample passes",
        lambda t: _judged_share(t, "passing_groups"),
    ),
    Key(
        "all_fail_group_fraction",
        "share of groups in which no sample passes",
        lambda t: _judged_share(t, "failing_groups"),
    ),
)


@dataclass(frozen=True)
class RewardSpec(BuiltinSpec):
    pass_k: Sequence[int] = (1, 2, 4, 8)
    pass_threshold: float | None = None

    name = "rewards"
    slice_fields = (
        *("groups", "flat_groups", "given_verdicts"),
        *("pass_chances", "large_groups", "reward"),
    )

    def __post_init__(self) -> None:
        given = _validate.items("pass_k", self.pass_k, most=MAX_PASS_KS)
        self._set(
            pass_k=tuple(sorted({_validate.count("pass_k", k, most=LARGEST_PASS_K) for k in given}))
        )
        if self.pass_threshold is not None:
            self._set(pass_threshold=_validate.number("pass_threshold", self.pass_threshold))

    @cached_property
    def layout(self) -> Layout:
        per_k = (len(self.pass_k),)
        return main_layout(
            *sums("samples", "groups", "flat_groups", "group_std"),
            # A state of the first release has groups of which these two are not known.
            *sums("judged_groups", "passing_groups", "failing_groups"),
            *sums("grouped_samples", "passes", "given_verdicts"),
            *(Sum(name, per_k) for name in ("pass_chances", "pass_squares", "large_groups")),
            *(Max("largest"), Min("smallest")),
            *(Moments("reward"), Moments("group_means"), Moments("ungrouped")),
        )

    @cached_property
    def keys(self) -> Sequence[Key]:  # type: ignore[override]
        per_k = (key(k, at) for key in (_pass_at, _pass_stderr) for at, k in enumerate(self.pass_k))
        return (*_KEYS, *_PASSING_GROUP_KEYS, *per_k)

    def is_passing_defined(self, totals: FieldTotals) -> bool:
        """Whether the user has said what passing means, for every sample of these totals."""
        return self.pass_threshold is not None or totals["given_verdicts"] == totals["reward"][0]

    def pass_rate(self, totals: FieldTotals) -> float | None:
        """The share of samples that pass, if the user has said what passing means."""
        count = float(totals["reward"][0])
        return totals["passes"] / count if count and self.is_passing_defined(totals) else None

    def keys_for(self, totals: FieldTotals) -> Sequence[Key]:
        """The keys about passing need binary rewards, or the user's word on what passes."""
        return self.keys if totals[ALL_ARE_JUDGED] or self.is_passing_defined(totals) else _KEYS

    def layout_of(self, part: str, *, sliced: bool) -> Layout | None:
        return {OPEN: OPEN_GROUP, TOO_MANY: COUNT}.get(part) or super().layout_of(
            part, sliced=sliced
        )

    def measure(
        self,
        rewards: Data,
        *,
        group_size: int | None = None,
        group_ids: Data | str | int | None = None,
        parts: Mapping[str, Data] | None = None,
        passed: Data | None = None,
        by: By | None = None,
        sample_mask: Data | None = None,
    ) -> Call:
        return read_rewards(rewards, group_size, group_ids, parts, passed, sample_mask).read_by(by)

    def summarise(self, call: Call) -> Measurement:
        threshold = BETWEEN_FAIL_AND_PASS if self.pass_threshold is None else self.pass_threshold
        batch, group_size = checked_rewards(call, threshold), call.options["group_size"]
        samples, slices, has_verdicts = batch.samples, call.slices, "passed" in call.columns
        scores, valid, verdicts = batch.rewards, batch.valid, batch.passed
        found = {
            "samples": samples.keep.sum(),
            "reward": masked_moments(scores, valid),
            "largest": masked_max(scores, valid),
            "smallest": masked_min(scores, valid),
            "passes": (verdicts & valid).sum(),
        }
        if has_verdicts:
            found["given_verdicts"] = found["reward"][0]
        if group_size is not None:
            rows = (x.reshape(-1, group_size) for x in (scores, valid, verdicts))
            per_group = group_fields(summarise_rows(*rows), self.pass_k, largest=group_size)
            found["group_means"] = Moments("group_means").merge_calls(per_group.pop("group_means"))
            found |= {name: values.sum(0) for name, values in per_group.items()}
        elif batch.group_ids is None:
            found["ungrouped"] = found["reward"]
        elif isinstance(batch.has_group, torch.Tensor):
            found["ungrouped"] = masked_moments(scores, valid & ~batch.has_group)

        measured = [self._main_part(found, samples.device)]
        if slices:
            per_sample = {"reward": masked_moments(scores[:, None], valid[:, None])}
            if has_verdicts:
                per_sample["given_verdicts"] = per_sample["reward"][:, 0]
            measured += self._slice_parts(slices, per_sample)
        if batch.group_ids is not None or (group_size is not None and slices):
            measured += self._open_groups(batch, group_size, slices)
        for name, values in batch.parts.items():
            metric = own_value_spec(PART + name)
            applies = samples.keep & (values == values)
            measured += metric.parts(values[:, None], applies[:, None], samples, slices)
        return Measurement(samples.device, measured, samples.faults)

    def close_groups(self, snapshot: Snapshot) -> Snapshot:
        """Once a step has been gathered, its groups are whole, and become sums like any other."""
        if not any(name.part == OPEN for name in snapshot.tables):
            return snapshot
        changed = Snapshot.of(
            (TableName(self.name, axis=name.axis), self._closed(table, sliced=bool(name.axis)))
            if name.part == OPEN
            else (name, table)
            for name, table in snapshot.tables.items()
            if name.metric == self.name
        )
        others = snapshot.only(lambda name: name.metric != self.name)
        return Snapshot({**others.tables, **changed.tables})

    def _open_groups(
        self, batch: RewardBatch, group_size: int | None, slices: Slices
    ) -> Iterator[DeviceRows]:
        """Give each sample's share of its group, to be merged by id."""
        samples, rewards = batch.samples, batch.rewards
        counted = batch.valid & batch.has_group
        share = {
            "passes": batch.passed & counted,
            "largest": rewards.where(counted, -math.inf),
            "smallest": rewards.where(counted, math.inf),
            "reward": masked_moments(rewards[:, None], counted[:, None]),
        }
        rows = OPEN_GROUP.pack(share, samples.device, (samples.count,))
        name, ids = TableName(self.name, OPEN), batch.group_ids
        if ids is not None:
            yield DeviceRows(name, OPEN_GROUP, rows, items=ids)
        else:  # adjacent groups are whole already, but not their shares of a slice
            ids = fresh_ids(samples.count, group_size or 1, samples.device)
        yield from slices.parts(name, OPEN_GROUP, rows, ids)

    def _closed(self, table: Table, *, sliced: bool) -> Table:
        groups = groups_of(table)
        fields = group_fields(groups, self.pass_k, largest=int(groups.moments[:, 0].max()))
        layout = self.slice_layout if sliced else self.layout
        rows = layout.pack(fields, groups.moments.device, (len(table),)).numpy()
        return Table(layout, rows, table.labels, table.codes, np.zeros_like(table.items))
