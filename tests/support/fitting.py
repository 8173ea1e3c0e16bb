"""A small LightningModule whose steps the tests script, and a logger that keeps its rows."""

import lightning as L
import torch
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only
from torch.utils.data import DataLoader

from rlmetrics.callbacks import RLMetricsCallback


class Rows(Logger):
    name, version = "rows", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    @rank_zero_only
    def log_metrics(self, metrics, step=None):
        self.rows.append({**metrics, "step": step})

    def log_hyperparams(self, *args, **kwargs):
        pass

    def column(self, key):
        return [row[key] for row in self.rows if key in row]

    def steps(self, key):
        return [row["step"] for row in self.rows if key in row]


def tokens(count):
    return {"prompt_lengths": torch.tensor([0]), "generation_lengths": torch.tensor([int(count)])}


def count_batch(module, batch):
    return tokens(batch)


class Scripted(L.LightningModule):
    """Its steps return `step(module, batch)`. By default, a batch is its number of tokens."""

    def __init__(self, step=count_batch, updates=None):
        super().__init__()
        self.step, self.updates = step, updates
        self.automatic_optimization = updates is None
        self.layer = torch.nn.Linear(2, 1, bias=False)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

    def loss(self):
        """Its gradient is (3, 4)."""
        return self.layer(self.layer.weight.new_tensor([3.0, 4.0])).sum()

    def training_step(self, batch, batch_idx):
        outputs = self.step(self, batch) or {}
        if self.automatic_optimization:
            return {"loss": self.loss(), **outputs}
        for _ in range(self.updates):
            self.optimizers().zero_grad()
            self.manual_backward(self.loss())
            self.optimizers().step()
        return outputs

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return self.step(self, batch)

    test_step = validation_step


def loader(batches):
    return batches if isinstance(batches, DataLoader) else DataLoader(batches, batch_size=None)


QUIET = {
    "accelerator": "cpu",
    "max_epochs": 1,
    "enable_checkpointing": False,
    "enable_model_summary": False,
    "enable_progress_bar": False,
    "use_distributed_sampler": False,
    "num_sanity_val_steps": 0,
}


def make_trainer(*callbacks, **settings):
    callbacks = list(callbacks) or [RLMetricsCallback()]
    return L.Trainer(**{**QUIET, "logger": Rows(), "callbacks": callbacks, **settings})


def fit(batches, *callbacks, module=None, val=None, ckpt_path=None, **settings):
    trainer = make_trainer(*callbacks, **settings)
    val = val and [loader(batches) for batches in val]
    trainer.fit(module or Scripted(), loader(batches), val, ckpt_path=ckpt_path)
    return trainer
