"""The public interface is exactly the one in `api.txt`. Running this module rewrites that file."""

import dataclasses
import difflib
import importlib
import inspect
from pathlib import Path

import click
import pytest

from rlmetrics._cli import main

SNAPSHOT = Path(__file__).with_name("api.txt")
SUBMODULES = "metrics functional testing extend callbacks callbacks.trl callbacks.verl"
SECTIONS = ["rlmetrics", *(f"rlmetrics.{name}" for name in SUBMODULES.split()), "the command"]
# The other members of these classes are a framework's hooks, or the library's own.
MEMBERS = {
    **dict.fromkeys(["Max", "Min", "Moments", "Sum"], ()),
    "MetricSpec": ["fields", "keys", "reduce"],
    "RLMetricsCallback": ["health", "load_state_dict", "state_dict", "state_key", "tracker"],
    "RLMetricsMixin": ["health", "rl_tracker"],
    "Snapshot": ["from_bytes", "to_bytes"],
}


class Named(str):
    """A function as a default value. Its own `repr` may hold an address."""

    __repr__ = str.__str__


def signature(name, function):
    """One parameter a line if there are many, without the annotations."""
    parameters = []
    for each in inspect.signature(function).parameters.values():
        default = Named(each.default.__name__) if inspect.isroutine(each.default) else each.default
        if each.name != "self":
            parameters.append(each.replace(annotation=each.empty, default=default))
    line = f"{name}{inspect.Signature(parameters)}"
    if len(line) <= 100:
        return [line]
    lines = [f"{name}("]
    for each in parameters:
        if each.kind is each.KEYWORD_ONLY and not any(x.startswith("    *") for x in lines):
            lines.append("    *,")
        lines.append(f"    {each},")
    return [*lines, ")"]


def class_lines(name, cls):
    lines = [f"class {name}"] if name == "Snapshot" else signature(f"class {name}", cls)
    fields = [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    if fields:
        lines.append(f"{name} has the fields {', '.join(fields)}")
    ours = [base for base in cls.__mro__ if base.__module__.startswith("rlmetrics")]
    public = {member for base in ours for member in vars(base) if not member.startswith("_")}
    for member in MEMBERS.get(name, sorted(public - set(fields))):
        value = getattr(cls, member)
        is_method = inspect.isfunction(value) or inspect.ismethod(value)
        lines += signature(f"{name}.{member}", value) if is_method else [f"{name}.{member}"]
    return lines


def module_lines(path):
    module, top = importlib.import_module(path), importlib.import_module("rlmetrics")
    for name in sorted(module.__all__):
        value = getattr(module, name)
        if module is not top and name in top.__all__ and getattr(top, name) is value:
            yield f"{name} is rlmetrics.{name}"
        elif inspect.isclass(value) and issubclass(value, BaseException):
            yield f"class {name}({value.__base__.__name__})"
        elif inspect.isclass(value):
            yield from class_lines(name, value)
        else:
            yield from signature(name, value) if inspect.isroutine(value) else [name]


def command_lines():
    for name, command in {"": main, **dict(sorted(main.commands.items()))}.items():
        yield f"rlmetrics {name}".rstrip()
        for each in command.params:
            words = [", ".join(each.opts + each.secondary_opts)]
            if isinstance(each, click.Option) and not each.is_flag:
                words.append("VALUE")
                if isinstance(each.default, str | int | float | Path):
                    words.append(f"(default {each.default})")
            if each.required:
                words.append("(required)")
            if each.multiple or each.nargs == -1:
                words.append("(any number)")
            yield "    " + " ".join(words)


def described(section):
    lines = command_lines() if section == "the command" else module_lines(section)
    return "\n".join([f"# {section}", *lines]) + "\n"


def stored():
    return {text.splitlines()[0][2:]: text.strip() for text in SNAPSHOT.read_text().split("\n\n")}


@pytest.mark.parametrize("section", SECTIONS)
def test_the_interface_is_that_of_the_snapshot(section):
    if section.endswith("trl"):
        pytest.importorskip("trl")
    before, now = stored()[section].splitlines(), described(section).splitlines()
    if changes := "\n".join(difflib.unified_diff(before, now, "api.txt", "now", lineterm="")):
        pytest.fail(
            f"The public interface has changed:\n{changes}\nIf you meant that, run "
            "`python -m tests.test_api`, and say in CHANGELOG.md what changes for users.",
            pytrace=False,
        )


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(map(described, SECTIONS)))
