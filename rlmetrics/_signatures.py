"""Lets a function take arguments that are declared elsewhere.

Editors and type checkers follow the annotations here, and `inspect.signature` shows the same.
"""

import functools
from collections.abc import Callable, Sequence
from inspect import Parameter, signature
from typing import Any, Concatenate, ParamSpec, TypeVar, get_args

P = ParamSpec("P")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


def takes_arguments_of(
    source: Callable[Concatenate[Any, P], object],
) -> Callable[[Callable[..., T]], Callable[Concatenate[Any, P], T]]:
    """Give a method the arguments of another method. It gets those that were passed, by name."""
    _, *parameters = signature(source).parameters.values()
    return lambda method: _with_parameters(method, parameters)


def takes_fields_of(
    source: Callable[P, object],
) -> Callable[[Callable[..., T]], Callable[Concatenate[Any, P], T]]:
    """Give a method the arguments of a dataclass. It gets those that were passed, by name."""
    parameters = list(signature(source).parameters.values())
    return lambda method: _with_parameters(method, parameters)


def shows_keywords(function: F) -> F:
    """Show `**keywords: Unpack[SomeTypedDict]` as one argument each, with the default `None`."""
    *own, keywords = signature(function).parameters.values()
    (declared,) = get_args(keywords.annotation)
    shown = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in declared.__annotations__.items()
    ]
    vars(function)["__signature__"] = signature(function).replace(parameters=[*own, *shown])
    return function


def _with_parameters(method: Callable[..., T], parameters: Sequence[Parameter]) -> Callable[..., T]:
    instance = Parameter("self", Parameter.POSITIONAL_OR_KEYWORD)
    shown = signature(method).replace(parameters=[instance, *parameters])
    names = {each.name for each in parameters}
    required = {each.name for each in parameters if each.default is each.empty}
    positional = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]

    @functools.wraps(method)
    def call(self: object, /, *args: Any, **kwargs: Any) -> T:
        given = dict(zip(positional, args, strict=False), **kwargs)
        if len(given) < len(args) + len(kwargs) or not required <= given.keys() <= names:
            try:
                shown.bind(self, *args, **kwargs)  # too slow for every call, but it names the fault
            except TypeError as error:
                raise TypeError(f"{method.__qualname__}() {error}") from None
        return method(self, **given)

    # Not on `call`, from which a wrapper of the bound method would copy it, with its `self`.
    vars(method)["__signature__"] = shown
    return call
