"""Token counts."""

from typing import Any

from rlmetrics._families.reading import Reading
from rlmetrics._families.roster import Roster
from rlmetrics._families.tokens import (
    Stage,
    TokenFamily,
    TrainedFamily,
    check_stage,
    family_of_stage,
    trained_fraction,
)
from rlmetrics._families.values import Values
from rlmetrics._inputs.convert import By, Data
from rlmetrics.metrics._base import MergeableMetric

_STAGES = {family.name: family for family in (TokenFamily(), TrainedFamily())}


class TokenCounts(MergeableMetric):
    """Exact counts of prompt, generated and environment tokens, without padding.

    >>> counts = TokenCounts()
    >>> counts.update(prompt_lengths=[3, 3], generation_mask=[[1, 1, 1, 1], [1, 0, 0, 0]])
    >>> values = counts.compute()
    >>> int(values["num_gen_tokens"]), int(values["total_num_tokens"])
    (5, 11)
    """

    _other_families = (TrainedFamily(),)

    def __init__(self, *, max_slices: int = Roster.max_slices, **kwargs: Any) -> None:
        super().__init__(TokenFamily(), max_slices=max_slices, **kwargs)

    def _values(self, reading: Reading) -> Values:
        values = reading.values()
        return values | trained_fraction(values)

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
        by: By | None = None,
        stage: Stage = "generated",
    ) -> None:
        """Count a batch. Give each part as a `[batch, length]` mask or as `[batch]` lengths.

        Prompt and generation are required. `env` is tool or environment output, which
        `generation_mask` must leave out. `truncated` flags the samples that hit the length limit.
        `stage="trained"` counts what one pass trained on, apart from what was generated.
        """
        self._record(
            family=_STAGES[family_of_stage(check_stage(stage))],
            prompt_mask=prompt_mask,
            prompt_lengths=prompt_lengths,
            generation_mask=generation_mask,
            generation_lengths=generation_lengths,
            env_mask=env_mask,
            env_lengths=env_lengths,
            truncated=truncated,
            sample_mask=sample_mask,
            cu_seqlens=cu_seqlens,
            by=by,
        )
