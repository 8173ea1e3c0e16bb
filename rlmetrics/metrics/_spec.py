"""What defines a metric: its fields, its keys, and how a call is measured."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from numbers import Real
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor

from rlmetrics._arrays import masked_max, masked_min, masked_moments, masked_sum
from rlmetrics._devices import move
from rlmetrics._inputs.batch import Batch
from rlmetrics._inputs.call import Call, entries_of
from rlmetrics._inputs.samples import Samples
from rlmetrics._inputs.slices import Slices
from rlmetrics._state.fields import Field, Max, Min, Moments, Sum
from rlmetrics._state.layout import FieldTotals, Layout
from rlmetrics._state.measurement import DeviceRows, Labels, Measurement
from rlmetrics._state.sketch import COUNT, Sketch
from rlmetrics._state.table import Table, TableName
from rlmetrics._tensors import is_finite
from rlmetrics.metrics._keys import (
    Concern,
    Key,
    MomentTotals,
    NoDataError,
    Values,
    evaluate,
)

Tables: TypeAlias = Mapping[str, Table]
"""A metric's tables for all the data or for one slice, under their parts' names."""

SKETCH = "sketch"


def main_layout(*fields: Field) -> Layout:
    """Add a count of calls, which tells a call that found nothing from one that was refused."""
    return Layout(Sum("calls"), *fields)


def sums(*names: str) -> list[Field]:
    return [Sum(name) for name in names]


class MetricSpec:
    """A metric's definition. Give one to `RLTracker(metrics=[...])` or to `StandaloneMetric`.

    A subclass sets `name`, `fields` and `keys`, and writes `measure`, which ends in `reduce`. If it
    has settings, make it a frozen dataclass. The other members are the library's own.

    Attributes:
        name: Letters, digits and underscores. The metric's data is stored under it.
        fields: What is kept: `Sum`, `Max`, `Min` and `Moments`, each with a name. They merge
            exactly across calls, threads, workers and ranks.
        keys: What is logged: `Key`s, which are functions of the merged fields.
        measure: Takes the arguments of a call. It should not read a tensor's values on the host.

    >>> from rlmetrics.extend import Key, Max, StandaloneMetric, Sum, read_batch
    >>> class Surprise(MetricSpec):
    ...     name = "surprise"
    ...     fields = (Sum("tokens"), Sum("total"), Max("largest"))
    ...     keys = (
    ...         Key("surprise_mean", "nats per token", lambda t: t["total"] / t["tokens"]),
    ...         Key("surprise_max", "the least likely token's", lambda t: t["largest"]),
    ...     )
    ...
    ...     def measure(self, logprobs, mask=None, **samples):
    ...         batch = read_batch({"logprobs": logprobs}, mask, **samples)
    ...         surprise = -batch.values["logprobs"]
    ...         return self.reduce(batch, tokens=1, total=surprise, largest=surprise)
    >>> values = StandaloneMetric(Surprise())([[-1.0, -2.0], [-6.0]])
    >>> {key: float(value) for key, value in values.items()}
    {'surprise_mean': 3.0, 'surprise_max': 6.0}
    """

    name: ClassVar[str]
    fields: Sequence[Field] = ()
    keys: Sequence[Key] = ()
    measure: ClassVar[Callable[..., Call | Measurement]]

    def reduce(self, batch: Batch, /, **terms: Tensor | float) -> Call:
        """Apply each field's rule to its term, over the selected tokens, in all and per slice.

        A term is a tensor with the shape of `batch.mask`, or a Python number for every token. A
        field without a term gets nothing from this call. A token with a NaN argument, or with a
        term that is not finite, is left out of all fields and counted as `invalid_<name>`.
        """
        if unknown := terms.keys() - {field.name for field in self.fields}:
            raise ValueError(
                f"`reduce` got a term for {min(unknown)!r}, but the fields of {self.name!r} are "
                f"{[field.name for field in self.fields]}."
            )
        call, mask = batch.call, batch.mask
        call.tokens = {"mask": mask}
        for name, values in batch.values.items():
            if values.is_floating_point():
                call.tokens["argument", name] = values
        for name, term in terms.items():
            if isinstance(term, Real):
                call.options["term", name] = float(term)
            else:
                call.tokens["term", name] = _checked_term(name, term, mask)
        return call

    # What follows is the library's own.

    def summarise(self, call: Call) -> Measurement:
        """Do the maths on the call that `measure` returned, or on several that were joined."""
        selected = call.selected()
        terms = {
            name: selected.new_full((), number, dtype=torch.float64).expand(selected.shape)
            for name, number in entries_of(call.options, "term")
        }
        terms |= {name: term.double() for name, term in entries_of(call.tokens, "term")}
        arguments = [values for _, values in entries_of(call.tokens, "argument")]
        return self._reduced(call, selected, arguments, terms)

    def _reduced(
        self, call: Call, selected: Tensor, arguments: Sequence[Tensor], terms: Mapping[str, Tensor]
    ) -> Measurement:
        """Apply each field's rule to its float64 term."""
        rules = {field.name: type(field) for field in self.fields}
        samples, slices, valid = call.samples, call.slices, selected
        for given in arguments:  # a comparison in a term would hide their NaN
            valid = valid & (given == given)
        if terms:
            valid = valid & is_finite(functools.reduce(torch.add, terms.values()))
        found = {name: _OF_ALL[rules[name]](term, valid) for name, term in terms.items()}
        parts = [self._main_part(found | {"invalid": (selected ^ valid).sum()}, samples.device)]
        if slices and (sliced := terms.keys() & self.slice_fields):
            per_sample = {
                name: _PER_SAMPLE[rules[name]](samples, terms[name], valid) for name in sliced
            }
            parts += self._slice_parts(slices, per_sample)
        return Measurement(samples.device, parts, samples.faults)

    def __getstate__(self) -> dict[str, Any]:
        """Keep the settings alone. What was cached may hold lambdas, which do not pickle."""
        return {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(type(self), name, None), cached_property)
        }

    def checked_measure(self, /, *args: Any, **kwargs: Any) -> Call | Measurement:
        """Read a call's arguments. A metric whose calls are never joined measures them at once."""
        call: object = self.measure(*args, **kwargs)
        if not isinstance(call, Call | Measurement):
            raise TypeError(f"`{type(self).__name__}.measure` must return `self.reduce(...)`.")
        return call

    def measurement_of(self, call: Call | Measurement) -> Measurement:
        return self.summarise(call) if isinstance(call, Call) else call

    def plain_settings(self) -> tuple[object, ...]:
        """The settings whose text is the same in every process, so that ranks can compare them."""
        plain = (str, int, float, tuple, type(None))
        return tuple(x for x in self.__getstate__().values() if isinstance(x, plain))

    @cached_property
    def layout(self) -> Layout:
        return main_layout(Sum("invalid"), *self.fields)

    @cached_property
    def slice_fields(self) -> Sequence[str]:
        """The main fields that each slice keeps too."""
        return [f.name for f in self.fields] if any(key.per_slice for key in self.keys) else ()

    @cached_property
    def slice_layout(self) -> Layout:
        return Layout(*(field for field in self.layout.fields if field.name in self.slice_fields))

    @cached_property
    def logged_keys(self) -> Sequence[Key]:
        """`keys`, and the count of what `reduce` left out."""
        invalid = Key(
            f"invalid_{self.name}",
            "tokens with a term that is not finite; absent if none",
            lambda t: int(t["invalid"]) or None,
            why_invalid=f"values of the metric `{self.name}` are NaN or infinite",
        )
        return (*self.keys, invalid)

    @property
    def main_table(self) -> TableName:
        return TableName(self.name)

    @property
    def sketch(self) -> Sketch | None:
        """The buckets of its part `SKETCH`, if it has quantiles."""
        return None

    def layout_of(self, part: str, *, sliced: bool) -> Layout | None:
        """The layout of one of its tables, or `None` if it has no such table."""
        if part == SKETCH:
            return COUNT if self.sketch is not None and not sliced else None
        if part or (sliced and not self.slice_fields):
            return None
        return self.slice_layout if sliced else self.layout

    def dense_tables(self) -> dict[TableName, tuple[Labels, int]]:
        """The labels and the most rows of each table of sums whose keys are known beforehand."""
        if self.sketch is None:
            return {}
        return {TableName(self.name, SKETCH): (Labels(), self.sketch.size)}

    def totals(self, tables: Tables) -> FieldTotals:
        """Read the main fields, with those that a slice lacks as empty, and pass the sketch on."""
        main = tables.get("")
        return {**self._empty_totals, **(main.totals() if main else {}), SKETCH: tables.get(SKETCH)}

    def keys_for(self, totals: FieldTotals) -> Sequence[Key]:
        """The keys of these totals. Only own values and rewards have some that depend on them."""
        return self.logged_keys

    def key_names(self) -> list[str]:
        return [key.name for key in self.logged_keys]

    def values(
        self,
        totals: FieldTotals,
        keys: Iterable[Key] | None = None,
        failures: list[Concern] | None = None,
    ) -> Values:
        """Compute `keys`, by default all. Each that fails adds its warning to `failures`."""
        readable = _KeyTotals(totals)
        extremes, moments = self._extremes_and_moments
        readable.empty = [name for name in extremes if math.isinf(totals[name])]
        for name in readable.empty:
            del readable[name]
        for name in moments:
            readable[name] = MomentTotals(*totals[name].tolist())
        return evaluate(self.keys_for(totals) if keys is None else keys, readable, failures)

    def cumulative_values(
        self, totals: FieldTotals, failures: list[Concern] | None = None
    ) -> Values:
        """Compute the cumulative keys, from the main fields merged over the whole run."""
        return self.values(totals, [key for key in self.keys if key.cumulative], failures)

    def concerns(self, totals: FieldTotals, values: Values) -> Iterator[Concern]:
        """Say what the user should hear of these totals."""
        for key in self.logged_keys:
            if key.why_invalid and (count := values.get(key.name)):
                outcome = f"They are left out, and counted as `{key.name}`."
                yield Concern(key.name, f"{count} {key.why_invalid}. {outcome}")

    def without_autograd(self) -> AbstractContextManager[Any]:
        """The mode in which `measure` and `summarise` run, with autocast off."""
        return torch.inference_mode()  # each operator call is cheaper than under no_grad

    @cached_property
    def _empty_totals(self) -> FieldTotals:
        return self.layout.read(self.layout.empty_row)

    @cached_property
    def _extremes_and_moments(self) -> tuple[list[str], list[str]]:
        fields = self.layout.fields
        return (
            [field.name for field in fields if isinstance(field, Max) and not field.shape],
            [field.name for field in fields if isinstance(field, Moments)],
        )

    def _main_part(self, found: Mapping[str, Tensor | float], device: torch.device) -> DeviceRows:
        row = self.layout.pack({**found, "calls": 1}, device)
        return DeviceRows(self.main_table, self.layout, row[None])

    def _slice_parts(
        self, slices: Slices, per_sample: Mapping[str, Tensor]
    ) -> Iterator[DeviceRows]:
        """`per_sample` has `[samples]` values of the `slice_fields`, empty for filler rows."""
        first = next(iter(per_sample.values()))
        rows = self.slice_layout.pack(per_sample, first.device, (len(first),))
        return slices.parts(self.main_table, self.slice_layout, rows)


