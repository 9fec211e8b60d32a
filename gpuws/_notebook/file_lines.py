"""Reading the lines `%gpu load` and `%gpu save`. They are split before they are expanded: a value is one word."""

import keyword
import os
import re
from typing import Any, NamedTuple

from .._errors import Error
from . import parsing
from .parsing import Flags

USAGES = {
    "load": "%gpu load [--keep] [--fresh] [--device N] NAME PATH [--key MEMBER]",
    "save": "%gpu save NAME PATH [--compress]",
}
FLAGS = {"load": (*parsing.DECLARATION_FLAGS, "--key"), "save": ("--compress",)}

_EXPRESSION = r"""\{(?:"[^"]*"|'[^']*'|\{[^{}]*\}|[^{}"'])++\}"""
_FIELD = re.compile(rf"(\{{\{{|\}}\}}|\$\$)|\$?({_EXPRESSION})|\$([^\W\d]\w*)")
_QUOTED = rf"""(?:"(?:{_EXPRESSION}|[^"])*+"|'(?:{_EXPRESSION}|[^'])*+')"""
_BARE = rf"\{{\{{|\}}\}}|\$\$|\$?{_EXPRESSION}|\$\w+|\\ |\S"
_PART = re.compile(rf"(?:(?<!\S)(?P<prefix>[rf]))?(?P<quoted>{_QUOTED})|{_BARE}")
_LONGEST_LINE = 10_000


class FileLine(NamedTuple):
    name: str
    path: str
    flags: Flags
    key: str | None
    compress: bool
    quiet: bool


def command_of(line: str) -> str | None:
    """`load` or `save`, unless the line declares an array of that name."""
    match = re.match(r"\s*(?:--device[= ]\s*\d+\s+|--[a-z]+\s+)*(load|save)(?:\s*$|\s+(?![\s=,:]|\W{1,2}=))", line)
    return match[1] if match else None


def _words(line: str) -> list[list[re.Match[str]]]:
    words: list[list[re.Match[str]]] = []
    for part in _PART.finditer(line):
        if words and words[-1][-1].end() == part.start():
            words[-1].append(part)
        elif part[0] == "#":
            break
        else:
            words.append([part])
    return words


def _expand(text: str, namespace: dict[str, Any]) -> str:
    def value(field: re.Match[str]) -> str:
        doubled, expression, name = field.groups()
        if doubled:
            return doubled[0]
        if field[0].startswith("$") and (name := name or expression[1:-1]) not in namespace and name in os.environ:
            return os.environ[name]
        if name and name.isidentifier() and name not in namespace:
            raise Error(f"{field[0]} is neither a variable nor an environment variable. For a plain $, write $$.")
        try:
            code = compile(f"f'''{expression or '{' + name + '}'}'''", "<path>", "eval")
        except SyntaxError:
            raise Error(f"{field[0]} is not a Python expression. For a plain brace, write it twice.") from None
        return str(eval(code, namespace))

    return _FIELD.sub(value, text)


def _text(word: list[re.Match[str]], namespace: dict[str, Any]) -> str:
    texts = []
    for part in word:
        text = part["quoted"][1:-1] if part["quoted"] else " " if part[0] == "\\ " else part[0]
        texts.append(text if part["prefix"] == "r" else _expand(text, namespace))
    return "".join(texts)


def parse(command: str, line: str, namespace: dict[str, Any]) -> FileLine:
    if len(line) > _LONGEST_LINE:
        raise Error(f"The line is longer than {_LONGEST_LINE:,} characters. Write: {USAGES[command]}")
    words = _words(line)
    if quiet := words[-1][-1][0] == ";":
        words = list(filter(None, [*words[:-1], words[-1][:-1]]))
    plain: list[str] = []
    options: dict[str, str | None] = {}
    remaining = iter(words)
    for word in remaining:
        if word[0][0] != "-":
            plain.append(_text(word, namespace))
            continue
        flag, equals, value = _text(word, namespace).partition("=")
        if flag not in FLAGS[command]:
            raise parsing.unknown_flag(flag, FLAGS[command])
        following = next(remaining, None) if flag in ("--key", "--device") and not equals else None
        options[flag] = value if equals else _text(following, namespace) if following else None
    if len(plain) != 3 or options.get("--key", "") is None:
        raise Error(f"Write: {USAGES[command]}. A path with spaces goes in quotes.")
    _, name, path = plain
    if not name.isidentifier() or keyword.iskeyword(name) or name == "_":
        raise Error(f"{name} is not a name for an array. The name comes before the path: {USAGES[command]}")
    key, compress = options.pop("--key", None), options.pop("--compress", False) is not False
    written = (flag if value is None else f"{flag}={value}" for flag, value in options.items())
    flags, _ = parsing.take_flags(" ".join(written))
    return FileLine(name, path, flags, key, compress, quiet)
