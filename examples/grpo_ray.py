"""Asynchronous GRPO with Ray: two actors keep generating while a plain torch loop trains.

Each actor records into a tracker of its own, and hands over `drain()` with its episodes. The
trainer calls `merge()`, so one log has the whole system. It needs the [ray] extra.
"""

import argparse
import asyncio
import csv
import random
import time
from pathlib import Path
from typing import Any, NamedTuple

import ray
import torch
from grpo import clipped_loss, group_advantages
from local_ray import local_ray
from ray.exceptions import RayActorError
from reverse_task import Rollout, Transformer, generate, random_prompts, reward, score
from torch import Tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from rlmetrics import RLTracker, Snapshot

GROUP_SIZE = 8
PROMPTS_PER_EPISODE = 4  # an episode is a small batch, since single samples would be slow on a CPU
EPISODES_IN_FLIGHT = 4  # per worker; this limits how far it runs ahead of the trainer
MIN_EPISODES_PER_STEP = 4
UPDATES_PER_STEP = 2
MAX_LAG = 4  # in steps; an older episode is dropped
STUCK_AT_VERSION = 3
START_TIMEOUT, REPLY_TIMEOUT = 120.0, 20.0  # seconds


class Episode(NamedTuple):
    worker: str
    version: int  # of the weights that the worker says it sampled with
    rollout: Rollout
    rewards: Tensor


def make_tracker(log_dir: Path | None = None) -> RLTracker:
    """The tracker of the trainer or a worker. Those that exchange snapshots need equal settings."""
    return RLTracker(pass_threshold=0.99, num_sampler_devices=2, log_dir=log_dir)


class RolloutWorker:
    """A Ray actor that runs several episodes at once. It never calls `step()`."""

    def __init__(self, name: str, seed: int, is_stuck: bool = False) -> None:
        torch.set_num_threads(1)
        torch.manual_seed(seed)
        self.name, self.is_stuck = name, is_stuck
        self.rng = random.Random(seed)
        # Stands in for an inference engine, which serves one request at a time.
        self.sampler = Transformer().to(torch.bfloat16)
        self.engine = asyncio.Lock()
        self.version = 0
        self.running: set[asyncio.Task[Episode]] = set()
        self.tracker = make_tracker()

    async def start(self, weights: Tensor) -> None:
        await self.load_weights(0, weights)
        self.tracker.start()
        self.start_episodes()

    async def load_weights(self, version: int, weights: Tensor) -> None:
        async with self.engine, self.tracker.phase("weight_sync"):
            if not (self.is_stuck and version > STUCK_AT_VERSION):
                vector_to_parameters(weights, self.sampler.parameters())
            self.version = version  # a stuck worker goes on too, so its lag looks healthy

    async def hand_over(self, is_last: bool = False) -> tuple[list[Episode], Snapshot]:
        """Wait for an episode, or at the end for all. Return the finished ones, and the metrics."""
        until = asyncio.ALL_COMPLETED if is_last else asyncio.FIRST_COMPLETED
        finished, self.running = await asyncio.wait(self.running, return_when=until)
        if not is_last:
            self.start_episodes()
        return [task.result() for task in finished], self.tracker.drain()

    def start_episodes(self) -> None:
        while len(self.running) < EPISODES_IN_FLIGHT:
            self.running.add(asyncio.create_task(self.run_episode()))

    async def run_episode(self) -> Episode:
        # Each task has its own phases. Time in which no task is in one is the worker's idle time.
        prompts = random_prompts(PROMPTS_PER_EPISODE).repeat_interleave(GROUP_SIZE, dim=0)
        async with self.engine, self.tracker.phase("generation"):
            version = self.version
            rollout = await asyncio.to_thread(generate, self.sampler, prompts)
        self.tracker.record_tokens(
            prompt_mask=rollout.prompt_mask,
            generation_mask=rollout.generation_mask,
            truncated=rollout.truncated,
        )

        called = time.perf_counter()
        async with self.tracker.phase("reward"):
            rewards = await self.call_checker(rollout)
        latency = time.perf_counter() - called
        self.tracker.record("tool_latency", latency, stats=("count", "p50", "p95", "max"))
        self.tracker.record_rewards(rewards, group_size=GROUP_SIZE)
        return Episode(self.name, version, rollout, rewards)

    async def call_checker(self, rollout: Rollout) -> Tensor:
        """Stands in for a remote tool, such as a sandbox: about 20 ms, with a long tail."""
        await asyncio.sleep(0.02 * self.rng.lognormvariate(0, 0.7))
        return reward(rollout)


