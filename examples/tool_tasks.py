"""Three environments that a tiny transformer learns by GRPO, one of them with a tool.

    largest   1 4 2 LARGEST   ->  4 EOS
    reverse   1 4 2 REVERSE   ->  2 4 1 EOS
    lookup    k LOOKUP        ->  k CALL [x y] x y EOS

The tool writes [x y], the entry of `k` in a table that is new in each problem. So the only way to
the answer is a call with the right key. Nothing here depends on a trainer.
"""

import math
import random
import time
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from reverse_task import KVCache, Transformer
from torch import Tensor, nn

SYMBOLS = 6
EOS, CALL = SYMBOLS, SYMBOLS + 1
PAD = EOS
TAGS = {"largest": CALL + 1, "reverse": CALL + 2, "lookup": CALL + 3}  # a prompt's last token
LONGEST = 4
ENTRY_LENGTH = 2
RESPONSE_LENGTH = 8  # the tool's output included
PART_WEIGHTS = {"format": 0.2, "call": 0.4, "correct": 0.8}


class Problem(NamedTuple):
    env: str
    symbols: list[int]
    answer: list[int]
    table: list[list[int]] | None = None  # only the tool sees it


class Rollout(NamedTuple):
    prompts: Tensor  # left-padded
    prompt_mask: Tensor
    responses: Tensor  # right-padded, with the policy's tokens and the tool's
    generation_mask: Tensor  # the policy's
    env_mask: Tensor  # the tool's
    truncated: Tensor
    sampler_logprobs: Tensor
    tool_seconds: Tensor  # 0 without a call

    def select(self, rows: Tensor) -> "Rollout":
        return Rollout(*(tensor[rows] for tensor in self))


class Grades(NamedTuple):
    rewards: Tensor
    parts: dict[str, Tensor]  # NaN where a part does not apply
    passed: Tensor


def make_policy() -> Transformer:
    return Transformer(
        inputs=max(TAGS.values()) + 1, outputs=CALL + 1, length=LONGEST + 1 + RESPONSE_LENGTH
    )


def random_problem(rng: random.Random) -> Problem:
    env = rng.choice(list(TAGS))
    if env == "lookup":
        key = rng.randrange(SYMBOLS)
        table = [rng.choices(range(SYMBOLS), k=ENTRY_LENGTH) for _ in range(SYMBOLS)]
        return Problem(env, [key], table[key], table)
    symbols = rng.choices(range(SYMBOLS), k=rng.randint(1, LONGEST))
    return Problem(env, symbols, [max(symbols)] if env == "largest" else symbols[::-1])


class Episode:
    """One attempt at a problem. A symbol and then CALL reach the tool, if there is one, once."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.tokens: list[int] = []
        self.tool_columns = range(0)
        self.tool_seconds = 0.0

    @property
    def is_over(self) -> bool:
        return self.tokens[-1:] == [EOS]

    def advance(self, column: int, sampled: int) -> int:
        """Return the token in `column`: the sampled one, unless it is the tool's or padding."""
        if column < len(self.tokens):
            return self.tokens[column]
        if self.is_over:
            return PAD
        self.tokens.append(sampled)
        if sampled == CALL and column > 0 and not self.tool_columns:
            self._call_tool(key=self.tokens[-2])
        return sampled

    def _call_tool(self, key: int) -> None:
        if self.problem.table is None or key >= SYMBOLS:
            return
        start = time.perf_counter()
        output = self.problem.table[key]
        self.tool_columns = range(len(self.tokens), len(self.tokens) + len(output))
        self.tokens += output
        self.tool_seconds = time.perf_counter() - start


