"""The Lightning callback."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback, LightningModule, Trainer

from rlmetrics import _checks
from rlmetrics._diagnosis.result import DEFAULT_KL_BANDS
from rlmetrics._inputs.gradients import UnknownGradientsError
from rlmetrics._tracking.settings import DEFAULT_PHASES
from rlmetrics._tracking.tracker import RLTracker
from rlmetrics.callbacks import _trainer
from rlmetrics.callbacks._gradients import gradient_source
from rlmetrics.callbacks._idle import idle_tracker
from rlmetrics.callbacks._loops import LoopTracker, PausedCall
from rlmetrics.callbacks._managed import OnMismatch
from rlmetrics.callbacks._outputs import OutputReader

if TYPE_CHECKING:
    _Callback = Callback
else:
    # `lightning` installs `pytorch_lightning`, whose Trainer accepts only its own Callback class.
    import pytorch_lightning

    class _Callback(Callback, pytorch_lightning.Callback):
        pass


class RLMetricsCallback(_Callback):
    """Logs token counts, times, rewards and the sampler-trainer gap each step, across all ranks.

    It reads the dict that `training_step` returns: `prompt_mask` or `prompt_lengths`,
    `generation_mask` or `generation_lengths`, `env_mask` or `env_lengths`, `truncated`,
    `trainer_logprobs`, `sampler_logprobs`, `loss_mask`, `policy_lag`, `rewards`, `sample_mask`
    and `cu_seqlens`. For phases and anything else, use `get_tracker`.

    The settings from `prefix` on are `RLTracker`'s.

    Args:
        every_n_steps: Merge this many steps into one row for the loggers.
        input_names: Our names mapped to yours, as in `{"generation_mask": "completion_mask"}`.
        group_size: Adjacent samples that share a prompt, for the per-group reward keys.
        grad_norm: Record the gradient norm under automatic optimization.
        prog_bar: The keys to show in the progress bar.
        on_mismatch: `"warn"` once per cause, also `"stop"` at a severity of error, or `"ignore"`.
        summary: Print a summary when the fit ends, unless the progress bar is off.
        is_replica: By default, read from the strategy's device mesh.
    """

    def __init__(
        self,
        *,
        every_n_steps: int = 1,
        input_names: Mapping[str, str] | None = None,
        group_size: int | None = None,
        grad_norm: bool = True,
        prog_bar: Sequence[str] = ("reward", "throughput_per_gpu", "js_divergence_error"),
        on_mismatch: OnMismatch = "warn",
        summary: bool = True,
        prefix: str = "train/",
        rename: Mapping[str, str | None] | None = None,
        phases: Sequence[str] = DEFAULT_PHASES,
        num_devices: int | None = None,
        num_sampler_devices: int = 0,
        process_group: Any = None,
        is_replica: bool | None = None,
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
        self._every_n_steps = _checks.count("every_n_steps", every_n_steps)
        self._reader = OutputReader(input_names)
        self._grad_norm = _checks.flag("grad_norm", grad_norm)
        self._summary = _checks.flag("summary", summary)
        self._finds_replicas = is_replica is None
        self._tracker = LoopTracker(
            group_size,
            on_mismatch,
            prefix=prefix,
            rename=rename,
            phases=phases,
            num_devices=num_devices,
            num_sampler_devices=num_sampler_devices,
            process_group=process_group,
            is_replica=False if is_replica is None else is_replica,
            tail_ratio=tail_ratio,
            clip_low=clip_low,
            clip_high=clip_high,
            pass_k=pass_k,
            pass_threshold=pass_threshold,
            kl_bands=kl_bands,
            flops_per_token=flops_per_token,
            peak_flops=peak_flops,
            compile=compile,
            clock=clock,
        )
        shown = self._tracker._logged_names("prog_bar", prog_bar)
        self._prog_bar = {name: name.removeprefix(prefix) for name in shown}
        self._calls_at_batch_start: dict[str, int] = {}
        self._global_step = 0
        self._next_row = 0  # on the loggers' axis
        self._step_is_open = False
        self._is_first_step = True

    @property
    def tracker(self) -> RLTracker:
        """The tracker that `get_tracker` returns; for `diagnose()` and `summary()` after a fit."""
        return self._tracker

    @property
    def state_key(self) -> str:
        return f"RLMetricsCallback{{'prefix': {self._tracker._prefix!r}}}"

    def state_dict(self) -> dict[str, Any]:
        return {**self._tracker.state_dict(), "next_row": self._next_row}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._tracker.load_state_dict(state_dict)
        self._next_row = state_dict.get("next_row", 0)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        tracker = self._tracker
        if self._finds_replicas:
            tracker._settings.is_replica = _trainer.is_replica(trainer)
        if stage == "fit":
            tracker._start_new_run(keep_totals=trainer.global_step > 0 or self._is_first_step)
            self._next_row, self._step_is_open = 0, False
            # No hook says that a save has finished, so the save itself is timed.
            vars(trainer)["save_checkpoint"] = PausedCall(trainer.save_checkpoint, tracker)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._tracker._leave_evaluation()
        self._tracker._set_background(None)
        while isinstance(save := trainer.save_checkpoint, PausedCall):
            del vars(trainer)["save_checkpoint"]
            if save.function != trainer.save_checkpoint:
                vars(trainer)["save_checkpoint"] = save.function

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: Any) -> None:
        # Only what is already reduced is written: the other ranks may never join a collective.
        self._write_row(trainer)
        self.teardown(trainer, pl_module, "")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._global_step = trainer.global_step
        self._tracker._set_background("data")

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        _trainer.advance_logger_step(trainer, self._next_row)
        self._calls_at_batch_start = self._tracker._recorder.calls()
        # Under automatic optimization, the module cannot wrap the backward pass in a phase.
        self._tracker._set_background("training" if pl_module.automatic_optimization else "other")

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Any
    ) -> None:
        wanted = self._grad_norm and pl_module.automatic_optimization
        if wanted and "gradients" not in self._recorded_by_module():
            try:
                module, scale = gradient_source(trainer, pl_module, optimizer)
                self._tracker.record_gradients(module, loss_scale=scale)
            except UnknownGradientsError as error:
                message = f"grad_norm is not logged. {error} `grad_norm=False` silences this."
                self._tracker._warn("gradients", message, self._tracker.process_group)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._tracker._set_background("other")
        self._reader.record(outputs, self._tracker, skip=self._recorded_by_module())
        self._step_is_open = True
        if not pl_module.automatic_optimization or trainer.global_step != self._global_step:
            self._end_step(trainer)
        self._tracker._set_background("data")

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._tracker._set_background("other")

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._tracker._set_background("data")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._step_is_open:  # stopped in the middle of gradient accumulation
            self._end_step(trainer)
        self._write_row(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        is_quiet = trainer.progress_bar_callback is None or self._is_first_step
        if self._summary and trainer.is_global_zero and not is_quiet:
            print(self._tracker.summary())

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._tracker._enter_evaluation(_trainer.evaluation_dataloaders(trainer))

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._tracker._use_dataloader(dataloader_idx)
        self._calls_at_batch_start = self._tracker._recorder.calls()

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._reader.record(outputs, self._tracker, skip=self._recorded_by_module())
        self._tracker._set_background("data")

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            logs = self._tracker._report_evaluation("test" if trainer.testing else "val")
            _trainer.show(trainer, logs, self._prog_bar)
            _trainer.write(trainer, logs, _trainer.logger_step(trainer))

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        tracker = self._tracker
        if not trainer.sanity_checking and any(tracker._recorder.calls().values()):
            message = (
                "values recorded in the module's epoch-end hook come after the loop's report, and "
                "are not logged. Record them in validation_step or test_step."
            )
            tracker._warn("late", message, tracker.process_group)
        tracker._leave_evaluation()
        # Setting up the training data follows the sanity check, and belongs to no step.
        tracker._set_background(None if trainer.sanity_checking else "data")

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end
    on_test_end = on_validation_end

    def _recorded_by_module(self) -> list[str]:
        before, now = self._calls_at_batch_start, self._tracker._recorder.calls()
        return [family for family, calls in now.items() if calls > before.get(family, 0)]

    def _end_step(self, trainer: Trainer) -> None:
        tracker = self._tracker
        report = tracker._close_step()
        self._global_step, self._step_is_open = trainer.global_step, False
        self._next_row = _trainer.logger_step(trainer) + 1
        if self._is_first_step and (complaint := self._reader.complaint(report.states)):
            tracker._warn("inputs", complaint, tracker.process_group)
        self._is_first_step = False

        _trainer.show(trainer, tracker._logs(report), self._prog_bar)
        if self._next_row % self._every_n_steps == 0:
            self._write_row(trainer)
        if tracker._must_stop(report):
            trainer.should_stop = True

    def _write_row(self, trainer: Trainer) -> None:
        _trainer.write(trainer, self._tracker._take_row(), self._next_row - 1)


def get_tracker(module: LightningModule) -> RLTracker:
    """Return the callback's tracker, which records into whichever loop is running.

    Without the callback, it warns once and returns a tracker that records nothing.
    """
    for callback in getattr(getattr(module, "_trainer", None), "callbacks", ()):
        if isinstance(callback, RLMetricsCallback):
            return callback.tracker
    return idle_tracker(module)
