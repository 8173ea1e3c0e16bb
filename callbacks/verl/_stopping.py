"""Saves a job that an alarm has stopped, and leaves verl's own checkpoints as they are."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from rlmetrics.callbacks._stops import tell_where, unused_name


@contextmanager
def saving_aside(trainer: Any) -> Iterator[None]:
    """Make verl save into a new folder, delete nothing, and not call the user's `on_save`.

    `latest_checkpointed_iteration.txt` goes into that folder too, also under `async_save`.
    """
    from omegaconf import open_dict

    config, callback = trainer.config, trainer.checkpoint_callback
    root, step = config.trainer.default_local_dir, trainer.global_steps
    folder = unused_name(os.path.join(root, f"alarm-step-{step}"), os.path.exists)
    aside = copy.deepcopy(config)
    with open_dict(aside.trainer) as settings:
        if remote := settings.default_hdfs_dir:
            settings.default_hdfs_dir = os.path.join(remote, os.path.basename(folder))
        settings.default_local_dir = folder
        settings.max_actor_ckpt_to_keep = settings.max_critic_ckpt_to_keep = None
        settings.remove_previous_ckpt_in_save = False
    trainer.config, trainer.checkpoint_callback = aside, SimpleNamespace(on_save=lambda **_: None)
    try:
        yield
    finally:
        trainer.config, trainer.checkpoint_callback = config, callback
    tell_where(os.path.join(folder, f"global_step_{step}"))


def free_the_gpus(trainer: Any) -> None:
    """verl saves while the engines on the trainer's GPUs sleep. By now it has woken them."""
    if not hasattr(trainer, "switch_to_trainer"):
        trainer.on_sample_end()
    elif trainer.current_mode.name == "ROLLOUT":  # `separate_async` has lent them out
        trainer.switch_to_trainer()
