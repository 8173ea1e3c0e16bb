"""The public names, the settings and the command, from their signatures and docstrings."""

import importlib
import inspect
import re
from collections.abc import Iterator
from typing import Any

import click
from docstring_parser import DocstringStyle, parse

from rlmetrics import RLTracker, Snapshot
from rlmetrics._cli import main
from rlmetrics.callbacks import RLMetricsCallback
from rlmetrics.extend import MetricSpec
from scripts.sections.markdown import code, one_line, table

_MODULES = (
    "",
    ".callbacks",
    ".callbacks.trl",
    ".callbacks.verl",
    ".functional",
    ".testing",
    ".extend",
)
# The other members of these classes are a framework's hooks, or the library's own.
_MEMBERS = {
    "RLMetricsCallback": ("tracker", "health"),
    "RLMetricsMixin": ("rl_tracker", "health"),
    Snapshot.__name__: ("to_bytes", "from_bytes"),
    MetricSpec.__name__: ("reduce",),
}
_REFERENCE = re.compile(r"See `([A-Z][\w.]+)`")
# Each group of settings begins at this argument of the two docstrings.
_GROUPS = {
    "on_alarm": "Alarms",
    "prefix": "What is logged",
    "pass_k": "Rewards, policy and log-probs",
    "num_devices": "Devices and time",
    "metrics": "Extensions",
    "by": "Lightning, TRL and verl only",
    "group_size": "Lightning only",
}


def api() -> Iterator[str]:
    anchors: set[str] = set()
    for name in _MODULES:
        module = importlib.import_module(f"rlmetrics{name}")
        yield f"## {module.__name__}\n"
        for member in sorted(module.__all__, key=lambda x: (x != "RLTracker", x.lower())):
            if not inspect.ismodule(value := getattr(module, member)):
                # Anchors ignore case, so `check` and `extend.Check` need different headings.
                title = f"{name[1:]}.{member}" if member.lower() in anchors else member
                anchors.add(member.lower())
                yield from _entry(f"### {title}", member, value)
                for method, function in _methods(value):
                    is_of_class = inspect.ismethod(function)
                    called = f"{member}.{method}" if is_of_class else method
                    yield from _entry(f"#### {member}.{method}", called, function)


def settings() -> Iterator[str]:
    groups: dict[str, list[tuple[str, str, str]]] = {}
    rows: list[tuple[str, str, str]] = []
    for owner in (RLTracker, RLMetricsCallback):
        parameters = inspect.signature(owner).parameters
        for argument in parse(_text_and_example(owner)[0], DocstringStyle.GOOGLE).params:
            names = argument.arg_name.split(", ")
            if names[0] in _GROUPS:
                rows = groups[_GROUPS[names[0]]] = []
            default = f"`{_default(parameters[names[0]].default)}`"
            rows.append((code(names), default, one_line(argument.description)))
    for heading, rows in groups.items():
        yield f"## {heading}\n"
        yield table(("Setting", "Default", "Meaning"), rows)


def command() -> Iterator[str]:
    parent = click.Context(main, info_name="rlmetrics", terminal_width=100, **main.context_settings)
    for name, each in main.commands.items():
        yield f"## rlmetrics {name}\n"
        yield f"```text\n{each.get_help(click.Context(each, parent, name))}\n```\n"


def _methods(owner: Any) -> Iterator[tuple[str, Any]]:
    if not inspect.isclass(owner):
        return
    for name in vars(owner):
        function = getattr(owner, name)
        is_method = inspect.isroutine(function) or isinstance(function, property)
        is_public = name in _MEMBERS.get(owner.__name__, [name]) and not name.startswith("_")
        if is_method and is_public and function.__doc__:
            yield name, function


def _entry(heading: str, name: str, value: Any) -> Iterator[str]:
    yield f"{heading}\n"
    has_settings = value in (RLTracker, RLMetricsCallback)
    if has_settings:
        yield f"```py\n{name}(**settings)\n```\n"
    elif callable(value) and value is not Snapshot:
        yield f"```py\n{_signature(name, value)}\n```\n"
    text, example = _text_and_example(value)
    parsed = parse(text, DocstringStyle.GOOGLE)
    yield _REFERENCE.sub(_link, (parsed.description or "").strip()) + "\n"
    if has_settings:
        yield "[Settings](settings.md) lists the arguments.\n"
    elif parsed.params:
        rows = ((code(x.arg_name.split(", ")), one_line(x.description)) for x in parsed.params)
        yield table(("Name", "Meaning"), rows)
    if parsed.returns:
        yield f"Returns {one_line(parsed.returns.description)}\n"
    for error in parsed.raises:
        yield f"Raises `{error.type_name}`: {one_line(error.description)}\n"
    if example:
        yield f"```pycon\n{example}\n```\n"


def _link(reference: re.Match[str]) -> str:
    return f"See [`{reference[1]}`](#{reference[1].lower().replace('.', '')})"


def _text_and_example(value: Any) -> tuple[str, str]:
    text, prompt, example = inspect.cleandoc(value.__doc__).partition(">>>")
    return text, prompt + example


def _signature(name: str, value: Any) -> str:
    """Write a call without the annotations, which name private aliases."""
    parts: list[str] = []
    for each in inspect.signature(value).parameters.values():
        if each.kind is each.KEYWORD_ONLY and not any(part.startswith("*") for part in parts):
            parts.append("*")
        stars = {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**"}.get(each.kind.name, "")
        default = "" if each.default is each.empty else f"={_default(each.default)}"
        if each.name != "self":
            parts.append(stars + each.name + default)
    lines = [f"{name}("]
    for part in parts:
        if len(lines[-1] + part) > 88:
            lines.append("    ")
        lines[-1] += f"{part}, "
    return "\n".join(line.rstrip() for line in lines).removesuffix(",") + ")"


def _default(value: Any) -> str:
    if inspect.isroutine(value):
        return f"{value.__module__}.{value.__name__}"
    return "..." if repr(value) == "<factory>" else repr(value).replace("'", '"')
