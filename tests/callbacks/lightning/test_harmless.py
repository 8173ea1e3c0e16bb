"""Once a fit is under way, no input, device error or full disk makes the callback end it."""

import signal
import warnings

import pytest
import torch
from lightning.pytorch.callbacks import Callback, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.loggers import CSVLogger

from rlmetrics.callbacks import RLMetricsCallback, get_tracker
from tests.callbacks.lightning.test_training import ours
from tests.support.data import Clock, rollout
from tests.support.fitting import Rows, Scripted, fit, loader, make_trainer, tokens
from tests.support.queued_device import QueuedDevice
from tests.support.ranks import Collectives, on_ranks

CUMULATIVE = "train/cumulative_tokens"
GOOD = rollout()
MASK = GOOD["generation_mask"]
BAD = {
    "loss_mask": {"loss_mask": 0.5 * MASK},
    "group_size": {"scores": torch.zeros(23)},
    "sampler_logprobs": {"sampler_logprobs": [[-1.0]] * 24},
    "policy_lag": {"policy_lag": -1},
    "scores": {"scores": object()},
}


def bad_in(steps, change):
    good = GOOD | {"scores": GOOD["rewards"]}
    return Scripted(lambda _, step: good | change if step in steps else good)


def callback(**settings):
    return RLMetricsCallback(group_size=4, input_names={"rewards": "scores"}, **settings)


@pytest.mark.parametrize("name", BAD)
def test_a_bad_batch_costs_that_call(tmp_path, name):
    module, saver = bad_in({5, 6}, BAD[name]), ModelCheckpoint(tmp_path, "last")
    with pytest.warns(UserWarning) as caught:
        trainer = fit(list(range(8)), callback(), saver, module=module, enable_checkpointing=True)
    (message,) = ours(caught)
    assert f"`{name}" in message and "`mask`" not in message
    assert [w.filename for w in caught if "rlmetrics:" in str(w.message)] == [
        fit.__code__.co_filename
    ]
    assert trainer.logger.steps("train/refused_calls") == [5, 6]
    assert trainer.logger.column("train/refused_calls") == [1, 1]
    assert trainer.logger.column("train/num_samples") == [24] * 8
    assert (tmp_path / "last.ckpt").exists()


@pytest.mark.parametrize("name", BAD)
@pytest.mark.parametrize(("step", "mode"), [(0, "warn"), (2, "raise")])
def test_it_raises_in_the_first_step_or_if_asked(name, step, mode):
    with pytest.raises((TypeError, ValueError), match=f"`{name}"):
        fit([0, 1, 2], callback(on_bad_input=mode), module=bad_in({step}, BAD[name]))


def test_the_first_step_after_a_resume_is_under_way_and_rows_sum_the_refusals(tmp_path):
    fit([9], callback(), module=bad_in({}, {})).save_checkpoint(tmp_path / "a.ckpt")
    with pytest.warns(UserWarning, match="loss_mask"):
        logger = fit(
            [0, 1],
            callback(every_n_steps=3),
            module=bad_in({0, 1}, BAD["loss_mask"]),
            ckpt_path=tmp_path / "a.ckpt",
            max_epochs=2,
        ).logger
    assert logger.column("train/refused_calls") == [2]


@pytest.mark.parametrize(
    ("name", "calls"), [("generation_mask", 2), ("prompt_mask", 1), ("sampler_logprobs", 1)]
)
def test_an_entry_that_turns_none_costs_the_calls_that_need_it(name, calls):
    with pytest.warns(UserWarning, match=f"`{name}` is None"):
        logger = fit([0, 1, 2], callback(), module=bad_in({1}, {name: None})).logger
    assert logger.column("train/refused_calls") == [calls]
    assert set(logger.column("train/compared_tokens")) == {int(MASK.sum())}


def test_refused_tokens_leave_no_rate_that_is_too_low_and_show_in_the_summary():
    ours, module = callback(), bad_in({3}, {"prompt_mask": 2 * GOOD["prompt_mask"].long()[:3]})
    with pytest.warns(UserWarning, match="prompt_mask"):
        logger = fit(list(range(6)), ours, module=module, accumulate_grad_batches=2).logger
    assert logger.column("train/num_samples") == [48, 24, 48]
    assert logger.steps("train/throughput") == [0, 2]
    assert "refused     2 of the calls" in ours.tracker.summary()


