"""`torch.compile` for a function of equally long vectors, compiled once for all lengths."""

import warnings
from collections.abc import Callable
from typing import Generic, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

# A compiled float32 sum adds its terms one after another, and drifts on long rows. Tiles of a
# fixed width keep each sum short, and leave their number as the only size that varies.
_TILE = 256


class Tiled(Generic[T]):
    """Runs `function` on `[tiles, width]` tensors: many tiles if compiled, else a single one."""

    def __init__(self, function: Callable[..., T]) -> None:
        self._function = function
        self._compiled: Callable[..., T] | None = None
        self.can_compile = True

    def __call__(self, *tensors: Tensor, compile: bool) -> T:
        """Flatten the tensors and run the function. The compiled path appends zeros to them."""
        if compile and self.can_compile and not tensors[0].is_meta:
            try:
                if self._compiled is None:
                    self._compiled = torch.compile(self._function, dynamic=False, fullgraph=True)
                with torch.autocast(tensors[0].device.type, enabled=False):
                    return self._compiled(*map(_tiles, tensors))
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # the compiler's failures share no base class
                self.can_compile = False
                cause = f"{type(error).__name__}: {error}".splitlines()[0]
                message = f"rlmetrics: `compile=True` failed, so it runs eagerly. {cause}"
                warnings.warn(message, stacklevel=2)
        return self._function(*(tensor.reshape(1, -1) for tensor in tensors))


def _tiles(tensor: Tensor) -> Tensor:
    flat = tensor.reshape(-1)
    # The compiler treats a size of 1 as a special case, so there are at least two tiles.
    if padding := max(2 * _TILE - len(flat), -len(flat) % _TILE):
        flat = torch.nn.functional.pad(flat, (0, padding))
    tiles = flat.view(-1, _TILE).detach()  # a view would be guarded on the shape of its base
    torch._dynamo.mark_dynamic(tiles, 0)
    return tiles
