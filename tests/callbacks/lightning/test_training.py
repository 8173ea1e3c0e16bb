"""What the Lightning callback records, and where it goes."""

import random
import warnings

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import Callback, EarlyStopping, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision

import rlmetrics
from rlmetrics.callbacks import RLMetricsCallback, get_tracker
from tests.support.data import Clock, assert_same, real_rollout, record, rollout, without_times
from tests.support.fitting import Scripted, fit, tokens

TOTAL = "train/total_num_tokens"


def ours(caught):
    return [str(w.message) for w in caught if str(w.message).startswith("rlmetrics")]


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
def test_returning_the_tensors_is_enough_in_any_precision(precision):
    batch, tracker = rollout(), rlmetrics.RLTracker()
    record(tracker, batch, ["tokens", "logprobs", "rewards"])
    expected = without_times(tracker.step()) | {
        "train/grad_norm": 5.0,
        "train/invalid_grad_norms": 0,
        "step": 0,
    }
    callback = RLMetricsCallback(group_size=4)
    trainer = fit([0], callback, module=Scripted(lambda *_: batch), precision=precision)
    assert_same(without_times(trainer.logger.rows[0]), expected)


def test_large_counts_reach_loggers_monitors_and_the_progress_bar_unchanged():
    trainer = fit([16_777_217], RLMetricsCallback(prog_bar=["total_num_tokens"]))
    assert trainer.logger.column(TOTAL) == [16_777_217]
    assert trainer.callback_metrics[TOTAL].item() == 16_777_217
    assert trainer.progress_bar_metrics == {"health": "ok", "total_num_tokens": 16_777_217}


def test_accumulation_with_a_short_last_window():
    clock = Clock()

    def step(module, count):
        clock.wait(0.5)
        return tokens(count)

    logger = fit(
        [10, 20, 30, 40, 7],
        RLMetricsCallback(clock=clock),
        module=Scripted(step),
        accumulate_grad_batches=4,
        max_epochs=2,
    ).logger
    assert logger.column(TOTAL) == [100, 7] * 2
    assert logger.column("train/throughput") == [50, 14] * 2
    assert logger.steps(TOTAL) == [0, 1, 2, 3]


def test_a_stop_in_the_middle_of_accumulation_loses_no_tokens():
    def step(module, count):
        module.trainer.should_stop = count == 4
        return tokens(count)

    logger = fit([1, 2, 4, 8], module=Scripted(step), accumulate_grad_batches=2).logger
    assert logger.column("train/cumulative_tokens") == [3, 7]


@pytest.mark.parametrize("updates", [0, 4])
def test_manual_optimization_gives_a_row_per_rollout_on_the_axis_of_self_log(updates):
    def step(module, count):
        module.log("theirs", 1.0)
        return tokens(count)

    logger = fit([1, 2, 3], module=Scripted(step, updates), log_every_n_steps=1).logger
    assert logger.steps(TOTAL) == logger.steps("theirs") == [0, 1, 2]
    assert logger.column("train/grad_norm") == []


@pytest.mark.filterwarnings("ignore:rlmetrics")
def test_every_n_steps_weights_by_tokens_and_keeps_monitors_current():
    clock, monitored = Clock(), []

    def step(module, count):
        monitored.append(float(module.trainer.callback_metrics.get(TOTAL, 0)))
        clock.wait(count)
        trainer = torch.tensor([[torch.nan] + [-1.0 - (count == 1)] * count])
        return tokens(count) | {
            "trainer_logprobs": trainer,
            "sampler_logprobs": -torch.ones_like(trainer),
            "loss_mask": torch.ones_like(trainer),
        }

    logger = fit(
        [1, 9, 2, 3, 4], RLMetricsCallback(every_n_steps=2, clock=clock), module=Scripted(step)
    ).logger
    assert logger.steps(TOTAL) == [1, 3, 4]
    assert logger.column(TOTAL) == logger.column("train/step_time") == [5, 2.5, 4]
    assert logger.column("train/cumulative_tokens") == [10, 15, 19]
    assert logger.column("train/logprob_abs_diff_mean") == [0.1, 0, 0]
    assert logger.column("train/invalid_logprob_tokens") == [2, 2, 1]
    assert logger.column("train/throughput") == [1, 1, 1]
    assert monitored == [0, 1, 9, 2, 3]


