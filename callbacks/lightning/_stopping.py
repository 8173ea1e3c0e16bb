"""Ends a fit at an alarm, and keeps its broken weights away from the Trainer's checkpoints."""

from functools import partial
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem

from rlmetrics.callbacks._stops import tell_where, unused_name

# Lightning still validates, and ends the epoch and the fit. Each of these may save, and delete.
_SAVING_HOOKS = ("on_train_batch_end", "on_validation_end", "on_train_epoch_end", "on_train_end")


def hold_checkpoints(trainer: Any) -> None:
    """Switch off the saving of the checkpoint callbacks, until the fit has ended or failed.

    Lightning calls them after all other callbacks, so this is in time for the current batch.
    """
    for saver in trainer.checkpoint_callbacks:
        vars(saver).update(dict.fromkeys(_SAVING_HOOKS, _skip))
        saver.on_exception = partial(_release, saver)  # a fit that fails has no teardown


def release_checkpoints(trainer: Any) -> None:
    for saver in trainer.checkpoint_callbacks:
        _release(saver)


def save_stopped_state(trainer: Any) -> None:
    """Save beside the Trainer's own checkpoints, if it keeps any. All ranks call this."""
    folders = (getattr(saver, "dirpath", None) for saver in trainer.checkpoint_callbacks)
    if not (folder := next(filter(None, folders), None)):
        return
    files = get_filesystem(folder)
    stem = f"{folder}/alarm-step={trainer.global_step}"
    stem = trainer.strategy.broadcast(unused_name(stem, lambda each: files.exists(f"{each}.ckpt")))
    trainer.save_checkpoint(f"{stem}.ckpt")
    if trainer.is_global_zero:
        tell_where(f"{stem}.ckpt")


def _release(saver: Any, *_: Any) -> None:
    if vars(saver).get(_SAVING_HOOKS[0]) is _skip:
        for hook in (*_SAVING_HOOKS, "on_exception"):
            del vars(saver)[hook]


def _skip(*args: Any, **kwargs: Any) -> None:
    pass
