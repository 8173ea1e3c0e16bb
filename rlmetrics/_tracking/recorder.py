"""What one rank records during a step, and how the ranks' records become one report."""

import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlmetrics import _sync
from rlmetrics._inputs.samples import RefusedInputError
from rlmetrics._tracking.report import Report
from rlmetrics._tracking.settings import Settings
from rlmetrics._tracking.stopwatch import OTHER, PAUSED, Stopwatch, reduce_times

_HEADER = ("fingerprint", "rank", "is_replica", "peak_memory")


class Recorder:
    """One loop's metrics and stopwatch.

    Its packed row is a header, the seconds per label (NaN if never entered), a flag per family
    that was recorded, and each family's state. The settings alone fix that layout.
    """

    def __init__(self, settings: Settings, background: str | None = OTHER) -> None:
        self.settings = settings
        self.metrics = settings.make_metrics()
        self.stopwatch = Stopwatch(settings.clock, background)
        self._labels = (*settings.phases, OTHER, PAUSED)
        sizes = [metric._layout.size for metric in self.metrics.values()]
        self._sizes = [len(_HEADER), len(self._labels), len(self.metrics), *sizes]
        shared = (self._labels, settings.num_devices, settings.num_sampler_devices)
        names = [metric._state_name for metric in self.metrics.values()]
        self._fingerprint = zlib.crc32(repr((shared, names)).encode())

    def calls(self) -> dict[str, int]:
        """How often each family was recorded since the last report."""
        return {name: metric.update_count for name, metric in self.metrics.items()}

    def clear(self) -> None:
        for metric in self.metrics.values():
            if metric.update_count:
                metric.reset()
        self.stopwatch.restart()

    def pack(self) -> Tensor:
        """Read the clock and the states into one CPU vector, which waits for the device."""
        seconds = self.stopwatch.read()
        is_replica = self.settings.is_replica
        counted = [
            calls > 0 and (name == "gradients" or not is_replica)
            for name, calls in self.calls().items()
        ]
        memory = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0
        head: list[float] = [self._fingerprint, _sync.rank(), is_replica, memory]
        head += [*(seconds.get(label, math.nan) for label in self._labels), *counted]
        states = [
            metric._state if is_counted else metric._empty
            for metric, is_counted in zip(self.metrics.values(), counted, strict=True)
        ]
        # The clock has waited for the device already, so each of these copies is short.
        parts = [torch.from_numpy(np.array(head, dtype=np.float64)), *(s.cpu() for s in states)]
        return torch.cat(parts)

    def reduce(self, rows: Tensor) -> Report:
        """Reduce `[ranks, size]` packed rows."""
        header, seconds, recorded, *families = rows.split(self._sizes, dim=1)
        fingerprints, ranks, is_replica, memory = header.numpy().T
        if (fingerprints != fingerprints[0]).any():
            odd = int(ranks[(fingerprints != fingerprints[0]).argmax()])
            raise ValueError(
                f"Ranks {int(ranks[0])} and {odd} built their trackers with different settings. "
                "Pass the same ones on every rank; only `is_replica` may differ."
            )
        by_rank = dict(zip(self.metrics, families, strict=True))
        states = {
            name: by_rank[name][0] if len(rows) == 1 else metric._merge_ranks(by_rank[name])
            for (name, metric), used in zip(
                self.metrics.items(), recorded.numpy().any(0), strict=True
            )
            if used
        }
        layouts = {name: metric._layout for name, metric in self.metrics.items()}
        if refused := [arg for name in states for arg in layouts[name].refused(states[name])]:
            raise RefusedInputError(refused)

        times = dict(zip(self._labels, seconds.numpy().T, strict=True))
        step_time, phases = reduce_times(times)
        balance, slowest = {}, (0.0, 0)
        if len(rows) > 1:
            parts = ("prompt", "generation", "env")
            tokens = sum(layouts["tokens"].column(by_rank["tokens"], p).numpy() for p in parts)
            generation = np.nan_to_num(times.get("generation", np.zeros(len(rows))))
            balance = {
                "max_tokens": float(np.max(tokens)),
                "mean_tokens": float(np.sum(tokens) / max(1, (is_replica == 0).sum())),
                "max_generation": float(generation.max()),
                "mean_generation": float(generation.mean()),
            }
            slowest = balance["max_generation"], int(ranks[generation.argmax()])
        return Report(
            self.settings,
            self.metrics,
            devices=self.settings.num_devices or len(rows),
            states=states,
            step_time=step_time,
            seconds=phases,
            balance=balance,
            slowest_generation=slowest,
            peak_memory=float(memory.max()),
        )


def end_step(recorders: Sequence[Recorder], group: Any) -> list[Report]:
    """Gather all the recorders in one collective, and clear them.

    If a call was refused, every rank raises, and keeps all else for the next attempt.
    """
    packed = [recorder.pack() for recorder in recorders]
    rows = _sync.gather(torch.cat(packed), group).split([len(row) for row in packed], dim=1)
    try:
        reports = [recorder.reduce(part) for recorder, part in zip(recorders, rows, strict=True)]
    except RefusedInputError:
        for recorder in recorders:
            for metric in recorder.metrics.values():
                metric._forget_refusals()
        raise
    for recorder in recorders:
        recorder.clear()
    return reports