def test_an_error_still_writes_the_finished_steps():
    callback = RLMetricsCallback(every_n_steps=10)
    module = Scripted(lambda _, count: tokens(6 // count))
    with pytest.raises(ZeroDivisionError):
        fit([1, 3, 0], callback, module=module)
    assert module.trainer.logger.column(TOTAL) == [4]
    assert "save_checkpoint" not in vars(module.trainer)


def test_checkpoints_and_early_stopping_follow_our_keys():
    rewards = iter([0.1, 0.9, 0.5, 0.4, 1.0])
    best = ModelCheckpoint(monitor="train/reward", mode="max", every_n_train_steps=1)
    trainer = fit(
        [0],
        EarlyStopping("train/reward", mode="max", patience=2),
        RLMetricsCallback(),
        best,
        module=Scripted(lambda *_: {"rewards": [next(rewards)]}),
        max_epochs=5,
        enable_checkpointing=True,
    )
    assert trainer.global_step == 4
    assert best.best_model_score == 0.9 and best.best_model_path.endswith("step=2.ckpt")


def test_an_absent_key_is_not_logged_again_but_keeps_its_value_for_monitors():
    trainer = fit([1, 0], module=Scripted(lambda _, has: {"rewards": [0.5]} if has else None))
    assert trainer.logger.steps("train/reward") == [0]
    assert trainer.callback_metrics["train/reward"] == 0.5


def test_names_scalars_and_families_that_the_module_recorded():
    def step(module, batch):
        get_tracker(module).record_rewards([1.0])
        return {
            "prompt_lengths": [2],
            "completion_lengths": [1],
            "truncated": torch.tensor(0.5),
            "rewards": [7.0],
            "trainer_logprobs": torch.tensor([[-1.0, -5.0]]),
            "sampler_logprobs": torch.tensor([[-1.0, 0.0]]),
        }

    callback = RLMetricsCallback(input_names={"generation_lengths": "completion_lengths"})
    (row,) = fit([0], callback, module=Scripted(step)).logger.rows
    assert (row[TOTAL], row["train/reward"], row["train/compared_tokens"]) == (3, 1, 1)
    assert "train/truncation_rate" not in row


def test_generation_lengths_beyond_the_logprobs_are_refused():
    outputs = tokens(3) | dict.fromkeys(("trainer_logprobs", "sampler_logprobs"), -torch.ones(1, 2))
    with pytest.raises(ValueError, match=r"`trainer_logprobs`.*`generation_lengths`"):
        fit([0], module=Scripted(lambda module, batch: outputs))


@pytest.mark.parametrize(
    ("outputs", "words"),
    [
        (
            {"completion_mask": torch.ones(1, 2)},
            ["generation_mask", "saw ['loss', 'completion_mask']"],
        ),
        (tokens(1) | {"trainer_logprobs": [[-1.0]]}, ["no sampler_logprobs"]),
        (tokens(1) | {"reward": [1.0]}, ["no rewards", "'reward'"]),
        ({"trainer_logprobs": [-1.0], "sampler_logprobs": [-1.0], "mask": [1]}, ["padding"]),
    ],
)
def test_missing_names_are_warned_of_once(outputs, words):
    with pytest.warns(UserWarning) as caught:
        fit([0, 1], module=Scripted(lambda *_: outputs))
    (message,) = ours(caught)
    assert all(word in message for word in words)


def test_a_bad_shape_names_the_dicts_entries():
    outputs = rollout() | {"loss_mask": torch.ones(24, 39)}
    with pytest.raises(ValueError, match=r"\[24, 40\].*\[24, 39\].*'loss_mask'"):
        fit([0], module=Scripted(lambda *_: outputs))


@pytest.mark.parametrize(
    "setting",
    [
        {"every_n_steps": 0},
        {"group_size": 0},
        {"input_names": {"completion_mask": "generation_mask"}},
        {"prog_bar": ["rewrad"]},
        {"prog_bar": "reward"},
        {"on_alarm": "raise"},
        {"diagnose": "no"},
        {"grad_norm": "no"},
        {"tail_ratio": 1},
        {"rename": {"reward": "x", "val/entropy": "val/x"}},
    ],
)
def test_bad_settings_fail_in_the_constructor(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        RLMetricsCallback(**setting)


def test_get_tracker_without_the_callback_warns_once_and_records_nothing():
    def step(module, batch):
        with get_tracker(module).phase("anything"):
            get_tracker(module).record_rewards([1.0])

    with pytest.warns(UserWarning) as caught:
        trainer = fit([0, 1], Callback(), module=Scripted(step))
    assert len(ours(caught)) == 1 and trainer.logger.rows == []


def test_the_group_size_also_serves_the_modules_own_calls():
    module = Scripted(lambda module, _: get_tracker(module).record_rewards([0, 0, 0, 1]))
    logger = fit([0], RLMetricsCallback(group_size=2), module=module).logger
    assert logger.column("train/pass_at_2") == [0.5]


@pytest.mark.filterwarnings("ignore:rlmetrics")
@pytest.mark.parametrize(("value", "selected", "steps"), [(torch.nan, 1, 1), (-1.0, 0, 3)])
def test_invalid_logprobs_stop_a_run_and_an_empty_mask_does_not(value, selected, steps):
    ones = torch.ones(4, 32)
    outputs = {
        "trainer_logprobs": value * ones,
        "sampler_logprobs": -ones,
        "loss_mask": selected * ones,
    }
    callback = RLMetricsCallback(on_alarm="stop")
    assert fit([0, 1, 2], callback, module=Scripted(lambda *_: outputs)).global_step == steps


def test_the_module_cannot_end_the_callbacks_step():
    with pytest.raises(RuntimeError, match="belongs to a trainer"):
        fit([0], module=Scripted(lambda module, _: get_tracker(module).step()))


@pytest.mark.parametrize("fused", [False, True])
def test_grad_norm_is_unscaled_and_from_before_clipping(fused):
    class Module(Scripted):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), fused=fused)

    scaling = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64))
    clip = None if fused else 0.1  # Lightning cannot clip for a fused optimizer
    logger = fit([1], module=Module(), plugins=[scaling], gradient_clip_val=clip).logger
    assert logger.column("train/grad_norm") == [5]
    assert fit([1], RLMetricsCallback(grad_norm=False)).logger.column("train/grad_norm") == []


