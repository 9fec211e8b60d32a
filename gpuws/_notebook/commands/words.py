"""The words of a magic's line: quotes, `$var` and `{expr}` in paths, and the spelling of names."""

import ast
import numbers
import os
import re
import unicodedata
import warnings
from collections.abc import Container

from ..._entries.entry import Namespace
from ..._errors import Error

_EXPRESSION = r"""\{(?:"[^"]*"|'[^']*'|\{[^{}]*\}|[^{}"'])++\}"""
_FIELD = re.compile(rf"(\{{\{{|\}}\}}|\$\$)|\$?({_EXPRESSION})|\$([^\W\d]\w*)")
_QUOTED = rf"""(?:"(?:{_EXPRESSION}|\\.|[^"])*+"|'(?:{_EXPRESSION}|\\.|[^'])*+')"""
_BARE = rf"\{{\{{|\}}\}}|\$\$|\$?{_EXPRESSION}|\$?\w+|\\ |(?!\\\n)\S"
_PART = re.compile(rf"(?:(?<!\S)(?P<prefix>[rf]))?(?P<quoted>{_QUOTED})|{_BARE}")
WORD = re.compile(rf"(?:{_PART.pattern})+")
_NAME = re.compile(r"""(?P<quoted>'(?:\\.|[^\\'])*'|"(?:\\.|[^\\"])*")(?![^\s,])|[^\s,]+""")
_LONGEST_LINE = 10_000


def split(line: str) -> tuple[list[str], bool]:
    """Return the words before any comment, as they were typed, and whether a semicolon ended them."""
    # Each brace or escaped quote that is never closed costs a search to the end of the line.
    if len(line) > _LONGEST_LINE and ("{" in line or "\\" in line):
        raise Error(f"The line is longer than {_LONGEST_LINE:,} characters. Put long values in variables.")
    words: list[str] = []
    for word in WORD.finditer(line):
        if word[0].startswith("#"):
            break
        words.append(word[0])
    quiet = bool(words) and words[-1].endswith(";")
    if quiet:
        words[-1] = words[-1].rstrip(";")
    return list(filter(None, words)), quiet


def expanded(word: str, namespace: Namespace) -> str:
    """The text that a word stands for. A variable's value never becomes a flag, or several words."""
    texts = []
    for part in _PART.finditer(word):
        text = part["quoted"][1:-1] if part["quoted"] else " " if part[0] == "\\ " else part[0]
        texts.append(text if part["prefix"] == "r" else _expand(text, namespace))
    return "".join(texts)


def _expand(text: str, namespace: Namespace) -> str:
    def value(field: re.Match[str]) -> str:
        doubled, expression, name = field.groups()
        if doubled:
            return doubled[0]
        if field[0].startswith("$") and (name := name or expression[1:-1]) not in namespace and name in os.environ:
            return os.environ[name]
        if name and name.isidentifier() and name not in namespace:
            raise Error(f"{field[0]} is neither a variable nor an environment variable. For a plain $, write $$.")
        if not expression and not isinstance(namespace[name], str | os.PathLike | numbers.Number):
            kind = type(namespace[name]).__name__
            raise Error(f"{field[0]} is a {kind}, not text, a path or a number. For an attribute, write {{{name}.a}}.")
        try:
            code = compile(f"f'''{expression or '{' + name + '}'}'''", "<path>", "eval")
        except SyntaxError:
            raise Error(f"{field[0]} is not a Python expression. For a plain brace, write it twice.") from None
        return str(eval(code, namespace))

    return _FIELD.sub(value, text)


def has_quotes(word: str) -> bool:
    return any(part["quoted"] for part in _PART.finditer(word))


def names_in(text: str, existing: Container[str]) -> list[str]:
    """Commas separate names too. One in quotes is a Python string, which can spell whatever `declare` was given."""
    return [_unquoted(name[0]) if name["quoted"] else _normalised(name[0], existing) for name in _NAME.finditer(text)]


def _normalised(name: str, existing: Container[str]) -> str:
    """As Python spells an identifier, so that the micro sign is a mu; unless something has that very name."""
    normal = unicodedata.normalize("NFKC", name)
    return name if normal == name or name in existing else normal


def _unquoted(word: str) -> str:
    try:
        with warnings.catch_warnings(action="ignore"):  # An unknown escape stands for itself.
            return str(ast.literal_eval(word))
    except (SyntaxError, ValueError):
        return word[1:-1]
