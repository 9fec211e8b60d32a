"""What declaring adds for objects: inputs that share their parts, and wrappings."""

from collections.abc import Container, Iterable, Set
from typing import NamedTuple

from .._entries import links, reach
from .._entries.contents import Contents
from .._entries.entry import Entry, Member
from .._entries.intake import Housed, Intake
from .._entries.recorder import Recorder, footprint_of, recording_of
from .._entries.recording import Lineage, Undo
from .._entries.signature import Signature
from .._entries.store import Store
from .._memory.heap import Span
from .._memory.selection import LazyBackend
from .._process import identity
from .declaration import Declaration
from .inputs.resolver import Input
from .inputs.survey import Survey, root_of
from .recipe import is_same_text
from .results import NewObject, Outcome, Result

_OWN = ""  # Among the links, the key for the object's own parameters.
_ENTRY = "entry "  # Starts the key of a link to an entry, rather than to an input.
_VIEWS = "views "  # Starts a link to a module of whose tensors the object has only views.
_BESIDES_SHARED = "besides its shared parts:"  # Starts the digest of an entry that has lists or instances in common.


class BrokenLink(NamedTuple):
    label: str  # Of the input.
    has_same_parts: bool  # Only its settings have changed.


def wrapping_number(entry: Entry, text: str) -> int | None:
    wrappings = entry.lineage.wrappings
    return next((number for number, wrapping in enumerate(wrappings) if is_same_text(wrapping.text, text)), None)


def wrapping_redone(entry: Entry, declaration: Declaration) -> int | None:
    """The number of the wrapping in whose place a declaration that reads its own entry stands, if any."""
    if not declaration.in_loop and (number := wrapping_number(entry, declaration.text)) is not None:
        return number
    ahead = entry.wrappings_ahead
    return len(entry.lineage.wrappings) - ahead if ahead else None


def group_settings(inputs: dict[str, Input]) -> dict[str, str]:
    """Of each input that may be a list of parameter groups, before an optimizer has written its defaults there."""
    groups = {key: links.outline_of(found.value) for key, found in inputs.items() if _has_groups(found.value)}
    return {key: link.settings for key, link in groups.items() if link}


def lineages_of(entries: Iterable[Entry]) -> list[Lineage]:
    return [entry.lineage for entry in entries if entry.is_object]


def _as_inputs(entries: Iterable[Entry]) -> dict[str, Input]:
    live = (entry for entry in entries if entry.is_object and entry.state == "live")
    return {_ENTRY + entry.name: Input(entry.name, entry.value()) for entry in live}


def _has_groups(value: object) -> bool:
    groups = value if type(value) is list or type(value) is tuple else ()
    return bool(groups) and all(type(group) is dict and "params" in group for group in groups)


def _is_made_of_parts_of(entry: Entry, value: object) -> bool:
    """Whether an input's changes are the entry's own, as when a scheduler sets the rates in an optimizer's groups."""
    footprint = entry.footprint
    parts = value if isinstance(value, list | tuple) and _has_groups(value) else [value]
    return footprint is not None and footprint.identities.issuperset(map(identity, parts))


