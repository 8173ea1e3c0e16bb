"""`RLTracker`: all metrics and the clock, reported with one collective per step."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

from rlmetrics._compile import never_traced
from rlmetrics._diagnosis.detector import Detector
from rlmetrics._diagnosis.result import Diagnosis
from rlmetrics._health.check import Check
from rlmetrics._health.result import Health
from rlmetrics._state.collective import check_group
from rlmetrics._state.snapshot import Snapshot
from rlmetrics._tracker.closed_step import ClosedStep
from rlmetrics._tracker.evaluation import OpenEvaluation
from rlmetrics._tracker.open_step import OpenStep
from rlmetrics._tracker.recording import Recording
from rlmetrics._tracker.run_state import Logs, RunState
from rlmetrics._tracker.settings import LogDir, OnAlarm, OnBadInput, Settings, check_loop
from rlmetrics.metrics._policy import ClipLevel
from rlmetrics.metrics._spec import MetricSpec


class Evaluation(Recording):
    """What `RLTracker.evaluate` gives. It has the tracker's `record_*`, `merge` and `phase`."""

    def __init__(self, run: RunState, evaluation: OpenEvaluation) -> None:
        super().__init__(run, evaluation)
        self._logs: Logs = {}

    @property
    def logs(self) -> Logs:
        """The evaluation's keys, once its block has ended."""
        self._ended()
        return self._logs

    def diagnose(self) -> Diagnosis:
        """Say why sampler and trainer disagreed in the evaluation, once its block has ended."""
        return self._ended().diagnosis

    def _ended(self) -> ClosedStep:
        if not self._evaluation or not self._evaluation.results:
            raise RuntimeError("The evaluation has no result yet. Read it after its `with` block.")
        return self._evaluation.results[0]


