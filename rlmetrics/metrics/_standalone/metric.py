"""The torchmetrics shell around a metric. No other file knows torchmetrics' private members."""

import functools
import inspect
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors

from rlmetrics._compile import never_traced
from rlmetrics._devices import autocast_off, move, state_device
from rlmetrics._inputs.bad_values import RefusedInputError
from rlmetrics._state import collective
from rlmetrics._warnings import WarnOnce
from rlmetrics.metrics._check_spec import check_spec
from rlmetrics.metrics._keys import Values
from rlmetrics.metrics._limiter import CardinalityLimiter
from rlmetrics.metrics._spec import BuiltinSpec, MetricSpec
from rlmetrics.metrics._standalone import checkpoint
from rlmetrics.metrics._standalone.vector import VectorFormat
from rlmetrics.metrics._standalone.waiting import MOST_WAITING, Waiting, measured, set_aside
from rlmetrics.metrics._values import MetricValues


class StandaloneMetric(collective.HoldsProcessGroup, Metric):
    """A `MetricSpec` as a torchmetrics `Metric`. Its `update` takes the arguments of `measure`.

    `compute()` returns a dict of the keys that are present, over all ranks and with one collective.

    Args:
        spec: The metric's definition.
        max_slices: The values of an axis of `by` that get keys of their own.
        kwargs: Those of `torchmetrics.Metric`.

    >>> from rlmetrics.extend import Key, Max, read_batch
    >>> class Cost(MetricSpec):
    ...     name = "cost"
    ...     fields = (Max("largest"),)
    ...     keys = (Key("cost_max", "the dearest sample's cost", lambda t: t["largest"]),)
    ...
    ...     def measure(self, cost):
    ...         batch = read_batch({"cost": cost})
    ...         return self.reduce(batch, largest=batch.values["cost"])
    >>> cost = StandaloneMetric(Cost())
    >>> cost.update([0.5, 2.0])
    >>> float(cost.compute()["cost_max"])
    2.0
    """

    is_differentiable = False
    full_state_update = False
    _other_metrics: tuple[MetricSpec, ...] = ()  # that `update` may record in place of its own
    _former_state_name: str | None = None  # under which earlier releases stored the same state
    # The state is the vector and the calls that have come since.
    _vector: Tensor
    _waiting: tuple[Waiting, ...]

    def __init__(
        self,
        spec: MetricSpec,
        /,
        *settings: object,
        max_slices: int = CardinalityLimiter.max_slices,
        **kwargs: Any,
    ) -> None:
        metric = check_spec(spec)
        if not isinstance(spec, BuiltinSpec):
            settings += (spec.name, *spec.plain_settings())
        # With the cache, ranks that saw no update would skip the collective that others enter.
        super().__init__(**{"compute_with_cache": False, **kwargs})
        self._metric = metric
        self._format = VectorFormat(metric, self._other_metrics, CardinalityLimiter(max_slices))
        if max_slices != CardinalityLimiter.max_slices:
            settings += (max_slices,)
        self._envelope = collective.Envelope()
        self._warn = WarnOnce()
        self._device = torch.device("cpu") if self._device.type == "meta" else self._device
        self._device = state_device(self._device)
        # A MetricCollection shares the state of metrics whose state names match.
        self._state_name = re.sub(r"\W+", "_", "_".join(map(str, (type(self).__name__, *settings))))
        self.add_state(self._state_name, self._format.empty(self._device))
        self.reset()

    def __getattr__(self, name: str) -> Any:
        """torchmetrics and its wrappers read and write the state as an attribute."""
        if name == self.__dict__.get("_state_name"):
            return self._state
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == self.__dict__.get("_state_name"):
            self._set_state(value)
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """A copy gets one tensor, since `ddp_spawn` opens a file for each."""
        self._merge_waiting()
        return super().__getstate__()

    @property
    def _state(self) -> Tensor:
        self._merge_waiting()
        return self._vector

    def _set_state(self, state: Tensor) -> None:
        self.__dict__.update(_vector=state, _waiting=())

    @property
    def _empty(self) -> Tensor:
        empty = self._defaults[self._state_name]
        assert isinstance(empty, Tensor)
        return empty

    def update(self, *args: Any, **kwargs: Any) -> None:
        """Add a batch, without waiting for the device."""
        self._record(self._metric, *args, **kwargs)

    def _record(self, spec: MetricSpec, /, *args: Any, **kwargs: Any) -> None:
        if len(self._waiting) >= MOST_WAITING:
            self._merge_waiting()
        with spec.without_autograd(), autocast_off():
            call = set_aside(spec, spec.checked_measure(*args, **kwargs))
        self.__dict__["_waiting"] = (*self._waiting, call)

    @never_traced
    def _merge_waiting(self) -> None:
        if self._waiting:
            with self._metric.without_autograd(), autocast_off():
                incoming = self._format.of_calls(measured(self._waiting))
                self._set_state(self._merged(self._vector, incoming))

    def _absorb(self, incoming: Tensor) -> None:
        self._set_state(self._merged(self._state, incoming))

    def _merged(self, state: Tensor, incoming: Tensor) -> Tensor:
        """Merge two vectors. A state on the CPU follows the data to its device."""
        device = incoming.device if state.is_cpu else state.device
        if state is self._empty:
            return move(incoming, device)
        return self._format.merge(move(state, device), move(incoming, device))

    def _values(self, found: MetricValues) -> Values:
        return found.values()

    def _synced_values(self) -> MetricValues:
        with self.sync_context(self.dist_sync_fn, should_sync=self.sync_on_compute):
            return self._format.read(self._state)

    def _result(self, state: Tensor) -> Any:
        found = self._format.read(state)
        if collective.rank(self.process_group) == 0:
            for concern in found.concerns():
                self._warn(*concern)
        return self._as_tensors(self._values(found), state.device)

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
        state = None
        if isinstance(states, dict):
            state = states.get(self._state_name, states.get(self._former_state_name or ""))
        if not isinstance(state, Tensor):
            raise ValueError(
                f"`merge_state` needs a {type(self).__name__} with the same settings, or its "
                f"`metric_state`. It found no state {self._state_name!r} in {other!r}."
            )
        if not isinstance(other, Metric):  # checking a live one would wait for its device
            state = checkpoint.loaded(state, self._state_name, self._format)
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
            if isinstance(error, RefusedInputError) and self._state is not self._empty:
                self._set_state(self._format.without_faults(self._state))
            raise

    def _sync_dist(self, dist_sync_fn: Any = None, process_group: Any = None) -> None:
        # Unless told otherwise, torchmetrics offers its own gather, which takes three collectives.
        gather = self._gather if dist_sync_fn is gather_all_tensors else dist_sync_fn
        states = gather(self._state, group=process_group or self.process_group)
        self._set_state(self._format.merge_peers(states).to(self._state.device))

    def _gather(self, state: Tensor, group: Any) -> list[Tensor]:
        if collective.world_size(group) == 1:
            return [state]
        message = state.cpu().numpy().tobytes() + b"\n" + self._state_name.encode()
        rows, sizes = self._envelope.gather(message, group)
        states, names = [], set()
        for row, size in zip(rows, sizes, strict=True):
            vector, _, name = row[:size].tobytes().rpartition(b"\n")
            states.append(torch.from_numpy(np.frombuffer(vector, dtype=np.float64).copy()))
            names.add(name.decode())
        if len(names) > 1:
            raise ValueError(
                f"The ranks compute different metrics: {' and '.join(sorted(names))}. Build them "
                "with the same settings, and compute them in the same order."
            )
        return states

    def _reduce_states(self, incoming_state: dict[str, Any]) -> None:
        """torchmetrics' `Running` wrapper adds up its window through this."""
        self._absorb(incoming_state[self._state_name])

    def state_dict(self, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> Any:
        """A persistent metric's state, in a form that later releases read."""
        destination = super().state_dict(destination, prefix, keep_vars)
        if (name := prefix + self._state_name) in destination:
            destination[name] = checkpoint.saved(destination[name], self._format)
        return destination

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        name = prefix + self._state_name
        if self._former_state_name and prefix + self._former_state_name in state_dict:
            state_dict.setdefault(name, state_dict.pop(prefix + self._former_state_name))
        if name in state_dict:
            state_dict[name] = checkpoint.loaded(state_dict[name], name, self._format)
            self._update_count = max(1, self._update_count)  # torchmetrics does not save it
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _filter_kwargs(self, **kwargs: Any) -> dict[str, Any]:
        """What a collection passes on. A user's metric declares its arguments in `measure`."""
        if type(self).update is StandaloneMetric.update:
            self._update_signature = inspect.signature(self._metric.measure)
        return super()._filter_kwargs(**kwargs)

    def _wrap_update(self, update: Callable[..., None]) -> Callable[..., None]:
        @never_traced
        @functools.wraps(update)
        def counted(*args: Any, **kwargs: Any) -> None:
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
            self._defaults[self._state_name] = self._format.empty(device)
            self._set_state(self._empty if is_empty else state.to(device))
        return self


class ScalarMetric(StandaloneMetric):
    """A metric whose `compute()` gives its first value alone, or NaN if that is absent."""

    def _as_tensors(self, values: Values, device: torch.device) -> Tensor:
        value = next(iter(values.values()))
        return _scalar(math.nan if value is None else value, device)


def _scalar(value: float, device: torch.device) -> Tensor:
    dtype = torch.int64 if isinstance(value, int) else torch.float64
    return torch.full((), value, dtype=dtype, device=device)