def in_validation(outputs):
    return Scripted(lambda module, count: tokens(count) if module.training else outputs)


def test_token_ids_as_a_mask_fail_the_sanity_check_and_only_warn_later():
    outputs = {"prompt_lengths": [2], "generation_mask": [[101, 2009]]}
    module = in_validation(outputs)
    with pytest.raises(ValueError, match=r"`generation_mask`.*token ids"):
        fit([1], module=module, val=[[1]], num_sanity_val_steps=1)
    assert module.trainer.global_step == 0
    with pytest.warns(UserWarning, match="token ids"):
        logger = fit([1], module=in_validation(outputs), val=[[1]]).logger
    assert logger.column("val/refused_calls") == [1]


@pytest.mark.parametrize(
    ("outputs", "warnings_expected"),
    [
        ({"prompt_lengths": [1], "generation_lenghts": [1]}, 1),
        ({"completion_mask": [[1]]}, 1),
        ({"predictions": torch.ones(3)}, 0),
        (None, 0),
    ],
)
def test_misspelt_names_in_validation_are_warned_of(outputs, warnings_expected):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit([1], module=in_validation(outputs), val=[[1, 2]], num_sanity_val_steps=1)
    assert ["validation_step" in message for message in ours(caught)] == [True] * warnings_expected


def _test_alone_after_a_fit(rank, size):
    ours = RLMetricsCallback()
    fit([1 + rank], ours, devices=size, strategy="ddp")
    if rank == 0:
        tester = make_trainer(ours, devices=1)
        tester.test(Scripted(), loader([5]), verbose=False)
        assert tester.callback_metrics["test/total_num_tokens"] == 5
    trainer = fit([1 + rank], ours, devices=size, strategy="ddp")
    return trainer.callback_metrics["train/total_num_tokens"]


def test_the_callback_reduces_over_its_trainers_own_world():
    assert on_ranks(2, _test_alone_after_a_fit, timeout=60) == [3, 3]


def _disagree(rank, size):
    with pytest.raises(ValueError, match="`on_alarm` is 'warn' on rank 0 and 'stop' on rank 1"):
        ours = RLMetricsCallback(on_alarm=["warn", "stop"][rank])
        make_trainer(ours, devices=size, strategy="ddp").validate(Scripted(), loader([1]))
    return True


def test_differing_settings_raise_in_any_loop():
    assert all(on_ranks(2, _disagree))


