"""Rewards that teach nothing: equal within each group, or a part that never varies."""

from rlmetrics._health.check import PART, Check, Rows, Symptom, number, symptom
from rlmetrics._health.checks.rewards import TASK
from rlmetrics._health.inputs import GROUPS, PASS_RATE, SPLIT
from rlmetrics._health.inputs import NO_SIGNAL as FLAT

MIN_FLAT_SHARE = 0.93  # healthy runs have up to two thirds of their groups without a signal
MIN_STANDING_SHARE = 0.75  # so that a share near the limit does not flap
MIN_FLAT_BATCH_SHARE = 0.7  # of rows; a whole batch of several groups is hardly ever flat by chance
MIN_GROUPS = 60  # with one group a row, a long stretch of easy or hard prompts is chance
MIN_ROWS, MAX_ROWS = 5, 30  # the rows that hold those groups
MIN_CONSTANT_ROWS = 16  # the very same reward for every sample needs no more than this

SOLVED_PASS_RATE = 0.9
SOLVED_GAP = 0.15  # between the mean and the best reward, as a share of the range seen

# In healthy runs with small batches, parts wake after up to 200 steps. So a dead part is only noted
# at first, and becomes a warning after more steps, or after many samples.
DEAD_STEPS, LONG_DEAD_STEPS, MANY_SAMPLES = 50, 250, 1000


def is_solved(rows: Rows, *, is_standing: bool = False) -> bool:
    """Whether nearly all samples pass, or get the best reward seen where some have got less."""
    reward, passes = rows.series("reward"), rows.series(PASS_RATE)
    if passes.rows and passes.mean(MIN_ROWS) >= SOLVED_PASS_RATE:
        return True
    if (
        not reward.rows
        or rows.stands("reward_hack")
        or (passes.rows and passes.mean(MIN_ROWS) < 0.5)
    ):
        return False
    tasks = [part for name, part in rows.across(PART, "reward_part").items() if TASK.search(name)]
    if tasks and not any(part.most or part.least for part in tasks):
        return False  # the model has learnt the format, and no more
    best, worst = rows.series("reward_max"), rows.series("reward_min")
    top = max(reward.most, best.most) if best.rows else reward.most
    bottom = min(reward.least, worst.least) if worst.rows else reward.least
    gap = SOLVED_GAP * (top - bottom) * (2 if is_standing else 1)
    return (
        top - bottom > 1e-9 * abs(top)
        and top - max(reward.mean(MIN_ROWS), reward.mean(MAX_ROWS)) < gap
    )


def _flat_groups(rows: Rows) -> tuple[int, float] | None:
    """Since when nearly all groups have had equal rewards, and their share."""
    flat = rows.series(FLAT)
    if flat.mean(MIN_ROWS) < MIN_STANDING_SHARE / 2:
        return None
    # A share of a quarter shows that a row has at least four groups.
    finest = min((min(x, 1 - x) for x in flat.values if 0 < x < 1), default=1.0)
    groups = rows.latest.get(GROUPS) or 1 / finest
    count, least = int(min(MAX_ROWS, max(MIN_ROWS, MIN_GROUPS / groups))), MIN_FLAT_SHARE
    rewards = rows["reward"][-MIN_CONSTANT_ROWS:]
    if len(rewards) == MIN_CONSTANT_ROWS and min(rewards) == max(rewards):
        count = min(count, MIN_CONSTANT_ROWS)
    if "health/flat_batch" in rows.latest:
        count, least = MIN_CONSTANT_ROWS, MIN_FLAT_BATCH_SHARE
    least = min(least, MIN_STANDING_SHARE) if rows.alarm else least
    if flat.rows < count or (share := flat.mean(count)) < least:
        return None
    return flat.change(least - 0.2, 1.0)[0], share


