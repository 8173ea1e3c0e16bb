"""What `on_alarm="stop"` leaves of a Trainer's checkpoints."""

import copy
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from rlmetrics.callbacks import RLMetricsCallback
from tests.support.files import files_in
from tests.support.fitting import Scripted, fit, loader, make_trainer, tokens
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:rlmetrics")
EPOCH, GOOD = 4, 8
FOLDER = Path("checkpoints")
SAVERS = {
    "default": None,
    "last": {"save_last": True},
    "link": {"save_last": "link"},
    "only last": {"save_last": True, "save_top_k": 0, "every_n_train_steps": 4},
    "steps": {"every_n_train_steps": 4, "save_last": True},
    "monitor": {"monitor": "val/num_gen_tokens", "mode": "max"},
    "validation's end": {"save_on_train_epoch_end": False, "save_last": True},
}


class Breaking(Scripted):
    """Its third NaN gradient comes at `stops_at`, and its validation is better at every step."""

    def __init__(self, stops_at=None):
        super().__init__(lambda module, _: tokens(1 + module.global_step))
        self.stops_at = stops_at

    def loss(self):
        is_broken = self.stops_at is not None and self.global_step + 3 >= self.stops_at
        return super().loss() * (float("nan") if is_broken else 1)


def run(saver, module, ckpt_path=None, **settings):
    callbacks = [RLMetricsCallback(on_alarm="stop")]
    if saver is not None:
        callbacks.insert(0, ModelCheckpoint(FOLDER, **saver))
    settings = {"max_epochs": 4, "enable_checkpointing": True, "logger": False} | settings
    return fit([1] * EPOCH, *callbacks, module=module, val=[[1]], ckpt_path=ckpt_path, **settings)


def weights_in(path):
    return torch.load(path, weights_only=True)["state_dict"]["layer.weight"]


@pytest.mark.parametrize("stop", [GOOD + 3, GOOD + EPOCH], ids=["between saves", "at a save"])
@pytest.mark.parametrize("saver", SAVERS.values(), ids=SAVERS)
def test_the_last_good_checkpoint_survives_two_stops(saver, stop, caplog):
    good = {}

    class Watched(Breaking):
        def on_train_batch_start(self, batch, batch_idx):
            if self.global_step == GOOD and not good:
                good.update(files_in(FOLDER))

    trainer = run(saver, Watched(stop))
    stopped = f"alarm-step={stop}.ckpt"
    after_one = files_in(FOLDER)
    assert trainer.global_step == stop and stopped in caplog.text
    assert good and after_one == good | {stopped: after_one[stopped]}
    assert weights_in(FOLDER / stopped).isnan().all()

    has_last = saver is not None and "save_last" in saver
    path = "last" if has_last else trainer.checkpoint_callback.best_model_path
    again = run(saver, Breaking(stop), path)
    assert torch.load(again.ckpt_path, weights_only=True)["global_step"] == GOOD
    after_two, second = files_in(FOLDER), f"alarm-step={stop}-v1.ckpt"
    assert after_two == after_one | {second: after_two[second]}

    healed = run(saver, Breaking(), path)
    assert healed.global_step == 16 and healed.lightning_module.layer.weight.isfinite().all()
    assert files_in(FOLDER)[stopped] == after_one[stopped]


def test_the_stopped_state_is_resumed_by_its_name():
    run(None, Breaking(11))
    trainer = run(None, Breaking(), FOLDER / "alarm-step=11.ckpt")
    assert trainer.global_step == 16
    assert trainer.callback_metrics["train/cumulative_tokens"] == sum(range(1, 17))


def test_no_checkpoint_is_replaced_while_the_trainer_waits_for_min_steps():
    assert run(None, Breaking(11), min_steps=14).global_step == 14
    assert files_in(FOLDER).keys() == {
        "epoch=1-step=8.ckpt",
        "alarm-step=11.ckpt",
        "alarm-step=14.ckpt",
    }


@pytest.mark.parametrize("fails", [False, True])
def test_a_saver_is_held_until_the_fit_ends_or_fails_and_then_works_again(fails):
    class Module(Breaking):
        def on_validation_start(self):
            if fails and self.trainer.should_stop:
                raise ArithmeticError

    saver = ModelCheckpoint(FOLDER, "{step}")
    saver.save_on_exception = True
    settings = {"enable_checkpointing": True, "max_epochs": 4}
    trainer = make_trainer(RLMetricsCallback(on_alarm="stop"), saver, **settings)
    with pytest.raises(ArithmeticError) if fails else nullcontext():
        trainer.fit(Module(11), loader([1] * EPOCH), loader([1]))
    assert files_in(FOLDER).keys() == {"step=8.ckpt", "alarm-step=11.ckpt"}
    fit([1], saver, enable_checkpointing=True)
    assert "step=1.ckpt" in files_in(FOLDER)


def test_a_trainer_that_keeps_no_checkpoints_gets_none():
    assert run(None, Breaking(11), enable_checkpointing=False).global_step == 11
    assert not list(Path().rglob("*.ckpt"))


def _stop_twice(rank, size, folder):
    saver = {"dirpath": folder, "every_n_train_steps": 4, "save_last": True}
    settings = {"devices": size, "strategy": "ddp", "enable_checkpointing": True, "max_epochs": 4}
    seen = []
    for module, path, steps in ((Breaking(), None, GOOD), *[(Breaking(12), "last", -1)] * 2):
        callbacks = RLMetricsCallback(on_alarm="stop"), ModelCheckpoint(**saver)
        options = {"module": copy.deepcopy(module), "ckpt_path": path, "max_steps": steps}
        trainer = fit([1] * EPOCH, *callbacks, val=[[1]], **options, **settings)
        seen.append((trainer.global_step, files_in(folder)))
    return seen


def test_two_ranks_stop_together_and_agree_on_the_name(tmp_path):
    first, second = on_ranks(2, _stop_twice, tmp_path / FOLDER)
    assert [steps for steps, _ in first] == [steps for steps, _ in second] == [GOOD, 12, 12]
    (_, good), _, (_, left) = first
    assert left.items() > good.items()
    assert left.keys() - good.keys() == {"alarm-step=12.ckpt", "alarm-step=12-v1.ckpt"}
