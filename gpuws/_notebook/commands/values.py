"""The kinds of value that the commands take: how each is read, and what Tab offers for it."""

import inspect
from collections.abc import Container

from ..._memory import foreign
from ..._units import as_word, is_name, printable
from ..history import visible_variables
from . import words
from .context import Context
from .grammar import BadArguments, Value


def _text(context: Context, word: str) -> list[str]:
    return [words.expanded(word, context.namespace)]


def _device(context: Context, word: str) -> list[int]:
    text = words.expanded(word, context.namespace)
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise BadArguments(f"--device needs a device's number, such as --device 0, not {printable(word)}.")
    return [int(text)]


def _names_among(existing: Container[str], context: Context, word: str) -> list[str]:
    if words.has_quotes(word):
        return words.names_in(word, existing)
    text = words.expanded(word, context.namespace)
    if "=" in text:
        raise BadArguments("This command takes names, not an assignment. A declaration is %gpu NAME = EXPRESSION.")
    return words.names_in(text, existing)


def _names(context: Context, word: str) -> list[str]:
    return _names_among(context.ws, context, word)


def _variables_to_bind(context: Context, word: str) -> list[str]:
    names = _names_among((), context, word)
    for name in names:
        if not is_name(name):
            raise BadArguments(f"{printable(name)} cannot be a variable's name.")
    return names


def _entries(context: Context) -> list[str]:
    return [as_word(entry.name) for entry in context.runtime.store.current()]


def _runs(context: Context) -> list[str]:
    return context.runtime.runs.names()


def _out_of_date(context: Context) -> list[str]:
    return [as_word(entry.name) for entry in context.runtime.store.current() if entry.out_of_date]


def _restorable(context: Context) -> list[str]:
    entries = context.runtime.store.current()
    return [*(as_word(e.name) for e in entries if e.is_waiting or e.kept or e.torn), *_runs(context)]


def _keepable(context: Context) -> list[str]:
    def is_definition(value: object) -> bool:
        return inspect.ismodule(value) or inspect.isfunction(value) or inspect.isclass(value)

    variables = visible_variables(context.shell)
    return [*_entries(context), *(name for name, value in variables.items() if not is_definition(value))]


def _holding_arrays(context: Context) -> list[str]:
    """Entries whose memory is not back yet are among them, since `why` can say what holds it."""

    def holds_arrays(value: object) -> bool:
        first = next(iter(value.values()), None) if type(value) is dict else value
        return foreign.family_of(type(first)) is not None

    names = [as_word(entry.name) for entry in context.runtime.store.entries()]
    return [*names, *(name for name, value in visible_variables(context.shell).items() if holds_arrays(value))]


def _labels(context: Context) -> list[str]:
    return [checkpoint.label for checkpoint in context.runtime.checkpoints.all() if not checkpoint.is_automatic]


ENTRY = Value("NAME", "a name", _names, _entries)
ENTRY_OR_RUN = ENTRY._replace(offer=lambda context: [*_entries(context), *_runs(context)])
RUN = Value("NAME", "a name for the run", _variables_to_bind, _runs)
OUT_OF_DATE_ENTRY = ENTRY._replace(offer=_out_of_date)
RESTORABLE_ENTRY = ENTRY._replace(offer=_restorable)
ENTRY_OR_VARIABLE = ENTRY._replace(offer=_keepable)
ENTRY_OR_ARRAY = ENTRY._replace(offer=_holding_arrays)
VARIABLE = ENTRY._replace(read=_variables_to_bind)
ENTRY_ELSEWHERE = Value("NAME", "a name", _names)

LABEL = Value("LABEL", "a checkpoint's label", _text, _labels)
LABEL_ELSEWHERE = Value("LABEL", "a checkpoint's label", _text)
MEMBER = Value("MEMBER", "the name of a member", _text)
DEVICE = Value("N", "a device's number", _device)
PATH = Value("PATH", "a file or a directory", _text, is_path=True)
DIRECTORY = Value("DIR", "a directory", _text, is_path=True)
WORKSPACE = Value("WORKSPACE", "a workspace's name, or a notebook's path", _text, is_path=True)