class WorkerPool:
    """The trainer's side: one open request per worker, and no more to one that fails."""

    def __init__(
        self, actors: dict[str, Any], tracker: RLTracker, timeout: float = REPLY_TIMEOUT
    ) -> None:
        self.actors, self.tracker, self.timeout = dict(actors), tracker, timeout
        self.requests: dict[str, tuple[Any, float]] = {}  # a worker's reply, and its deadline

    def start(self, weights: Tensor) -> None:
        starts = [actor.start.remote(weights) for actor in self.actors.values()]
        ray.get(starts, timeout=START_TIMEOUT)
        self.ask()

    def push_weights(self, version: int, weights: Tensor) -> None:
        stored = ray.put(weights)
        for actor in self.actors.values():
            actor.load_weights.remote(version, stored)  # nobody waits for it

    def collect(self, version: int) -> list[Episode]:
        """Wait for enough episodes that are recent enough to train on."""
        episodes: list[Episode] = []
        while len(episodes) < MIN_EPISODES_PER_STEP:
            if not self.actors:
                raise RuntimeError("No rollout worker is left.")
            episodes += [e for e in self.receive() if version - e.version <= MAX_LAG]
            self.ask()
        return episodes

    def finish(self) -> None:
        """Merge what the workers still hold, so that the totals have all that they generated."""
        while self.requests:
            self.receive()
        self.ask(is_last=True)
        while self.requests:
            self.receive()

    def ask(self, is_last: bool = False) -> None:
        for name, actor in self.actors.items():
            if name not in self.requests:
                deadline = time.monotonic() + self.timeout
                self.requests[name] = actor.hand_over.remote(is_last), deadline

    def receive(self) -> list[Episode]:
        """Wait for a reply or a deadline, and take all the replies that have come."""
        replies, deadlines = zip(*self.requests.values(), strict=True)
        ray.wait(list(replies), timeout=max(0, min(deadlines) - time.monotonic()))
        ready, _ = ray.wait(list(replies), num_returns=len(replies), timeout=0)
        episodes = []
        for name, (reply, deadline) in list(self.requests.items()):
            if reply in ready:
                del self.requests[name]
                try:
                    finished, snapshot = ray.get(reply)
                except RayActorError:
                    self.drop(name, "died")
                else:
                    self.tracker.merge(snapshot, worker=name)
                    episodes += finished
            elif time.monotonic() > deadline:
                del self.requests[name]
                self.drop(name, "fell silent")
        return episodes

    def drop(self, name: str, reason: str) -> None:
        print(f"Worker {name} {reason}. What it handed over still counts.", flush=True)
        ray.kill(self.actors.pop(name))


