"""The metrics, the diagnosis and the run record for verl.

For its default trainer, put this line in the launch script:

    export VERL_USE_EXTERNAL_MODULES=rlmetrics.callbacks.verl

verl then imports this module in each of its processes. So it imports neither verl nor Lightning.
"""

import os
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from rlmetrics import RLTracker
from rlmetrics.callbacks.verl._hook import hook_trainer_once_imported
from rlmetrics.callbacks.verl._rollout import PREFIX, from_data_proto
from rlmetrics.callbacks.verl._step import record_rollout, times_of
from rlmetrics.callbacks.verl._unsupported import warn_where_unsupported
from rlmetrics.extend import Run

__all__ = ["compute_metrics"]

# A tracker that is made for one call knows neither the run nor its GPUs, and has no clock.
_KEYS_OF_A_JOB = (
    *("cumulative_tokens", "peak_memory_gib", "throughput_per_gpu"),
    *("generation_throughput_per_gpu", "training_throughput_per_gpu"),
)
_TIMED_KEYS = ("step_time", "time/other", "throughput", "samples_per_sec")


def compute_metrics(
    batch: Any,
    timing_raw: Mapping[str, float] | None = None,
    *,
    tracker: RLTracker | None = None,
    by: Sequence[str] | None = None,
    reward_parts: Mapping[str, Sequence[Any]] | None = None,
    policy_lag: Sequence[float] | float | None = None,
    bypass_mode: bool | None = None,
    global_steps: int | None = None,
) -> dict[str, int | float]:
    """Record a padded `DataProto` as one step, and return its logs.

    Args:
        timing_raw: verl's timers, with `step`. They replace the tracker's clock.
        tracker: Keep one over the run, for its settings, totals, `diagnose()` and run record.
            Without it, the keys are under `rlmetrics/`, and those per GPU are left out.
        by: Entries of `non_tensor_batch` to slice by. By default `data_source`, if it is there.
        reward_parts: verl's `reward_extra_infos_dict`. By default, the entries that
            `meta_info["reward_extra_keys"]` names. Those that are no numbers are left out.
        bypass_mode: `old_log_probs` is a copy of the sampler's, so no mismatch is logged. By
            default, that is assumed if they are equal in every bit.
        global_steps: The step's number in the run record. By default, steps count from 0.
    """
    if timing_raw and "step" not in timing_raw:
        raise ValueError(
            f"`timing_raw` has {list(timing_raw)}, but no 'step'. Call this after verl's `step` "
            "timer has ended, or leave `timing_raw` out."
        )
    if global_steps is not None and not (isinstance(global_steps, Integral) and global_steps >= 0):
        raise ValueError(f"`global_steps` must be an integer of at least 0, got {global_steps!r}.")
    if tracker is None:
        unknown = [*_KEYS_OF_A_JOB, *(() if timing_raw else _TIMED_KEYS)]
        tracker = RLTracker(prefix=PREFIX, rename=dict.fromkeys(unknown))
    run = Run.around(tracker)
    rollout = from_data_proto(batch, by, reward_parts, policy_lag, bypass_mode)
    if rollout.may_have_rejections:
        run.warn(
            "rejections",
            "`response_mask` leaves out tokens that have the sampler's log-probs. If rejection "
            "sampling did that, the gap is understated and they count as a tool's. Copy "
            '`response_mask` to `batch.batch["loss_mask"]` before the rollout correction.',
        )
    times = times_of(timing_raw, waits_for_rollouts=False) if timing_raw else {}
    with run.all_or_nothing() as draft:
        record_rollout(draft, rollout)
    return run.end_step(number=global_steps, **times)


if __name__ in os.environ.get("VERL_USE_EXTERNAL_MODULES", "").split(","):
    hook_trainer_once_imported()
    warn_where_unsupported()
