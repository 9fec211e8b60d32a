"""Finding the file that a value was loaded from, so that saving it keeps what else that file held."""

import ast
import functools
import re
import weakref
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from .._data import loading
from .._data.surplus import Surplus
from .._declarations import file_reads
from .._entries.entry import Entry
from .._process import once
from .._units import format_list

_LOAD = re.compile(r"""load \w+ ('(?:\\.|[^\\'])*'|"(?:\\.|[^\\"])*")(?: --key .*)?""")  # A declaration's text.


class Legacy(NamedTuple):
    surplus: Surplus
    losses: list[str]  # What the file that is being replaced has, and the new one will not.


def _loaded() -> dict[int, tuple[weakref.ref[Any], Surplus]]:
    """By id, the arrays that `gpuws.load` read from a file with more than arrays in it."""
    return once("arrays with a surplus", dict)


def _arrays_in(value: object) -> Collection[object]:
    return value.values() if isinstance(value, Mapping) else [value]


def note_loaded(value: object, surplus: Surplus) -> None:
    loaded = _loaded()
    for array in _arrays_in(value) if surplus else ():
        loaded[id(array)] = weakref.ref(array, functools.partial(loaded.pop, id(array))), surplus


def _declared_from(entry: Entry | None) -> str | None:
    signature = entry and entry.origin.signature
    load = _LOAD.fullmatch(signature.text) if signature else None
    return ast.literal_eval(load[1]) if load else None


def legacy_of(value: object, entry: Entry | None, path: str, members: Collection[str]) -> Legacy:
    """For saving `value`, which is `entry`'s if it has one, as `members` at `path`."""
    # A declaration that saves must not come to depend on the file that it replaces.
    source, old = _declared_from(entry), None if file_reads.is_watching() else loading.inventory(path)
    surplus = next((found[1] for found in map(_loaded().get, map(id, _arrays_in(value))) if found), None)
    if surplus is None and source is not None and (inventory := loading.inventory(source)):
        surplus = inventory.surplus
    if old is None:
        return Legacy(surplus or Surplus(), [])
    gone = [name for name in old.members if name not in members]
    losses = [f"the old file's {format_list(gone)}"] if gone else []
    if not surplus and len(gone) < len(old.members):  # They share names, so this is taken to be an edit of that file.
        surplus = old.surplus
    elif old.surplus != surplus:
        losses += [f"{loss} of the old file" for loss in old.surplus.lost_in(False, False, False)]
    return Legacy(surplus or Surplus(), losses)