class RLTracker(Recording):
    """Records a training loop's metrics on the device, and reduces them over the ranks each step.

    Call `record_*` any number of times, then `step()` on every rank. The clock starts here.
    Any thread or asyncio task may record at any time.

    Args:
        on_alarm: `"warn"` warns once when an incident begins or worsens. `"stop"` also ends the run
            at an error: an adapter saves the stopped state beside the checkpoints, and in your own
            loop, `step()` raises `RunStopped`. `"ignore"` stays silent. A function is called with
            each finding, when it is raised and when it clears. It runs in a thread on the first
            rank, and the step waits up to 3 s for it.
        mute: Causes that raise no alarm, such as `["truncated"]` for an intended length limit.
            `"mismatch"` mutes all causes of the diagnosis. `diagnose()` still names them.
        kl_bands: Noise between sampler and trainer is `ok` up to the first KL, a `warning` up to
            the second, and an `error` above.
        diagnose: `False` saves the cost of diagnosing each step. The size of the gap between
            sampler and trainer is still checked, as the cause `mismatch`.
        prefix: The text before every key. The default is `"rlmetrics/train/"` under TRL, and
            `"rlmetrics/"` under verl.
        keys: Globs that choose the logged keys by their names without the prefix, as
            `["reward*", "!reward_m*"]`. The last glob that matches decides, and `!` leaves keys
            out. With only `!` globs, all other keys stay. The health checks and the run record
            still see every key.
        rename: New names for keys. `{"reward": "score"}` keeps the prefix, in every loop and slice.
            `{"train/reward": "critic/score"}` replaces the whole name. `None` drops a key. A new
            name hides a built-in key of that name, with one warning if that key has data.
        max_slices: How many values of an axis in `by` get keys. Later ones are pooled as `other`.
        log_dir: The run record goes into its subfolder `rlmetrics`, and any text into `_rlmetrics`.
            By default, a tracker writes no record, and an adapter uses the trainer's folder.
            `False` turns the record off.
        keep_samples: `True` keeps the ids of the tokens with the largest gaps, and makes the
            adapters keep a few completions for the report. With `None`, only your own calls of
            `record_samples` keep any text. `False` keeps none at all.
        on_bad_input: `"raise"`, or `"warn"` to leave the call out and count it in `refused_calls`.
            By default, a tracker raises and an adapter warns.
        pass_k: The values of k for pass@k: at most 1,024 of them, each up to 2^20.
        pass_threshold: A sample passes if its reward is above this, unless `passed` is given.
            With neither, pass@k is logged only while all rewards have been 0 or 1, or all -1 or 1.
        clip_low, clip_high: The loss clips the ratio to `[1 - clip_low, 1 + clip_high]`.
        clip_level: `"sequence"` is for GSPO. A sample's ratio is then `exp(mean log-ratio)`, and
            the `clip_fraction` keys count all its tokens or none.
        ratio_bounds: `ratio_outside_fraction` counts the importance ratios outside these bounds.
        tail_ratio: The share of tokens in `js_tail_mean`, strictly between 0 and 1.
        compile: Compile the per-token maths of `record_logprobs` with `torch.compile`.
        num_devices: The trainer's GPUs. By default, the size of the process group.
        num_sampler_devices: The GPUs that only generate.
        flops_per_token, peak_flops: For `mfu`: the training FLOPs per token (about 6 per parameter
            and pass), and one device's peak FLOP/s.
        process_group: The ranks to reduce over. By default, all ranks.
        is_replica: Another rank records the same data, as under tensor parallelism, so this rank
            gives only its times and gradients. The callback reads this from the device mesh.
        phases: The names that `phase` accepts, at most 256. The throughput keys use `generation`
            and `training`.
        clock: A function that returns seconds. A GPU's work is timed by events only if this is
            `perf_counter`, `monotonic` or `time` from the `time` module.
        metrics: Your own `MetricSpec`s, for `record_metric`.
        checks: Your own health `Check`s.
        detectors: Your own `Detector`s for the diagnosis.

    >>> tracker = RLTracker()
    >>> with tracker.phase("reward"):
    ...     tracker.record_rewards([0.0, 1.0, 1.0, 1.0], group_size=2)
    >>> tracker.step()["train/reward"]
    0.75
    """

    def __init__(
        self,
        *,
        prefix: str = Settings.prefix,
        rename: Mapping[str, str | None] | None = Settings.rename,
        phases: Sequence[str] = Settings.phases,
        num_devices: int | None = Settings.num_devices,
        num_sampler_devices: int = Settings.num_sampler_devices,
        process_group: Any = None,
        is_replica: bool = Settings.is_replica,
        tail_ratio: float = Settings.tail_ratio,
        clip_low: float = Settings.clip_low,
        clip_high: float = Settings.clip_high,
        pass_k: Sequence[int] = Settings.pass_k,
        pass_threshold: float | None = Settings.pass_threshold,
        kl_bands: Sequence[float] = Settings.kl_bands,
        flops_per_token: float | None = Settings.flops_per_token,
        peak_flops: float | None = Settings.peak_flops,
        compile: bool = Settings.compile,
        clock: Callable[[], float] = Settings.clock,
        on_bad_input: OnBadInput | None = None,
        max_slices: int = Settings.max_slices,
        ratio_bounds: Sequence[float] = Settings.ratio_bounds,
        log_dir: LogDir = Settings.log_dir,
        metrics: Sequence[MetricSpec] = Settings.metrics,
        detectors: Sequence[Detector] = Settings.detectors,
        clip_level: ClipLevel = Settings.clip_level,
        keys: Sequence[str] | None = Settings.keys,
        on_alarm: OnAlarm = Settings.on_alarm,
        mute: Sequence[str] = Settings.mute,
        checks: Sequence[Check] = Settings.checks,
        keep_samples: bool | None = Settings.keep_samples,
        diagnose: bool = Settings.diagnose,
    ) -> None:
        given = locals()
        settings = Settings(**{field.name: given[field.name] for field in fields(Settings)})
        super().__init__(RunState(settings, process_group))

    @property
    def process_group(self) -> Any:
        """The ranks to reduce over. A copy of the tracker shares it, and a pickle leaves it out."""
        return self._run.peers.process_group

    @process_group.setter
    def process_group(self, group: Any) -> None:
        self._run.peers.process_group = check_group(group)

    def start(self) -> None:
        """Restart the step's clock, to leave set-up out of it. Recorded data is kept."""
        self._open_step().stopwatch.restart()

    @never_traced
    def step(self, *, seconds: float | None = None) -> dict[str, int | float]:
        """End the step, and return its logs. Every rank must call this, and gets the same logs.

        If Ctrl-C interrupts it, call it again: each recorded call counts once.

        Args:
            seconds: This rank's step time, if it was measured elsewhere.

        Raises:
            RunStopped: Under `on_alarm="stop"`, if the step has raised an error. It has the logs.
        """
        self._run.require_own_loop("step")
        return self._run.end_step(seconds)

    @contextmanager
    def evaluate(self, name: str = "val") -> Iterator[Evaluation]:
        """Record an evaluation apart from training, and keep its time out of the step.

        Every rank must run the block, whose end is a collective. Calls of the tracker inside it
        belong to the evaluation, except those of other threads, which go on into training. Those
        threads reach the evaluation through the object that the block gives.

        Args:
            name: It replaces the word `train` in the keys' prefix.

        >>> tracker = RLTracker()
        >>> with tracker.evaluate("val") as val:
        ...     tracker.record_rewards([0.0, 1.0])
        >>> val.logs["val/reward"]
        0.5
        """
        run = self._run
        run.require_own_loop("evaluate")
        check_loop(name)
        if run.evaluation is not None:
            raise RuntimeError("An evaluation is still open. End its block before the next one.")
        with self.paused():
            run.evaluation = opened = OpenEvaluation([OpenStep(run, running=True)])
            evaluation = Evaluation(run, opened)
            try:
                yield evaluation
                (evaluation._logs,) = run.evaluation_logs(name, opened)
            finally:
                run.end_evaluation()

    @never_traced
    def drain(self) -> Snapshot:
        """Take all that was recorded since the last drain, for another tracker to `merge`.

        A worker calls this in place of `step`. It does not communicate.
        """
        self._run.require_own_loop("drain")
        return self._run.training.drain()

    def diagnose(self) -> Diagnosis:
        """Say why sampler and trainer disagreed in the last step. It does not communicate."""
        run = self._run
        # A trainer's step that reuses a rollout has no log-probs.
        return ((run.is_driven and run.last_with_logprobs) or run.last).diagnosis

    def health(self) -> Health:
        """Say whether the run is healthy so far. It does not communicate."""
        return self._run.monitor.health()

    def summary(self) -> str:
        """Describe the run in a few lines: tokens, throughput, times, diagnosis and health."""
        return self._run.summary()

    def state_dict(self) -> dict[str, Any]:
        """Return the run's totals as plain values. It does not communicate."""
        return self._run.state()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from saved totals, on any number of ranks, and restart the clock."""
        self._run.load_state(state_dict)


def tracker_of(run: RunState, evaluation: OpenEvaluation | None = None) -> RLTracker:
    """Make the user's handle to a run that an adapter drives."""
    tracker = object.__new__(RLTracker)
    Recording.__init__(tracker, run, evaluation)
    return tracker
