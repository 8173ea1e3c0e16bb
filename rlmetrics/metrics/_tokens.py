"""Token counts."""

from typing import Any

from rlmetrics._families.tokens import TokenFamily
from rlmetrics._inputs.convert import Data
from rlmetrics.metrics._base import MergeableMetric


class TokenCounts(MergeableMetric):
    """Exact counts of prompt, generated and environment tokens, without padding.

    >>> counts = TokenCounts()
    >>> counts.update(prompt_lengths=[3, 3], generation_mask=[[1, 1, 1, 1], [1, 0, 0, 0]])
    >>> values = counts.compute()
    >>> int(values["num_gen_tokens"]), int(values["total_num_tokens"])
    (5, 11)
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(TokenFamily(), **kwargs)

    def update(
        self,
        *,
        prompt_mask: Data | None = None,
        prompt_lengths: Data | None = None,
        generation_mask: Data | None = None,
        generation_lengths: Data | None = None,
        env_mask: Data | None = None,
        env_lengths: Data | None = None,
        truncated: Data | None = None,
        sample_mask: Data | None = None,
        cu_seqlens: Data | None = None,
    ) -> None:
        """Count a batch. Give each part as a `[batch, length]` mask or as `[batch]` lengths.

        Prompt and generation are required. `env` is tool or environment output, which
        `generation_mask` must leave out. `truncated` flags the samples that hit the length limit.
        """
        self._record(
            prompt_mask=prompt_mask,
            prompt_lengths=prompt_lengths,
            generation_mask=generation_mask,
            generation_lengths=generation_lengths,
            env_mask=env_mask,
            env_lengths=env_lengths,
            truncated=truncated,
            sample_mask=sample_mask,
            cu_seqlens=cu_seqlens,
        )
