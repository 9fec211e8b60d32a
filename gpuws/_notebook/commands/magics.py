"""`%gpu` and `%%gpu`: finding a line's command in the table, and running it."""

import functools
import re
from collections.abc import Callable

from IPython.core.magic import no_var_expand

from ..._errors import Error, hide_own_frames, suggestion
from ..name_errors import add_missing_import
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


def make_magic(context: Context) -> Callable[[str, str | None], None]:
    def gpu(line: str, cell: str | None = None) -> None:
        try:
            _run(context, line, cell)
        except BaseException as error:
            hide_own_frames(error)
            if isinstance(error, NameError):
                add_missing_import(error)
            if isinstance(error, Error):  # The message is all that there is to see.
                text = f"gpuws.{'OutOfMemory' if isinstance(error, MemoryError) else 'Error'}: {error}"
                vars(error)["_render_traceback_"] = functools.partial(list, [text])
            raise

    gpu.__doc__ = table.help_text()
    return no_var_expand(gpu)


def _run(context: Context, line: str, body: str | None) -> None:
    """Besides its own arguments, a handler is given `quiet` (for a semicolon), `rest` and the cell's `body`."""
    magic = "%gpu" if body is None else "%%gpu"
    given, rest = _leading_flags(line)
    if subcommand := _SUBCOMMAND.match(rest):
        forms, rest = _forms_of(magic, subcommand[0]), rest[subcommand.end() :]
        following, quiet = words.split(rest)
        given += [] if forms[0].rest else following
    elif body is not None:
        raise Error(f"%%gpu needs a subcommand: {' or '.join(table.subcommands(magic))}. %gpu help shows their usage.")
    else:
        rest, quiet = _assignment_in(rest)
        forms = table.FORMS["%gpu" if given or rest else "%gpu ls"]
    if grammar.asks_for_help(given):
        print(grammar.help_for(forms) if subcommand else table.help_text())
        return
    command, arguments = grammar.parse(forms, given, context)
    arguments.quiet, arguments.rest, arguments.body = quiet, rest, body
    command.run(context, arguments)


def _leading_flags(line: str) -> tuple[list[str], str]:
    """The flags at the start with their values, and the rest, which may be Python and so is not split into words."""
    flags: list[str] = []
    rest, wants_value = _after_gap(line), False
    while (wants_value or grammar.is_flag(rest)) and (word := words.WORD.match(rest)):
        after = _after_gap(rest[word.end() :])
        if after.startswith("=") and not grammar.is_flag(rest):  # It is the declared name: the value was left out.
            break
        flags.append(word[0])
        rest, wants_value = after, word[0] in _DECLARATION_FLAGS and _DECLARATION_FLAGS[word[0]].value is not None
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
    if f"%%gpu {word}" in table.FORMS:
        raise Error(f"{word} is a cell magic. Make %%gpu {word} the first line of a cell.")
    if f"%gpu {word}" in table.FORMS:
        raise Error(f"{word} is a line magic. Write %gpu {word}, with one percent sign.")
    hint = suggestion(word, table.subcommands(magic))
    declaration = "%gpu [flags] NAME = EXPRESSION" if magic == "%gpu" else "%%gpu build NAME ..."
    raise Error(f"Unknown subcommand {word}.{hint} %gpu help lists them.\nTo declare a value, write: {declaration}")
