"""`%gpu` and `%%gpu`: finding a line's command in the table, and running it."""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

from IPython.core.magic import no_var_expand

from ..._errors import Error, hide_own_frames, show_message_alone, suggestion
from . import grammar, table, words
from .context import Context
from .continuation import without_comment
from .grammar import Command

_GAP = re.compile(r"(?:\s|\\\n)*+")
# Any name can be declared, `load` and `keep` too. So a word is a subcommand only if no assignment goes on after it.
_SUBCOMMAND = re.compile(rf"\w++(?![^\s;#\\])(?!{_GAP.pattern}(?:[,:]|[-+*/%@&|^<>]{{0,2}}=))")
_DECLARATION_FLAGS = grammar.flags_of([table.DECLARATION])
_LATE_FLAG = re.compile(
    rf"\s({'|'.join(flag.name + '[= ][^ ]+' if flag.value else flag.name for flag in _DECLARATION_FLAGS.values())})$"
)


def make_magic(context: Context) -> Callable[[str, str | None], object]:
    def gpu(line: str, cell: str | None = None) -> object:
        try:
            return _run(context, line, cell)
        except BaseException as error:
            hide_own_frames(error)
            if isinstance(error, Error):
                show_message_alone(error)
            raise
        finally:
            context.runtime.training.follow()

    gpu.__doc__ = table.help_text()
    return no_var_expand(gpu)


class _Line(NamedTuple):
    forms: tuple[Command[Context], ...]
    words: tuple[str, ...]  # For argparse.
    rest: str  # For a command that reads its own ending.
    quiet: bool  # It ends in a semicolon.


def _run(context: Context, text: str, body: str | None) -> object:
    """Besides its own arguments, a handler is given `quiet`, `rest` and the cell's `body`."""
    line = _read_line("%gpu" if body is None else "%%gpu", text)
    if grammar.asks_for_help(line.words):
        print(table.help_text() if line.forms[0] is table.DECLARATION else grammar.help_for(line.forms))
        return None
    command, arguments = grammar.parse(line.forms, line.words, context)
    arguments.quiet, arguments.rest, arguments.body = line.quiet, line.rest, body
    return command.run(context, arguments)


@functools.lru_cache(maxsize=256)
def _read_line(magic: str, text: str) -> _Line:
    flags, rest = _leading_flags(text)
    if subcommand := _SUBCOMMAND.match(rest):
        forms, rest = _forms_of(magic, subcommand[0]), rest[subcommand.end() :]
        following, quiet = words.split(rest)
        return _Line(forms, (*flags, *([] if forms[0].rest else following)), rest, quiet)
    if magic == "%%gpu":
        raise Error(f"%%gpu needs a subcommand: {' or '.join(table.subcommands(magic))}. %gpu help shows their usage.")
    assignment, quiet = _assignment_in(rest)
    return _Line(table.FORMS["%gpu" if flags or assignment else "%gpu ls"], tuple(flags), assignment, quiet)


def _leading_flags(line: str) -> tuple[list[str], str]:
    """The flags at the start with their values, and the rest, which may be Python and so is not split into words."""
    flags: list[str] = []
    rest, wants_value = _after_gap(line), False
    while (wants_value or grammar.is_flag(rest)) and (word := words.WORD.match(rest)):
        flags.append(word[0])
        rest = _after_gap(rest[word.end() :])
        wants_value = word[0] in _DECLARATION_FLAGS and _DECLARATION_FLAGS[word[0]].value is not None
    return flags, rest


def _after_gap(text: str) -> str:
    gap = _GAP.match(text)
    return text[gap.end() :] if gap else text


def _assignment_in(text: str) -> tuple[str, bool]:
    """Return it without its comment and semicolon, and whether there was a semicolon."""
    text = without_comment(text)
    assignment = text.rstrip("; \t")
    if late := _LATE_FLAG.search(assignment):  # Python would read `x = a --keep` as a subtraction.
        raise Error(f"Flags go before the name: %gpu {late[1]} NAME = EXPRESSION")
    return assignment, text.endswith(";")


def _forms_of(magic: str, word: str) -> tuple[Command[Context], ...]:
    if forms := table.FORMS.get(f"{magic} {word}"):
        return forms
    if forms := table.FORMS.get(f"{'%%gpu' if magic == '%gpu' else '%gpu'} {word}"):
        raise Error(f"{word} is not a subcommand of {magic}.\n{grammar.usage_of(forms)}")
    hint = suggestion(word, table.subcommands(magic))
    declaration = "%gpu [flags] NAME = EXPRESSION" if magic == "%gpu" else "%%gpu build NAME ..."
    raise Error(f"Unknown subcommand {word}.{hint} %gpu help lists them.\nTo declare a value, write: {declaration}")