def test_after_a_device_error_the_users_own_is_raised_and_later_hooks_run(monkeypatch):
    events = []

    class Finalized(Rows):
        def finalize(self, status):
            events.append(status)

    class Breaks(Callback):
        def on_train_start(self, trainer, module):
            self.device = QueuedDevice(monkeypatch)

        def on_exception(self, trainer, module, exception):
            events.append(self.device.calls)

    class Later(Callback):
        def on_exception(self, trainer, module, exception):
            events.append(first.device.calls)

    def step(module, count):
        with get_tracker(module).phase("generation"):
            first.device.is_broken = count == 0
            return tokens(6 // count)

    first, logger = Breaks(), Finalized()
    with pytest.raises(ZeroDivisionError):
        callbacks = first, RLMetricsCallback(every_n_steps=10), Later()
        fit([1, 3, 0], *callbacks, module=Scripted(step), logger=logger)
    calls_before, calls_after, status = events
    assert calls_before == calls_after > 0 and status == "failed"
    assert logger.column(CUMULATIVE) == [8]


def test_a_full_disk_costs_one_warning_and_spares_the_other_loggers():
    class Full(Rows):
        def log_metrics(self, metrics, step=None):
            raise OSError(28, "No space left on device")

    working = Rows()
    with pytest.warns(UserWarning) as caught:
        fit([1, 2, 3], logger=[Full(), working])
    assert ["No space left" in message for message in ours(caught)] == [True]
    assert working.column(CUMULATIVE) == [1, 3, 6]


def test_a_csv_file_that_cannot_be_written_does_not_fail_the_end_of_the_fit(tmp_path):
    logger = CSVLogger(tmp_path, name="", version="")

    def step(module, count):
        if count == 2:
            (tmp_path / "metrics.csv").unlink()
            (tmp_path / "metrics.csv").mkdir()
        return tokens(count)

    with pytest.warns(UserWarning, match="writing a row to CSVLogger failed"):
        assert fit([1, 2, 3], module=Scripted(step), logger=logger).global_step == 3


def test_a_slow_logger_is_paused_time():
    clock = Clock()

    class Slow(Rows):
        def save(self):
            clock.wait(0.125)

    def step(module, count):
        clock.wait(1)
        module.log("theirs", 1.0)
        return tokens(count)

    settings = {"module": Scripted(step), "logger": Slow(), "log_every_n_steps": 1}
    logger = fit([1, 2, 3], RLMetricsCallback(clock=clock), **settings).logger
    assert logger.column("train/step_time") == [1, 1, 1]
    assert logger.column("train/time/paused") == [0.25, 0.25]


class SavesAfter(Callback):
    def __init__(self, batches, path):
        self.batches, self.path = batches, path

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx + 1 == self.batches:
            self.save(trainer)

    def save(self, trainer):
        trainer.save_checkpoint(self.path)


def _resume_in_mid_accumulation(rank, size, path):
    settings = {"accumulate_grad_batches": 2, "devices": size}
    settings["strategy"] = "ddp" if size > 1 else "auto"
    whole = fit([10] * 6, RLMetricsCallback(), SavesAfter(3, path), **settings)
    resumed = fit([10] * 6, ckpt_path=path, **settings)
    return [trainer.callback_metrics[CUMULATIVE] for trainer in (whole, resumed)]


def test_a_resume_in_mid_accumulation_loses_no_tokens(tmp_path):
    assert _resume_in_mid_accumulation(0, 1, tmp_path / "one.ckpt") == [60, 60]
    assert on_ranks(2, _resume_in_mid_accumulation, tmp_path / "two.ckpt") == [[120, 120]] * 2


def _save_in_a_signal_handler(rank, size, path):
    class SavesOnSignal(SavesAfter):
        def save(self, trainer):
            signal.signal(signal.SIGUSR2, lambda *_: trainer.save_checkpoint(self.path))
            signal.raise_signal(signal.SIGUSR2)

    counts = []
    for saver in (SavesOnSignal, SavesAfter):
        with Collectives() as collectives:
            callbacks = RLMetricsCallback(), saver(1, path)
            fit([10] * 2, *callbacks, accumulate_grad_batches=2, devices=size, strategy="ddp")
        counts.append(collectives.count)
    return counts[1] - counts[0]


def test_a_save_on_a_signal_does_not_wait_for_our_collective(tmp_path):
    assert on_ranks(2, _save_in_a_signal_handler, tmp_path / "a.ckpt") == [1, 1]


def test_a_checkpoint_at_an_error_holds_the_open_steps_tokens(tmp_path):
    callbacks = RLMetricsCallback(), OnExceptionCheckpoint(tmp_path)
    with pytest.raises(ZeroDivisionError):
        module = Scripted(lambda _, count: tokens(10 // count))
        fit(
            [1, 1, 1, 0],
            *callbacks,
            module=module,
            accumulate_grad_batches=2,
            enable_checkpointing=True,
        )
    saved = torch.load(tmp_path / "on_exception.ckpt", weights_only=True)["callbacks"]
    assert saved[callbacks[0].state_key]["cumulative_tokens"] == 30


def test_testing_an_earlier_checkpoint_does_not_undo_the_fit(tmp_path):
    ours, path = RLMetricsCallback(), tmp_path / "earlier.ckpt"
    trainer = fit([10] * 6, ours, SavesAfter(2, path))
    trainer.test(Scripted(), loader([1]), ckpt_path=path, verbose=False)
    assert ours.state_dict()["cumulative_tokens"] == 60


def test_a_resume_with_another_prefix_goes_on(tmp_path):
    fit([10] * 6, RLMetricsCallback(), SavesAfter(2, tmp_path / "a.ckpt"))
    trainer = fit([10] * 6, RLMetricsCallback(prefix="rl/"), ckpt_path=tmp_path / "a.ckpt")
    assert trainer.logger.column("rl/cumulative_tokens")[-1] == 60
