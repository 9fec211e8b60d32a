"""For a `%gpu` line that was refused, the line that was probably meant. It is offered, and never run."""

import ast
import difflib
import os
import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from .._units import as_word, is_name
from . import parsing
from .parsing import CELL_SUBCOMMANDS, DECLARATION_FLAGS, LATE_FLAG

_SYNONYMS = {
    "free": "del delete rm remove drop release clear reset",
    "ls": "list status info show",
    "trim": "gc flush empty_cache",
    "why": "who holders explain",
    "keep": "persist",
    "park": "offload evict",
    "restore": "resume recover reattach",
    "refresh": "rebuild update",
    "checkpoint": "ckpt snapshot",
    "rollback": "revert undo",
    "load": "read open",
    "save": "write export",
}
_COMMAND_FOR = {word: command for command, words in _SYNONYMS.items() for word in words.split()}
# Words for a flag. Each stands for the first of these flags that the subcommand has.
_FLAGS_FOR = {
    **dict.fromkeys(["name", "tag", "label", "checkpoint"], ("--label", "--checkpoint")),
    **dict.fromkeys(["to", "from", "into", "dir", "out", "output", "path", "o"], ("--to", "--from", "--label")),
    **dict.fromkeys(["force", "f"], ("--fresh",)),
    "gpu": ("--device",),
}
_TAKE_A_VALUE = ("--device", "--watch", "--key", "--label", "--checkpoint", "--to", "--from", "--as")
_MEAN_ALL_BY_DEFAULT = ("ls", "why", "checkpoint", "rollback", "dump", "restore", "refresh")
_DECLARING_WORDS = ("declare", "let", "set", "new", "create", "build")
_LINKING_WORDS = ("to", "from", "into", "as", "=", "--to", "--from", "--as", "-o")
_DASHES = "-\N{EN DASH}\N{EM DASH}"
_FLAG = rf"[{_DASHES}]+[A-Za-z][\w-]*"
_WORD = re.compile(rf"""{_FLAG}(?:=\S+)?|(?:"[^"]*"|'[^']*'|\{{[^}}]*\}}|\\ |[^\s,=])+|[,=]""")
_ARGUMENT = re.compile(r"""(?:"[^"]*"|'[^']*'|\{[^}]*\}|\\ |\S)+""")  # A path may hold commas and equals signs.
_LONGEST_LINE = 2000


class Vocabulary(NamedTuple):
    flags: Mapping[str, Collection[str]]  # Of each subcommand.
    declarations: Mapping[str, str | None]  # By the entry's name: the line that declared it, if a line did.
    variables: Collection[str]
    labels: Collection[str]

    def knows(self, word: str) -> bool:
        return all(name in self.declarations or name in self.variables for name in parsing.names_in(word, ()))


class Correction(NamedTuple):
    line: str
    cause: str | None  # Set where the refusal's own words would mislead.


def _nearest(word: str, choices: Collection[str]) -> str | None:
    return next(iter(difflib.get_close_matches(word, list(choices), n=1)), None)


def _arguments(text: str) -> list[str]:
    return [stripped for word in _ARGUMENT.findall(text) if (stripped := word.strip(","))]


def _is_flag(word: str) -> bool:
    return re.match(_FLAG, word) is not None


def _mended_flag(word: str, known: Collection[str]) -> str | None:
    stem, equals, value = word.lstrip(_DASHES).partition("=")
    stem = stem.lower()
    candidates = [f"--{stem}", *_FLAGS_FOR.get(stem, ()), *(flag for flag in known if flag.startswith(f"--{stem}"))]
    flag = next((each for each in candidates if each in known), None)
    if flag is None and (near := _nearest(stem, [each[2:] for each in known])):
        flag = f"--{near}"
    return flag and flag + (equals + value if flag in _TAKE_A_VALUE else "")


def _separated(words: list[str], known: Collection[str]) -> tuple[list[str], list[str]] | None:
    """The mended flags, each with its value, and the other words. None if a flag is past mending."""
    flags, plain, remaining = [], [], iter(words)
    for word in remaining:
        if not _is_flag(word):
            plain.append(word)
        elif (flag := _mended_flag(word, known)) is None:
            return None
        else:
            flags.append(f"{flag} {next(remaining, '')}".strip() if flag in _TAKE_A_VALUE else flag)
    return flags, plain


