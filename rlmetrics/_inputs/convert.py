"""Tensors from whatever container the data came in, and moves between devices."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

Data: TypeAlias = Tensor | npt.NDArray[Any] | Sequence[Any]
"""A tensor, a NumPy array, or lists of numbers, which may be ragged and hold `None`."""


class Rows(NamedTuple):
    """Per-token data, padded on the right if it came as a list of rows."""

    tensor: Tensor
    lengths: list[int] | None = None

    def describe(self) -> str:
        if self.lengths is None or len(set(self.lengths)) <= 1:
            return f"shape {list(self.tensor.shape)}"
        more = ", ..." if len(self.lengths) > 8 else ""
        shown = ", ".join(map(str, self.lengths[:8]))
        return f"{len(self.lengths)} rows of lengths [{shown}{more}]"


def to_tensor(name: str, value: Any) -> Tensor:
    """Convert rectangular data. `None` inside a list, and a masked entry, become NaN."""
    if isinstance(value, Tensor):
        if hasattr(value, "placements"):
            raise TypeError(
                f"`{name}` is a DTensor. Pass `{name}.to_local()` if it is replicated or split by "
                f"sample, and `{name}.full_tensor()` otherwise."
            )
        if value.is_complex() or value.is_nested or value.layout != torch.strided:
            raise TypeError(f"`{name}` must be a dense real tensor, got {value.type()}.")
        return value.detach()
    try:
        if value is None or isinstance(value, str):
            raise TypeError(f"got {value!r}")
        if isinstance(value, list | tuple) and value and all(map(torch.is_tensor, value)):
            return torch.stack(list(value)).detach()
        if isinstance(value, np.ma.MaskedArray):
            value = np.ma.filled(value.astype(np.float64), np.nan)
        native = isinstance(value, np.ndarray) and value.dtype.kind in "bif"
        # The copy also serves read-only arrays and negative strides, which torch refuses.
        return torch.from_numpy(np.array(value, dtype=None if native else np.float64, order="C"))
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"`{name}` must be a tensor, a NumPy array or lists of numbers; this "
            f"{type(value).__name__} could not be read as one: {error}"
        ) from None


def to_rows(name: str, value: Any) -> Rows:
    """Convert per-token data, which may be a list of rows of different lengths."""
    if isinstance(value, Tensor) and value.is_nested:
        value = value.unbind()
    elif isinstance(value, np.ndarray) and value.dtype == object:
        value = value.tolist()
    if not isinstance(value, list | tuple) or (value and not any(map(_is_row, value))):
        return Rows(to_tensor(name, value))
    rows = [to_tensor(f"{name}[{index}]", row) for index, row in enumerate(value)]
    for index, row in enumerate(rows):
        if row.ndim != 1:
            raise ValueError(
                f"`{name}[{index}]` has shape {list(row.shape)}. Each row must be a flat list "
                "with one number per token."
            )
    if not rows:
        return Rows(torch.zeros(0, 0, dtype=torch.float32, device="cpu"), [])
    dtype = torch.float64 if len({row.dtype for row in rows}) > 1 else rows[0].dtype
    device = common_device(rows)
    rows = [move(row.to(dtype), device) for row in rows]
    return Rows(pad_sequence(rows, batch_first=True), [len(row) for row in rows])


def _is_row(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def common_device(values: Iterable[Any]) -> torch.device:
    """Choose the accelerator that holds any of the values, else the CPU."""
    for value in values:
        first = value[0] if isinstance(value, list | tuple) and value else value
        if isinstance(first, Tensor) and (device := state_device(first.device)).type != "cpu":
            return device
    return torch.device("cpu")


def state_device(device: torch.device) -> torch.device:
    """Apple's MPS has no float64, so its tensors are summed on the CPU."""
    return torch.device("cpu") if device.type == "mps" else device


def move(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor without making the host wait for an accelerator's queue."""
    if tensor.device == device:
        return tensor
    if tensor.device.type == "cpu" and device.type == "cuda":
        # Always a copy: the caller may reuse a pinned buffer before the transfer has run.
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        tensor = pinned.copy_(tensor)
    return tensor.to(device, non_blocking=device.type != "cpu")
