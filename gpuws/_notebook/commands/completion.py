"""Tab completion: subcommands, flags and names from the table, paths, and the attributes of `xp`."""

import contextlib
import os
import re
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from IPython.core import completer

from ..._entries.entry import Namespace
from ..._errors import Error
from . import grammar, table, values, words
from .context import Context
from .grammar import Command, Value

_MAGIC = re.compile(r"\s*(%%?gpu)\s+([^=]*)")  # After the `=`, IPython completes Python.
_ATTRIBUTE = re.compile(r"\s*%gpu\s.*=.*(?<![\w.])(xp|gpuws)((?:\.\w+)*)\.(\w*)")
# Unlike a word of a finished line, this may have a quote that is still open.
_WORD = re.compile(r"""(?P<quote>["'])(?:(?!(?P=quote)).)*$|(?:"[^"]*"|'[^']*'|\\ |\S)+""")
_MOST_PATHS = 1000


class Endings(NamedTuple):
    texts: list[str]  # What could follow the cursor.
    kind: str
    is_complete: bool  # IPython has nothing to add.


def make_matcher(context: Context) -> Any:
    """IPython 7, which Colab pins, has a simpler interface than 8.6 and later, and always adds its own matches."""

    def matcher(typed: Any) -> Any:
        found = _endings(context, typed.text_until_cursor)
        completions = [completer.SimpleCompletion(typed.token + text, type=found.kind) for text in found.texts]
        return {"completions": completions, "suppress": found.is_complete}

    def text_matcher(token: str) -> list[str]:
        return [token + text for text in _endings(context, context.shell.Completer.text_until_cursor).texts]

    if hasattr(completer, "context_matcher"):
        return completer.context_matcher(identifier="gpuws")(matcher)
    return text_matcher


def _endings(context: Context, line: str) -> Endings:
    attribute = _ATTRIBUTE.fullmatch(line)
    if attribute and attribute[1] not in context.namespace:
        endings = _attribute_endings(context, *attribute.groups())
        return Endings(endings, "property", bool(endings))
    magic = _MAGIC.fullmatch(line)
    if magic is None:
        return Endings([], "", False)
    finished, fragment = _split(magic[2])
    choices, value = _expected(magic[1], finished)
    if value and value.is_path and not fragment.startswith("-"):
        endings = _path_endings(fragment, context.namespace)
        return Endings(endings, "path", bool(endings))
    if not fragment.startswith(("'", '"')):
        *before_commas, fragment = fragment.split(",")
        finished += before_commas
    choices += value.offer(context) if value else ()
    typed = {word.rstrip(",") for word in finished}
    matches = [choice for choice in dict.fromkeys(choices) if choice.startswith(fragment) and choice not in typed]
    return Endings([choice[len(fragment) :] for choice in matches], "keyword", True)


def _split(line: str) -> tuple[list[str], str]:
    """The finished words, and the one that is being typed."""
    found = list(_WORD.finditer(line))
    is_typing = bool(found) and found[-1].end() == len(line)
    texts = [match[0] for match in found]
    return (texts[:-1], texts[-1]) if is_typing else (texts, "")


def _expected(magic: str, finished: list[str]) -> tuple[list[str], Value[Context] | None]:
    """The subcommands and flags that can follow these words, and the kind of value that can."""
    forms: tuple[Command[Context], ...] = (table.DECLARATION,)
    flags = grammar.flags_of(forms)
    plain: list[str] = []
    awaited = None  # The value of the flag that came last.
    for word in finished:
        if grammar.is_flag(word):
            awaited = flags[word].value if word in flags else None
        elif awaited:
            awaited = None
        else:
            plain.append(word)
            forms = table.FORMS.get(f"{magic} {plain[0]}", forms)
            flags = grammar.flags_of(forms)
    if awaited:
        return [], awaited
    if forms[0] is table.DECLARATION:
        subcommands = [] if plain else table.subcommands(magic)
        return ([*subcommands, *flags], values.ENTRY) if magic == "%gpu" else (subcommands, None)
    positional = [each for each in forms[0].arguments if not each.is_flag]
    remaining = positional[len(plain) - 1 :] or [each for each in positional if each.many]
    return list(flags), remaining[0].value if remaining else None


def _attribute_endings(context: Context, root: str, path: str, start: str) -> list[str]:
    started = context.runtime.backend.started  # Tab must not start CUDA, and until then NumPy's names stand for CuPy's.
    value: object = context.package if root == "gpuws" else np if started is None else started.xp
    for name in path.split(".")[1:]:
        value = getattr(value, name, None) if isinstance(value, ModuleType) else None
    names = dir(value) if isinstance(value, ModuleType) else ()
    return [name[len(start) :] for name in names if name.startswith(start) and (start or name[0] != "_")]


def _path_endings(fragment: str, namespace: Namespace) -> list[str]:
    """What can follow `fragment` to make it the path of a file or folder."""
    match = _WORD.fullmatch(fragment)
    quote = (match and match["quote"]) or ""
    if re.search(r"(?<!\{)\{(?!\{)", fragment):
        return []  # Tab must not run an expression.
    with contextlib.suppress(Error, OSError, ValueError):
        folder, start = os.path.split(os.path.expanduser(words.expanded(fragment + quote, namespace)))
        with os.scandir(folder or ".") as listing:
            found = [each for each in listing if each.name.startswith(start) and (start or each.name[0] != ".")]
        return sorted(
            _escaped(each.name[len(start) :], quote) + ("/" if each.is_dir() else quote)
            for each in found[:_MOST_PATHS]
            if each.name.isprintable() and not (quote and quote in each.name)
        )
    return []


def _escaped(text: str, quote: str) -> str:
    text = re.sub(r"[{}$]", lambda special: special[0] * 2, text)
    return text if quote else text.replace(" ", "\\ ")
