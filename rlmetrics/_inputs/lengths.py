"""Token counts per sample, from masks or from lengths."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from rlmetrics._inputs.convert import common_device, to_rows, to_tensor
from rlmetrics._inputs.samples import Samples


class LengthBatch(NamedTuple):
    """Each part's `[samples]` token counts, and the bool masks of the parts that came as masks."""

    lengths: dict[str, Tensor]
    masks: dict[str, Tensor]
    samples: Samples


def read_lengths(
    parts: Mapping[str, tuple[Any, Any]], sample_mask: Any, cu_seqlens: Any
) -> LengthBatch:
    """Read the parts of a sequence, each given as a `(mask, lengths)` pair with one of them set."""
    masks, lengths = {}, {}
    for part, (mask, length) in parts.items():
        if (mask is None) == (length is None):
            got = "neither" if mask is None else "both"
            raise ValueError(f"Pass one of `{part}_mask` and `{part}_lengths`; got {got}.")
        if mask is None:
            lengths[part] = to_tensor(f"{part}_lengths", length)
        else:
            masks[part] = _read_mask(part, mask, packed=cu_seqlens is not None)
    device = common_device([*masks.values(), *lengths.values(), sample_mask, cu_seqlens])

    if masks:
        part, first = next(iter(masks.items()))
        samples = Samples(f"{part}_mask", first.shape, device, sample_mask, cu_seqlens)
    else:  # lengths are per sample already, so packing changes nothing
        part, first = next(iter(lengths.items()))
        if not first.ndim:
            raise ValueError(f"`{part}_lengths` is a single number. Pass one length per sample.")
        samples = Samples(f"{part}_lengths", first.shape, device, sample_mask)

    counts = {part: samples.lengths(f"{part}_lengths", value) for part, value in lengths.items()}
    packed = samples.segments is not None
    for part, mask in masks.items():
        if not packed:
            samples.require_rows(f"{part}_mask", mask.shape)
        elif mask.shape != first.shape:
            raise ValueError(
                f"`{part}_mask` has shape {list(mask.shape)}, but the packed row has shape "
                f"{list(first.shape)}. With `cu_seqlens`, every mask covers the whole row."
            )
        masks[part] = samples.select(samples.binary(f"{part}_mask", mask, packed=packed))
        counts[part] = samples.per_sample(masks[part])
    return LengthBatch(counts, masks, samples)


def _read_mask(part: str, value: Any, *, packed: bool) -> Tensor:
    mask = to_rows(f"{part}_mask", value).tensor
    if packed and mask.ndim == 1:
        return mask[None]
    if mask.ndim != 2:
        raise ValueError(
            f"`{part}_mask` has shape {list(mask.shape)}. Pass [batch, length], one packed row "
            f"with `cu_seqlens`, or token counts as `{part}_lengths`."
        )
    return mask
