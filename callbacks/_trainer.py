"""What the callback needs from a Lightning Trainer that has no documented interface.

Each use is pinned by a test with a real Trainer.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from rlmetrics.callbacks._progress import show_in_bar

WarnOfFailure = Callable[[str, Exception], None]


def logger_step(trainer: Any) -> int:
    """The x-axis of `self.log`. Under manual optimization, `global_step` runs ahead of it."""
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def advance_logger_step(trainer: Any, step: int) -> None:
    """A checkpoint saved at a batch's end holds the axis from before that batch was counted."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = max(logger_step(trainer), step)


def show(trainer: Any, logs: Mapping[str, float], prog_bar: Mapping[str, str]) -> None:
    """Hand values to the monitors and the progress bar. `self.log` would round them to float32."""
    values = torch.tensor(list(logs.values()), dtype=torch.float64, device="cpu")
    trainer.callback_metrics.update(zip(logs, values.unbind(), strict=True))
    captions = {
        name: caption + name.removeprefix(key)
        for key, caption in prog_bar.items()
        for name in logs
        if name == key or name.startswith(f"{key}/dataloader_idx_")
    }
    show_in_bar(trainer, {name: logs[name] for name in captions}, captions)


def write(trainer: Any, logs: Mapping[str, float], step: int, warn: WarnOfFailure) -> None:
    """A logger that fails, as on a full disk, costs neither the run nor the other loggers' row."""
    for logger in trainer.loggers if logs else ():
        try:
            logger.log_metrics(dict(logs), step=step)
            logger.save()
        except Exception as error:
            warn(f"writing a row to {type(logger).__name__}", error)


def is_replica(trainer: Any) -> bool:
    """Tensor-parallel ranks hold the same batch, so only the first of each group counts it."""
    mesh = getattr(trainer.strategy, "device_mesh", None)
    if mesh is None or "tensor_parallel" not in (mesh.mesh_dim_names or ()):
        return False
    return bool(mesh.get_local_rank("tensor_parallel"))


def evaluation_dataloaders(trainer: Any) -> int:
    """How many values `dataloader_idx` takes in the running loop."""
    loop = trainer._active_loop
    return int(loop.num_dataloaders) if loop._is_sequential else 1


def is_resumed(trainer: Any) -> bool:
    """Whether the fit goes on from a checkpoint, or from an earlier call of `fit`."""
    return trainer.ckpt_path is not None or trainer.global_step > 0 or logger_step(trainer) > 0