def _declaration(head: list[str], expression: str) -> Correction | None:
    cause = None
    while late := LATE_FLAG.search(expression):
        head, expression = [*head, *late[1].split()], expression[: late.start()].rstrip()
    if (found := _separated(head, DECLARATION_FLAGS)) is None:
        return None
    flags, plain = found
    if any(map(_is_flag, head[head.index(plain[0]) :] if plain else ())):
        cause = "Flags go before the name."
    while (
        len(plain) > 1
        and "," not in plain[:2]
        and (f"--{plain[0]}" in DECLARATION_FLAGS[:3] or plain[0] in _DECLARING_WORDS)
    ):
        word = plain.pop(0)
        is_needless = word in _DECLARING_WORDS
        flags += [] if is_needless else [f"--{word}"]
        cause = "A declaration needs no subcommand." if is_needless else f"In a declaration, {word} is a flag."
    names = [word for word in plain if word != ","]
    if not names or not all(map(is_name, names)) or not expression:
        return None
    if len(names) > 1 and "," not in plain:
        cause = cause or "The names of a declaration need commas between them."
    if (load := re.fullmatch(r"load\s+(\S.*)", expression)) and len(names) == 1:
        return Correction(" ".join(["load", *flags, *names, load[1]]), "load is a subcommand, and comes first.")
    targets = ", ".join(names) + ("," if plain[-1] == "," else "")
    return Correction(" ".join([*flags, targets, "=", expression]), cause)


def _file_line(command: str, words: list[str], vocabulary: Vocabulary) -> list[str] | None:
    words = [word for word in words if word not in _LINKING_WORDS or word in vocabulary.variables]
    known = vocabulary.flags[command]
    words = [f"--{word}" if position > 1 and f"--{word}" in known else word for position, word in enumerate(words)]
    if (found := _separated(words, known)) is None or not found[1]:
        return None
    flags, plain = found
    if len(plain) == 2 and is_name(plain[1]) and not is_name(plain[0]) and not vocabulary.knows(plain[0]):
        plain.reverse()
    elif len(plain) == 2 and command == "save" and re.fullmatch(r"[\w/-]*\w", plain[1]):
        plain[1] += ".safetensors"
    elif len(plain) == 1 and command == "save" and is_name(plain[0]):
        plain.append(f"{plain[0]}.safetensors")
    elif len(plain) == 1 and command == "load" and not is_name(plain[0]):
        stem = os.path.basename(plain[0].strip("'\"/")).partition(".")[0]
        plain.insert(0, stem if is_name(stem) and not vocabulary.knows(stem) else _unused_name(vocabulary))
    elif len(plain) > 2 and not vocabulary.knows(plain[1]) and not re.search(r"['\"]", "".join(plain)):
        plain[1:] = [f'"{" ".join(plain[1:])}"']
    return [*plain, *flags] if len(plain) == 2 and (is_name(plain[0]) or command == "save") else None


def _with_dashes(command: str, words: list[str], vocabulary: Vocabulary) -> list[str]:
    """Make flags of the bare words that can be nothing else, and drop an `all` that goes without saying."""
    known = vocabulary.flags[command]
    mended: list[str] = []
    for word in words:
        is_value = bool(mended) and mended[-1] in _TAKE_A_VALUE
        if not is_value and not vocabulary.knows(word):
            word = "--all" if word in ("*", "all") else f"--{word}" if f"--{word}".partition("=")[0] in known else word
        if word != "=" and not (word == "--all" and word not in known and command in _MEAN_ALL_BY_DEFAULT):
            mended.append(word)
    return mended


def _subcommand(command: str, words: list[str], vocabulary: Vocabulary) -> tuple[str, list[str]] | None:
    if command == "restore" and any(word.startswith(("--label", "--checkpoint")) for word in words):
        command = "rollback"
    if (found := _separated(_with_dashes(command, words, vocabulary), vocabulary.flags[command])) is None:
        return None
    flags, names = found
    has = {re.split("[ =]", flag)[0] for flag in flags}
    if command == "ls" and len(names) == 1:
        command = "why"
    stray = names[-1] if names and not vocabulary.knows(names[-1]) else None
    if stray in vocabulary.labels and command in ("rollback", "restore", "free") and not has:
        command = "free" if command == "free" else "rollback"
        flags.append(f"{'--checkpoint' if command == 'free' else '--label'} {names.pop()}")
    elif command == "attach" and len(names) == 2 and "--from" not in has:
        flags.insert(0, f"--from {names.pop()}")
    elif stray and command == "dump" and "--to" not in has:
        flags.append(f"--to {names.pop()}")
    elif (
        stray and command == "restore" and "--from" not in has and os.path.isdir(os.path.expanduser(stray.strip("'\"")))
    ):
        flags.append(f"--from {names.pop()}")
    elif stray and command == "checkpoint" and not has and not _nearest(stray, vocabulary.declarations):
        flags.append(f"--label {names.pop()}")
    if command not in ("rollback", "restore", "attach"):  # Their names may be known only elsewhere.
        choices = [*vocabulary.declarations, *(vocabulary.variables if command in ("keep", "why") else ())]
        nearest = (None if vocabulary.knows(name) else _nearest(name, choices) for name in names)
        names = [as_word(near) if near else name for name, near in zip(names, nearest, strict=True)]
    return command, [*dict.fromkeys(names), *flags]


def _unused_name(vocabulary: Vocabulary) -> str:
    return next(name for name in ("x", *(f"x{n}" for n in range(2, 999))) if not vocabulary.knows(name))


