"""The global gradient norm."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from rlmetrics import _checks
from rlmetrics._inputs.convert import common_device, move
from rlmetrics._inputs.gradients import local_gradients
from rlmetrics._kernels.tensors import working_dtype
from rlmetrics._state import Layout, Totals
from rlmetrics.metrics._base import ScalarMetric
from rlmetrics.metrics._values import Values

# One rank's shard may overflow alone, and the other ranks' parts of that update must then go too.
# So successive updates are kept apart, in this many slots, until the ranks are merged.
_SLOTS = 32
_CPU_CHUNK = 1024


class GradNorm(ScalarMetric):
    """The L2 norm of the whole model's gradient, as the root mean square over the updates.

    Every element counts once, whether it is replicated (DDP), sharded (FSDP), or both (HSDP,
    tensor parallelism). Norms that are not finite are left out and counted.

    >>> layer = nn.Linear(2, 1, bias=False)
    >>> layer(torch.tensor([3.0, 4.0])).backward()
    >>> float(GradNorm()(layer))
    5.0
    """

    plot_lower_bound = 0.0
    # Per slot: the summed squared norms, the updates, and those that were not finite.
    _layout = Layout(arrays={"slots": (3, _SLOTS)})

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)

    def update(self, module: nn.Module, *, loss_scale: float | Tensor | None = None) -> None:
        """Add one optimizer update. Call it on every rank, after backward and before clipping.

        Args:
            module: The model; under FSDP1, the outermost wrapper.
            loss_scale: What the gradients are still multiplied by, under float16 loss scaling.
        """
        if loss_scale is not None and not isinstance(loss_scale, Tensor):
            _checks.number("loss_scale", loss_scale, above=0)
        groups = local_gradients(module)
        if not groups:
            return
        device = common_device(module.parameters())
        # A shard's square times the number of shards, averaged over the ranks, is the whole square.
        parts = [
            move(part, device) * shards
            for shards, gradients in groups.items()
            for part in _squared_norms(gradients)
        ]
        square = torch.stack(parts or [torch.zeros((), dtype=torch.float64, device=device)]).sum()
        if isinstance(loss_scale, Tensor):
            loss_scale = move(loss_scale, device).double().reshape(())
        if loss_scale is not None:
            square = square / loss_scale**2
        slots = square.new_zeros(3, _SLOTS)
        column = square.nan_to_num(0, 0), torch.ones_like(square), ~(square < math.inf)
        slots[:, self._update_count % _SLOTS] = torch.stack(column)
        self._add({"slots": slots}, device)

    def _without_autograd(self) -> Any:
        return torch.no_grad()  # views of a DTensor fail under inference_mode

    def _merge_ranks(self, states: Tensor) -> Tensor:
        squares, updates, invalid = states.view(-1, 3, _SLOTS).unbind(1)
        most_updates, most_invalid = updates.amax(0), invalid.amax(0)
        all_saw_the_same = ((invalid == most_invalid) | (updates == 0)).all(0)
        lost = most_invalid.where(all_saw_the_same, most_updates)
        mean = squares.sum(0) / (updates - invalid).sum(0).clamp(min=1)
        kept = most_updates - lost
        return torch.cat([mean * kept, kept + most_invalid, most_invalid])

    def _values(self, totals: Totals) -> Values:
        squares, updates, invalid = totals["slots"].sum(1).tolist()
        return {
            "grad_norm": math.sqrt(squares / (updates - invalid)) if updates > invalid else None,
            "invalid_grad_norms": int(invalid) if updates else None,
        }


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
            norms = torch.cat([norm for t in tensors for norm in _chunk_norms(t, dtype)])
        else:
            norms = torch.stack(torch._foreach_norm(tensors, 2, dtype=dtype))
        sums.append(move(norms, common_device([norms])).double().square().sum())
    return sums


def _chunk_norms(tensor: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """A CPU's float32 norm adds elements one after another, and drifts on a long tensor."""
    flat = tensor.reshape(1, -1)
    whole = flat.shape[1] - flat.shape[1] % _CPU_CHUNK
    if whole in (0, flat.shape[1]):
        parts = [flat.view(-1, _CPU_CHUNK) if whole else flat]
    else:
        parts = [flat[0, :whole].view(-1, _CPU_CHUNK), flat[:, whole:]]
    return [torch.linalg.vector_norm(part, dim=1, dtype=dtype) for part in parts]
