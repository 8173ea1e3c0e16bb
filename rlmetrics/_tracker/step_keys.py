"""The keys that belong to no single metric: their names and meanings.

`Times.values`, `ClosedStep` and `RunState` compute them. Each phase also has `time/<phase>`.
"""

from rlmetrics.metrics._tokens import TRAINED_FRACTION

TIME_KEYS = {
    "step_time": "seconds per step on the slowest rank",
    "time/other": "the part of `step_time` in no phase",
    "time/paused": "seconds left out of `step_time`, as for validation and checkpoints",
    "throughput": "`total_num_tokens / step_time`",
    "samples_per_sec": "`num_samples / step_time`",
    "throughput_per_gpu": "`throughput` per trainer and sampler device",
    "generation_throughput_per_gpu": (
        "`num_gen_tokens` per second of `time/generation` and device that generates"
    ),
    "training_throughput_per_gpu": (
        "`total_num_tokens` per second of `time/training` and trainer device"
    ),
    "mfu": "`training_throughput_per_gpu * flops_per_token / peak_flops`",
    "peak_memory_gib": (
        "`torch.cuda.max_memory_allocated` on the largest rank. rlmetrics never resets it"
    ),
    "token_imbalance": "largest / mean `total_num_tokens` over ranks, without replicas",
    "generation_time_imbalance": "largest / mean generation time over ranks",
    "slowest_generation_rank": "the global rank with the longest generation",
}
RUN_KEYS = {
    "health_severity": "the run's verdict: 0 (ok), 1 (warning) or 2 (error)",
    "mismatch_severity": (
        "the diagnosis of the step on the same scale, or the worst of a row's steps"
    ),
    "cumulative_tokens": "`total_num_tokens` over the whole run, also across resumes",
    TRAINED_FRACTION.name: TRAINED_FRACTION.meaning,
    "refused_calls": "calls that were left out for bad input; absent if none",
}
