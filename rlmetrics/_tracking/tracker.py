"""`RLTracker`: all metric families and the clock, reported with one collective per step."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn

from rlmetrics import _checks, _sync
from rlmetrics._compile import never_traced
from rlmetrics._diagnosis.result import DEFAULT_KL_BANDS, Diagnosis
from rlmetrics._inputs.convert import Data
from rlmetrics._tracking.naming import name_keys
from rlmetrics._tracking.recorder import Recorder, end_step
from rlmetrics._tracking.report import Report
from rlmetrics._tracking.run_totals import RunTotals
from rlmetrics._tracking.settings import DEFAULT_PHASES, Settings
from rlmetrics._tracking.stopwatch import PAUSED
from rlmetrics._warnings import WarnOnce
from rlmetrics.metrics._values import warn_of_invalid


class RLTracker(_sync.HoldsProcessGroup):
    """Records a training loop's metrics on the device, and reduces them over the ranks each step.

    Call `record_*` any number of times, then `step()` on every rank. The clock starts here.

    Args:
        prefix: Put before every key.
        rename: New names for keys, or `None` to drop one. `{"reward": "score"}` keeps the prefix;
            `{"train/reward": "critic/score"}` replaces the whole name.
        phases: The names that `phase` accepts.
        num_devices: The trainer's GPUs. By default, the size of the process group.
        num_sampler_devices: GPUs that only generate; 0 if generation shares the trainer's.
        process_group: The ranks to reduce over. By default, all.
        is_replica: Another rank records this same data, as under tensor parallelism. This one
            then gives only its times and gradients.
        tail_ratio, compile: See `LogprobMismatch`.
        clip_low, clip_high: See `PolicyStats`.
        pass_k, pass_threshold: See `RewardStats`.
        kl_bands: Noise is "ok" up to the first KL, and a "warning" up to the second.
        flops_per_token, peak_flops: The training FLOPs per token and one device's peak FLOP/s,
            for `mfu`.
        clock: Returns seconds. With the default one, CUDA work is timed by events.

    >>> tracker = RLTracker()
    >>> with tracker.phase("reward"):
    ...     tracker.record_rewards([0.0, 1.0, 1.0, 1.0], group_size=2)
    >>> tracker.step()["train/reward"]
    0.75
    """

    def __init__(
        self,
        *,
        prefix: str = "train/",
        rename: Mapping[str, str | None] | None = None,
        phases: Sequence[str] = DEFAULT_PHASES,
        num_devices: int | None = None,
        num_sampler_devices: int = 0,
        process_group: Any = None,
        is_replica: bool = False,
        tail_ratio: float = 0.01,
        clip_low: float = 0.2,
        clip_high: float = 0.2,
        pass_k: Sequence[int] = (1, 2, 4, 8),
        pass_threshold: float = 0.0,
        kl_bands: Sequence[float] = DEFAULT_KL_BANDS,
        flops_per_token: float | None = None,
        peak_flops: float | None = None,
        compile: bool = False,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        if not isinstance(prefix, str):
            raise ValueError(f'`prefix` must be a string such as "train/" or "", got {prefix!r}.')
        self.process_group = _sync.check_group(process_group)
        self._settings = Settings(
            phases=phases,
            num_devices=num_devices,
            num_sampler_devices=num_sampler_devices,
            is_replica=is_replica,
            tail_ratio=tail_ratio,
            clip_low=clip_low,
            clip_high=clip_high,
            pass_k=pass_k,
            pass_threshold=pass_threshold,
            kl_bands=_checks.kl_bands(kl_bands),
            flops_per_token=flops_per_token,
            peak_flops=peak_flops,
            compile=compile,
            clock=clock,
        )
        self._recorder = Recorder(self._settings)
        self._prefix = prefix
        metrics = self._recorder.metrics
        blank = Report(self._settings, metrics, states={n: m._empty for n, m in metrics.items()})
        self._keys = (*blank.values, "cumulative_tokens")
        self._names = name_keys(self._keys, self._prefixes(), rename)
        self._totals = RunTotals()
        self._last = Report(self._settings, metrics)
        self._last_with_logprobs: Report | None = None
        self._warn = WarnOnce()
        self.start()

    def record_tokens(
        self,
        *,
        prompt_mask: Data | None = None,
        prompt_lengths: Data | None = None,
        generation_mask: Data | None = None,
        generation_lengths: Data | None = None,
        env_mask: Data | None = None,
        env_lengths: Data | None = None,
        truncated: Data | None = None,
        sample_mask: Data | None = None,
        cu_seqlens: Data | None = None,
    ) -> None:
        """Count a rollout's tokens, once. See `TokenCounts.update`."""
        self._record("tokens", locals())

    def record_logprobs(
        self,
        trainer_logprobs: Data,
        sampler_logprobs: Data,
        mask: Data | None = None,
        *,
        sample_mask: Data | None = None,
        cu_seqlens: Data | None = None,
        prompt_mask: Data | None = None,
        policy_lag: Data | float | None = None,
    ) -> None:
        """Compare both sides' log-probs of the sampled tokens. See `LogprobMismatch.update`."""
        self._record("logprobs", locals())

    def record_logits(
        self,
        trainer_logits: Data,
        sampler_logits: Data,
        mask: Data | None = None,
        *,
        sample_mask: Data | None = None,
        cu_seqlens: Data | None = None,
    ) -> None:
        """Compare both sides over the whole vocabulary. See `LogitDivergence.update`."""
        self._record("logits", locals())

    def record_policy(
        self,
        *,
        logprobs: Data | None = None,
        old_logprobs: Data | None = None,
        ref_logprobs: Data | None = None,
        advantages: Data | None = None,
        entropy: Data | None = None,
        mask: Data | None = None,
        sample_mask: Data | None = None,
        cu_seqlens: Data | None = None,
    ) -> None:
        """Record the inputs of a policy update. See `PolicyStats.update`."""
        self._record("policy", locals())

    def record_rewards(
        self, rewards: Data, *, group_size: int | None = None, sample_mask: Data | None = None
    ) -> None:
        """Record one reward per sample, in whole groups. See `RewardStats.update`."""
        self._record("rewards", locals())

    def record_gradients(
        self, module: nn.Module, *, loss_scale: float | Tensor | None = None
    ) -> None:
        """Record the gradient norm, once per update and before clipping. See `GradNorm.update`."""
        self._record("gradients", locals())

    def phase(self, name: str) -> AbstractContextManager[None]:
        """Time a block as `time/<name>`. A nested phase's time goes to the inner one."""
        if name not in self._settings.phases:
            raise ValueError(
                f"The phase {name!r} is not declared. Use one of {self._settings.phases}, or add "
                "it to `phases` on every rank."
            )
        return self._recorder.stopwatch.phase(name)

    def paused(self) -> AbstractContextManager[None]:
        """Keep a block out of `step_time`, and report it as `time/paused`."""
        return self._recorder.stopwatch.phase(PAUSED)

    def start(self) -> None:
        """Restart the step's clock, to leave set-up out of it. Recorded data is kept."""
        self._recorder.stopwatch.restart()

    @never_traced
    def step(self) -> dict[str, int | float]:
        """End the step, and return its logs. Every rank must call this, and gets the same logs."""
        logs = self._logs(self._end_step())
        self.start()
        return logs

    def diagnose(self) -> Diagnosis:
        """Say why sampler and trainer disagreed in the last step. It does not communicate."""
        return self._last.diagnosis

    def summary(self) -> str:
        """Describe the run in a few lines: tokens, throughput, times and the latest diagnosis."""
        latest = self._last_with_logprobs
        return self._totals.summary(None if latest is None else latest.diagnosis)

    def state_dict(self) -> dict[str, Any]:
        """Return the run's totals as plain values. It does not communicate."""
        return self._totals.state()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from saved totals, on any number of ranks, and restart the clock."""
        self._totals = RunTotals.from_state(state_dict)
        self.start()

    def _prefixes(self) -> Sequence[str]:
        return [self._prefix]

    @never_traced
    def _record(self, family: str, arguments: Mapping[str, Any]) -> None:
        metric = self._recorder.metrics[family]
        metric.update(**{name: value for name, value in arguments.items() if name != "self"})

    def _end_step(self) -> Report:
        (report,) = end_step([self._recorder], self.process_group)
        self._totals.add(report)
        self._last = report
        if "logprobs" in report.states:
            self._last_with_logprobs = report
        warn_of_invalid(report.values, self._warn, self.process_group)
        return report

    def _logs(self, report: Report, prefix: str | None = None) -> dict[str, int | float]:
        """Name a report's values: the training loop's, unless another loop's prefix is given."""
        values = report.values
        if prefix is None and ("tokens" in report.states or self._totals.cumulative_tokens):
            values = values | {"cumulative_tokens": self._totals.cumulative_tokens}
        names = self._names[self._prefix if prefix is None else prefix]
        return {names[k]: value for k, value in values.items() if value is not None and k in names}
