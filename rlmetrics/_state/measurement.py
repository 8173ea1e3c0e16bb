"""What one call adds to a snapshot, while it is still on the device."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlmetrics._devices import common_device
from rlmetrics._state.layout import Layout
from rlmetrics._state.table import WHOLE, Label, Table, TableName


class Labels(NamedTuple):
    """Each row's label, in one of three forms.

    Without `codes`, there is one name for all rows, or one for each. With both, row `i` has
    `names[codes[i]]`, or no label if its code is -1. Without `names`, the codes are the labels:
    integers that came as a tensor, and may not be looked at before the step ends.
    """

    names: tuple[Label, ...] | None = (WHOLE,)
    codes: Tensor | None = None


class DeviceRows(NamedTuple):
    """`[rows, size]` for one table. Without `items`, rows of one label are items 0, 1, 2, ..."""

    name: TableName
    layout: Layout
    rows: Tensor
    labels: Labels = Labels()
    items: Tensor | None = None
    may_be_empty: bool = False  # it comes from a device, where a refused call leaves an empty row

    @property
    def has_fixed_keys(self) -> bool:
        """Whether it can be merged with its like on the device, row by row."""
        return self.labels.codes is None and self.items is None

    @property
    def device(self) -> torch.device:
        """The accelerator that holds any of its tensors, else the CPU."""
        return common_device([self.rows, self.labels.codes, self.items])

    def to_table(self) -> Table:
        """Copy to the host, which waits for the device. Rows that hold nothing are left out."""
        rows = self.rows.cpu().numpy()
        is_one = len(rows) == 1 and self.has_fixed_keys and not self.name.axis
        if is_one and self.rows.is_cpu and not self.may_be_empty:
            (label,) = self.labels.names or (WHOLE,)
            return Table.single(self.layout, rows[0], label)  # it counts a call, so is not empty
        names, zeros = self.labels.names, np.zeros(len(rows), dtype=np.int64)
        if self.labels.codes is not None:
            codes, items = self.labels.codes.cpu().numpy(), zeros
        elif len(names or ()) > 1:
            codes, items = np.arange(len(rows)), zeros
        else:
            codes, items = zeros, np.arange(len(rows))
        if names is None:
            distinct, codes = np.unique(codes, return_inverse=True)
            names = tuple(distinct.tolist())
        if self.items is not None:
            items = self.items.cpu().numpy()
        table = Table(self.layout, rows, names, codes, items)
        keep = (rows != self.layout.empty_row).any(1) & (codes >= 0)
        return table if keep.all() else table.where(keep)


def on_host(parts: Sequence[DeviceRows]) -> Sequence[DeviceRows]:
    """Copy parts to the CPU, with one transfer and so one wait for each device."""
    by_device: dict[torch.device, dict[int, Tensor]] = {}
    for part in parts:
        for tensor in (part.rows, part.labels.codes, part.items):
            if tensor is not None and not tensor.is_cpu and tensor.itemsize == 8:
                by_device.setdefault(tensor.device, {})[id(tensor)] = tensor
    if not by_device:
        return parts
    copies: dict[int, Tensor] = {}
    for tensors in by_device.values():
        bits = torch.cat([x.reshape(-1).view(torch.int64) for x in tensors.values()]).cpu()
        pieces = bits.split([x.numel() for x in tensors.values()])
        for (key, x), piece in zip(tensors.items(), pieces, strict=True):
            copies[key] = piece.view(x.dtype).view(x.shape)

    def copy(tensor: Any) -> Any:
        return copies.get(id(tensor), tensor)

    return [
        part._replace(
            rows=copy(part.rows),
            labels=part.labels._replace(codes=copy(part.labels.codes)),
            items=copy(part.items),
            may_be_empty=not part.rows.is_cpu,
        )
        for part in parts
    ]


class Measurement(NamedTuple):
    """The parts of a call, and a bool per argument that is true if the call must be refused.

    Joined calls have one bool each, and the parts leave the refused ones out already.
    """

    device: torch.device
    parts: Sequence[DeviceRows]
    faults: Mapping[str, Tensor]

    def screened(self) -> "Measurement":
        """Empty all parts if every call is refused, and keep the faults that are or may be true."""
        faults = self.faults
        if self.device.type == "cpu":  # where looking costs no wait
            faults = {name: fault for name, fault in faults.items() if fault.any()}
        if not faults:
            return Measurement(self.device, self.parts, faults)
        refused = torch.stack(list(faults.values())).any(0)
        refused = refused.all() if refused.ndim else refused
        if self.device.type == "cpu":
            return Measurement(self.device, () if refused else self.parts, faults)
        parts = [
            part._replace(rows=part.layout.empty(self.device).where(refused, part.rows))
            for part in self.parts
        ]
        return Measurement(self.device, parts, faults)
