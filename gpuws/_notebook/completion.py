"""Tab completion of subcommands, flags and names."""

import re
from types import ModuleType
from typing import Any

import numpy as np

from .._memory import foreign
from .._memory.selection import LazyBackend
from .._store.store import Store
from .._units import as_word
from . import checkpoint_lines, file_lines, path_completion, sharing_lines
from .history import visible_variables
from .magics import FLAGS
from .matchers import CompletionContext, SimpleCompletion, as_matcher
from .parsing import CELL_SUBCOMMANDS, DECLARATION_FLAGS
from .subcommands import SUBCOMMANDS

_MAGIC = re.compile(r"\s*(%%?)gpu\s+([^=]*)")
_ATTRIBUTE = re.compile(r"\s*%gpu\s.*(?<![\w.])(xp|gpuws)((?:\.\w+)*)\.(\w*)")
_TAKE_A_PATH = ("--watch", "--to", "--from")


def _is_at_path(words: list[str]) -> bool:
    """After a flag that takes one, or after the name in `load` or `save`."""
    if words and words[-1] in _TAKE_A_PATH:
        return True
    pairs = zip(["", *words], words, strict=False)
    plain = [word for before, word in pairs if word[0] != "-" and before not in ("--device", "--watch", "--key")]
    return len(plain) == 2 and plain[0] in file_lines.FLAGS and words[-1] not in ("--device", "--key")


def _attributes(value: object, path: str, start: str) -> list[str]:
    for name in path.split(".")[1:]:
        value = getattr(value, name, None) if isinstance(value, ModuleType) else None
    names = dir(value) if isinstance(value, ModuleType) else ()
    return [name for name in names if name.startswith(start) and (start or name[0] != "_")]


def _can_be_saved(value: object) -> bool:
    first = next(iter(value.values()), None) if type(value) is dict else value
    return foreign.family_of(type(first)) is not None


def _choices(shell: Any, store: Store, is_cell: bool, words: list[str]) -> list[str]:
    entries = store.entries()
    names = [as_word(entry.name) for entry in entries if entry.is_current]
    if is_cell and words[:1] == ["kernel"]:
        return []
    if is_cell:
        return [*DECLARATION_FLAGS, *names] if words else list(CELL_SUBCOMMANDS)
    if not words:
        return [*FLAGS, *DECLARATION_FLAGS, *names]
    if words[0] == "attach":
        return [] if words[-1] in sharing_lines.FLAGS else list(sharing_lines.FLAGS)
    if words[0] in file_lines.FLAGS:
        if words[0] == "save":
            names += [name for name, value in visible_variables(shell).items() if _can_be_saved(value)]
        return [*file_lines.FLAGS[words[0]], *(() if any(word.isidentifier() for word in words[1:]) else names)]
    if words[-1] in ("--label", "--checkpoint"):
        return [entry.checkpoint.label for entry in store.checkpoints() if entry.checkpoint]
    if words[0] in checkpoint_lines.FLAGS.keys() - SUBCOMMANDS.keys():
        return [*checkpoint_lines.FLAGS[words[0]], *names]
    usage = SUBCOMMANDS.get(words[0])
    if usage is None:
        return [*DECLARATION_FLAGS, *names]
    if usage.most == 0:
        return list(usage.flags)
    if words[0] == "restore":
        return [*checkpoint_lines.FLAGS["restore"], *(as_word(e.name) for e in entries if e.is_waiting or e.torn)]
    if words[0] == "refresh":
        return [*usage.flags, *(as_word(entry.name) for entry in entries if entry.is_current and entry.out_of_date)]
    if words[0] in ("keep", "why"):
        names += [name for name, value in visible_variables(shell).items() if foreign.family_of(type(value))]
    if words[0] == "free" and store.checkpoints():
        names.append("--checkpoint")
    if words[0] == "why":
        names += [as_word(entry.name) for entry in entries]
    return [*names, "--all"] if usage.takes_all else names


def make_matcher(shell: Any, store: Store, backend: LazyBackend, package: ModuleType) -> Any:
    def in_scope(name: str) -> ModuleType:
        """Tab must not start CUDA, and until then NumPy's names stand for CuPy's."""
        return package if name == "gpuws" else np if backend.started is None else backend.started.xp

    def continuing(context: CompletionContext, endings: list[str], kind: str) -> Any:
        completions = [SimpleCompletion(context.token + ending, type=kind) for ending in endings]
        return {"completions": completions, "suppress": bool(completions)}

    def matcher(context: CompletionContext) -> Any:
        attribute = _ATTRIBUTE.fullmatch(context.text_until_cursor)
        if attribute and "=" in attribute[0] and attribute[1] not in shell.user_ns:
            names = _attributes(in_scope(attribute[1]), attribute[2], attribute[3])
            return continuing(context, [name[len(attribute[3]) :] for name in names], "property")
        magic = _MAGIC.fullmatch(context.text_until_cursor)
        if magic is None:  # After the `=`, IPython completes Python.
            return {"completions": [], "suppress": False}
        words, fragment = path_completion.split(magic[2])
        if _is_at_path(words) and not fragment.startswith("-"):
            return continuing(context, path_completion.endings(fragment, shell.user_ns), "path")
        if not fragment.startswith(("'", '"')):
            *words, fragment = re.split(r"[\s,]+", magic[2])
        choices = dict.fromkeys(_choices(shell, store, magic[1] == "%%", words))
        # IPython replaces only its own token, which may be shorter than the word.
        cut = max(len(fragment) - len(context.token), 0)
        completions = [
            SimpleCompletion(choice[cut:], type="param" if choice.startswith("-") else "keyword")
            for choice in choices
            if choice.startswith(fragment) and choice not in words
        ]
        return {"completions": completions, "suppress": True}

    return as_matcher(shell, matcher)
