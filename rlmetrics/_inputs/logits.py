"""Two sides' logits, reduced to one value per token and lined up with their mask."""

from typing import Any

from torch import Tensor

from rlmetrics._devices import common_device
from rlmetrics._inputs.convert import to_tensor
from rlmetrics._inputs.tokens import TokenBatch, read_tokens
from rlmetrics._kernels.tensors import require_same_shape
from rlmetrics.functional._logits import logit_terms

# Errors name the logits' leading axes this way.
_TOKENS = "trainer_logits[..., 0]"


def read_logits(
    trainer_logits: Any, sampler_logits: Any, mask: Any, sample_mask: Any, cu_seqlens: Any
) -> TokenBatch:
    """Read `[..., vocabulary]` logits. The batch's values are the JSD, the KL and the agreement."""
    trainer = to_tensor("trainer_logits", trainer_logits)
    sampler = to_tensor("sampler_logits", sampler_logits)
    require_same_shape(trainer_logits=trainer, sampler_logits=sampler)
    js, kl, agrees = logit_terms(trainer, sampler, common_device([trainer, sampler]))

    if js.ndim > 2 or (js.ndim == 1 and sample_mask is not None and cu_seqlens is None):
        if mask is not None:
            mask = to_tensor("mask", mask)
            require_same_shape(**{_TOKENS: js, "mask": mask})
            mask = _by_sample(mask)
        js, kl, agrees = map(_by_sample, (js, kl, agrees))
    batch = read_tokens({_TOKENS: js, "kl": kl, "agrees": agrees}, mask, sample_mask, cu_seqlens)
    if _TOKENS in batch.samples.faults:  # logits are never ragged, so it is the mask's misfit
        batch.samples.refuse_if("mask", batch.samples.faults.pop(_TOKENS))
    return batch


def _by_sample(values: Tensor) -> Tensor:
    return values[..., None].flatten(1)
