"""Time and peak memory beside the peers, in about a minute. `make test-gpu` ends with it."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch

import rlmetrics
from benchmarks import peers, standalone
from benchmarks.measure import medians, peak_bytes, quieten
from benchmarks.recording import VOCABULARY, rollout, torchmetrics_jsd, with_hints


def compare(work: str, ours: Callable[[], object], peer: Callable[[], object], device: str) -> str:
    times = medians(ours, peer, rounds=7)
    sizes = [peak_bytes(each, device) / 2**20 for each in (ours, peer)]
    cells = (f"{t * 1e3:.3g} ms, {size:.0f} MiB" for t, size in zip(times, sizes, strict=True))
    return f"| {work} | {' | '.join(cells)} | {times[1] / times[0]:.2f}x |"


def mismatch(calls: int, rows: int, length: int, device: str, *, packed: bool = False) -> str:
    inputs, tracker = with_hints(rollout(rows, length, device)), rlmetrics.RLTracker()
    both = peers.mismatch_peer() if peers.has_verl() else None
    if packed:
        inputs = {n: x.reshape(1, -1) if x.shape[1:] == (length,) else x for n, x in inputs.items()}
        inputs["cu_seqlens"] = torch.arange(rows + 1, device=device) * length

    def ours() -> None:
        for _ in range(calls):
            tracker.record_logprobs(**inputs)
        tracker.step()

    def peer() -> None:
        sides: Any = inputs["trainer_logprobs"], inputs["sampler_logprobs"], inputs["mask"]
        for _ in range(calls):
            (both or peers.nemo_metrics)(*sides)

    form = ", packed" if packed else ""
    work = f"{calls} x `record_logprobs` on `[{rows}, {length}]`{form}, and `step`"
    return compare(work, ours, peer, device)


def whole_step(device: str) -> str:
    given, tracker = with_hints(rollout(128, 8192, device)), rlmetrics.RLTracker()
    old, mask = given["trainer_logprobs"], given["mask"]
    new, rewards = 1.01 * old, torch.rand(128, device=device)

    def step() -> None:
        tracker.record_tokens(prompt_mask=given["prompt_mask"], generation_mask=mask)
        tracker.record_logprobs(**given)
        tracker.record_policy(logprobs=new, old_logprobs=old, advantages=rewards, mask=mask)
        tracker.record_rewards(rewards, group_size=8)
        tracker.step()

    (time,), size = medians(step, rounds=7), peak_bytes(step, device) / 2**20
    work = "A step of tokens, log-probs, policy and rewards on `[128, 8192]`"
    return f"| {work} | {time * 1e3:.3g} ms, {size:.0f} MiB | | |"


def logits(device: str) -> str:
    sampler = torch.randn(256, VOCABULARY, device=device).mul_(3)
    sides = torch.randn_like(sampler).mul_(0.05).add_(sampler), sampler
    ours, peer = (
        functools.partial(work, *sides)
        for work in (rlmetrics.LogitDivergence().update, torchmetrics_jsd)
    )
    return compare(f"`LogitDivergence` on `[256, {VOCABULARY}]`", ours, peer, device)


def basic_class(pair: standalone.Pair, device: str) -> str:
    ours, plain = pair.works(device)
    work = f"{pair.name}, {standalone.UPDATES} updates, against hand-written"
    return compare(work, ours, plain, device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cpu", "cuda"])
    device = parser.parse_args().device
    quieten()
    torch.manual_seed(0)
    name = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    shapes = (1, 128, 8192), (1, 512, 8192), (64, 1, 2048)
    rows = [mismatch(*shape, device) for shape in shapes]
    rows += [mismatch(1, 128, 8192, device, packed=True), logits(device), whole_step(device)]
    rows += [basic_class(pair, device) for pair in standalone.pairs(device)]
    print(f"\n{name}, torch {torch.__version__}\n")
    print("| Work | Ours | Peer | Speed-up |\n|---|---|---|---|")
    print(*rows, sep="\n")
    if not peers.has_verl():
        print(
            "\nThe peer of `record_logprobs` is NeMo RL's five keys alone. The manual's ratios "
            "also count verl's keys; `make build/peers` adds those."
        )


if __name__ == "__main__":
    main()