class BuiltinSpec(MetricSpec):
    """One of the library's metrics. It lists its own key for invalid values.

    One whose maths needs more than `reduce` sets `layout` and `slice_fields` in place of `fields`.
    """

    @cached_property
    def logged_keys(self) -> Sequence[Key]:
        return self.keys

    def _set(self, **settings: Any) -> None:
        """Replace settings by their checked forms, while constructing."""
        vars(self).update(settings)


class _KeyTotals(dict[str, Any]):
    empty: list[str]  # the extremes of no data

    def __missing__(self, name: str) -> Any:
        raise NoDataError if name in self.empty else KeyError(name)


_OF_ALL: dict[type[Field], Callable[[Tensor, Tensor], Tensor]] = {
    Sum: masked_sum,
    Max: masked_max,
    Min: masked_min,
    Moments: lambda x, mask: masked_moments(x.flatten(), mask.flatten()),
}
_PER_SAMPLE: dict[type[Field], Callable[[Samples, Tensor, Tensor], Tensor]] = {
    Sum: lambda samples, x, mask: samples.total(x.where(mask, 0)),
    Max: Samples.largest,
    Min: lambda samples, x, mask: -samples.largest(-x, mask),
    Moments: Samples.moments,
}


def _checked_term(name: str, term: object, mask: Tensor) -> Tensor:
    if not isinstance(term, Tensor) or term.shape != mask.shape:
        got = f"shape {list(term.shape)}" if isinstance(term, Tensor) else f"{term!r:.60}"
        raise ValueError(
            f"The term {name!r} must be a Python number, or a tensor with the shape of "
            f"`batch.mask`, {list(mask.shape)}; got {got}. Leave summing to `reduce`."
        )
    return move(term, mask.device)
