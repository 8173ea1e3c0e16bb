"""The global gradient norm."""

from typing import Any

from torch import Tensor, nn

from rlmetrics._families.gradients import GradientFamily
from rlmetrics.metrics._base import ScalarMetric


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
        super().__init__(GradientFamily(), **kwargs)

    def update(self, module: nn.Module, *, loss_scale: float | Tensor | None = None) -> None:
        """Add one optimizer update. Call it on every rank, after backward and before clipping.

        Args:
            module: The model; under FSDP1, the outermost wrapper.
            loss_scale: What the gradients are still multiplied by, under float16 loss scaling.
        """
        self._record(module=module, loss_scale=loss_scale, update=self.update_count)