def _without_subcommand(line: str, words: list[str], vocabulary: Vocabulary) -> Correction | None:
    """Such as `--keep u`, or an expression with no name."""
    if (found := _separated(words, DECLARATION_FLAGS)) is None or not found[1]:
        return None
    flags, plain = found
    names = [word for word in plain if word != ","]
    if names and all(is_name(name) and vocabulary.knows(name) for name in names):
        cause = "Flags belong to a declaration, and this line has no expression." if flags else None
        if "--fresh" in flags and len(names) == 1 and (declaration := vocabulary.declarations.get(names[0])):
            return Correction(" ".join([*flags, declaration]), cause)
        if set(flags) - {"--keep", "--object"}:
            return None
        if flags or not set(names) <= vocabulary.declarations.keys():
            return Correction(" ".join(["keep", *(flag for flag in flags if flag == "--object"), *names]), cause)
        return Correction(f"why {names[0]}", None)
    expression = re.sub(rf"^(?:--device\s+\d+\s+|{_FLAG}\S*\s+)*", "", line)
    try:
        is_computed = not isinstance(ast.parse(expression, mode="eval").body, ast.Name)
    except (RecursionError, SyntaxError, ValueError):
        return None
    cause = "A declaration needs a name: %gpu NAME = EXPRESSION."
    return Correction(" ".join([*flags, _unused_name(vocabulary), "=", expression]), cause) if is_computed else None


def _command_in(word: str, vocabulary: Vocabulary) -> str | None:
    word = word.lstrip(_DASHES).lower()
    return word if word in vocabulary.flags else _COMMAND_FOR.get(word)


def _mended(line: str, vocabulary: Vocabulary) -> Correction | None:
    if (call := re.fullmatch(r"(\w+)\((.*)\)", line)) and call[1] in vocabulary.flags:
        line = f"{call[1]} {call[2]}"
    matches = list(_WORD.finditer(line))
    words = [match[0] for match in matches]
    position = 0  # Of the first word that is not a declaration's flag.
    while words[position:] and words[position].partition("=")[0] in DECLARATION_FLAGS:
        position += 2 if words[position] in _TAKE_A_VALUE else 1
    if position >= len(words):
        return None
    first = words[position]
    rest = _arguments(line[: matches[position].start()] + line[matches[position].end() :])
    command = _command_in(first, vocabulary)
    equals = next((n for n, word in enumerate(words) if word == "="), None)
    if equals is not None and all("(" not in word for word in words[:equals]):
        is_subcommand = command in ("load", "save", "checkpoint", "rollback", "dump", "restore", "attach")
        if not is_subcommand or words[position + 1] in ("=", ","):
            return _declaration(words[:equals], line[matches[equals].end() :].strip())
    if command is None and is_name(first) and not vocabulary.knows(first):
        command = _nearest(first, vocabulary.flags)
    if command is None:
        return _without_subcommand(line, words, vocabulary)
    cause = f"gpuws calls that {command}." if first in _COMMAND_FOR else None
    if command in ("load", "save"):
        given = _file_line(command, rest, vocabulary)
        return None if given is None else Correction(" ".join([command, *given]), cause)
    if first in ("clear", "reset") and not rest:
        rest = ["--all"]
    found = _subcommand(command, rest, vocabulary)
    return found and Correction(" ".join([found[0], *found[1]]), cause)


def _differs(meant: str, line: str) -> bool:
    """In more than spacing, repeated names and the place of flags that may stand anywhere."""
    if _WORD.findall(meant) == _WORD.findall(line):
        return False
    ours, theirs = _arguments(meant), _arguments(line)
    if "=" in ours or set(ours) != set(theirs):
        return True
    return theirs.index(ours[1]) > theirs.index(ours[2]) if ours[0] in ("load", "save") else ours[0] != theirs[0]


def correct(line: str, vocabulary: Vocabulary) -> Correction | None:
    """None if nothing about the line's form or names looks wrong, so that it was refused for another reason."""
    line = parsing.strip_ending(line)[0]
    found = _mended(line, vocabulary) if len(line) <= _LONGEST_LINE else None
    return found if found and _differs(found.line, line) else None


def correct_cell_line(line: str, vocabulary: Vocabulary) -> str | None:
    """The whole first line, with its magic."""
    line = parsing.strip_ending(line)[0]
    words = [word for word in _WORD.findall(line[:_LONGEST_LINE]) if word != ","]
    if not words or words[0] == "kernel":
        return None
    if words[0] in vocabulary.flags or ("=" in words and words[0] != "build"):
        return f"%gpu {line}"
    if (found := _separated(words, DECLARATION_FLAGS)) is None:
        return None
    flags, plain = found
    command = _nearest(plain[0], CELL_SUBCOMMANDS) if plain else None
    names = plain[1:] if command else plain
    if command != "kernel" and not (names and all(map(is_name, names))):
        return None
    if words[0] == "build" and set(words) >= set(_WORD.findall(" ".join(flags))):
        return None
    return " ".join(["%%gpu", command or "build", *flags, *names])
