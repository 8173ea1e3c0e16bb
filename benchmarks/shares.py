"""Our share of a step in the examples: all hooks, `record_*` calls, phases and the run record."""

import functools
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import lightning as L

from benchmarks.measure import show
from benchmarks.reporting import QUIET
from rlmetrics import RLTracker
from rlmetrics._timing.timed_block import TimedBlock
from rlmetrics.callbacks import RLMetricsCallback

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))


@contextmanager
def timing_ours() -> Iterator[list[float]]:
    """Yield a list that gains the seconds of each outermost call into the library."""
    spent: list[float] = []
    depth = 0

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal depth
            depth, began = depth + 1, time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                depth -= 1
                spent.extend([time.perf_counter() - began] * (not depth))

        return call

    entries = {RLMetricsCallback: "on_", RLTracker: ("record", "phase"), TimedBlock: "__e"}
    with ExitStack() as stack:
        for owner, starts in entries.items():
            for name in [name for name in vars(owner) if name.startswith(starts)]:  # type: ignore[arg-type]
                stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        yield spent


def share(script: str, module: Any, batches: Any, device: str, **settings: Any) -> None:
    with tempfile.TemporaryDirectory() as folder, timing_ours() as spent:
        callback = RLMetricsCallback(log_dir=folder, **settings)
        trainer = L.Trainer(accelerator=device, devices=1, callbacks=[callback], **QUIET)
        trainer.fit(module, batches)
    state = callback.state_dict()
    cost, step = sum(spent) / state["steps"], state["step_seconds"] / state["steps"]
    show(
        f"a step of `examples/{script}`",
        f"{cost * 1e3:.1f} of {step * 1e3:,.0f} ms: {cost / step:.2%}",
    )


def agentic(device: str) -> None:
    import grpo_agentic

    L.seed_everything(0)
    module = grpo_agentic.AgenticGRPO()
    share("grpo_agentic.py", module, range(60), device, by=["env"], values=["tool_calls"])


def hugging_face(device: str) -> None:
    import grpo_hf

    L.seed_everything(0)
    module = grpo_hf.GRPO(grpo_hf.MODEL, grpo_hf.MAX_NEW_TOKENS, fault=None)
    share("grpo_hf.py", module, grpo_hf.question_loader(3), device, group_size=grpo_hf.GROUP_SIZE)
