"""The keys that belong to no single metric, and what earlier steps have settled about all keys.

`Times.values`, `ClosedStep` and `Progress` compute these keys. Each phase also has `time/<phase>`.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from rlmetrics._record.format import SUM
from rlmetrics._state.layout import FieldTotals
from rlmetrics.metrics._keys import Values
from rlmetrics.metrics._rewards.binary import FAILING_REWARDS, possible_failing_rewards
from rlmetrics.metrics._tokens import TRAINED_FRACTION

TIME_KEYS = {
    "step_time": "seconds per step on the slowest rank",
    "time/other": "the part of `step_time` in no phase",
    "time/paused": "seconds left out of `step_time`, as for validation and checkpoints",
    "throughput": "`total_num_tokens / step_time`",
    "samples_per_sec": "`num_samples / step_time`",
    "throughput_per_gpu": "`throughput` per trainer and sampler device",
    "generation_throughput_per_gpu": (
        "`num_gen_tokens` per second of `time/generation` and device that generates"
    ),
    "training_throughput_per_gpu": (
        "`total_num_tokens` per second of `time/training` and trainer device"
    ),
    "mfu": "`training_throughput_per_gpu * flops_per_token / peak_flops`",
    "peak_memory_gib": (
        "`torch.cuda.max_memory_allocated` on the largest rank. rlmetrics never resets it"
    ),
    "token_imbalance": "largest / mean `total_num_tokens` over ranks, without replicas",
    "generation_time_imbalance": "largest / mean generation time over ranks",
    "slowest_generation_rank": "the global rank with the longest generation",
}
RUN_KEYS = {
    "health_severity": "the run's verdict: 0 (ok), 1 (warning) or 2 (error)",
    "mismatch_severity": (
        "the diagnosis of the step on the same scale, or the worst of a row's steps"
    ),
    "cumulative_tokens": "`total_num_tokens` over the whole run, also across resumes",
    TRAINED_FRACTION.name: TRAINED_FRACTION.meaning,
    "refused_calls": "calls that were left out for bad input; absent if none",
}

# In the run record, this goes before a user's key that has the name of one of ours.
_ASIDE = "own/"
# The record's readers take these for the verdict and the totals, so no user's value may stand in.
_ONLY_OURS = re.compile("|".join([*RUN_KEYS, "time/.+", f"{SUM}[^/]+/[^/]+/[^/]+"]))


@dataclass(frozen=True)
class KeyHistory:
    """One loop's memory of its keys, so that no curve changes its meaning. Equal on all ranks.

    Attributes:
        failing_rewards: What a failure may be worth, if the rewards are binary. It is empty once
            they have proved to be shaped.
        ours: The keys of ours that have had data.
        users: The keys of the user's own values and metrics.
        shared: The names that both have.
    """

    failing_rewards: tuple[int, ...] = FAILING_REWARDS
    ours: frozenset[str] = frozenset()
    users: frozenset[str] = frozenset()
    shared: frozenset[str] = frozenset()

    def plus(self, rewards: FieldTotals | None, ours: Values, users: Values) -> "KeyHistory":
        """Return the history with one more step."""
        history = self
        if rewards is not None:
            failing = possible_failing_rewards(rewards, self.failing_rewards)
            history = replace(self, failing_rewards=failing)
        new_ours = {key for key in ours.keys() - self.ours if ours[key] is not None}
        if not new_ours and users.keys() <= self.users:
            return history
        all_ours, all_users = self.ours | new_ours, self.users.union(users)
        shared = frozenset(key for key in all_users if key in all_ours or _ONLY_OURS.fullmatch(key))
        return replace(history, ours=all_ours, users=all_users, shared=shared)

    def claims(self, users: Values) -> Values:
        """Add the user's keys that a step lacks. Ours of those names must not fill their gaps."""
        return dict.fromkeys(self.shared) | users

    def row(self, ours: Values, users: Values) -> Values:
        """A step as the checks and the run record see it. Here a shared name is ours."""
        row = dict(ours)
        for key, value in users.items():
            if value is None:
                continue
            name = key
            if key in self.ours or ours.get(key) is not None or _ONLY_OURS.fullmatch(key):
                while name in users:
                    name = _ASIDE + name
            row[name] = value
        return row

    def state(self) -> dict[str, Any]:
        return {"failing_rewards": list(self.failing_rewards), "shared": sorted(self.shared)}


def read_histories(state: Any) -> dict[str, KeyHistory]:
    """Read each loop's `KeyHistory.state()`."""
    try:
        return {str(loop): _read(stored) for loop, stored in state.items()}
    except (AttributeError, TypeError, LookupError):
        raise ValueError(f"The state's `keys` are damaged: {state!r:.200}.") from None


def _read(stored: Mapping[str, Any]) -> KeyHistory:
    failing = tuple(low for low in FAILING_REWARDS if low in stored["failing_rewards"])
    shared = frozenset(map(str, stored["shared"]))
    return KeyHistory(failing, shared, shared, shared)
