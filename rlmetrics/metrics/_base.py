"""The base class: a metric is a `Layout`, an `update` that fills it, and a function to values."""

import functools
import math
import re
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors

from rlmetrics import _sync
from rlmetrics._compile import never_traced
from rlmetrics._inputs.convert import move, state_device
from rlmetrics._inputs.samples import RefusedInputError
from rlmetrics._state import Layout, Totals
from rlmetrics._warnings import WarnOnce
from rlmetrics.metrics._values import Values, warn_of_invalid


class MergeableMetric(_sync.HoldsProcessGroup, Metric):
    """A metric whose whole state is one float64 vector, so that syncing it is one collective.

    The vector is never changed in place: under `ddp_spawn` the ranks share its memory, and
    one made under `inference_mode` cannot be written to.
    """

    is_differentiable = False
    full_state_update = False
    _layout: Layout

    def __init__(self, *settings: object, **kwargs: Any) -> None:
        # With the cache, ranks that saw no update would skip the collective that others enter.
        super().__init__(**{"compute_with_cache": False, **kwargs})
        self.dist_sync_fn = self.dist_sync_fn or _gather
        self._warn = WarnOnce()
        if self._device.type in ("meta", "mps"):
            self._device = torch.device("cpu")
        # A MetricCollection shares the state of metrics whose state names match.
        self._state_name = re.sub(r"\W+", "_", "_".join(map(str, (type(self).__name__, *settings))))
        self.add_state(self._state_name, self._layout.empty(self._device))
        self.reset()

    @abstractmethod
    def _values(self, totals: Totals) -> Values:
        """Derive every key of the family, with `None` where a key has nothing behind it."""

    def _merge_ranks(self, states: Tensor) -> Tensor:
        """Merge one state per rank. Most metrics do it as they merge successive calls."""
        return self._layout.merge(states)

    @property
    def _state(self) -> Tensor:
        state: Tensor = getattr(self, self._state_name)
        return state

    def _set_state(self, state: Tensor) -> None:
        self.__dict__[self._state_name] = state

    @property
    def _empty(self) -> Tensor:
        empty = self._defaults[self._state_name]
        assert isinstance(empty, Tensor)
        return empty

    def _add(
        self,
        values: Mapping[str, Tensor | float],
        device: torch.device,
        faults: Mapping[str, Tensor] | None = None,
    ) -> None:
        """End an `update` by merging in what it found."""
        self._absorb(self._layout.pack(values, device, faults))

    def _absorb(self, incoming: Tensor) -> None:
        state = self._state
        device = incoming.device if state.device.type == "cpu" else state.device
        incoming = move(incoming, device)
        if state is not self._empty:
            incoming = self._layout.merge(torch.stack([move(state, device), incoming]))
        self._set_state(incoming)

    def _read(self, state: Tensor) -> Totals:
        state = state.cpu()
        if refused := self._layout.refused(state):
            raise RefusedInputError(refused)
        return self._layout.read(state)

    def _forget_refusals(self) -> None:
        if self._state is not self._empty:
            self._set_state(self._layout.without_refusals(self._state))

    def _result(self, state: Tensor) -> Any:
        values = self._values(self._read(state))
        warn_of_invalid(values, self._warn, self.process_group)
        return self._as_tensors(values, state.device)

    def _as_tensors(self, values: Values, device: torch.device) -> Any:
        return {key: _scalar(value, device) for key, value in values.items() if value is not None}

    def compute(self) -> Any:
        """Return the values over all ranks, at the cost of one collective."""
        return self._result(self._state)

    @never_traced
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Update, and return this batch's values. Unlike `update`, it waits for the device."""
        if self._is_synced:
            raise RuntimeError("The metric is synced. Call `unsync()` before adding data.")
        total, count = self._state, self._update_count
        self._set_state(self._empty)
        try:
            self.update(*args, **kwargs)
            batch = self._state
            with self.sync_context(self.dist_sync_fn, should_sync=self.dist_sync_on_step):
                self._forward_cache = self._result(self._state)
        finally:
            self._set_state(total)
            self._update_count = count
        self._absorb(batch)
        self._update_count += 1
        return self._forward_cache

    def merge_state(self, incoming_state: dict[str, Any] | Metric) -> None:
        """Add another metric's data, as if this one had been updated with it."""
        other = incoming_state
        states = other.metric_state if isinstance(other, Metric) else other
        state = states.get(self._state_name) if isinstance(states, dict) else None
        if not isinstance(state, Tensor):
            raise ValueError(
                f"`merge_state` needs a {type(self).__name__} with the same settings, or its "
                f"`metric_state`. It found no state {self._state_name!r} in {other!r}."
            )
        self._absorb(state)
        self._update_count += other.update_count if isinstance(other, Metric) else 1
        self._computed = None

    def reset(self) -> None:
        """Forget all data."""
        self.__dict__.update(
            _update_count=0, _forward_cache=None, _computed=None, _cache=None, _is_synced=False
        )
        self._set_state(self._empty)

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot a result of `compute`, or a list of them; by default the current one."""
        return self._plot(val, ax)

    @contextmanager
    def sync_context(self, *args: Any, **kwargs: Any) -> Iterator[None]:
        """Sync for the length of the block, and report a refused call only once."""
        try:
            with super().sync_context(*args, **kwargs):
                yield
        except BaseException as error:
            self.unsync(should_unsync=self._is_synced)
            if isinstance(error, RefusedInputError):
                self._forget_refusals()
            raise

    def _sync_dist(self, dist_sync_fn: Any = None, process_group: Any = None) -> None:
        # `sync()` without arguments offers torchmetrics' gather, which takes three collectives.
        gather = self.dist_sync_fn if dist_sync_fn is gather_all_tensors else dist_sync_fn
        states = gather(self._state, group=process_group or self.process_group)
        merged = self._merge_ranks(torch.stack(list(states)).cpu())
        self._set_state(merged.to(self._state.device))

    def _without_autograd(self) -> Any:
        return torch.inference_mode()  # each operator call is cheaper than under no_grad

    def _wrap_update(self, update: Callable[..., None]) -> Callable[..., None]:
        @never_traced
        @functools.wraps(update)
        def counted(*args: Any, **kwargs: Any) -> None:
            with self._without_autograd():
                update(*args, **kwargs)
            # Counted afterwards, so that a call that raises changes nothing.
            self.__dict__.update(_update_count=self._update_count + 1, _computed=None)

        return counted

    def _apply(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Follow a move to another device, but never a cast or `to_empty`'s fresh memory."""
        device = state_device(fn(torch.zeros(1, dtype=torch.float32, device=self._device)).device)
        if device != self._device:
            state = self._state
            is_empty = state is self._empty or state.is_meta
            self._device = device
            self._defaults[self._state_name] = self._layout.empty(device)
            self._set_state(self._empty if is_empty else state.to(device))
        return self


class ScalarMetric(MergeableMetric):
    """A metric whose `compute()` gives its first value alone, or NaN if that is absent."""

    def _as_tensors(self, values: Values, device: torch.device) -> Tensor:
        value = next(iter(values.values()))
        return _scalar(math.nan if value is None else value, device)


def _gather(state: Tensor, group: Any = None) -> list[Tensor]:
    return list(_sync.gather(state, group))


def _scalar(value: float, device: torch.device) -> Tensor:
    dtype = torch.int64 if isinstance(value, int) else torch.float64
    return torch.full((), value, dtype=dtype, device=device)
