"""Describing commands once, for argparse, for usage lines and for help. Nothing here knows IPython or the workspace.

`C` is the context: whatever a table's handlers need, and its values are read in.
"""

import argparse
import functools
import keyword
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

from ..._errors import Error, suggestion
from ..._units import printable

C = TypeVar("C")

_FLAG = re.compile(r"-(?!\d)")
_HELP_FLAGS = {"-h", "--help"}
_HELP_COLUMN = 36


class BadArguments(Exception):
    """Its message is the cause alone. `parse` adds the usage line."""


class Value(NamedTuple, Generic[C]):
    """A kind of value, such as a path or an entry's name."""

    placeholder: str
    description: str
    read: Callable[[C, str], Sequence[object]] = lambda context, word: [word]  # A word such as a,b gives several.
    offer: Callable[[C], Iterable[str]] = lambda context: ()  # For Tab.
    is_path: bool = False


class Argument(NamedTuple, Generic[C]):
    """A flag if its name starts with a dash, and otherwise positional. A flag with no value is a switch."""

    name: str
    value: Value[C] | None = None
    help: str = ""
    required: bool = False
    many: bool = False

    @property
    def is_flag(self) -> bool:
        return self.name[0] == "-"

    @property
    def attribute(self) -> str:
        """What the handler calls it: `label` for --label, and `from_` for --from."""
        name = self.name.lstrip("-")
        return f"{name}_" if keyword.iskeyword(name) else name

    @property
    def spelling(self) -> str:
        if self.value is None:
            return self.name
        if self.is_flag:
            return f"{self.name} {self.value.placeholder}"
        return f"{self.value.placeholder} ..." if self.many else self.value.placeholder


class Command(NamedTuple, Generic[C]):
    """One row of a table. Rows with the same `name` are the forms of one command, and their flags tell them apart."""

    name: str  # In full, such as "%gpu free".
    arguments: tuple[Argument[C], ...]
    run: Callable[[C, argparse.Namespace], object]  # What it returns is the value of the cell.
    help: str
    rest: str = ""  # How the usage line shows an ending that the handler reads for itself.

    @property
    def usage(self) -> str:
        arguments = (each.spelling if each.required else f"[{each.spelling}]" for each in self.arguments)
        return " ".join([self.name, *arguments, self.rest]).strip()


def is_flag(word: str) -> bool:
    return _FLAG.match(word) is not None


def asks_for_help(words: Iterable[str]) -> bool:
    return not _HELP_FLAGS.isdisjoint(words)


def flags_of(forms: Iterable[Command[C]]) -> dict[str, Argument[C]]:
    return {each.name: each for form in forms for each in form.arguments if each.is_flag}


def usage_of(forms: Iterable[Command[C]]) -> str:
    return f"Write: {', or '.join(form.usage for form in forms)}"


def parse(forms: tuple[Command[C], ...], words: Iterable[str], context: C) -> tuple[Command[C], argparse.Namespace]:
    """Choose among a command's forms, and read its arguments.

    A switch gives a bool, an argument that takes `many` a list, and any other its value or None.
    """
    try:
        form, found = _sort_words(forms, tuple(words))
        values = {attribute: _read(argument, given, context) for attribute, argument, given in found}
    except BadArguments as cause:
        raise Error(f"{cause}\n{usage_of(forms)}") from None
    arguments = argparse.Namespace()
    vars(arguments).update(values)
    return form, arguments


def _read(argument: Argument[C], words: Any, context: C) -> object:
    if argument.value is None:
        return words
    if not words:
        return [] if argument.many else None
    values = [value for word in words for value in argument.value.read(context, word)]
    if not values or "" in values:
        raise _wrong_value(argument)
    if argument.many:
        return values
    if len(values) > 1:
        raise BadArguments(f"Give only one {argument.spelling}.")
    return values[0]


def _wrong_value(argument: Argument[C]) -> BadArguments:
    if argument.value is None:
        return BadArguments(f"{argument.name} takes no value.")
    subject = argument.name if argument.is_flag else "This command"
    return BadArguments(f"{subject} needs {argument.value.description}.")


@functools.lru_cache(maxsize=256)
def _sort_words(
    forms: tuple[Command[C], ...], words: tuple[str, ...]
) -> tuple[Command[C], list[tuple[str, Argument[C], Any]]]:
    """Each argument with its attribute, and its words as typed. These depend on no variable, so they are cached."""
    known, given = flags_of(forms), [word.partition("=")[0] for word in words if is_flag(word)]
    for flag in given:
        if flag not in known:
            raise BadArguments(f"Unknown flag {printable(flag)}.{suggestion(flag, known)}")
    form = max(forms, key=lambda form: len(flags_of([form]).keys() & given))
    try:
        found, left_over = _Parser(form).parse_known_intermixed_args(words)
    except argparse.ArgumentError as error:
        if error.argument_name in known:
            raise _wrong_value(known[error.argument_name]) from None
        raise _in_a_sentence(error.message) from None
    if left_over:
        takes_text = not is_flag(left_over[0]) and any(each.value for each in form.arguments)
        hint = " A value with spaces goes in quotes." if takes_text else ""
        raise BadArguments(f"Unexpected argument {printable(left_over[0])}.{hint}")
    for each in flags_of([form]).values():
        if each.value and [] in (vars(found)[each.name] or ()):  # What some versions of argparse make of --flag=--.
            raise _wrong_value(each)
    return form, [(each.attribute, each, vars(found)[each.name]) for each in form.arguments]


def _in_a_sentence(message: str) -> BadArguments:
    return BadArguments(f"{message[:1].upper()}{message[1:]}.")


class _Parser(argparse.ArgumentParser):
    """It neither prints nor exits, and gives a list of words for every argument that has a value."""

    def __init__(self, form: Command[C]) -> None:
        super().__init__(prog="gpuws", usage="", add_help=False, allow_abbrev=False, exit_on_error=False)
        for each in form.arguments:
            if each.value is None:
                self.add_argument(each.name, dest=each.name, action="store_true", required=each.required)
            elif each.is_flag:
                self.add_argument(each.name, dest=each.name, action="append", required=each.required)
            elif each.required:
                self.add_argument(each.name, nargs="+" if each.many else 1, metavar=each.value.placeholder)
            else:
                self.add_argument(each.name, nargs="*", default=[])

    def error(self, message: str) -> NoReturn:
        raise _in_a_sentence(message)


def help_for(commands: Iterable[Command[C]]) -> str:
    """Each command's usage line and purpose. A flag that several share is explained under the first."""
    rows: list[tuple[str, str]] = []
    explained: set[Argument[C]] = set()
    for command in commands:
        rows.append((f"  {command.usage}", command.help))
        rows += [
            (f"      {each.spelling}", each.help) for each in command.arguments if each.help and each not in explained
        ]
        explained.update(command.arguments)
    return "\n".join(
        f"{left:{_HELP_COLUMN}}{right}" if len(left) < _HELP_COLUMN - 1 else f"{left}\n{'':{_HELP_COLUMN}}{right}"
        for left, right in rows
    )
