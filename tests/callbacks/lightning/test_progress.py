"""The values in Lightning's progress bars."""

import pytest
import torch
from lightning.pytorch.callbacks import RichProgressBar, TQDMProgressBar

from rlmetrics.callbacks import RLMetricsCallback
from tests.support.data import Clock
from tests.support.fitting import Scripted, fit, tokens


def step(module, batch):
    module.clock.wait(1)
    logprobs = -torch.ones(1, 4)
    outputs = {"sampler_logprobs": logprobs, "trainer_logprobs": logprobs}
    return tokens(4) | outputs | {"rewards": [batch]}


def fitted(*others, step=step, val=None, **ours):
    module = Scripted(step)
    module.clock = Clock()
    callback = RLMetricsCallback(clock=module.clock, summary=False, **ours)
    options = {"module": module, "val": val, "enable_progress_bar": bool(others)}
    return fit([0.25, 0.5], callback, *others, **options)


def test_the_defaults_have_short_names_and_the_verdict_comes_first():
    shown = list(fitted().progress_bar_metrics.items())
    assert shown == [("health", "ok"), ("reward", 0.5), ("tok/s", 4), ("js", 0)]


def test_tqdm_draws_them(capsys):
    fitted(TQDMProgressBar())
    assert "health=ok, reward=0.500, tok/s=4.000, js=0.000" in capsys.readouterr().out


def test_rich_draws_them(capsys):
    pytest.importorskip("rich")
    fitted(RichProgressBar(leave=True, console_kwargs={"width": 200}))
    assert "health: ok reward: 0.500 tok/s: 4.000" in capsys.readouterr().out


def test_an_empty_list_leaves_the_bar_alone():
    assert fitted(prog_bar=[]).progress_bar_metrics == {}


def test_renamed_keys_and_each_validation_dataloader_stay_recognisable():
    keys, rename = ["reward", "val/reward"], {"train/reward": "critic/score"}
    shown = fitted(val=[[1.0], [2.0]], prog_bar=keys, rename=rename).progress_bar_metrics
    assert shown == {"health": "ok", "critic/score": 0.5, "val/reward/0": 1, "val/reward/1": 2}


def test_the_modules_own_value_keeps_its_name():
    def logging(module, batch):
        module.log("reward", 7.0, prog_bar=True)
        return step(module, batch)

    shown = fitted(step=logging, prog_bar=["reward"]).progress_bar_metrics
    assert shown == {"health": "ok", "reward": 7, "train/reward": 0.5}