def test_skipped_batches_and_epochs():
    class Module(Scripted):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch == 8 else None

    logger = fit([1, None, 2, 8, 16], module=Module(), max_epochs=2).logger
    assert logger.column("train/cumulative_tokens") == [1, 3, 4, 6]


@pytest.mark.parametrize(
    ("settings", "steps", "warned"),
    [
        ({}, 5, ["shifted"]),
        ({"on_alarm": "stop"}, 4, ["shifted"]),
        ({"on_alarm": "ignore"}, 5, []),
        ({"on_alarm": "stop", "mute": ["mismatch"]}, 5, []),
        ({"on_alarm": "stop", "diagnose": False}, 4, ["mismatch"]),
    ],
)
def test_on_alarm_and_mute_govern_the_gap(settings, steps, warned):
    def step(module, name):
        batch = real_rollout(name)
        return batch | {"generation_mask": batch["mask"]}

    names = ["noise__int8_weights", *["shifted__early"] * 4]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer = fit(names, RLMetricsCallback(**settings), module=Scripted(step))
    assert len(trainer.logger.rows) == trainer.global_step == steps
    assert [m.split("unhealthy. ")[1].split()[0] for m in ours(caught)] == warned


@pytest.mark.parametrize(("bar", "summary"), [(True, True), (True, False), (False, True)])
def test_the_summary_respects_a_quiet_trainer(capsys, bar, summary):
    fit([1000, 234], RLMetricsCallback(summary=summary), enable_progress_bar=bar)
    assert ("1,234 in 2 samples" in capsys.readouterr().out) == (bar and summary)


def test_the_summary_remembers_alarms_and_diagnose_outlasts_a_step_without_logprobs():
    def step(module, name):
        return name and (batch := real_rollout(name)) | {"generation_mask": batch["mask"]}

    callback = RLMetricsCallback()
    with pytest.warns(UserWarning, match="shifted"):
        fit(
            ["shifted__early", "shifted__early", "exact__fp32", ""], callback, module=Scripted(step)
        )
    assert callback.tracker.diagnose().cause == "exact"
    assert "shifted (error) since step 0" in callback.tracker.summary()


def test_weights_and_random_state_are_the_same_with_and_without_it():
    class Module(Scripted):
        def loss(self):
            return self.layer(torch.nn.functional.dropout(torch.randn(8, 2))).square().mean()

    def run(callback):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        module = Module(lambda _, seed: rollout(seed))
        fit([0, 1, 2], callback, module=module, val=[[3]], num_sanity_val_steps=1, max_epochs=2)
        return module.layer.weight.tolist(), torch.rand(1), random.random(), np.random.rand()

    assert run(RLMetricsCallback(group_size=4)) == run(Callback())


def test_a_metric_works_with_self_log():
    class Module(Scripted):
        def __init__(self):
            super().__init__(Module.log_metric)
            self.jsd = rlmetrics.JSDivergence()

        def log_metric(self, count):
            self.jsd([-5.0 - 10 * (count == 1)] * count, [-5.0] * count)
            self.log("jsd", self.jsd, on_step=True, on_epoch=True)

    logger = fit(
        [1, 3], Callback(), module=Module(), log_every_n_steps=1, precision="bf16-true"
    ).logger
    assert logger.column("jsd_step") == pytest.approx([4.3068982, 0])
    assert logger.column("jsd_epoch") == pytest.approx([4.3068982 / 4])
