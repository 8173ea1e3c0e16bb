"""Record whole GRPO runs, then count a tracker's false alarms and how soon it names a fault.

python -m benchmarks.diagnosis.long_runs record {tune,held_out} [--out DIR]
python -m benchmarks.diagnosis.long_runs replay {tune,held_out} [--out DIR]
"""

import argparse
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import torch

from benchmarks.diagnosis.confusion import NOT_FAULTS
from benchmarks.diagnosis.demo_loop import STUCK_WORKER, Fault, Settings, train
from rlmetrics import RLTracker


class Run(NamedTuple):
    settings: Settings
    fault: Fault | None = None
    fault_step: int | None = None

    @property
    def name(self) -> str:
        settings = self.settings
        lag = settings.lag if isinstance(settings.lag, int) else "".join(map(str, settings.lag))
        kind = f"{self.fault}-at{self.fault_step}" if self.fault else "healthy"
        return (
            f"{kind}-lag{lag}-batch{settings.batch}-lr{settings.learning_rate:g}"
            f"-{settings.scoring}-seed{settings.seed}"
        )


SPLITS = {
    "tune": [
        Run(Settings(60, seed=1, lag=1), "stuck-worker", 10),
        Run(Settings(60, seed=2, lag=0), "stuck-worker", 25),
        Run(Settings(60, seed=3, lag=1), "no-sync", 25),
        Run(Settings(60, seed=4, lag=0), "no-sync", 10),
        Run(Settings(250, seed=5, lag=1)),
        Run(Settings(150, seed=6, lag=1, learning_rate=1e-4)),
        Run(Settings(300, seed=7, lag=0, scoring="bfloat16")),
        Run(Settings(150, seed=8, lag=4)),
        Run(Settings(250, seed=9, batch=32, lag=(0, 1, 2, 4))),
        Run(Settings(400, seed=10, batch=32, lag=2)),
        Run(Settings(300, seed=11, batch=16, lag=0)),
        Run(Settings(200, seed=12, batch=16, lag=4, learning_rate=1e-4)),
    ],
    "held_out": [
        Run(Settings(60, seed=301, lag=1), "stuck-worker", 25),
        Run(Settings(60, seed=302, lag=0), "stuck-worker", 10),
        Run(Settings(60, seed=303, batch=32, lag=1), "stuck-worker", 10),
        Run(Settings(60, seed=304, lag=1), "no-sync", 10),
        Run(Settings(60, seed=305, lag=0), "no-sync", 25),
        Run(Settings(60, seed=306, batch=32, lag=1), "no-sync", 25),
        Run(Settings(250, seed=307, lag=1, scoring="bfloat16")),
        Run(Settings(200, seed=308, lag=2)),
        Run(Settings(100, seed=309, lag=1, learning_rate=1e-4)),
        Run(Settings(200, seed=310, batch=32, lag=(2, 4, 0, 1))),
        Run(Settings(700, seed=311, batch=32, lag=0)),
        Run(Settings(450, seed=312, batch=32, lag=4)),
        Run(Settings(800, seed=313, batch=16, lag=1)),
        Run(Settings(400, seed=314, batch=16, lag=0, scoring="bfloat16")),
        Run(Settings(500, seed=315, batch=16, lag=2)),
        Run(Settings(500, seed=316, batch=16, lag=1, learning_rate=1e-4)),
        Run(Settings(500, seed=317, batch=16, lag=4, learning_rate=1e-4)),
        Run(Settings(400, seed=318, batch=16, lag=0, learning_rate=1e-4)),
    ],
}


def record(run: Run, folder: Path) -> None:
    started = time.process_time()
    steps, rewards = zip(*train(*run), strict=True)
    recording = {
        "settings": asdict(run.settings),
        "fault": run.fault,
        "fault_step": run.fault_step,
        "steps": list(steps),
        "rewards": list(rewards),
    }
    torch.save(recording, folder / f"{run.name}.pt")
    print(
        f"{run.name}: {len(steps)} steps, final reward {mean(rewards[-10:]):.2f}, "
        f"{time.process_time() - started:.0f} s of CPU",
        flush=True,
    )


