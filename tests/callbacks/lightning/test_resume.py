import pytest
import torch
from lightning.pytorch.callbacks import Callback, ModelCheckpoint

from rlmetrics.callbacks import RLMetricsCallback
from tests.support.data import DATA, Clock
from tests.support.fitting import Scripted, fit, loader, tokens
from tests.support.ranks import on_ranks

CUMULATIVE = "train/cumulative_tokens"


def checkpointed(batches, callback, folder, every, **settings):
    saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=every)
    return fit(batches, callback, saver, enable_checkpointing=True, **settings)


def resume(path, batches, **settings):
    clock = Clock()

    class Module(Scripted):
        def on_load_checkpoint(self, checkpoint):
            clock.wait(500)

    def step(module, count):
        module.log("theirs" if module.training else "their_validation", 1.0, batch_size=1)
        clock.wait(1)
        return tokens(count)

    callback = RLMetricsCallback(clock=clock)
    return fit(
        batches, callback, module=Module(step), ckpt_path=path, log_every_n_steps=1, **settings
    ).logger


@pytest.mark.parametrize("every", [3, 4, None], ids=["mid-epoch", "last batch", "epoch end"])
@pytest.mark.parametrize("val", [None, [[7]]], ids=["alone", "with validation"])
def test_totals_and_the_axis_go_on(tmp_path, every, val):
    checkpointed([10] * 4, RLMetricsCallback(), tmp_path, every, val=val)
    done = every or 4
    path = tmp_path / f"step={done}.ckpt"
    (state,) = (
        s for k, s in torch.load(path, weights_only=True)["callbacks"].items() if "RLM" in k
    )
    assert state["format_version"] == 3
    logger = resume(path, [10] * 4, max_epochs=2, val=val)
    assert logger.steps(CUMULATIVE) == logger.steps("theirs") == list(range(done, 8))
    assert logger.column(CUMULATIVE) == [10 * (step + 1) for step in range(done, 8)]
    assert set(logger.column("train/throughput")) == {10}


@pytest.mark.parametrize("updates", [None, 1], ids=["automatic", "manual"])
def test_a_callback_that_is_listed_first_saves_the_batch_that_has_ended(tmp_path, updates):
    class Saver(Callback):
        def on_train_batch_end(self, trainer, *args):
            trainer.save_checkpoint(tmp_path / f"{trainer.global_step}.ckpt")

    first = fit([10] * 3, Saver(), RLMetricsCallback(), module=Scripted(updates=updates))
    assert first.logger.column(CUMULATIVE) == [10, 20, 30]
    options = {"module": Scripted(updates=updates), "ckpt_path": tmp_path / "2.ckpt"}
    logger = fit([10] * 3, **options).logger
    assert (logger.steps(CUMULATIVE), logger.column(CUMULATIVE)) == ([2], [30])


def test_a_checkpoint_from_before_the_callback_was_added(tmp_path):
    checkpointed([10] * 2, Callback(), tmp_path, None)
    logger = resume(tmp_path / "step=2.ckpt", [10] * 2, max_epochs=2)
    assert (logger.steps(CUMULATIVE), logger.column(CUMULATIVE)) == ([2, 3], [10, 20])


def test_the_saved_state_of_format_1_loads_whole():
    ((key, state),) = torch.load(DATA / "callback_state_v1.pt", weights_only=True).items()
    callback = RLMetricsCallback()
    callback.load_state_dict(state)
    assert callback.state_key == key
    assert callback.state_dict().items() >= (state | {"format_version": 3}).items()
    assert fit([100], callback).logger.column(CUMULATIVE) == [1_000_100]


def test_a_longer_fit_goes_on_and_a_new_trainer_starts_afresh():
    callback, module = RLMetricsCallback(), Scripted()
    trainer = fit([5], callback, module=module)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(module, loader([5]))
    assert trainer.logger.column(CUMULATIVE) == [5, 10]
    assert [(row["step"], row[CUMULATIVE]) for row in fit([5], callback).logger.rows] == [(0, 5)]


def _save(rank, size, folder):
    checkpointed([500_000] * 2, RLMetricsCallback(), folder, 1, devices=size, strategy="ddp")


def _resume(rank, size, folder):
    batches = [[50, 30, 20][rank]] * 2
    return resume(folder / "step=1.ckpt", batches, devices=size, strategy="ddp").rows


def test_resume_on_another_number_of_ranks(tmp_path):
    on_ranks(2, _save, tmp_path)
    row = on_ranks(3, _resume, tmp_path)[0][0]
    assert (row["step"], row[CUMULATIVE], row["train/throughput"]) == (1, 1_000_100, 100)


@pytest.mark.filterwarnings("ignore:rlmetrics")
def test_refused_calls_are_saved_and_reset_with_the_totals():
    def step(module, batch):
        return tokens(batch) | {"rewards": "bad" if batch == 2 else [1.0]}

    first, resumed = RLMetricsCallback(), RLMetricsCallback()
    fit([1, 2, 2], first, module=Scripted(step))
    resumed.load_state_dict(first.state_dict())
    assert "2 of the calls" in resumed.tracker.summary()
    fit([1, 1], first, module=Scripted(step))
    assert "of the calls" not in first.tracker.summary()
