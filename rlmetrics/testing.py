"""Assertions for parity tests between models, engines and parallel layouts."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from rlmetrics._diagnosis.result import DEFAULT_KL_BANDS, Diagnosis
from rlmetrics._inputs.convert import By, Data
from rlmetrics._inputs.tokens import TokenBatch, read_tokens
from rlmetrics._warnings import warn
from rlmetrics.functional import valid_logprobs
from rlmetrics.metrics._mismatch.metric import diagnose

__all__ = ["assert_close", "assert_logprob_parity", "tolerances"]

_TOLERANCES = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
}
_WORST_SHOWN = 5


def tolerances(dtype: torch.dtype, *, tf32: bool | None = None) -> tuple[float, float]:
    """Return `torch.testing.assert_close`'s `(rtol, atol)`, allowing for TF32.

    float32 computed in TF32 gets float16's values, because both have 10 mantissa bits.

    Args:
        tf32: Whether matmuls ran in TF32. `None` reads torch's current setting.

    >>> tolerances(torch.float32, tf32=False), tolerances(torch.float32, tf32=True)
    ((1.3e-06, 1e-05), (0.001, 1e-05))
    """
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"`dtype` must be a torch.dtype such as torch.float32, got {dtype!r}.")
    real = dtype.to_real() if dtype.is_complex else dtype
    if real == torch.float32 and (_tf32_is_on() if tf32 is None else tf32):
        real = torch.float16
    return _TOLERANCES.get(real, (0.0, 0.0))


def _tf32_is_on() -> bool:
    # This follows `allow_tf32` too, while reading that raises once this has been set.
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def assert_close(actual: Any, expected: Any, *, tf32: bool | None = None) -> None:
    """`torch.testing.assert_close` with `tolerances`, on tensors or on dicts and lists of them.

    It suits losses, weights and gradients. Do not use it on divergences: its `atol` of 1e-5
    would pass 0 for 1e-9. Bound their relative error instead.
    """
    _assert_close(actual, expected, tf32, "")


def _assert_close(actual: Any, expected: Any, tf32: bool | None, path: str) -> None:
    # Containers are walked here because their tensors may differ in dtype.
    keys: Any = None
    if isinstance(actual, Mapping) and isinstance(expected, Mapping):
        keys = actual.keys() if actual.keys() == expected.keys() else None
    elif isinstance(actual, list | tuple) and isinstance(expected, list | tuple):
        keys = range(len(actual)) if len(actual) == len(expected) else None
    if keys is not None:
        for key in keys:
            _assert_close(actual[key], expected[key], tf32, f"{path}[{key!r}]")
        return
    rtol, atol = None, None
    if hasattr(expected, "dtype"):
        rtol, atol = tolerances(torch.as_tensor(expected).dtype, tf32=tf32)
    where = f"\nThe failure is at {path}." if path else ""
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, msg=lambda m: m + where)


def assert_logprob_parity(
    trainer_logprobs: Data,
    sampler_logprobs: Data,
    mask: Data | None = None,
    *,
    prompt_mask: Data | None = None,
    policy_lag: Data | float | None = None,
    sample_mask: Data | None = None,
    cu_seqlens: Data | None = None,
    kl_bands: Sequence[float] = DEFAULT_KL_BANDS,
    generation_mask: Data | None = None,
    by: By | None = None,
    token_ids: Data | None = None,
    trainer_entropy: Data | None = None,
    sample_ids: Data | None = None,
    sampler_top_ids: Data | None = None,
    sampler_top_logprobs: Data | None = None,
    trainer_top_logprobs: Data | None = None,
) -> Diagnosis:
    """Fail unless the diagnosis is `"ok"` and every selected token is valid.

    The arguments are those of `rlmetrics.diagnose`. The failure gives the diagnosis and the
    positions of the worst tokens. On success, the diagnosis is returned. If its cause is
    `"unknown"`, as with under 64 tokens, a fault may hide in a small KL, and it warns of that.
    """
    diagnosis = diagnose(
        trainer_logprobs,
        sampler_logprobs,
        mask,
        prompt_mask=prompt_mask,
        policy_lag=policy_lag,
        sample_mask=sample_mask,
        cu_seqlens=cu_seqlens,
        kl_bands=kl_bands,
        generation_mask=generation_mask,
        by=by,
        token_ids=token_ids,
        trainer_entropy=trainer_entropy,
        sample_ids=sample_ids,
        sampler_top_ids=sampler_top_ids,
        sampler_top_logprobs=sampler_top_logprobs,
        trainer_top_logprobs=trainer_top_logprobs,
    )
    if diagnosis.severity == "ok" and not diagnosis.evidence["invalid_logprob_tokens"]:
        if diagnosis.cause == "unknown":
            warn(f"parity rests on the KL alone. {diagnosis}")
        return diagnosis
    logprobs = {"trainer_logprobs": trainer_logprobs, "sampler_logprobs": sampler_logprobs}
    worst = _worst_tokens(
        TokenBatch.of(
            read_tokens(
                logprobs, generation_mask if mask is None else mask, sample_mask, cu_seqlens
            )
        ),
        cu_seqlens,
    )
    reason = "some log-probs are invalid. The rest: " if diagnosis.severity == "ok" else ""
    raise AssertionError("\n".join([f"Sampler and trainer disagree: {reason}{diagnosis}", *worst]))


def _worst_tokens(batch: TokenBatch, cu_seqlens: Data | None) -> list[str]:
    trainer, sampler = (values[batch.mask].double() for values in batch.values.values())
    gaps = (trainer - sampler).abs().where(valid_logprobs(trainer, sampler), torch.inf)
    positions = batch.mask.nonzero()
    if cu_seqlens is None and batch.samples.segments is not None:  # the caller passed ragged rows
        positions = torch.stack(batch.samples.locate(), dim=-1)[batch.mask]
    lines = [
        f"  {positions[i].tolist()}: trainer {trainer[i]:.4f}, sampler {sampler[i]:.4f}"
        for i in gaps.topk(min(_WORST_SHOWN, len(gaps))).indices
    ]
    return ["Worst tokens, as [row, position]:", *lines] if lines else []
