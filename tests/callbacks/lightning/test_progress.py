"""What the progress bars draw in a terminal of 80 columns."""

import copy
import io
import pickle
import re

import lightning.pytorch
import pytest
import pytorch_lightning
import torch

from rlmetrics.callbacks import RLMetricsCallback
from tests.support.data import Clock
from tests.support.fitting import QUIET, loader

BARS = ["TQDMProgressBar", "RichProgressBar"]
DEFAULTS = {"reward": 0.5234, "tok/s": 12_345, "js": 3e-6}


class Steps:
    reward, own = DEFAULTS["reward"], None

    def setup(self, stage):
        self.layer = torch.nn.Linear(1, 1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

    def training_step(self, batch, batch_idx):
        self.clock.wait(1)
        if self.own:
            self.log(self.own, 7.0, prog_bar=True)
        sampler = torch.full((1, 4), -1.0)
        return {
            "loss": self.layer.weight.sum(),
            "rewards": [self.reward],
            "sampler_logprobs": sampler,
            "trainer_logprobs": sampler + (8 * DEFAULTS["js"]) ** 0.5,
            "prompt_lengths": [DEFAULTS["tok/s"] - 4],
            "generation_lengths": [4],
        }

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return {"rewards": [0.25]}


class NewName(Steps, lightning.pytorch.LightningModule):
    pass


class OldName(Steps, pytorch_lightning.LightningModule):
    pass


class Frames(lightning.pytorch.Callback, pytorch_lightning.Callback):
    """Keeps what the bar shows after each batch, as if the epoch were in its last batches."""

    def __init__(self, columns, seconds):
        self.columns, self.seconds, self.frames = columns, seconds, []

    def draw(self, trainer, *args):
        bar, done = trainer.progress_bar_callback, trainer.num_training_batches - 1
        if hasattr(bar, "progress"):
            from rich.console import Console

            bar.progress.update(bar.train_progress_bar_id, completed=done)
            console = Console(file=io.StringIO(), width=self.columns)
            console.print(bar.progress.get_renderable())
            self.frames.append(console.file.getvalue())
        else:
            line = bar.train_progress_bar
            state = {"n": done, "ncols": self.columns, "elapsed": self.seconds, "rate": None}
            self.frames.append(line.format_meter(**line.format_dict | state))

    on_train_batch_start = on_train_end = draw


def draw(bar, batches=200, *, module=None, columns=80, seconds=20, val=None, trainer=(), **ours):
    module = module or NewName()
    package = pytorch_lightning if isinstance(module, OldName) else lightning.pytorch
    module.clock, frames = Clock(), Frames(columns, seconds)
    if bar == "RichProgressBar":
        pytest.importorskip("rich")
        bar = package.callbacks.RichProgressBar(leave=True, console_kwargs={"width": columns})
    elif bar == "TQDMProgressBar":
        bar = package.callbacks.TQDMProgressBar(leave=True)
    callback = RLMetricsCallback(clock=module.clock, diagnose=False, summary=False, **ours)
    settings = QUIET | {"enable_progress_bar": True, "max_steps": 2, "logger": False}
    fitted = package.Trainer(**settings | dict(trainer), callbacks=[callback, bar, frames])
    fitted.fit(module, loader([0] * batches), val)
    return fitted, frames.frames


def shown(frame):
    """Read the values back, as a person would."""
    assert "…" not in frame
    assert "<" not in frame or frame.endswith("]")
    scales = {"": 1, "k": 1e3, "M": 1e6}
    found = re.findall(r"([a-z][\w/]*)(?:=|:\s+)(-?\d[\d.e+-]*)([kM]?)(?=[,\]\s])", frame)
    return {name: float(number) * scales[unit] for name, number, unit in found}


@pytest.mark.parametrize("bar", BARS)
@pytest.mark.parametrize("batches", [200, 20_000])
@pytest.mark.parametrize("module", [NewName, OldName])
@pytest.mark.parametrize("logger", [False, True])
def test_the_default_values_fit(bar, batches, module, logger):
    package = pytorch_lightning if module is OldName else lightning.pytorch
    settings = {"logger": logger and package.loggers.CSVLogger(".")}
    _, frames = draw(bar, batches, module=module(), trainer=settings)
    assert max(map(len, frames[-1].splitlines())) <= 80
    assert f"{batches - 1}/{batches}" in frames[-1]
    expected = DEFAULTS | ({"v_num": 0} if logger else {})
    assert shown(frames[-1]) == pytest.approx(expected, rel=0.03)


def test_the_throughput_is_left_out_whole_but_can_still_be_read():
    settings = {"logger": lightning.pytorch.loggers.CSVLogger(".", version="x123")}
    trainer, frames = draw(BARS[0], 20_000, seconds=100_000, trainer=settings)
    assert shown(frames[-1]) == pytest.approx({"reward": 0.5234, "js": 3e-6}, rel=0.03)
    assert trainer.progress_bar_metrics["train/throughput_per_gpu"] == 12_345


@pytest.mark.parametrize("columns", range(40, 130, 7))
def test_no_width_cuts_a_number(columns):
    values = shown(draw(BARS[0], columns=columns)[1][-1])
    assert values == pytest.approx({name: DEFAULTS[name] for name in values}, rel=0.03)
    assert len(values) == 3 or columns < 70


def test_a_wide_terminal_keeps_all_of_lightnings_line():
    assert re.search(r"%\|.*it/s, reward=0.523, tok/s=12.3k", draw(BARS[0], columns=120)[1][-1])


@pytest.mark.parametrize("bar", BARS)
def test_programs_read_the_logged_names_and_exact_numbers(bar):
    trainer, _ = draw(bar)
    logged = ("train/reward", "train/throughput_per_gpu", "train/js_divergence_error")
    expected = {name: trainer.callback_metrics[name].item() for name in logged}
    assert trainer.progress_bar_metrics == expected
    assert trainer.progress_bar_callback.get_metrics(trainer, trainer.lightning_module) == expected


@pytest.mark.parametrize("bar", BARS)
def test_renamed_keys_and_other_loops_stay_recognisable(bar):
    name = "by_env/mathematics/score"
    _, frames = draw(
        bar,
        2,
        val=loader([0]),
        prog_bar=["reward", "val/reward"],
        rename={"train/reward": name},
    )
    assert shown(frames[-1]) == pytest.approx({name: 0.5234, "val/reward": 0.25}, rel=0.03)


@pytest.mark.parametrize("bar", BARS)
def test_each_validation_dataloader_has_a_caption(bar):
    _, frames = draw(bar, 2, val=[loader([0]), loader([0])], prog_bar=["val/reward"])
    assert shown(frames[-1]) == {"val/reward/0": 0.25, "val/reward/1": 0.25}


@pytest.mark.parametrize("bar", BARS)
def test_a_caption_is_never_confused_with_the_modules_own_value(bar):
    module = NewName()
    module.own = "reward"
    _, frames = draw(bar, module=module, prog_bar=["reward"])
    assert shown(frames[-1]) == pytest.approx({"reward": 7, "train/reward": 0.5234}, rel=0.03)


@pytest.mark.parametrize("bar", BARS)
def test_a_new_epochs_bar_fits_before_its_first_step_ends(bar):
    settings = {"max_epochs": 2, "max_steps": -1, "accumulate_grad_batches": 2}
    _, frames = draw(bar, 2, trainer=settings)
    assert shown(frames[3]).keys() == DEFAULTS.keys()


@pytest.mark.parametrize(
    ("reward", "text"),
    [
        (0.0, "0"),
        (-0.05, "-0.0500"),
        (0.9999, "1.00"),
        (3e-6, "3e-6"),
        (-1.234e-3, "-1.23e-3"),
        (999.9, "1.00k"),
        (16_777_217.0, "16.8M"),
        (2e20, "2e20"),
    ],
)
def test_numbers_keep_three_digits_at_any_size(reward, text):
    module = NewName()
    module.reward = reward
    assert draw(BARS[0], module=module, prog_bar=["reward"])[1][-1].endswith(f"reward={text}]")


def test_a_users_own_layout_is_kept():
    class Own(lightning.pytorch.callbacks.TQDMProgressBar):
        BAR_FORMAT = "batch {n_fmt} {bar}{postfix}]"

    frame = draw(Own(), columns=40)[1][-1]
    assert frame.startswith("batch 199") and shown(frame).keys() == {"reward", "js"}


@pytest.mark.parametrize("bar", BARS)
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_the_bar_can_be_copied_after_a_fit(bar, clone):
    trainer, _ = draw(bar)
    twin = clone(trainer.progress_bar_callback)
    assert twin.get_metrics(trainer, trainer.lightning_module) == trainer.progress_bar_metrics
