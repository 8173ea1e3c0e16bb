"""A metric's state as torchmetrics wants it: one tensor. One tensor is also one collective.

    format    a negative number, which the first release's vectors never start with
    fields    the family's main fields
    faults    the refused calls, per argument

A vector is never changed in place: under `ddp_spawn` the ranks share its memory, and one made
under `inference_mode` cannot be written to.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rlmetrics._families.base import Family
from rlmetrics._inputs.faults import EXPLANATIONS, RefusedInputError, explain
from rlmetrics._state.fields import Max, Sum
from rlmetrics._state.layout import Layout
from rlmetrics._state.measurement import Measurement
from rlmetrics._state.snapshot import Snapshot
from rlmetrics._state.table import Table, TableName
from rlmetrics.metrics._first_vectors import read_first_vector

_FAULT_SLOTS = 64  # more than there are, so that a new argument leaves the format as it is
_SLOT_OF = {argument: slot for slot, argument in enumerate(EXPLANATIONS)}


class _Format(Max):
    """Lower this when a family's fields change, and have `checked` convert the earlier vectors."""

    empty = -2.0


class VectorFormat:
    def __init__(self, family: Family) -> None:
        self._family = family
        faults = Sum("faults", (_FAULT_SLOTS,))
        self._layout = Layout(_Format("format"), *family.layout.fields, faults)
        self._fields, self._faults = slice(1, -_FAULT_SLOTS), self._layout.spans["faults"]

    def empty(self, device: torch.device) -> Tensor:
        with torch.inference_mode(False):
            return self._layout.empty(device).clone()

    def of_call(self, measurement: Measurement) -> Tensor:
        device, parts, faults = measurement.screened()
        empty = self._layout.empty(device)
        rows = [part.rows[0] for part in parts] or [empty[self._fields]]
        fields = rows[0] if len(rows) == 1 else self._family.layout.merge(torch.stack(rows))
        vector = torch.cat([empty[:1], fields, empty[self._faults]])
        for argument, fault in faults.items():
            vector[self._faults][_SLOT_OF[argument]] = fault
        return vector

    def merge(self, first: Tensor, second: Tensor) -> Tensor:
        merged: Tensor = self._layout.merge(torch.stack([first, second]))
        return merged

    def merge_peers(self, vectors: Sequence[Tensor]) -> Tensor:
        rows = torch.stack([vector.cpu() for vector in vectors]).numpy()
        return torch.from_numpy(self._layout.merge(rows, peers=True))

    def read(self, vector: Tensor) -> Snapshot:
        """Copy to the host, which waits for the device. Raises if a call was refused."""
        row = vector.cpu().numpy()
        refused = [name for name, slot in _SLOT_OF.items() if row[self._faults][slot]]
        if refused:
            raise RefusedInputError.of(map(explain, refused))
        table = Table.single(self._family.layout, row[self._fields])
        return Snapshot({TableName(self._family.name): table})

    def without_faults(self, vector: Tensor) -> Tensor:
        vector = vector.clone()
        vector[self._faults] = 0
        return vector

    def checked(self, vector: Any, name: str) -> Tensor:
        """Return a vector from outside in today's format, or say why it is none."""
        if isinstance(vector, Tensor) and vector.ndim == 1 and vector.dtype == torch.float64:
            if vector.is_meta and len(vector) == self._layout.size:
                return vector
            host = vector.cpu().numpy()
            if len(host) == self._layout.size and host[0] == _Format.empty:
                return vector
            if first := read_first_vector(self._family, host):
                fields, faults = first
                row = self._layout.row(fields)
                row[self._faults][[_SLOT_OF[argument] for argument in faults]] = 1
                return torch.from_numpy(row).to(vector.device)
        is_tensor = isinstance(vector, Tensor)
        got = f"{vector.dtype} of shape {list(vector.shape)}" if is_tensor else repr(vector)
        raise ValueError(
            f"{name!r} is not a state that this version of the metric can read: got {got}, and "
            f"its own is a float64 vector of size {self._layout.size}. Pass it as it was saved."
        )
