"""Sorts a row's keys by slice, and fills in what the checks read from what the row has."""

import functools
import math
from collections.abc import Mapping

from rlmetrics._health.check import PART

LENGTH = "mean_gen_tokens_per_sample"
NO_SIGNAL = "zero_variance_group_fraction"
# The tracker gives the checks these three, and does not log them.
SPLIT = "health/has_split_groups"  # the slice holds only a part of each of its groups
PASS_RATE, GROUPS = "health/pass_rate", "health/groups"
# These are derived here.
SPREAD, TIME_PER_TOKEN, NONFINITE = "health/spread", "health/time_per_token", "health/nonfinite"
BAD_GRADIENTS, DUPLICATES = "health/bad_gradients", "duplicate_sample_fraction"
INVALID_LOGPROBS = "health/invalid_logprobs"  # their share of the tokens

# The keys that the checks read only by way of those.
SOURCES = (
    *("reward_std", "group_reward_std", "advantage_std", "advantage_min", "advantage_max"),
    *("loss", "total_num_tokens", "compared_tokens", "invalid_logprob_tokens"),
)

_ADVANTAGE_ROUNDING = 0.05  # equal rewards give standardised advantages of up to this size
_MUST_BE_FINITE = ("reward", "loss", "pg_loss", "ref_kl", "entropy")
_COUNTS_OF_INVALID = ("invalid_rewards", "loss_invalid", "pg_loss_invalid")
_LOOKED_AT = (*_MUST_BE_FINITE, *_COUNTS_OF_INVALID, BAD_GRADIENTS, INVALID_LOGPROBS)


def by_scope(row: Mapping[str, float | None]) -> dict[str, dict[str, float]]:
    """The whole run's scope is "". The others are as `by_env/math` and `reward_part/format`."""
    whole: dict[str, float] = {}
    scopes = {"": whole}
    for key, value in row.items():
        if value is None:
            continue
        if (place := _place(key)) is None:
            whole[key] = value
        else:
            scopes.setdefault(place[0], {})[place[1]] = value
            if place[1] == "reward_part":
                whole[key] = value
    if GROUPS in whole and whole[GROUPS] == whole.get("health/rewards"):
        # With one sample per prompt, as in PPO, every group is flat and that means nothing.
        for scope in scopes.values():
            scope.pop(NO_SIGNAL, None)
            scope.pop("group_reward_std", None)
    _derive(whole)
    return scopes


@functools.lru_cache(maxsize=1 << 15)
def _place(key: str) -> tuple[str, str] | None:
    if key.startswith("by_") and key.count("/") > 1:
        axis, name, rest = key.split("/", 2)
        return f"{axis}/{name}", rest
    return (key, "reward_part") if key.startswith(PART) and not key.endswith("_invalid") else None


def where_of(scope: str) -> dict[str, str | int]:
    if scope.startswith(PART):
        return {"part": scope.removeprefix(PART)}
    axis, _, name = scope.removeprefix("by_").partition("/")
    return {axis: name} if scope else {}


def nonfinite_keys(row: Mapping[str, float]) -> list[str]:
    found = [key for key in _MUST_BE_FINITE if not math.isfinite(row.get(key, 0))]
    return found + [key for key in _COUNTS_OF_INVALID if row.get(key, 0) > 0]


def _derive(row: dict[str, float]) -> None:
    get = row.get
    has_range = "reward_max" in row and "reward_min" in row
    if "reward_std" in row or "group_reward_std" in row:
        row[SPREAD] = get("reward_std", get("group_reward_std", 0))
    elif has_range:
        row[SPREAD] = (row["reward_max"] - row["reward_min"]) / 3
    if NO_SIGNAL not in row:
        _derive_no_signal(row)
    if "step_time" in row and (tokens := get("total_num_tokens") or get(LENGTH)):
        row[TIME_PER_TOKEN] = row["step_time"] / tokens
    if "grad_norm" in row or "invalid_grad_norms" in row:
        is_bad = not math.isfinite(get("grad_norm", 0)) or get("invalid_grad_norms", 0) > 0
        row[BAD_GRADIENTS] = float(is_bad)
    if (invalid := get("invalid_logprob_tokens", -1)) >= 0 and get("compared_tokens", -1) >= 0:
        row[INVALID_LOGPROBS] = invalid / max(1, invalid + row["compared_tokens"])
    if any(key in row for key in _LOOKED_AT):
        row[NONFINITE] = float(bool(nonfinite_keys(row)))


def _derive_no_signal(row: dict[str, float]) -> None:
    """A row may show only whether any of its groups had a signal."""
    spread = row.get("group_reward_std", row.get("advantage_std"))
    if spread is not None:
        is_flat = spread == 0
    elif "advantage_max" in row and "advantage_min" in row:
        spread = row["advantage_max"] - row["advantage_min"]
        # Advantages that are not standardised have the rewards' own size.
        is_flat = spread <= _ADVANTAGE_ROUNDING * min(1.0, row.get(SPREAD, 0.0))
    elif (spread := row.get(SPREAD)) is not None:
        is_flat = spread == 0
    else:
        return
    if spread == spread:
        row[NO_SIGNAL] = float(is_flat)
        if is_flat and row.get("reward_max", 0) > row.get("reward_min", 0):
            row["health/flat_batch"] = 1.0  # of several groups, since their rewards differ
