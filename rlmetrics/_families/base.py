"""What every family has."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from rlmetrics._families.values import Concern, Values
from rlmetrics._state.fields import Field, Sum
from rlmetrics._state.layout import Layout, Totals
from rlmetrics._state.measurement import Measurement, Part
from rlmetrics._state.snapshot import Snapshot
from rlmetrics._state.table import TableName


def main_layout(*fields: Field) -> Layout:
    """Add a count of calls, which tells a call that found nothing from one that was refused."""
    return Layout(Sum("calls"), *fields)


def sums(*names: str) -> list[Field]:
    return [Sum(name) for name in names]


@dataclass(frozen=True)
class Family:
    """A subclass's dataclass fields are its settings. Each has its default and its check there.

    Attributes:
        name: Names its tables, and the tracker's `record_*` method.
        why_invalid: For each key that counts invalid values, what those are.
    """

    name: ClassVar[str]
    why_invalid: ClassVar[Mapping[str, str]] = {}
    # Checks shapes on the host and does the maths on the device. It never waits for the device.
    measure: ClassVar[Callable[..., Measurement]]

    @property
    def layout(self) -> Layout:
        raise NotImplementedError

    def values(self, totals: Totals) -> Values:
        """Derive every key, with `None` for one that has nothing behind it."""
        raise NotImplementedError

    def concerns(self, totals: Totals, values: Values) -> Iterator[Concern]:
        """Say what the user should hear of these totals."""
        for key, why in self.why_invalid.items():
            if count := values.get(key):
                yield Concern(key, f"{count} {why}. They are left out, and counted as `{key}`.")

    def without_autograd(self) -> AbstractContextManager[Any]:
        return torch.inference_mode()  # each operator call is cheaper than under no_grad

    def totals(self, snapshot: Snapshot) -> Totals:
        table = snapshot.tables.get(TableName(self.name))
        return self.layout.read(self.layout.empty_row) if table is None else table.totals()

    def keys(self) -> list[str]:
        return list(self.values(self.totals(Snapshot())))

    def _main_part(self, found: Mapping[str, Tensor | float], device: torch.device) -> Part:
        row = self.layout.pack({**found, "calls": 1}, device)
        return Part(TableName(self.name), self.layout, row[None])

    def _set(self, **settings: Any) -> None:
        """Replace settings by their checked forms, while constructing."""
        vars(self).update(settings)
