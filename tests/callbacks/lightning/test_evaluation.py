import pytest
from lightning.pytorch.callbacks import Callback, EarlyStopping
from lightning.pytorch.utilities import CombinedLoader

from rlmetrics.callbacks import RLMetricsCallback, get_tracker
from tests.support.fitting import Scripted, fit, loader, make_trainer, tokens
from tests.support.ranks import on_ranks


def test_validation_logs_once_per_loop_and_leaves_training_alone():
    class Module(Scripted):
        def on_fit_start(self):
            self.handle = get_tracker(self)

    module = Module(lambda module, count: module.handle.record_tokens(**tokens(count)))
    settings = {"accumulate_grad_batches": 2, "val_check_interval": 1, "num_sanity_val_steps": 2}
    logger = fit([1, 2], module=module, val=[[100, 200]], **settings).logger
    assert logger.column("val/total_num_tokens") == [300, 300]
    assert logger.column("train/cumulative_tokens") == [3]
    assert logger.column("val/cumulative_tokens") == []


@pytest.mark.parametrize(("loop", "prefix"), [("validate", "val"), ("test", "test")])
def test_each_dataloader_gets_its_suffix(loop, prefix):
    trainer = make_trainer()
    getattr(trainer, loop)(Scripted(), [loader([1, 2]), loader([10])], verbose=False)
    (row,) = trainer.logger.rows
    keys = [f"{prefix}/total_num_tokens/dataloader_idx_{index}" for index in range(2)]
    assert [row[key] for key in keys] == [trainer.callback_metrics[key] for key in keys] == [3, 10]


def test_loaders_that_yield_together_get_no_suffix():
    trainer = make_trainer()
    both = CombinedLoader([loader([1]), loader([2])], "max_size")
    trainer.validate(Scripted(lambda _, counts: tokens(sum(counts))), both, verbose=False)
    assert trainer.logger.column("val/total_num_tokens") == [3]


def test_a_monitor_listed_first_sees_this_loops_value():
    stopper = EarlyStopping("val/num_gen_tokens", mode="max", stopping_threshold=4)
    assert fit([1], stopper, RLMetricsCallback(), val=[[5]], max_epochs=3).global_step == 1


def test_prefixes_and_renames_in_every_loop():
    rename = {"num_samples": "n", "val/trainer/total_num_tokens": "eval_tokens"}
    callbacks = (
        RLMetricsCallback(prefix="trainer/", rename=rename),
        RLMetricsCallback(prefix="rl/train/"),
    )
    trainer = fit([1], *callbacks, val=[[5]])
    logged = {key for row in trainer.logger.rows for key in row}
    assert {"trainer/n", "val/trainer/n", "eval_tokens", "rl/val/num_samples"} <= logged
    assert "save_checkpoint" not in vars(trainer)


class Summing(Scripted):
    def on_validation_epoch_end(self):
        self.seen = self.trainer.callback_metrics.get(f"{self.loop}/total_num_tokens")
        get_tracker(self).record_tokens(**tokens(100))
        get_tracker(self).record_rewards([0.25])

    on_test_epoch_end = on_validation_epoch_end


def _with_own_epoch_end(rank, size, loop):
    module, settings = Summing(), {"devices": size, "strategy": "ddp" if size > 1 else "auto"}
    module.loop = loop
    trainer = make_trainer(num_sanity_val_steps=1, **settings)
    if loop == "val":
        trainer.fit(module, loader([7]), loader([1, 2]))
    else:
        trainer.test(module, loader([1, 2]), verbose=False)
    names = ("total_num_tokens", "reward")
    return module.seen, *(trainer.logger.column(f"{loop}/{name}") for name in names)


@pytest.mark.filterwarnings("error:rlmetrics")
@pytest.mark.parametrize("loop", ["val", "test"])
def test_the_modules_epoch_end_hook_reads_the_values_and_adds_its_own(loop):
    assert _with_own_epoch_end(0, 1, loop) == (3, [103], [0.25])


def test_the_epoch_end_hooks_of_all_ranks_count_once():
    assert on_ranks(2, _with_own_epoch_end, "val")[0] == (6, [206], [0.25])


def test_a_loop_with_nothing_to_record_logs_nothing_and_a_late_record_is_warned_of():
    class Late(Callback):
        def on_validation_epoch_end(self, trainer, module):
            get_tracker(module).record_rewards([1.0])

    trainer = make_trainer(RLMetricsCallback(), Late())
    with pytest.warns(UserWarning, match="after the loop's report"):
        trainer.validate(Scripted(lambda *_: None), loader([1]), verbose=False)
    assert trainer.logger.rows == []