def replay(steps: Iterable[dict[str, Any]]) -> list[list[Any]]:
    """The findings of one tracker after each step."""
    tracker = RLTracker()
    findings = []
    for arguments in steps:
        tracker.record_logprobs(**arguments)
        tracker.step()
        findings.append(list(tracker.diagnose().findings))
    return findings


def faults(findings: list[Any]) -> set[str]:
    return {finding.cause for finding in findings} - NOT_FAULTS


def names_rightly(finding: Any, fault: Fault) -> bool:
    if fault == "no-sync":
        return bool(finding.cause == "drift")
    return bool(finding.cause == "some_samples" and finding.where.get("worker") == STUCK_WORKER)


def list_steps(steps: list[int], limit: int = 10) -> str:
    more = ", ..." if len(steps) > limit else ""
    return f"{len(steps)} (at {', '.join(map(str, steps[:limit]))}{more})" if steps else "0"


def print_causes(label: str, history: list[list[Any]]) -> None:
    for cause in sorted(set().union(*map(faults, history))):
        steps = [step for step, found in enumerate(history) if cause in faults(found)]
        print(f"  {label} {cause}: {list_steps(steps)}")


def report_healthy(name: str, history: list[list[Any]]) -> Counter[str]:
    alarms = sum(bool(faults(found)) for found in history)
    graded = [step for step, found in enumerate(history) if any(f.severity != "ok" for f in found)]
    print(f"{name}: {len(history)} steps, {alarms} given a fault, above ok {list_steps(graded)}")
    print_causes("given", history)
    return Counter(healthy_steps=len(history), alarms=alarms, above_ok=len(graded))


def report_faulty(name: str, history: list[list[Any]], fault: Fault, start: int) -> Counter[str]:
    """Any fault before `start` is wrong, and after it any but the right one."""
    right = [
        (step, finding)
        for step, found in enumerate(history[start:], start)
        for finding in found
        if names_rightly(finding, fault)
    ]
    wrong = [
        [finding for finding in found if step < start or not names_rightly(finding, fault)]
        for step, found in enumerate(history)
    ]
    if right:
        step, finding = right[0]
        print(
            f"{name}: named after {step - start} steps, with {finding.where}, "
            f"and in {len(dict(right))} of {len(history) - start} faulty steps"
        )
    else:
        print(f"{name}: never named")
    print_causes("wrongly", wrong)
    return Counter(
        faulty_runs=1,
        named=int(bool(right)),
        faulty_steps=len(history),
        wrong=sum(bool(faults(found)) for found in wrong),
    )


def report(files: list[Path]) -> None:
    totals: Counter[str] = Counter()
    for file in files:
        run = torch.load(file, weights_only=True)
        history = replay(run["steps"])
        if run["fault"] is None:
            totals += report_healthy(file.stem, history)
        else:
            totals += report_faulty(file.stem, history, run["fault"], run["fault_step"])
    print(
        f"\nHealthy: of {totals['healthy_steps']} steps, {totals['alarms']} given a fault "
        f"and {totals['above_ok']} above ok\n"
        f"Faulty: {totals['named']} of {totals['faulty_runs']} runs rightly named; "
        f"a wrong cause in {totals['wrong']} of their {totals['faulty_steps']} steps"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["record", "replay"])
    parser.add_argument("split", choices=list(SPLITS))
    parser.add_argument("--out", type=Path, default=Path("build/long_runs"), help="for the runs")
    args = parser.parse_args()
    folder = args.out / args.split
    torch.set_num_threads(1)  # the model is too small to gain from more

    if args.action == "record":
        folder.mkdir(parents=True, exist_ok=True)
        for run in SPLITS[args.split]:
            record(run, folder)
    elif files := sorted(folder.glob("*.pt")):
        report(files)
    else:
        parser.error(f"no runs under {folder}; run `record {args.split}` first")


if __name__ == "__main__":
    main()
