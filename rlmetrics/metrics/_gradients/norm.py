"""The global gradient norm."""

import itertools
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rlmetrics import _validate
from rlmetrics._devices import common_device, move
from rlmetrics._state.fields import Slowest, Sum, Updates
from rlmetrics._state.layout import FieldTotals
from rlmetrics._state.measurement import Measurement
from rlmetrics._tensors import working_dtype
from rlmetrics.metrics._gradients.shards import local_gradients
from rlmetrics.metrics._keys import Concern, Key, Values
from rlmetrics.metrics._spec import BuiltinSpec, main_layout
from rlmetrics.metrics._standalone.metric import ScalarMetric

# One rank's shard may overflow alone, and the other ranks' parts of that update must then go too.
# So successive updates are kept apart, in this many slots, until the ranks are merged.
_SLOTS = 32
_CPU_CHUNK = 1024
# Copies may differ by this share of the squared norm, since some kernels are not deterministic.
_COPY_TOLERANCE = 1e-3


def _copies_differ(totals: FieldTotals) -> bool:
    """Whether some rank's part of the gradient, though taken for a copy, exceeds the mean one."""
    squares, _, invalid = totals["slots"].sum(1).tolist()
    if invalid or not totals["copies"]:  # a rank that overflowed has added nothing
        return False
    mean = totals["copied_squares"] * totals["most_copies"] / totals["copies"]
    return bool(totals["most_copied_squares"] - mean > _COPY_TOLERANCE * squares)


def _root_mean_square(totals: FieldTotals) -> float | None:
    squares, updates, invalid = totals["slots"].sum(1).tolist()
    return None if _copies_differ(totals) else math.sqrt(squares / (updates - invalid))


@dataclass(frozen=True)
class GradientSpec(BuiltinSpec):
    name = "gradients"
    layout = main_layout(
        # The parts that every rank should have a copy of: over all ranks, and on the largest one.
        *(Sum("copies"), Sum("copied_squares")),
        *(Slowest("most_copies"), Slowest("most_copied_squares")),
        Updates("slots", (3, _SLOTS)),
    )
    keys = (
        Key(
            "grad_norm",
            "global L2 norm before clipping, as the root mean square over the step's updates",
            _root_mean_square,
        ),
        Key(
            "invalid_grad_norms",
            "updates whose norm is not finite",
            lambda t: int(t["slots"][2].sum()) if t["slots"][1].any() else None,
            why_invalid="gradient norms are NaN or infinite",
        ),
    )

    def measure(
        self, module: nn.Module, *, loss_scale: float | Tensor | None = None, update: int
    ) -> Measurement:
        """`update` counts the step's earlier updates, which lines the ranks' shards up."""
        if loss_scale is not None and not isinstance(loss_scale, Tensor):
            _validate.number("loss_scale", loss_scale, above=0)
        groups = local_gradients(module)
        if not groups:
            return Measurement(torch.device("cpu"), (), {})
        device = common_device(module.parameters())
        # The ranks' squares are averaged, which is right for copies. The mean of n shards is 1/n of
        # the whole, so each shard is multiplied by n first.
        parts = {
            shards: [move(part, device) * shards for part in _squared_norms(gradients)]
            for shards, gradients in groups.items()
        }
        zero = torch.zeros((), dtype=torch.float64, device=device)
        square = torch.stack([zero, *itertools.chain(*parts.values())]).sum()
        copied = torch.stack([zero, *parts.get(1, ())]).sum().nan_to_num(0, 0)
        if isinstance(loss_scale, Tensor):
            loss_scale = move(loss_scale, device).double().reshape(())
        if loss_scale is not None:
            square, copied = square / loss_scale**2, copied / loss_scale**2
        slots = square.new_zeros(3, _SLOTS)
        column = square.nan_to_num(0, 0), torch.ones_like(square), ~(square < math.inf)
        slots[:, update % _SLOTS] = torch.stack(column)
        found: dict[str, Any] = {
            "slots": slots,
            "copied_squares": copied,
            "most_copied_squares": copied,
        }
        found |= {"copies": 1, "most_copies": 1}
        return Measurement(device, [self._main_part(found, device)], {})

    def concerns(self, totals: FieldTotals, values: Values) -> Iterator[Concern]:
        yield from super().concerns(totals, values)
        if _copies_differ(totals):
            yield Concern(
                "gradients differ",
                "the ranks hold different gradients of parameters that are not known to be "
                "sharded, so `grad_norm` is left out. Record them after they have been averaged. "
                "For pipeline stages or shards made by hand, record the norm that your clipping "
                'returns, with `record("grad_norm", norm)`.',
            )

    def without_autograd(self) -> AbstractContextManager[Any]:
        return torch.no_grad()  # views of a DTensor fail under inference_mode


def _squared_norms(gradients: list[Tensor]) -> list[Tensor]:
    """Sum the squares of all elements, giving one sum for each device that holds some."""
    by_device: dict[torch.device, list[Tensor]] = {}
    for gradient in gradients:
        if gradient.numel():
            real = torch.view_as_real(gradient) if gradient.is_complex() else gradient
            by_device.setdefault(gradient.device, []).append(real)
    sums = []
    for device, tensors in by_device.items():
        dtype = working_dtype(*tensors)
        if device.type == "cpu":
            norms = _norms_without_drift(tensors, dtype)
        else:
            norms = torch.stack(torch._foreach_norm(tensors, 2, dtype=dtype))
        sums.append(move(norms, common_device([norms])).double().square().sum())
    return sums


def _norms_without_drift(tensors: list[Tensor], dtype: torch.dtype) -> Tensor:
    """Norms of pieces. A CPU's float32 norm adds one element after another, and so drifts."""
    norms, small = [], []
    for tensor in tensors:
        if tensor.numel() > 8 * _CPU_CHUNK:
            norms += _chunk_norms(tensor, dtype)
        else:
            small.append(tensor)
    if small:  # one call serves them all, in float64
        norms.insert(0, torch.stack(torch._foreach_norm(small, 2, dtype=torch.float64)))
    return torch.cat(norms)


def _chunk_norms(tensor: Tensor, dtype: torch.dtype) -> list[Tensor]:
    flat = tensor.reshape(1, -1)
    whole = flat.shape[1] - flat.shape[1] % _CPU_CHUNK
    if whole in (0, flat.shape[1]):
        parts = [flat.view(-1, _CPU_CHUNK) if whole else flat]
    else:
        parts = [flat[0, :whole].view(-1, _CPU_CHUNK), flat[:, whole:]]
    return [torch.linalg.vector_norm(part, dim=1, dtype=dtype) for part in parts]


class GradNorm(ScalarMetric):
    """The L2 norm of the whole model's gradient, as the root mean square over the updates.

    Every element counts once, whether it is replicated (DDP), sharded (FSDP), or both (HSDP,
    tensor parallelism). Norms that are not finite are left out and counted.

    >>> import torch
    >>> layer = nn.Linear(2, 1, bias=False)
    >>> layer(torch.tensor([3.0, 4.0])).backward()
    >>> float(GradNorm()(layer))
    5.0
    """

    plot_lower_bound = 0.0

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(GradientSpec(), **kwargs)

    def update(self, module: nn.Module, *, loss_scale: float | Tensor | None = None) -> None:
        """Add one optimizer update. Call it on every rank, after backward and before clipping.

        Args:
            module: The model; under FSDP1, the outermost wrapper.
            loss_scale: What the gradients are still multiplied by, under float16 loss scaling.
        """
        super().update(module=module, loss_scale=loss_scale, update=self.update_count)
