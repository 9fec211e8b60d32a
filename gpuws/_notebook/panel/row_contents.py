"""The arrays behind a row of the panel, for its statistics. No object is unpickled for them."""

from typing import NamedTuple

from ..._entries.entry import Entry, Member
from ..._entries.store import Store
from ..._errors import Error
from ..._memory import foreign
from ..._memory.backend import Array
from ..._memory.dtypes import as_dtype
from ..._workspace.reports.snapshot import ROLE_WORDS, describe
from ..._workspace.runtime import Runtime
from . import encoding
from .encoding import VARIABLE_PREFIX

GONE = "It has been replaced or freed since it was shown, so nothing was done."


class RowContents(NamedTuple):
    arrays: list[Array]
    part: str | None = None  # Which part of an object they are.


def entry_of(store: Store, row: str) -> Entry:
    """The very entry that was shown, and never a later one of the same name."""
    id_ = row.partition("/")[0]
    if (entry := next((entry for entry in store.entries() if entry.id == id_), None)) is None:
        raise Error(GONE)
    return entry


def contents_of(runtime: Runtime, row: str) -> RowContents:
    if row.startswith(VARIABLE_PREFIX):
        value, xp = runtime.plugins.variables().get(row.removeprefix(VARIABLE_PREFIX)), runtime.backend().xp
        array = foreign.as_native(value, xp) if foreign.family_of(type(value)) else None
        if not isinstance(array, xp.ndarray):
            raise Error(GONE)
        return RowContents([array])
    store = runtime.store
    store.load([entry_of(store, row)])
    with store.transaction():
        entry = entry_of(store, row)
        memories = store.arrays_of(entry) or []
        arrays = dict(zip(entry.members if entry.is_object else entry.live_members(), memories, strict=False))
        member = None if entry.is_object else _member(entry, row)
    if not arrays or (member is not None and member not in arrays):
        raise Error(f"{entry.name} has no buffers." if entry.is_current and not entry.members else GONE)
    return _buffers(entry, arrays, row) if member is None else RowContents([arrays[member]])


def _member(entry: Entry, row: str) -> Member:
    if not entry.is_dict:
        return entry.members[0]
    shown = (member for member in entry.members if member.state != "released")
    for member, info in zip(shown, describe(entry).members, strict=True):
        if encoding.member_id(entry.id, info.id) == row:
            return member
    raise Error("A dict has no statistics of its own. Open one of its arrays." if row == entry.id else GONE)


def _buffers(entry: Entry, memories: dict[Member, Array], row: str) -> RowContents:
    """Those of the row's role. An object's own row stands for its parameters, or else for its largest part."""
    own = [(m.buffer, memory) for m, memory in memories.items() if m.buffer and not m.is_borrowed]
    roles = [role for role, _ in describe(entry).roles]
    role = [*row.split("/")[1:2], *(["parameter"] if "parameter" in roles else roles), None][0]
    chosen = [(facts, memory) for facts, memory in own if facts.role == role]
    if role == "optimizer state":  # The step counts would swamp the moments.
        chosen = [(facts, memory) for facts, memory in chosen if facts.shape] or chosen
    if role is None or not chosen:
        raise Error(f"{entry.name} has no buffers of its own." if role is None else GONE)
    try:
        arrays = [memory.view(as_dtype(facts.dtype)).reshape(facts.shape) for facts, memory in chosen]
    except (TypeError, ValueError):
        dtypes = ", ".join(sorted({facts.dtype for facts, _ in chosen}))
        raise Error(f"There are no statistics for buffers of the dtypes {dtypes}.") from None
    return RowContents(arrays, ROLE_WORDS[role])
