"""Reading a `%gpu` line."""

import ast
import re
import unicodedata
import warnings
from collections.abc import Collection, Container, Iterator
from typing import Any, NamedTuple

from .._errors import Error, suggestion
from .._units import is_name
from . import words
from .continuation import without_comment

DECLARATION_FLAGS = ("--keep", "--once", "--fresh", "--object", "--cluster", "--device", "--watch")
CELL_SUBCOMMANDS = ("build", "kernel")
LATE_FLAG = re.compile(r"\s(--keep|--once|--fresh|--object|--cluster|--device[= ]\d+|--watch[= ]\S+)$")
# A subcommand's word may also be a name that is being declared. This follows the word only if it is not.
NOT_DECLARED = r"\s+(?![\s=,:]|\W{1,2}=)"

_FLAG = re.compile(r"\s*(-[^\s=]*)(?:=(\S*))?")
_SWITCHES = {"--keep": "keep", "--once": "once", "--fresh": "fresh", "--object": "as_object", "--cluster": "on_cluster"}
_WORD = re.compile(r"\s*(\S+)")
_NAME = re.compile(r"""(?P<quoted>'(?:\\.|[^\\'])*'|"(?:\\.|[^\\"])*")(?![^\s,])|[^\s,]+""")


class Flags(NamedTuple):
    keep: bool = False
    fresh: bool = False
    device: int | None = None
    watch: tuple[str, ...] = ()
    as_object: bool = False
    on_cluster: bool = False
    once: bool = False


def strip_ending(line: str) -> tuple[str, bool]:
    """Return the line without its comment and semicolon, and whether there was a semicolon."""
    line = without_comment(line)
    return line.rstrip("; \t"), line.endswith(";")


def unknown_flag(flag: str, known: Collection[str]) -> Error:
    remedy = f"The flags here are {', '.join(known)}." if known else "This subcommand takes no flags."
    return Error(f"Unknown flag {flag}.{suggestion(flag, known)} {remedy}")


def take_option(
    word: words.Word,
    remaining: Iterator[words.Word],
    namespace: dict[str, Any],
    known: Collection[str],
    switches: Container[str] = (),
) -> tuple[str, str]:
    """The flag in `word`, and its value: what follows its `=`, or else the next word. Empty if it has none."""
    flag, equals, value = word.expanded(namespace).partition("=")
    if flag not in known:
        raise unknown_flag(flag, known)
    if flag not in switches and not equals and (following := next(remaining, None)) and not following.is_flag:
        value = following.expanded(namespace)
    return flag, value


def take_flags(line: str, namespace: dict[str, Any], earlier: Flags | None = None) -> tuple[Flags, str]:
    """Take the declaration flags off the front of a line. A path may use the variables in `namespace`."""
    flags = earlier or Flags()
    while match := _FLAG.match(line):
        flag, value = match[1], match[2]
        if flag not in DECLARATION_FLAGS:
            raise unknown_flag(flag, DECLARATION_FLAGS)
        if flag == "--watch":
            path, line = _take_path(line[match.end(1) + (value is not None) :], namespace)
            flags = flags._replace(watch=(*flags.watch, path))
        elif flag == "--device":
            device, line = _take_device(line[match.end(1) + (value is not None) :])
            flags = flags._replace(device=device)
        elif value is not None:
            raise Error(f"{flag} takes no value. Write it alone.")
        else:
            line = line[match.end() :]
            switch: dict[str, Any] = {_SWITCHES[flag]: True}
            flags = flags._replace(**switch)
    return flags, line.strip()


def _take_device(line: str) -> tuple[int, str]:
    word = _WORD.match(line)
    if not (word and word[1].isascii() and word[1].isdigit()):
        raise Error(f"--device needs a device's number, such as --device 0, not {word[1] if word else 'nothing'}.")
    return int(word[1]), line[word.end() :]


def _take_path(line: str, namespace: dict[str, Any]) -> tuple[str, str]:
    word, rest = words.take_first(line)
    if word is None or word.is_flag or rest.lstrip().startswith("="):
        raise Error("--watch needs a file or a directory: %gpu --watch PATH NAME = EXPRESSION")
    return word.expanded(namespace), rest


def refuse_late_flags(declaration: str) -> None:
    """Python would read `x = a --keep` as a subtraction."""
    if late := LATE_FLAG.search(declaration):
        raise Error(f"Flags go before the name: %gpu {late[1]} NAME = EXPRESSION")


def is_assignment(line: str) -> bool:
    try:
        statements = ast.parse(line).body
    except SyntaxError:
        return False
    return bool(statements) and isinstance(statements[0], ast.Assign | ast.AugAssign | ast.AnnAssign)


def words_of(line: str) -> list[str]:
    """A quoted word keeps its quotes, and may hold spaces and commas."""
    return [word[0] for word in _NAME.finditer(line)]


def has_equals_sign(line: str) -> bool:
    return any("=" in word[0] and not word["quoted"] for word in _NAME.finditer(line))


def normalised(name: str, existing: Container[str]) -> str:
    """As Python spells an identifier, so that the micro sign is a mu; unless something has that very name."""
    normal = unicodedata.normalize("NFKC", name)
    return name if normal == name or name in existing else normal


def names_in(text: str, existing: Container[str]) -> list[str]:
    """A name in quotes is a Python string, which can spell whatever `declare` was given."""
    return [_unquoted(word[0]) if word["quoted"] else normalised(word[0], existing) for word in _NAME.finditer(text)]


def _unquoted(word: str) -> str:
    try:
        with warnings.catch_warnings(action="ignore"):  # An unknown escape stands for itself.
            return str(ast.literal_eval(word))
    except (SyntaxError, ValueError):
        return word[1:-1]


def parse_build_line(line: str, namespace: dict[str, Any]) -> tuple[Flags, tuple[str, ...]]:
    """Flags may stand before, between or after the names."""
    names: list[str] = []
    parsed, line = take_flags(line, namespace)
    while word := _WORD.match(line):
        names += [normalised(name, ()) for name in words_of(word[1])]
        parsed, line = take_flags(line[word.end() :], namespace, parsed)
    if not names:
        raise Error("%%gpu build needs the names that the cell assigns, such as: %%gpu build a b")
    for name in names:
        if not is_name(name):
            raise Error(f"{name} is not a variable's name. Write: %%gpu build a b")
    return parsed, tuple(names)
