"""An entry's contents: putting its object together, and telling whether it is still as declared."""

import contextlib

import xxhash

from .._errors import Error
from .._memory.backend import Array
from .._memory.selection import LazyBackend
from .._units import as_word
from .._values import digest
from .._values.adapters import tensors
from .._values.regions import place_of
from .._values.skeleton import Unloadable, Unstorable, load_shared
from . import links, sharers
from .entry import Entry, Member
from .recording import Pristine
from .store import Store


def _total_bytes(members: list[Member]) -> int:
    return sum(member.layout.nbytes for member in members)


def _is_parameter(member: Member) -> bool:
    return member.buffer is not None and member.buffer.role == "parameter"


def _counted(members: list[Member], ignores_parameters: bool) -> list[Member]:
    return [member for member in members if not (ignores_parameters and _is_parameter(member))]


class Contents:
    def __init__(self, store: Store, backend: LazyBackend) -> None:
        self._store = store
        self._backend = backend

    def put_together(self, entry: Entry) -> None:
        """Have a waiting entry's object ready to be taken. If that fails, the entry goes on waiting as it was."""
        if not entry.is_object or entry.reference is not None:
            return
        if (memories := self._store.arrays_of(entry)) is None:
            return
        for later in sharers.to_load_first(entry, self._store.object_entries()):
            self.put_together(later)
        try:
            value, containers = load_shared(entry.recording.skeleton, memories)
        except Unloadable as error:
            name = entry.name
            raise Error(
                f"{name} cannot be reattached, and goes on waiting. {error} %gpu save {as_word(name)} FILE.safetensors "
                f"saves its buffers as they are; %gpu free {as_word(name)} discards it."
            ) from None
        self._store.set_value(entry, value, containers)

    def checksums(self, members: list[Member]) -> list[int]:
        return list(map(self._backend().checksum, map(self._store.blocks.bytes_of, members)))

    def pristine(self, value: object, skeleton: bytes, members: list[Member], own: list[Member]) -> Pristine | None:
        """Note what a new object holds. `own` are the members that no other entry had before it.

        Training or freezing a model does not modify an optimizer, which only refers to the parameters. It does modify
        a model that was built on another entry's weights, since that entry may be gone by the time it matters.
        """
        only_refers = any(map(_is_parameter, members)) and not any(map(_is_parameter, own))
        only_refers = only_refers and (outline := links.outline_of(value)) is not None and not outline.has_modules
        counted = _counted(members, only_refers)
        for member, checksum in zip(counted, self.checksums(counted), strict=True):
            member.checksum = checksum
        if not (fingerprint := self._fingerprint(value, counted, only_refers)):
            return None
        return Pristine(fingerprint, xxhash.xxh3_128_hexdigest(skeleton), _total_bytes(counted), only_refers)

    def _fingerprint(self, value: object, members: list[Member], ignores_parameters: bool) -> str:
        """Empty if the object cannot be compared. The checksums that `members` have must be known to hold."""
        known = {(m.span.address + m.start, m.layout.nbytes): m.checksum for m in members}

        def checksum(array: Array) -> int:
            is_contiguous = array.flags.c_contiguous or array.flags.f_contiguous
            return (is_contiguous and known.get((place_of(array)[0], array.nbytes))) or self._backend().checksum(array)

        def is_ignored(kind: type) -> bool:
            return ignores_parameters and tensors.is_parameter_type(kind)

        try:
            return digest.fingerprint(value, checksum, is_ignored)
        except Unstorable:
            return ""

    def take_as_declared(self, entry: Entry) -> None:
        """Have an entry count as unmodified from now on. An object has just been recorded."""
        if entry.is_object:
            own = [member for member in entry.members if not member.is_borrowed]
            pristine = self.pristine(entry.value(), entry.recording.skeleton, entry.members, own)
            self._store.set_lineage(entry, entry.lineage._replace(pristine=pristine))
        elif not entry.incomplete and (arrays := self._store.arrays_of(entry)):
            self._store.reset(entry, entry, list(map(self._backend().checksum, arrays)))

    def take_as_modified(self, entry: Entry) -> None:
        """No declaration would give these contents, whatever is written to them."""
        if entry.is_object:
            self._store.set_lineage(entry, entry.lineage._replace(pristine=None))
        else:
            self._store.reset(entry, entry, [None] * len(entry.members))

    def is_modified(self, entry: Entry, may_have_run: bool = False) -> bool:
        """`may_have_run` says that code which could reach it has run, although it is not marked as in use."""
        if entry.is_object:
            return self._is_object_modified(entry, may_have_run)
        arrays = self._store.arrays_of(entry)
        if arrays is None or entry.incomplete or entry.altered_dict() is not None:
            return True
        pairs = zip(entry.live_members(), arrays, strict=True)
        return any(m.checksum is None or m.checksum != self._backend().checksum(array) for m, array in pairs)

    def _is_object_modified(self, entry: Entry, may_have_run: bool) -> bool:
        """The cheap signs come first, since comparing a whole model takes longer than reattaching it."""
        if (pristine := entry.lineage.pristine) is None or self._store.arrays_of(entry) is None:
            return True
        counted = _counted(entry.members, pristine.ignores_parameters)
        checked = [member for member in counted if member.checksum is not None]
        if pristine.nbytes != _total_bytes(counted) or any(self.checksums([m]) != [m.checksum] for m in checked):
            return True
        is_recorded = entry.is_waiting or not (entry.in_use or may_have_run)
        is_same = xxhash.xxh3_128_hexdigest(entry.recording.skeleton) == pristine.skeleton_digest
        if is_recorded and is_same and len(checked) == len(counted):
            return False
        with contextlib.suppress(Error):
            self.put_together(entry)
        if entry.reference is None:
            return True
        return self._fingerprint(entry.value(), counted, pristine.ignores_parameters) != pristine.fingerprint
