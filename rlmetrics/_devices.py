"""Which device sums a tensor, and how the tensor gets there."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

# These order their copies on a stream, and read pinned host memory without blocking.
_STREAMED = ("cuda", "xpu")
_AUTOCAST = ("cpu", "cuda", "xpu", "mps")


def common_device(values: Iterable[Any]) -> torch.device:
    """Choose the accelerator that holds any of the values and can sum them, else the CPU."""
    for value in values:
        first = value[0] if isinstance(value, list | tuple) and value else value
        if not isinstance(first, Tensor) or first.is_cpu:
            continue
        if (device := state_device(first.device)).type != "cpu":
            return device
    return torch.device("cpu")


def state_device(device: torch.device) -> torch.device:
    """Keep sums on a device only if it is known to have float64, and else on the CPU.

    Trying it would not tell: some backends accept float64, and compute it as float32.
    """
    if device.type in ("cpu", "cuda", "meta"):
        return device
    if device.type == "xpu" and getattr(torch.xpu.get_device_properties(device), "has_fp64", False):
        return device
    return torch.device("cpu")


def move(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor, so that the caller may overwrite the original as soon as this returns.

    The host does not wait for a GPU's queue. A copy to the CPU, or of any other kind, blocks.
    """
    source = tensor.device
    if source == device:
        return tensor
    streamed = device.type in _STREAMED and source.type in ("cpu", device.type)
    if streamed and source.type == "cpu":
        # Always a copy: the caller may reuse a pinned buffer before the transfer has run.
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        tensor = pinned.copy_(tensor)
    return tensor.to(device, non_blocking=streamed or device.type == "meta")


def current_stream(device: torch.device) -> Any:
    """The stream on which the calling thread's work on a device is queued, if it has streams."""
    if device.type not in _STREAMED:
        return None
    return getattr(torch, device.type).current_stream(device)


def on_stream(device: torch.device, stream: Any) -> AbstractContextManager[Any]:
    """Queue the calling thread's work on a stream that `current_stream` gave to any thread."""
    return nullcontext() if stream is None else getattr(torch, device.type).stream(stream)


def autocast_off() -> AbstractContextManager[None]:
    """Turn the calling thread's autocast off, at a fraction of the cost of `torch.autocast`.

    Autocast would round products, and it refuses to join tensors of the other half precision.
    """
    enabled = list(filter(torch.is_autocast_enabled, _AUTOCAST))
    return _turned_off(enabled) if enabled else nullcontext()


@contextmanager
def _turned_off(kinds: list[str]) -> Iterator[None]:
    try:
        for kind in kinds:
            torch.set_autocast_enabled(kind, False)
        yield
    finally:
        for kind in kinds:
            torch.set_autocast_enabled(kind, True)