class ObjectRules:
    def __init__(
        self, store: Store, backend: LazyBackend, contents: Contents, recorder: Recorder, intake: Intake
    ) -> None:
        self._store = store
        self._backend = backend
        self._contents = contents
        self._recorder = recorder
        self._intake = intake

    # Before an evaluation.

    def broken_link(self, entry: Entry, survey: Survey) -> BrokenLink | None:
        """An input that no longer consists of what the entry shares with it."""
        if not (known := entry.lineage.links):
            return None
        self._store.map(entry)  # A waiting entry has no addresses until it is mapped.
        lenders = (self._store.entry(key.removeprefix(_ENTRY)) for key in known if key.startswith(_ENTRY))
        for key, found in (survey.inputs | _as_inputs(filter(None, lenders))).items():
            if known.get(key, "").startswith(_VIEWS):
                if f"{_VIEWS}{links.viewed_weights(found.value, entry.members)}" != known[key]:
                    return BrokenLink(found.label, True)
                continue
            if known.get(key, "").startswith(_BESIDES_SHARED):
                if self._besides_shared(found.value, entry.members, self._parts_of(entry)) != known[key]:
                    return BrokenLink(found.label, True)
                continue
            link = links.link_to(found.value, entry.members, self._backend().checksum) if key in known else None
            if link is None:
                continue
            has_same_parts = link.has_parts_of(known[key])
            if has_same_parts and (link.has_settings_of(known[key]) or _is_made_of_parts_of(entry, found.value)):
                continue
            if not self._was_mended(entry, key, link):
                return BrokenLink(found.label, has_same_parts)
        return None

    def _parts_of(self, entry: Entry) -> Set[int]:
        self._contents.put_together(entry)
        return (entry.footprint or self._intake.take_apart(entry.name, entry.value())).identities

    def _besides_shared(self, value: object, members: list[Member], parts: Set[int]) -> str | None:
        """A write to what two entries share is no change of input. None if `value` has none of these parts."""
        link = links.link_to(value, members, self._backend().checksum, parts)
        return f"{_BESIDES_SHARED} {link.parts} {link.settings}" if link and link.has_shared_parts else None

    def _was_mended(self, entry: Entry, key: str, link: links.Link) -> bool:
        """Whether the user has given it the input's new parameters, as by editing an optimizer's `param_groups`."""
        own = links.outline_of(entry.value())
        if own is None or not own.parameters or links.digest_of(own.parameters) == entry.lineage.links[_OWN]:
            return False
        if not {node for node, is_trained in link.parameters if is_trained} <= {node for node, _ in own.parameters}:
            return False
        mended = {**entry.lineage.links, key: link.as_text(), _OWN: links.digest_of(own.parameters)}
        self._store.set_lineage(entry, entry.lineage._replace(links=mended))
        return True

    # After it.

    def with_lineage(
        self, results: list[Result], inputs: dict[str, Input], settings: dict[str, str], modified: Container[str]
    ) -> list[Result]:
        """Note in each new object which inputs it shares memory with, and what it holds."""
        taken: set[Span] = set()
        finished = {}
        for result in sorted(results, key=lambda r: r.content.lineage.born if isinstance(r.content, NewObject) else 0):
            if isinstance(new := result.content, NewObject):
                others = taken | self._store.spans_in_use((m.span for m in new.housed.members), except_by=result.name)
                own = [member for member in new.housed.members if member.span not in others]
                taken.update(member.span for member in own)
                lineage = self._lineage(result.name, new, inputs, settings)
                if result.name not in modified:
                    pristine = self._contents.pristine(new.value, new.housed.parts.skeleton, new.housed.members, own)
                    lineage = lineage._replace(pristine=pristine)
                result = result._replace(content=new._replace(lineage=lineage))
            finished[result.name] = result
        return [finished[result.name] for result in results]

    def link_anew(self, entry: Entry, inputs: dict[str, Input]) -> None:
        """Note what an entry shares with the inputs as they are now."""
        housed = Housed(self._intake.take_apart(entry.name, entry.value()), entry.members, {})
        new = NewObject(entry.value(), housed, entry.lineage._replace(links={}))
        lineage = self._lineage(entry.name, new, inputs, group_settings(inputs))
        # What it holds now says nothing of what it was made from.
        self._store.set_lineage(entry, lineage._replace(has_computed_data=entry.lineage.has_computed_data))

    def _lineage(self, name: str, new: NewObject, inputs: dict[str, Input], settings: dict[str, str]) -> Lineage:
        lineage = self._linked(new, inputs, settings)
        return lineage if lineage.links else self._linked(new, self._lenders(new, name), settings)

    def _lenders(self, new: NewObject, name: str) -> dict[str, Input]:
        """The entries that a new object contains or has memory from, for when none of its inputs leads to them.

        That is so with the Python API, and with an input that cannot be looked into, such as a generator.
        """
        spans, identities = {member.span for member in new.housed.members}, new.housed.parts.identities
        return _as_inputs(
            entry
            for entry in self._store.live_objects()
            if entry.name != name
            and (
                identity(entry.value()) in identities
                or any(member.span in spans and not member.is_borrowed for member in entry.members)
            )
        )

    def _linked(self, new: NewObject, inputs: dict[str, Input], settings: dict[str, str]) -> Lineage:
        parts, members, digests, shared = new.housed.parts, new.housed.members, {}, []
        lineage = new.lineage._replace(live_classes=tuple(sorted(parts.definitions)))
        for key, found in inputs.items():
            link = links.link_to(found.value, members, self._backend().checksum) if parts.buffers else None
            is_contained = identity(found.value) in parts.identities
            if link is not None and (link.lies_in_members or not parts.identities.isdisjoint(link.identities)):
                digests[key] = link.as_text(is_contained, settings.get(key, ""))
                shared.append(found.value)
            elif viewed := links.viewed_weights(found.value, members):
                digests[key] = _VIEWS + viewed
                shared.append(found.value)
            if is_contained and key in digests and link is not None and link.node:
                continue
            if self._is_object_entry(key) and (besides := self._besides_shared(found.value, members, parts.identities)):
                digests[key] = besides
        if not digests:
            return lineage
        own = links.outline_of(new.value)
        digests[_OWN] = links.digest_of(own.parameters if own else [])
        return lineage._replace(links=digests, has_computed_data=bool(shared) and self._has_computed_data(new, shared))

    def _is_object_entry(self, key: str) -> bool:
        entry = self._store.entry(key.removeprefix(_ENTRY) if key.startswith(_ENTRY) else root_of(key))
        return entry is not None and entry.is_object and not entry.has_lost_name()

    def _has_computed_data(self, new: NewObject, inputs: list[object]) -> bool:
        """Zeros, an optimizer's first state and new parameters owe nothing to the values in the shared buffers."""
        addresses, buffers = reach.reach_from(inputs).addresses, new.housed.parts.buffers
        shared = [buffer for buffer in buffers if buffer.address in addresses]
        own = [buffer for buffer in buffers if buffer.address not in addresses]
        if any(buffer.role in ("data", "buffer") and bool(buffer.as_bytes().any()) for buffer in own):
            return True
        parameters = [buffer for buffer in own if buffer.role == "parameter"]
        sizes, checksum = {buffer.nbytes for buffer in parameters}, self._backend().checksum
        originals = {checksum(buffer.as_bytes()) for buffer in shared if buffer.nbytes in sizes}
        return any(checksum(buffer.as_bytes()) in originals and buffer.as_bytes().any() for buffer in parameters)

    def wrapped_entry(self, result: Result) -> Entry | None:
        """The entry of the same name, if the new object contains its object, as a compiled module does."""
        old, new = self._store.entry(result.name), result.content
        if old is None or not old.is_object or not old.is_bound() or not isinstance(new, NewObject):
            return None
        contains = identity(old.value()) in new.housed.parts.identities
        return old if contains and old.origin.signature is not None else None

    def wrap(
        self, entry: Entry, result: Result, signature: Signature, undos: tuple[Undo, ...], declaration: Declaration
    ) -> Outcome:
        """The entry takes the new object, and keeps its earlier declarations."""
        store, earlier, new = self._store, entry.lineage, result.content
        assert isinstance(new, NewObject)
        wrappings = (*(wrapping for wrapping in earlier.wrappings if wrapping.text != signature.text), signature)
        lineage = earlier._replace(pristine=new.lineage.pristine, wrappings=wrappings, undos=earlier.undos + undos)
        recording, footprint = recording_of(new.value, new.housed), footprint_of(new.housed)
        with store.transaction():
            store.set_value(entry, new.value)
            store.record(entry, recording, new.housed.members, footprint)
            store.set_lineage(entry, lineage)
            store.take(entry, declaration.namespace)
            if declaration.keep:
                store.set_kept(entry, True)
            store.keeper.sync()
        self._recorder.note_taken([entry], declaration.namespace)
        return Outcome(entry, new.value, "wrapped", result.warnings)

    def replace_wrapping(self, entry: Entry, number: int, signature: Signature) -> None:
        lineage = entry.lineage
        wrappings = (*lineage.wrappings[:number], signature, *lineage.wrappings[number + 1 :])
        self._store.set_lineage(entry, lineage._replace(wrappings=wrappings))

    def pass_declaration(self, entry: Entry, text: str) -> list[str]:
        """Note which of a reused entry's declarations has run, and return what the status should say of that."""
        if not (wrappings := entry.lineage.wrappings):
            return []
        number = wrapping_number(entry, text)
        self._store.set_wrappings_ahead(entry, len(wrappings) - (0 if number is None else number + 1))
        return [f"as `{wrappings[-1].text:.60}` left it"] if number is None else []
