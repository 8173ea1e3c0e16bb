"""Dealings with `torch.compile`: compiling our maths, and staying out of the user's graphs."""

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from rlmetrics._warnings import warn

Function = Callable[..., tuple[Tensor, ...]]
P = ParamSpec("P")
T = TypeVar("T")
_MAX_VARIANTS = 64


def never_traced(function: Callable[P, T]) -> Callable[P, T]:
    """Keep a function out of a compiled caller, which would compile it again at every step."""
    disabled: Callable[P, T] = _disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        # Importing the compiler takes seconds, and nothing is being compiled without it.
        return (disabled if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return call


class Compiled:
    """Compiles a function of tensors on first use, once for any size of their first axis.

    Each set of `options`, and of tensors that are `None`, is compiled for by itself. If that fails,
    it warns once and runs the function eagerly. The caller turns autocast off.
    """

    def __init__(self, function: Function) -> None:
        self._function = function
        self._compiled: Function | None = None
        self._works = True

    def __call__(
        self, first: Tensor, /, *others: Tensor | None, **options: Any
    ) -> tuple[Tensor, ...]:
        tiles = first, *others
        # The compiler would specialise on a count of 1, and one tile is too little to gain from it.
        if self._works and len(first) > 1 and not first.is_meta:
            try:
                return self._run(*tiles, **options)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # the compiler's failures share no base class
                self._works = False
                cause = f"{type(error).__name__}: {error}".splitlines()[0]
                warn(f"`compile=True` failed, so it runs eagerly. {cause}")
        return self._function(*tiles, **options)

    def _run(self, *tiles: Any, **options: Any) -> tuple[Tensor, ...]:
        if self._compiled is None:
            self._compiled = torch.compile(self._function, dynamic=False, fullgraph=True)
        inputs = [x if x is None else _as_input(x) for x in tiles]
        with torch._dynamo.config.patch(recompile_limit=_MAX_VARIANTS):
            return self._compiled(*inputs, **options)


def _as_input(tiles: Tensor) -> Tensor:
    """A view, or a tensor from outside inference mode, would be compiled for separately."""
    tiles = tiles.contiguous()
    place = tiles.untyped_storage(), tiles.storage_offset(), tiles.shape, tiles.stride()
    tiles = tiles.new_empty(0).set_(*place)  # the same memory, without a copy
    torch._dynamo.mark_dynamic(tiles, 0)
    return tiles
