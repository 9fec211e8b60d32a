"""Reading a `%gpu` line."""

import ast
import keyword
import re
from collections.abc import Collection
from typing import NamedTuple

from .._errors import Error, suggestion
from .continuation import without_comment

DECLARATION_FLAGS = ("--keep", "--fresh", "--device")

_FLAG = re.compile(r"\s*(-[^\s=]*)(?:=(\S*))?")
_LATE_FLAG = re.compile(r"\s(--keep|--fresh|--device[= ]\d+)$")
_WORD = re.compile(r"\s*(\S+)")


class Flags(NamedTuple):
    keep: bool = False
    fresh: bool = False
    device: int | None = None


def strip_ending(line: str) -> tuple[str, bool]:
    """Return the line without its comment and semicolon, and whether there was a semicolon."""
    line = without_comment(line)
    return line.rstrip("; \t"), line.endswith(";")


def unknown_flag(flag: str, known: Collection[str]) -> Error:
    remedy = f"The flags here are {', '.join(known)}." if known else "This subcommand takes no flags."
    return Error(f"Unknown flag {flag}.{suggestion(flag, known)} {remedy}")


def take_flags(line: str) -> tuple[Flags, str]:
    """Take the declaration flags off the front of a line."""
    flags = Flags()
    while match := _FLAG.match(line):
        flag, value, line = match[1], match[2], line[match.end() :]
        if flag not in DECLARATION_FLAGS:
            raise unknown_flag(flag, DECLARATION_FLAGS)
        if flag != "--device" and value is not None:
            raise Error(f"{flag} takes no value. Write it alone.")
        if flag == "--device" and value is None and (word := _WORD.match(line)):
            value, line = word[1], line[word.end() :]
        if flag == "--device" and not (value and value.isascii() and value.isdigit()):
            raise Error(f"--device needs a device's number, such as --device 0, not {value or 'nothing'}.")
        flags = Flags(
            flags.keep or flag == "--keep",
            flags.fresh or flag == "--fresh",
            int(value) if value else flags.device,
        )
    return flags, line.strip()


def refuse_late_flags(declaration: str) -> None:
    """Python would read `x = a --keep` as a subtraction."""
    if late := _LATE_FLAG.search(declaration):
        raise Error(f"Flags go before the name: %gpu {late[1]} NAME = EXPRESSION")


def is_assignment(line: str) -> bool:
    try:
        statements = ast.parse(line).body
    except SyntaxError:
        return False
    return bool(statements) and isinstance(statements[0], ast.Assign | ast.AugAssign | ast.AnnAssign)


def words_of(line: str) -> list[str]:
    return line.replace(",", " ").split()


def parse_build_line(line: str) -> tuple[Flags, tuple[str, ...]]:
    """Flags may stand before, between or after the names."""
    flags: list[str] = []
    names: list[str] = []
    words = iter(words_of(line))
    for word in words:
        (flags if word.startswith("-") else names).append(word)
        flags += [next(words, "")] if word == "--device" else []
    parsed, _ = take_flags(" ".join(flags))
    if not names:
        raise Error("%%gpu build needs the names that the cell assigns, such as: %%gpu build a b")
    for name in names:
        if not name.isidentifier() or keyword.iskeyword(name):
            raise Error(f"{name} is not a variable's name. Write: %%gpu build a b")
    return parsed, tuple(names)