def _no_signal(rows: Rows) -> Symptom | None:
    found = _flat_groups(rows)
    if not found or SPLIT in rows.latest or is_solved(rows, is_standing=rows.is_slice):
        return None
    since, share = found
    reward = rows.series("reward")
    level = f", at a mean reward of {number(reward.mean(MIN_ROWS))}" if reward.rows else ""
    text = f"{share:.0%} of the groups have equal rewards{level}, so they give no gradient."
    low = rows.series(FLAT).low
    is_total = share == 1 and not rows.is_slice
    before = low.mean if low.rows else None
    return symptom(text, since, before, share, severity="error" if is_total else "warning")


NO_SIGNAL = Check(
    "no_signal",
    _no_signal,
    needs=[FLAT],
    reads=["reward"],
    min_rows=MIN_ROWS,
    for_rows=1,
    per_slice=True,
    headline="The rewards give nothing to learn from",
    advice="Check that the grader works and that a group's samples differ. Then use prompts that "
    "the model solves only sometimes.",
    rule=f"{MIN_FLAT_SHARE:.0%} of the groups have equal rewards, over at least {MIN_ROWS} "
    f"rows and about {MIN_GROUPS} groups. The alarm is an error if all groups do. If "
    "nearly all samples pass, or get the best reward seen, the task counts as solved "
    "and the severity is `ok`. Give `passed` with the rewards, or a model that has only "
    "learnt the format can look solved. With one sample per prompt, as in PPO, a row's samples "
    "count as one group.",
    why="A group with equal rewards has no advantages, and so gives no gradient.",
    mute_if="you check a PPO log whose framework counts each sample as a group",
)


def _solved(rows: Rows) -> Symptom | None:
    found = _flat_groups(rows)
    if not found or not is_solved(rows, is_standing=bool(rows.alarm)):
        return None
    since, share = found
    reward = rows.series("reward")
    level = f", and the reward is {number(reward.mean(MIN_ROWS))}" if reward.rows else ""
    text = f"{share:.0%} of the groups have equal rewards{level}."
    if not rows[PASS_RATE]:
        text += " That is only the best reward seen, so check that it means a right answer."
    return symptom(text, since, None, share)


SOLVED = Check(
    "no_signal",
    _solved,
    needs=[FLAT],
    reads=["reward", "reward_min", "reward_max", "reward_part", PASS_RATE],
    severity="ok",
    min_rows=MIN_ROWS,
    for_rows=1,
    headline="The task is solved",
    advice="Further steps teach little. Stop, or add harder prompts.",
)


def _dead_part(rows: Rows) -> Symptom | None:
    part = rows.series("reward_part")
    # The mean of equal values may be rounded, also to float32 on its way to a log.
    has_varied = part.most - part.least > 1e-6 * abs(part.most)
    steps = rows.step + 1 - part.first_step
    if has_varied or steps < DEAD_STEPS:
        return None
    samples = part.rows * rows.whole.get("health/rewards", 0)
    # A part that always pays, as a format does that the model already knows, does no harm.
    is_long = steps >= LONG_DEAD_STEPS or samples >= MANY_SAMPLES
    severity = "warning" if is_long and part.most <= 0 else "ok"
    text = f"It has been {number(part.most)} in every row, so it teaches nothing."
    return symptom(text, part.first_step, None, part.most, severity=severity)


DEAD_PART = Check(
    "dead_part",
    _dead_part,
    needs=["reward_part"],
    needs_text="reward parts",
    min_rows=10,
    for_rows=1,
    clear_rows=1,
    per_slice=True,
    headline="A reward part has never varied",
    advice="Try its function on a sample that should score otherwise. If the model never writes "
    "one, show it the format in the prompt.",
    rule=f"A reward part has had one value for {DEAD_STEPS} steps. That is only noted, with "
    "the severity `ok`, because parts often start to vary later. It becomes a warning "
    f"after {LONG_DEAD_STEPS} steps or {MANY_SAMPLES:,} samples, unless the part always "
    "pays.",
    why="A constant part teaches nothing. Often its function can never match.",
    mute_if="the part is a guard that should never fire",
)
