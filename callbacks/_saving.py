"""Follows a Lightning Trainer's checkpoints. No hook says that a save has finished."""

import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

from rlmetrics._families.tokens import TokenTotals
from rlmetrics._tracking.run import Run


class Saving:
    """Keeps saves out of the step's time, and gives them the tokens of a step that is still open.

    Attributes:
        step_is_open: Batches have been accumulated since the last optimizer step.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self.step_is_open = False
        self._open_step_of_all_ranks: TokenTotals | None = None

    def attach(self, trainer: Any) -> None:
        self.step_is_open = False
        vars(trainer)["save_checkpoint"] = _WrappedSave(trainer.save_checkpoint, self)

    def detach(self, trainer: Any) -> None:
        while isinstance(save := trainer.save_checkpoint, _WrappedSave):
            del vars(trainer)["save_checkpoint"]
            if save.function != trainer.save_checkpoint:
                vars(trainer)["save_checkpoint"] = save.function

    def save(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._run.paused():
            # A save ends in a barrier, so all ranks are in it. But an error or a signal finds each
            # rank somewhere else, and the file must then be written without waiting for them.
            if self.step_is_open and not _is_handling_error() and not _is_handling_signal():
                self._open_step_of_all_ranks = self._run.count_open_step(across_ranks=True)
            try:
                return function(*args, **kwargs)
            finally:
                self._open_step_of_all_ranks = None

    def open_step(self) -> TokenTotals | None:
        """It does not communicate. Outside an orderly save, it knows this rank's tokens alone."""
        if self._open_step_of_all_ranks is not None or not self.step_is_open:
            return self._open_step_of_all_ranks
        return self._run.count_open_step(across_ranks=False, from_devices=not _is_handling_error())


class _WrappedSave:
    """Unlike a closure, it can be pickled."""

    def __init__(self, function: Callable[..., Any], saving: Saving) -> None:
        self.function, self._saving = function, saving

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._saving.save(self.function, *args, **kwargs)


def unclaimed_states(trainer: Any, checkpoint: Mapping[str, Any], kind: str) -> list[Any]:
    """The saved states of callbacks of one class, for which the Trainer has no callback."""
    claimed = {callback.state_key for callback in trainer.callbacks}
    states = checkpoint.get("callbacks") or {}
    return [s for key, s in states.items() if str(key).startswith(kind) and key not in claimed]


def _is_handling_error() -> bool:
    return sys.exc_info()[0] is not None


def _is_handling_signal() -> bool:
    """A signal's handler is called with the frame that it interrupted."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_back is not None:
        for value in frame.f_locals.values():
            arguments = value[:2] if type(value) is tuple else (value,)  # or as `*args`
            if any(argument is frame.f_back for argument in arguments):
                return True
        frame = frame.f_back
    return False
