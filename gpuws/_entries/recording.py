"""What is known of an entry's value besides its memory."""

import sys
import weakref
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

from .._memory.heap import Span
from .._memory.ranges import Ranges
from .._process import identity
from .._values.members import Role
from .._values.object_ids import Containers, times_held
from .cluster import Spread
from .signature import Signature

CopyKey: TypeAlias = tuple[int, int, int]  # The address, size and checksum of a buffer when it was copied.


class BufferFacts(NamedTuple):
    """What one of an object's members is to that object."""

    role: Role
    dtype: str
    shape: tuple[int, ...]
    is_copy: bool  # The object does not lie on this memory, which is only a copy made at the last recording.
    holder: str | None = None  # The lasting id of a tensor or array through which a rollback may overwrite it.


class Recording(NamedTuple):
    """How a value is put together from its buffers, which are the entry's members."""

    kind: str  # The name of an object's type.
    skeleton: bytes
    left_out: tuple[str, ...] = ()  # The paths of hooks and wrapped methods that could not be pickled.


ARRAYS = Recording("", b"")  # An array, or a flat dict of them, needs only its members' keys and layouts.


class Pristine(NamedTuple):
    """An object as its declaration made it."""

    fingerprint: str
    skeleton_digest: str
    nbytes: int
    ignores_parameters: bool = False  # They are another entry's, and count in neither the fingerprint nor the size.


class Undo(NamedTuple):
    """An unmodified object as it was before another declaration was built into it, or wrapped it."""

    by: str  # The name that was declared.
    wrappings: int  # How many it had.
    kind: str
    skeleton: str  # In base64.
    buffers: list[str]  # What tells each of them among the entry's members, for as long as it is unchanged.


class Lineage(NamedTuple):
    """How a value stands to its declaration and to other entries."""

    born: float = 0.0  # Memory that entries share counts as the oldest one's.
    pristine: Pristine | None = None  # None if no declaration would give these contents.
    was_asked_for: bool = False  # With --object.
    links: Mapping[str, str] = {}  # For each input that it shares parts with, a digest of which parts that has.
    live_classes: tuple[tuple[str, str], ...] = ()  # The user's, by module and name. Its instances follow their edits.
    has_computed_data: bool = False  # Besides those parts, it holds data that may have been computed from them.
    wrappings: tuple[Signature, ...] = ()  # Later declarations, each of which wrapped what the earlier ones gave.
    changed_by: tuple[str, ...] = ()  # The entries whose declarations gave this object other parameters or arrays.
    spread: Spread | None = None  # Set if the object is a Dask array over chunks that workers hold.
    undos: tuple[Undo, ...] = ()  # Oldest first.

    @property
    def changers(self) -> set[str]:
        return {*self.changed_by, *(undo.by for undo in self.undos)}


class Footprint(NamedTuple):
    """What a live object consisted of when it was last recorded."""

    containers: Containers
    root_node: str | None
    identities: frozenset[int]
    memory: Ranges[bool]
    parameters: list[tuple[str, bool]]
    definitions: dict[tuple[str, str], object]  # The user's classes and functions, by module and name.
    copies: dict[CopyKey, Span]


class Reference:
    """Refers to an object without being the reason that it lives.

    A dict, list or tuple cannot be referred to weakly. It is held, and its reference count is watched instead.
    """

    def __init__(self, value: object, on_death: Callable[[object], None], loaded: Containers | None = None) -> None:
        self.loaded = loaded  # If it was put together, this has the ids of its containers until it is recorded.
        self.is_weak = bool(type(value).__weakrefoffset__)
        self._link = weakref.ref(value, on_death) if self.is_weak else None
        self._value = None if self.is_weak else value

    def __call__(self) -> object:
        return self._value if self._link is None else self._link()

    def is_dead(self) -> bool:
        return self._link is not None and self._link() is None

    def is_only_one(self) -> bool:
        """Whether it holds an object that nothing else does. The call itself adds one reference."""
        return self._link is None and sys.getrefcount(self._value) <= 2 + times_held(identity(self._value))