def learn(
    policy: Transformer,
    optimizer: torch.optim.Optimizer,
    tracker: RLTracker,
    episodes: list[Episode],
    version: int,
) -> None:
    rollout = Rollout(*map(torch.cat, zip(*(e.rollout for e in episodes), strict=True)))
    advantages = group_advantages(torch.cat([e.rewards for e in episodes]), GROUP_SIZE)
    sources = [episode for episode in episodes for _ in episode.rewards.tolist()]  # one per sample
    mask = rollout.generation_mask

    for update in range(UPDATES_PER_STEP):
        with tracker.phase("training"):
            logprobs, entropy = score(policy, rollout)
            optimizer.zero_grad()
            # The ratio is to the weights that sampled, so clipping also covers the lag.
            clipped_loss(logprobs, rollout.sampler_logprobs, advantages, mask).backward()
            tracker.record_gradients(policy)  # before clipping
            torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
            optimizer.step()
        if update == 0:  # only these log-probs are from before the step's updates
            tracker.record_logprobs(
                logprobs,
                rollout.sampler_logprobs,
                mask,
                prompt_mask=rollout.prompt_mask,
                token_ids=rollout.generations,
                trainer_entropy=entropy,
                policy_lag=[version - source.version for source in sources],
                by={"worker": [source.worker for source in sources]},
            )
        # The workers counted these tokens as generated. Each pass over them is counted here.
        tracker.record_tokens(
            prompt_mask=rollout.prompt_mask, generation_mask=mask, stage="trained"
        )
        tracker.record_policy(
            logprobs=logprobs,
            old_logprobs=rollout.sampler_logprobs,
            advantages=advantages,
            entropy=entropy,
            mask=mask,
        )


def sampler_weights(policy: Transformer) -> Tensor:
    return parameters_to_vector(policy.parameters()).detach().to(torch.bfloat16)


def train(pool: WorkerPool, steps: int, seed: int = 0) -> list[dict[str, int | float]]:
    torch.manual_seed(seed)
    policy = Transformer()
    optimizer = torch.optim.Adam(policy.parameters(), lr=1e-3)
    tracker = pool.tracker
    rows = []
    alarms: set[str] = set()

    pool.start(sampler_weights(policy))
    tracker.start()
    for step in range(steps):  # the step is also the version of the policy's weights
        with tracker.phase("data"):  # the time that the trainer spends waiting for its workers
            episodes = pool.collect(step)
        learn(policy, optimizer, tracker, episodes, step)
        with tracker.phase("weight_sync"):
            pool.push_weights(step + 1, sampler_weights(policy))
        if step == steps - 1:
            with tracker.paused():
                pool.finish()

        logs = tracker.step()
        rows.append({"step": step, **logs})
        found = tracker.diagnose()
        alarm = f"{found.cause} {found.findings[0].where}"
        # The lag is by design, so `stale` is no news.
        if found.severity != "ok" and found.cause != "stale" and alarm not in alarms:
            alarms.add(alarm)
            print(f"step {step:3}  {found}", flush=True)
        if step % 20 == 0 or step == steps - 1:
            reward, lag = logs["train/reward"], logs["train/policy_lag_mean"]
            print(f"step {step:3}  reward {reward:.2f}  lag {lag:.1f}", flush=True)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=120, help="batches of episodes to train on")
    parser.add_argument("--log-dir", type=Path, default=Path("logs/grpo_ray"))
    parser.add_argument(
        "--fault",
        choices=["stuck-worker"],
        help="w1 soon stops loading weights, but reports the usual lag",
    )
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    torch.set_num_threads(1)  # the model is too small to gain from more
    tracker = make_tracker(args.log_dir)
    with local_ray(num_cpus=2):
        actor = ray.remote(RolloutWorker)
        actors = {
            "w0": actor.remote("w0", seed=2 * args.seed + 1),
            "w1": actor.remote("w1", seed=2 * args.seed + 2, is_stuck=args.fault == "stuck-worker"),
        }
        rows = train(WorkerPool(actors, tracker), args.steps, args.seed)
    print(tracker.summary())

    args.log_dir.mkdir(parents=True, exist_ok=True)
    with (args.log_dir / "metrics.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, sorted({key for row in rows for key in row}))
        writer.writeheader()
        writer.writerows(rows)
    print(f"Wrote {file.name}. To see the run: rlmetrics report {args.log_dir}")


if __name__ == "__main__":
    main()
