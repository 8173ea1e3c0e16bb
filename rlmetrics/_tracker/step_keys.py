"""The keys that belong to no single metric: their names, kinds and meanings.

`Times.values`, `ClosedStep` and `RunState` compute them. Each phase also has `time/<phase>`.
"""

from rlmetrics.metrics._keys import Key, KeyV1, KeyV2
from rlmetrics.metrics._tokens import TRAINED_FRACTION

TIME_KEYS: tuple[tuple[str, type[Key], str], ...] = (
    ("step_time", KeyV1, "seconds per step on the slowest rank"),
    ("time/other", KeyV1, "the part of `step_time` in no phase"),
    ("time/paused", KeyV1, "seconds left out of `step_time`, as for validation and checkpoints"),
    ("throughput", KeyV1, "`total_num_tokens / step_time`"),
    ("samples_per_sec", KeyV1, "`num_samples / step_time`"),
    ("throughput_per_gpu", KeyV1, "`throughput` per trainer and sampler device"),
    (
        "generation_throughput_per_gpu",
        KeyV1,
        "`num_gen_tokens` per second of `time/generation` and device that generates",
    ),
    (
        "training_throughput_per_gpu",
        KeyV1,
        "`total_num_tokens` per second of `time/training` and trainer device",
    ),
    ("mfu", KeyV1, "`training_throughput_per_gpu * flops_per_token / peak_flops`"),
    (
        "peak_memory_gib",
        KeyV1,
        "`torch.cuda.max_memory_allocated` on the largest rank. rlmetrics never resets it",
    ),
    ("token_imbalance", KeyV1, "largest / mean `total_num_tokens` over ranks, without replicas"),
    ("generation_time_imbalance", KeyV1, "largest / mean generation time over ranks"),
    ("slowest_generation_rank", KeyV1, "the global rank with the longest generation"),
)
RUN_KEYS: tuple[tuple[str, type[Key], str], ...] = (
    ("health_severity", Key, "the run's verdict: 0 (ok), 1 (warning) or 2 (error)"),
    (
        "mismatch_severity",
        KeyV2,
        "the diagnosis of the step on the same scale, or the worst of a row's steps",
    ),
    ("cumulative_tokens", KeyV1, "`total_num_tokens` over the whole run, also across resumes"),
    (TRAINED_FRACTION.name, type(TRAINED_FRACTION), TRAINED_FRACTION.meaning),
    ("refused_calls", KeyV2, "calls that were left out for bad input; absent if none"),
)