@torch.no_grad()
def generate(sampler: Transformer, problems: Sequence[Problem]) -> Rollout:
    """Sample one token at a time with a KV cache, and feed each tool's output back in."""
    device = sampler.tokens.weight.device
    rows = [[PAD] * (LONGEST - len(p.symbols)) + p.symbols + [TAGS[p.env]] for p in problems]
    prompts = torch.tensor(rows, device=device)
    prompt_mask = prompts != PAD
    episodes = [Episode(problem) for problem in problems]

    cache: KVCache = [None] * len(sampler.blocks)
    ids, mask = prompts, prompt_mask
    tokens, logprobs = [], []
    for column in range(RESPONSE_LENGTH):
        distribution = sampler(ids, mask, cache)[:, -1]
        sampled = torch.multinomial(distribution.exp(), 1)[:, 0].tolist()
        chosen = [[e.advance(column, token)] for e, token in zip(episodes, sampled, strict=True)]
        ids = torch.tensor(chosen, device=device)
        mask = F.pad(mask, (0, 1), value=True)
        tokens.append(ids)
        logprobs.append(distribution.gather(1, ids))

    columns = range(RESPONSE_LENGTH)
    filled = torch.tensor([[c < len(e.tokens) for c in columns] for e in episodes], device=device)
    env_mask = torch.tensor(
        [[c in e.tool_columns for c in columns] for e in episodes], device=device
    )
    return Rollout(
        prompts=prompts,
        prompt_mask=prompt_mask,
        responses=torch.cat(tokens, dim=1),
        generation_mask=filled & ~env_mask,
        env_mask=env_mask,
        truncated=torch.tensor([not e.is_over for e in episodes], device=device),
        sampler_logprobs=torch.cat(logprobs, dim=1),
        tool_seconds=torch.tensor([e.tool_seconds for e in episodes], device=device),
    )


def share_right(tokens: list[int], wanted: list[int]) -> float:
    return sum(a == b for a, b in zip(tokens, wanted, strict=False)) / len(wanted)


def reward_parts(problem: Problem, response: list[int], from_tool: list[bool]) -> dict[str, float]:
    """The parts of a reward, each in [0, 1], with partial credit so that learning can start."""
    if EOS in response:
        response = response[: response.index(EOS) + 1]
    has_tool, used_tool = problem.table is not None, any(from_tool)
    last_turn = response[from_tool.index(True) + ENTRY_LENGTH :] if used_tool else response
    is_answer = used_tool == has_tool  # a guess without the tool earns nothing
    return {
        "format": float(is_answer and EOS in response and response.count(CALL) == has_tool),
        "call": share_right(response, [*problem.symbols, CALL]) if has_tool else math.nan,
        "correct": share_right(last_turn, [*problem.answer, EOS]) if is_answer else 0.0,
    }


def grade(problems: Sequence[Problem], rollout: Rollout) -> Grades:
    """The reward is the weighted mean of the parts that apply. Only a whole answer passes."""
    samples = map(reward_parts, problems, rollout.responses.tolist(), rollout.env_mask.tolist())
    device = rollout.responses.device
    scores = torch.tensor([[s[name] for name in PART_WEIGHTS] for s in samples], device=device)
    weights = torch.tensor(list(PART_WEIGHTS.values()), device=device) * ~scores.isnan()
    rewards = (scores * weights).nansum(1) / weights.sum(1)
    parts = dict(zip(PART_WEIGHTS, scores.T, strict=True))
    return Grades(rewards, parts, passed=parts["correct"] == 1)


def score(policy: nn.Module, rollout: Rollout) -> tuple[Tensor, Tensor]:
    """The policy's log-prob of each token of the responses, and its entropy there, in one pass."""
    ids = torch.cat([rollout.prompts, rollout.responses[:, :-1]], dim=1)
    mask = F.pad(rollout.prompt_mask, (0, RESPONSE_LENGTH - 1), value=True)
    distributions = policy(ids, mask)[:, -RESPONSE_LENGTH:]
    logprobs = distributions.gather(2, rollout.responses[..., None])[..., 0]
    return logprobs, -(distributions.exp() * distributions).sum(-1)
