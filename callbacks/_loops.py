"""One tracker for all of Lightning's loops, recording into whichever is running."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from rlmetrics import _checks
from rlmetrics._inputs.convert import Data
from rlmetrics._tracking.recorder import Recorder, end_step
from rlmetrics._tracking.stopwatch import PAUSED
from rlmetrics.callbacks._managed import ManagedTracker, OnMismatch
from rlmetrics.metrics._values import warn_of_invalid


class LoopTracker(ManagedTracker):
    """Gives each validation or test dataloader a recorder of its own, and pauses training's."""

    def __init__(self, group_size: int | None, on_mismatch: OnMismatch, **settings: Any) -> None:
        super().__init__(on_mismatch, **settings)
        self._group_size = None if group_size is None else _checks.count("group_size", group_size)
        self._evaluation: Sequence[Recorder] = ()

    def record_rewards(
        self, rewards: Data, *, group_size: int | None = None, sample_mask: Data | None = None
    ) -> None:
        """Record one reward per sample. `group_size` defaults to the callback's."""
        size = self._group_size if group_size is None else group_size
        super().record_rewards(rewards, group_size=size, sample_mask=sample_mask)

    def _prefixes(self) -> Sequence[str]:
        return [self._prefix, self._prefix_of("val"), self._prefix_of("test")]

    def _prefix_of(self, loop: str) -> str:
        prefix, found = re.subn("(?<![A-Za-z])train(?![A-Za-z])", loop, self._prefix)
        return prefix if found else f"{loop}/{prefix}"

    def _logged_names(self, setting: str, keys: Sequence[str]) -> list[str]:
        """Look up keys, bare for training or with a loop's prefix. Dropped ones have no name."""
        places = {p + key: (p, key) for p in self._prefixes() for key in self._keys}
        places |= {key: (self._prefix, key) for key in self._keys}
        chosen = [places[_checks.choice(setting, k, places)] for k in _checks.items(setting, keys)]
        return [self._names[prefix][key] for prefix, key in chosen if key in self._names[prefix]]

    def _enter_evaluation(self, dataloaders: int) -> None:
        self._training.stopwatch.set_background(PAUSED)
        self._evaluation = [Recorder(self._settings, None) for _ in range(max(1, dataloaders))]
        self._use_dataloader(0)

    def _use_dataloader(self, index: int) -> None:
        if self._recorder is not self._training:
            self._set_background(None)
        self._recorder = self._evaluation[index]
        self._set_background("other")

    def _report_evaluation(self, loop: str) -> dict[str, int | float]:
        """Gather all dataloaders at once. One for which nothing was recorded logs nothing."""
        logs: dict[str, int | float] = {}
        for index, report in enumerate(end_step(self._evaluation, self.process_group)):
            warn_of_invalid(report.values, self._warn, self.process_group)
            suffix = f"/dataloader_idx_{index}" if len(self._evaluation) > 1 else ""
            if report.states:
                row = self._logs(report, self._prefix_of(loop))
                logs |= {name + suffix: value for name, value in row.items()}
        return logs

    def _leave_evaluation(self) -> None:
        self._evaluation, self._recorder = (), self._training


class PausedCall:
    """Wraps a function so that its time is paused. Unlike a closure, it can be pickled."""

    def __init__(self, function: Callable[..., Any], tracker: ManagedTracker) -> None:
        self.function = function
        self._tracker = tracker

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._tracker.paused():
            return self.function(*args, **kwargs)
