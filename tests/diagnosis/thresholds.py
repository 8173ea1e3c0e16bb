"""Moves the diagnosis's thresholds, and searches for rollouts that lie just beside each.

After changing a threshold, run `python -m tests.diagnosis.thresholds SECONDS`. It keeps the rows of
`boundaries.json` that still hold, and looks for the others. Read the difference before committing.
"""

import contextlib
import json
import random
import sys
import time
import warnings

import torch

import rlmetrics
from rlmetrics._diagnosis import search, splits, tokens
from rlmetrics._diagnosis.causes import CAUSES
from rlmetrics._diagnosis.verdict import diagnose_evidence
from tests.diagnosis.rollouts import random_rollout
from tests.support.data import DATA
from tests.support.thresholds import SIDES, moved, thresholds_of

FILE = DATA / "boundaries.json"
assert CAUSES  # importing them has loaded their modules
MODULES = [m for name, m in sorted(sys.modules.items()) if "rlmetrics._diagnosis.causes." in name]
# `drift` needs several steps, and has tests of its own.
THRESHOLDS = thresholds_of(
    *(m for m in MODULES if "drift" not in m.__name__), search, splits, tokens
)


def evidence_of(seed, strength):
    arguments, faults = random_rollout(seed, strength)
    metric = rlmetrics.LogprobMismatch()
    metric.update(**arguments)
    return metric._synced_values().evidence(), faults


def verdict(evidence, changes=()):
    """The causes and severities, with each threshold in `changes` halved or doubled."""
    with contextlib.ExitStack() as stack:
        for name, side in changes:
            stack.enter_context(moved(THRESHOLDS[name], side))
        old = evidence.tokens  # it has cached what the thresholds decide
        fresh = evidence._replace(tokens=type(old)(old.facts, old.is_distinct, old.is_repeat))
        findings = diagnose_evidence(fresh, (5e-3, 2e-2)).findings
    return ", ".join(f"{each.cause} ({each.severity})" for each in findings)


def _deciding(evidence, usual, changes):
    """Find the changes that alter the verdict, by halving the list."""
    if not changes or verdict(evidence, changes) == usual:
        return []
    if len(changes) == 1:
        return changes
    half = len(changes) // 2
    return _deciding(evidence, usual, changes[:half]) + _deciding(evidence, usual, changes[half:])


def _search(seconds):
    rows = {}
    for label, (seed, strength, _, usual) in json.loads(FILE.read_text()).items():
        name, side = label.split()
        evidence, faults = evidence_of(seed, strength)
        if name in THRESHOLDS and verdict(evidence) == usual != verdict(evidence, [(name, side)]):
            rows[label] = [seed, strength, faults, usual]
    from tests.diagnosis.test_thresholds import BUILT  # that module imports this one

    unbuilt, deadline = THRESHOLDS.keys() - BUILT.keys(), time.monotonic() + seconds
    while True:
        lacking = [(n, side) for n in unbuilt for side in SIDES if f"{n} {side}" not in rows]
        if not lacking or time.monotonic() > deadline:
            break
        seed, strength = random.randrange(10**6), 1.0
        if rows and random.random() < 0.5:  # near one boundary of a cause, others are near too
            module = random.choice(lacking)[0].split(".")[0]
            near = [row for label, row in rows.items() if label.startswith(module)]
            seed = random.choice(near)[0] if near else seed
            strength = round(2 ** random.uniform(-2, 2), 2)
        evidence, faults = evidence_of(seed, strength)
        usual = verdict(evidence)
        for side in SIDES:
            for name, _ in _deciding(
                evidence, usual, [each for each in lacking if each[1] == side]
            ):
                rows[f"{name} {side}"] = [seed, strength, faults, usual]
    lines = (f"{json.dumps(label)}: {json.dumps(row)}" for label, row in sorted(rows.items()))
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(f"{len(rows)} found, and these are lacking:", *map(" ".join, lacking), sep="\n")


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    _search(float(sys.argv[1]))
