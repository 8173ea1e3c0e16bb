"""Wrote tests/data/released at commit 1e874f8: `python -m tests.released.make_fixtures`.

It is a record of how the files were made, and refuses to replace them.
"""

import contextlib
import dataclasses
import importlib
import inspect
import json
import re
import shutil
import tempfile

import torch
import torchmetrics

import rlmetrics
from tests.released import interface, programs
from tests.released.programs import METRICS, REFUSED, RELEASED, arguments, typed, updated
from tests.support.data import DATA, rollout
from tests.support.tiny_model import save_tiny_model

MODULES = ["", ".functional", ".testing", ".callbacks", ".callbacks.trl"]
EXAMPLES = ["grpo_hf.py", "grpo_lightning.py", "grpo_torchrun.py", "grpo_trl.py"]


def write_json(name, content):
    text = json.dumps(content, indent=1, allow_nan=False)
    # An innermost list or dict goes on one line, so that the files can be read.
    text = re.sub(r"[\[{]\n[^\n]*[^\[{\n](\n[^\n]*[^\[{\n])*?\n *[\]}]", one_line, text)
    (RELEASED / f"{name}.json").write_text(text + "\n")


def one_line(match):
    return re.sub(r"\n *", " ", match[0])


def members(cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("rlmetrics")]
    names = {name for base in own for name in vars(base) if not name.startswith("_")}
    return {name: getattr(cls, name) for name in sorted(names)}


def attributes(instance):
    class Bare(torchmetrics.Metric):
        update = compute = lambda self: None

    states = getattr(instance, "metric_state", {})
    inherited = vars(Bare()).keys() - {"process_group"}
    found = members(type(instance)) | vars(instance)
    return {
        name: repr(value)
        for name, value in found.items()
        if not (name.startswith("_") or name in inherited or name in states or callable(value))
    }


def write_interface():
    modules = {}
    for module in (importlib.import_module(f"rlmetrics{name}") for name in MODULES):
        entries = modules[module.__name__] = {}
        for name in module.__all__:
            value = getattr(module, name)
            entries[name] = interface.parameters(value) if callable(value) else None
            for member, found in (members(value) if inspect.isclass(value) else {}).items():
                is_method = inspect.isroutine(found)
                entries[f"{name}.{member}"] = interface.parameters(found) if is_method else None
    instances = {case: programs.make_metric(case) for case in METRICS}
    instances["RLTracker"] = rlmetrics.RLTracker()
    content = {
        "modules": modules,
        "attributes": {case: attributes(instance) for case, instance in instances.items()},
        "diagnosis_fields": [field.name for field in dataclasses.fields(rlmetrics.Diagnosis)],
        "flags": {example: interface.flags(example) for example in EXAMPLES},
    }
    write_json("interface", content)


def saved(metric):
    metric.persistent(True)
    return metric.state_dict()


def write_metric_states():
    states = {"alone": {case: saved(updated(case, 0, 1)) for case in METRICS}}
    model = programs.holder({case: updated(case, 0, 1) for case in METRICS})
    for metric in model["metrics"].values():
        metric.persistent(True)
    states["nested"] = model.state_dict()
    states["empty"] = {case: saved(updated(case)) for case in METRICS}

    states["refused"] = {}
    for case, name in REFUSED.items():
        metric, given = updated(case, 0), arguments(case, 2)
        ids = torch.full_like(given.get(name, given.get("rewards")), 7, dtype=torch.int64)
        metric.update(**given | {name: ids})
        metric.update(**arguments(case, 1))
        states["refused"][case] = saved(metric)

    values = {
        "saved": {case: typed(updated(case, 0, 1).compute()) for case in METRICS},
        # From metrics that were never saved, so that loading is checked against not loading.
        "continued": {case: typed(updated(case, 0, 1, 2).compute()) for case in METRICS},
        "diagnosed": {},
    }
    states["diagnosed"] = {}
    for path in sorted((DATA / "rollouts").iterdir()):
        metric = programs.mismatch_of(path.stem)
        diagnosis = metric.diagnose()
        states["diagnosed"][path.stem] = saved(metric)
        values["diagnosed"][path.stem] = [diagnosis.cause, diagnosis.severity]
    torch.save(states, RELEASED / "metric_states.pt")
    write_json("metric_values", values)


def write_runs():
    write_json("tracker_state", programs.track()[0].state_dict())
    programs.fit_lightning().save_checkpoint(RELEASED / "lightning.ckpt", weights_only=False)
    programs.trl_trainer(save_tiny_model("model"), max_steps=2).train()
    shutil.copy("out/checkpoint-2/trainer_state.json", RELEASED)


def main():
    RELEASED.mkdir()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.save([rollout(seed, rows=16, length=10) for seed in range(3)], RELEASED / "inputs.pt")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_interface()
        logs = {name: [typed(row) for row in run()] for name, run in programs.LOGS.items()}
        write_json("logs", logs)
        write_metric_states()
        write_runs()


if __name__ == "__main__":
    main()
