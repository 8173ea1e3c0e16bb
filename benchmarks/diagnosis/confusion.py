"""Print the confusion table of `rlmetrics.diagnose` on rollouts from `make_rollouts`.

python -m benchmarks.diagnosis.confusion {tune,held_out} [--rollouts DIR] [--misses]
"""

import argparse
from collections import Counter
from pathlib import Path
from typing import Any, get_args

import torch

import rlmetrics
from rlmetrics._diagnosis.result import Cause

INPUTS = ("trainer_logprobs", "sampler_logprobs", "mask", "prompt_mask", "policy_lag")
CAUSES = [cause for cause in get_args(Cause) if cause != "exact"]
HEALTHY = ("noise", "stale")
# The rules are meant for sampler noise around KL 1e-3. Louder samplers are scored apart.
LOUD = 5e-3


def print_table(cases: list[dict[str, Any]]) -> None:
    counts = Counter((case["cause"], case["found"].cause) for case in cases)
    print("| Caused \\ found | " + " | ".join(CAUSES) + " |")
    print("|---" * (len(CAUSES) + 1) + "|")
    for cause in CAUSES[:-1]:
        cells = [str(counts[cause, found] or "") for found in CAUSES]
        print(f"| `{cause}` | " + " | ".join(cells) + " |")


def print_scores(name: str, cases: list[dict[str, Any]]) -> None:
    right = sum(case["found"].cause == case["cause"] for case in cases)
    healthy = [case["found"] for case in cases if case["cause"] in HEALTHY]
    alarms = sum(found.cause not in (*HEALTHY, "exact", "unknown") for found in healthy)
    print(
        f"{name}: {right} of {len(cases)} right ({right / max(1, len(cases)):.1%}); "
        f"a fault named in {alarms} of {len(healthy)} healthy rollouts"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("split")
    parser.add_argument("--rollouts", type=Path, default=Path("build/rollouts"))
    parser.add_argument("--misses", action="store_true", help="list each wrong diagnosis")
    args = parser.parse_args()
    files = sorted((args.rollouts / args.split).glob("*.pt"))
    if not files:
        parser.error(f"no rollouts under {args.rollouts / args.split}; run make_rollouts first")
    cases = [case for file in files for case in torch.load(file, weights_only=True)]
    for case in cases:
        case["found"] = rlmetrics.diagnose(**{name: case[name] for name in INPUTS})
        if args.misses and case["found"].cause != case["cause"]:
            labels = (case[name] for name in ("cause", "setting", "model", "text", "noise"))
            print(*labels, f"{case['noise_kl']:.0e} ->", case["found"].cause)

    print_table(cases)
    print_scores("\nall", cases)
    print_scores(f"sampler noise up to KL {LOUD}", [c for c in cases if c["noise_kl"] <= LOUD])
    print_scores("louder noise", [c for c in cases if c["noise_kl"] > LOUD])
    for model in sorted({case["model"] for case in cases}):
        print_scores(model, [case for case in cases if case["model"] == model])


if __name__ == "__main__":
    main()
