"""Timing, counting, and the printing of results."""

import logging
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


def quieten() -> None:
    """Use one thread, and keep Lightning's notices out of the table."""
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning")


def seconds(work: Callable[[], object]) -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    began = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - began


def medians(*works: Callable[[], object], rounds: int) -> list[float]:
    """Each work's median seconds. They take turns, so that a slow spell hits all alike."""
    times = [[seconds(work) for work in works] for _ in range(rounds + 2)][2:]
    return [statistics.median(column) for column in zip(*times, strict=True)]


class _Counter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not func.is_view and "empty" not in str(func)
        return func(*args, **(kwargs or {}))


def operator_calls(work: Callable[[], object]) -> int:
    """Count the tensor operators that compute something, so not views or allocations."""
    with _Counter() as counter:  # type: ignore[no-untyped-call]
        work()
    return int(counter.count)


def show(work: str, result: str) -> None:
    print(f"| {work} | {result} |", flush=True)


def show_speedup(work: str, ours: float, peer: float) -> None:
    show(work, f"{ours * 1e3:.3g} ms against {peer * 1e3:.3g} ms: {peer / ours:.2f}x")
