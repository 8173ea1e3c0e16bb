"""Timing, and the printing of results."""

import logging
import statistics
import time
import warnings
from collections.abc import Callable

import torch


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


def show(work: str, result: str, target: str = "", met: bool = True) -> None:
    print(f"| {work} | {result} | {target}{'' if met else ' MISSED'} |", flush=True)


def show_speedup(work: str, ours: float, peer: float, target: float) -> None:
    result = f"{ours * 1e3:.3g} ms against {peer * 1e3:.3g} ms: {peer / ours:.2f}x"
    show(work, result, f"{target:g}x", peer / ours >= target)
