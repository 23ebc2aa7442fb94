"""Makes a click command of a function whose parameters are `Annotated` with `Option` or `Argument`.

Typer does the same, but loads pydantic to do it: 11 MB in every sidecar and 100 ms in every command, and one
more pinned package in the user's environment.
"""

import inspect
import operator
import types
import typing
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from enum import EnumType
from pathlib import Path
from typing import Any

import click
from click import Context
from click.exceptions import Exit

__all__ = ["Argument", "Context", "Exit", "Option", "OptionGroup", "command_of"]


@dataclass(frozen=True)
class Argument:
    _: KW_ONLY
    help: str
    metavar: str | None = None
    envvar: str | None = None
    complete: Callable[[Context], list[str]] | None = None  # All that the shell might offer.


@dataclass(frozen=True)
class Option(Argument):
    flag: str
    _: KW_ONLY
    min: int | None = None
    max: int | None = None


@dataclass(frozen=True)
class OptionGroup:
    """Several options that reach the command as one value: what `build` returns for them.

    They are the parameters of `build`, unless `hints` gives each one's name and annotation.
    """

    build: Callable[..., object]
    hints: Mapping[str, Any] | None = None


_COMPLETIONS = 500


def command_of(name: str, function: Callable[..., None], **settings: Any) -> click.Command:
    parameters, call_with = _bind(function)

    def call(**values: Any) -> None:
        call_with(
            {
                key: (list(value) or None) if isinstance(value, tuple) else value
                for key, value in values.items()
            }
        )

    text = inspect.getdoc(function)
    summary = (text or "").partition("\n")[0]
    return _Command(
        name, short_help=summary, params=parameters, callback=call, help=text, context_settings=settings
    )


def _bind(
    function: Callable[..., object], hints: Mapping[str, Any] | None = None
) -> tuple[list[click.Parameter], Callable[[Mapping[str, Any]], object]]:
    """The function's parameters for click, and a way to call it with the values that click has parsed."""
    wanted: Mapping[str, inspect.Parameter]
    if hints is None:
        hints = typing.get_type_hints(function, include_extras=True)
        wanted = inspect.signature(function).parameters
    else:
        wanted = {key: inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=None) for key in hints}
    parameters: list[click.Parameter] = []
    getters: dict[str, Callable[[Mapping[str, Any]], object]] = {}
    for key, parameter in wanted.items():
        if hints[key] is Context:
            getters[key] = lambda _: click.get_current_context()
        elif isinstance(group := typing.get_args(hints[key])[1], OptionGroup):
            members, getters[key] = _bind(group.build, group.hints)
            parameters += members
        else:
            parameters.append(_parameter(parameter, hints[key]))
            getters[key] = operator.itemgetter(key)
    return parameters, lambda values: function(**{key: get(values) for key, get in getters.items()})


class _Command(click.Command):
    def format_options(self, ctx: Context, formatter: click.HelpFormatter) -> None:
        if rows := [(p.human_readable_name, p.meaning) for p in self.params if isinstance(p, _Argument)]:
            with formatter.section("Arguments"):
                formatter.write_dl(rows)
        super().format_options(ctx, formatter)


class _Path(click.Path):
    """Completes as a path, but never looks at the disk as click does: its mount may hang."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: Context | None) -> Any:
        return Path(value)


class _Argument(click.Argument):
    meaning = ""


def _parameter(wanted: inspect.Parameter, hint: Any) -> click.Parameter:
    kind, given = typing.get_args(hint)
    if isinstance(kind, types.UnionType):
        kind = typing.get_args(kind)[0]
    many = typing.get_origin(kind) is list
    if many:
        (kind,) = typing.get_args(kind)
    shared: dict[str, Any] = {"envvar": given.envvar, "metavar": given.metavar}
    if given.complete:
        shared["shell_complete"] = lambda context, _, typed: [
            word for word in given.complete(context) if word.startswith(typed)
        ][:_COMPLETIONS]
    if isinstance(kind, EnumType):
        shared["type"] = click.Choice([str(member) for member in kind], case_sensitive=False)  # type: ignore[var-annotated]
        shared["callback"] = lambda context, _, value: value and kind(value)
    elif kind is Path:
        shared["type"] = _Path()
    elif kind is int:
        shared["type"] = int if given.min is None else click.IntRange(given.min, given.max)
    if not isinstance(given, Option):
        required = wanted.default is wanted.empty
        argument = _Argument([wanted.name], nargs=-1 if many else 1, required=required, **shared)
        argument.meaning = given.help
        return argument
    if kind is bool:
        shared["is_flag"] = True
    elif wanted.default is not None:
        shared |= {"default": str(wanted.default), "show_default": True}
    return click.Option([given.flag, wanted.name], help=given.help, multiple=many, **shared)
