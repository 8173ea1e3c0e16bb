"""The callback under both names of Lightning, and from a configuration file."""

import sys

import lightning.pytorch.cli
import pytest
import pytorch_lightning
import pytorch_lightning.cli
import torch

from rlmetrics.callbacks import RLMetricsCallback, get_tracker
from tests.support.fitting import QUIET, loader, tokens

CONFIG = """
trainer:
  callbacks:
    - class_path: rlmetrics.callbacks.RLMetricsCallback
      init_args:
        every_n_steps: 2
        group_size: 2
        on_alarm: stop
        phases: [data, rollout]
        kl_bands: [0.001, 0.01]
        pass_k: [2]
        prog_bar: [reward]
        input_names: {rewards: scores}
        rename: {reward: score, reward_min: null}
"""


class Steps:
    def setup(self, stage):
        self.layer = torch.nn.Linear(1, 1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

    def train_dataloader(self):
        return loader([1, 2])

    def training_step(self, batch, batch_idx):
        get_tracker(self).record_tokens(**tokens(batch))
        return {"loss": self.layer.weight.sum(), "scores": [0.0, 1.0]}


class NewName(Steps, lightning.LightningModule):
    pass


class OldName(Steps, pytorch_lightning.LightningModule):
    pass


def test_passed_bare_to_a_pytorch_lightning_trainer():
    trainer = pytorch_lightning.Trainer(**QUIET, logger=False, callbacks=RLMetricsCallback())
    trainer.fit(OldName())
    assert trainer.callback_metrics["train/cumulative_tokens"] == 3


@pytest.mark.parametrize(
    ("package", "module"), [(lightning.pytorch, NewName), (pytorch_lightning, OldName)]
)
def test_from_a_lightning_cli_yaml_file(tmp_path, monkeypatch, package, module):
    (tmp_path / "config.yaml").write_text(CONFIG)
    defaults = QUIET | {"logger": {"class_path": "CSVLogger", "init_args": {"save_dir": "."}}}
    for config in ("config.yaml", "lightning_logs/version_0/config.yaml"):  # then the saved one
        monkeypatch.setattr(sys, "argv", ["main.py", "fit", "--config", config])
        logged = package.cli.LightningCLI(
            module, trainer_defaults=defaults, seed_everything_default=False
        ).trainer.callback_metrics
        assert (logged["train/score"], logged["train/pass_at_2"]) == (0.5, 1)
        assert "train/reward_min" not in logged
