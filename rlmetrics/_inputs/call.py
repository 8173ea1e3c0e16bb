"""A call's arguments once they have been read.

Reading converts the arguments and checks their types and shapes, on the host and at the call. Their
values are checked later and on the device, by `Samples`. In between, small calls can be joined.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from rlmetrics._devices import move
from rlmetrics._inputs.convert import to_tensor
from rlmetrics._inputs.ragged import describe_shape
from rlmetrics._inputs.samples import JoinedCalls, Samples, one_each
from rlmetrics._inputs.slices import LabelColumn, Slices, read_axes, read_labels

Name: TypeAlias = str | tuple[str, str]
"""An argument's name, or that of a dict argument and one of its entries."""
_Value = TypeVar("_Value")


def entries_of(named: Mapping[Name, _Value], argument: str) -> list[tuple[str, _Value]]:
    """The entries of one dict argument, among a call's tensors or options."""
    return [(n[1], x) for n, x in named.items() if isinstance(n, tuple) and n[0] == argument]


class Call:
    """What one call of a metric was given, or several that were joined.

    Args:
        name, shape: The argument that gives the number of samples, unless `cu_seqlens` does. A
            width of `None` is one that only the device knows.

    Attributes:
        tokens: `[rows, width]` tensors on `device`. A mask among them is as it was given.
        columns: Tensors with an entry or a row per sample, still where they were given.
        labels, by: Strings or integers per sample: those of single arguments, and the axes.
        offsets: Where each sample begins, if they lie end to end in one row.
        is_pack: That row is the user's own, and was not made of ragged rows.
        options: Plain values, which must be equal for calls to be joined.
        unjoined: What was read in a form that is never joined.
        faults: Bad values that reading has found on the device; see `Samples`.
    """

    def __init__(
        self,
        name: str,
        shape: Sequence[int | None],
        device: torch.device,
        sample_mask: Any = None,
        cu_seqlens: Any = None,
    ) -> None:
        self.device, self.count = device, shape[0] or 0
        self._name, self._shape = name, shape
        self.tokens: dict[Name, Tensor] = {}
        self.columns: dict[Name, Tensor] = {}
        self.labels: dict[str, LabelColumn] = {}
        self.by: dict[str, LabelColumn] = {}
        self.options: dict[Name, Any] = {}
        self.unjoined: dict[str, Any] = {}
        self.faults: dict[str, Tensor] = {}
        self.offsets: Tensor | None = None
        self.is_pack, self.slots = cu_seqlens is not None, 0
        self.joined: JoinedCalls | None = None
        self._samples: Samples | None = None
        if cu_seqlens is not None:
            self._read_offsets(shape, to_tensor("cu_seqlens", cu_seqlens))
        if sample_mask is not None:
            self.read_column("sample_mask", sample_mask)

    def describe(self) -> str:
        """Say where the number of samples comes from, for an error."""
        if self.is_pack and self.offsets is not None:
            return f"`cu_seqlens` describes {self.count} samples"
        return f"`{self._name}` has {describe_shape(self._shape)}"

    def _read_offsets(self, shape: Sequence[int | None], offsets: Tensor) -> None:
        if len(shape) != 2 or shape[0] != 1 or shape[1] is None:
            raise ValueError(
                f"With `cu_seqlens`, tokens are packed in one row, but {self.describe()}. Pass "
                "shape [total] or [1, total], or leave `cu_seqlens` out."
            )
        if offsets.ndim != 1 or len(offsets) < (2 if shape[1] else 1):
            raise ValueError(
                f"`cu_seqlens` has shape {list(offsets.shape)}. Pass [samples + 1] offsets, from 0 "
                "to the number of packed tokens."
            )
        self.offsets, self.slots, self.count = offsets, shape[1], len(offsets) - 1

    def lay_end_to_end(self, lengths: Tensor, slots: int) -> None:
        """Put samples of these lengths in one row of `slots`, as `cu_seqlens` would."""
        self.offsets, self.slots = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)), slots

    def require_rows(self, name: str, shape: Sequence[int | None]) -> None:
        if len(shape) == 0 or shape[0] != self.count:
            raise ValueError(
                f"`{name}` has {describe_shape(shape)}, but {self.describe()}. Pass one row per "
                "sample."
            )

    def read_column(self, name: str, value: Any) -> None:
        """Read one number per sample."""
        self.columns[name] = one_each(name, value, self.count, self.describe)

    def read_labels(self, name: str, value: Any) -> None:
        if value is not None:
            self.labels[name] = read_labels(name, value, self.count)

    def read_by(self, by: Any) -> "Call":
        self.by = read_axes(by, self.count)
        return self

    @property
    def samples(self) -> Samples:
        """The samples on the device. Asking for them begins the checking of values."""
        if self._samples is None:
            self._samples = Samples(
                self.count, self.device, self.describe(), self.faults, self.joined
            )
            if self.offsets is not None:
                self._samples.unpack(self.offsets, self.slots, is_checked=not self.is_pack)
            if "sample_mask" in self.columns:
                self._samples.keep_only(self.column("sample_mask"))
        return self._samples

    def forget_samples(self) -> None:
        """Free what `samples` holds on the device. Its faults stay."""
        self._samples = None

    @property
    def slices(self) -> Slices:
        return Slices(self.by, self.device)

    def column(self, name: Name) -> Tensor:
        return move(self.columns[name], self.device)

    def mask(self, name: str = "mask") -> Tensor:
        """Check a mask of the tokens, and return it as bools. One that is absent is all true."""
        if name not in self.tokens:
            shape = next(iter(self.tokens.values())).shape
            return torch.ones(shape, dtype=torch.bool, device=self.device)
        return self.samples.binary(name, self.tokens[name], packed=self.offsets is not None)

    def selected(self) -> Tensor:
        """The tokens that count. Check all other values first, since a bad one selects none."""
        mask = self.mask()
        self.samples.drop_refused()
        return self.samples.select(mask)
