"""Time and peak memory beside the peers, in about a minute. `make test-gpu` ends with it."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch

import rlmetrics
from benchmarks import peers
from benchmarks.measure import medians, peak_bytes, quieten, show
from benchmarks.recording import VOCABULARY, rollout, torchmetrics_jsd, with_hints


def compare(work: str, ours: Callable[[], object], peer: Callable[[], object], device: str) -> None:
    times = medians(ours, peer, rounds=7)
    sizes = [peak_bytes(each, device) / 2**20 for each in (ours, peer)]
    cells = (f"{t * 1e3:.3g} ms, {size:.0f} MiB" for t, size in zip(times, sizes, strict=True))
    show(work, " | ".join([*cells, f"{times[1] / times[0]:.2f}x"]))


def mismatch(calls: int, rows: int, length: int, device: str) -> None:
    inputs, tracker = with_hints(rollout(rows, length, device)), rlmetrics.RLTracker()
    both = peers.mismatch_peer() if peers.has_verl() else None

    def ours() -> None:
        for _ in range(calls):
            tracker.record_logprobs(**inputs)
        tracker.step()

    def peer() -> None:
        sides: Any = inputs["trainer_logprobs"], inputs["sampler_logprobs"], inputs["mask"]
        for _ in range(calls):
            (both or peers.nemo_metrics)(*sides)

    compare(f"{calls} x `record_logprobs` on `[{rows}, {length}]`, and `step`", ours, peer, device)


def logits(device: str) -> None:
    sampler = torch.randn(256, VOCABULARY, device=device).mul_(3)
    sides = torch.randn_like(sampler).mul_(0.05).add_(sampler), sampler
    ours, peer = (
        functools.partial(work, *sides)
        for work in (rlmetrics.LogitDivergence().update, torchmetrics_jsd)
    )
    compare(f"`LogitDivergence` on `[256, {VOCABULARY}]`", ours, peer, device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cpu", "cuda"])
    device = parser.parse_args().device
    quieten()
    torch.manual_seed(0)
    name = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    keys = "verl's and NeMo RL's keys" if peers.has_verl() else "NeMo RL's five keys alone"
    print(f"{name}, torch {torch.__version__}. The peers: {keys}, and torchmetrics' JSD.\n")
    print("| Work | Ours | Peer | Speed-up |\n|---|---|---|---|")
    for calls, rows, length in ((1, 128, 8192), (1, 512, 8192), (64, 1, 2048)):
        mismatch(calls, rows, length, device)
    logits(device)


if __name__ == "__main__":
    main()
