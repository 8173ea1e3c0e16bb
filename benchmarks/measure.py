"""Timing, counting, and the printing of results."""

import logging
import statistics
import time
import tracemalloc
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode


def quieten() -> None:
    """Use one thread, and keep notices and alarms out of the table."""
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning")
    warnings.filterwarnings("ignore", "rlmetrics")  # the inputs are no healthy run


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


def peak_bytes(work: Callable[[], object], device: str = "cpu") -> int:
    """The most memory that the work adds. On a CPU, that is torch's peak plus Python's."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        tracemalloc.start()
        work()
        of_python = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    recorded: Any = profiler.profiler
    changes = [event for event in recorded.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return of_python + int(torch.tensor([event.nbytes() for event in changes]).cumsum(0).max())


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
