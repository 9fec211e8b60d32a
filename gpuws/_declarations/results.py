"""Giving a declaration's results their memory, as arrays or as objects, and making entries of them."""

import time
from collections.abc import Callable, Container, Iterable
from typing import NamedTuple

from .._entries import out_of_date
from .._entries.entry import Entry, Member, Origin, OutOfDate
from .._entries.entry import Outcome as Outcome
from .._entries.intake import Housed, Intake
from .._entries.recorder import Recorder, footprint_of, left_out_notice, recording_of
from .._entries.recording import Lineage
from .._entries.session import Session
from .._entries.store import Store
from .._memory.selection import LazyBackend
from .._process import gc_disabled
from .._values import conversion
from .._values.adapters import modules
from .declaration import Declaration
from .placement import Placement


class NewObject(NamedTuple):
    value: object
    housed: Housed
    lineage: Lineage


class Result(NamedTuple):
    """One name's value, in the workspace's memory but not yet an entry."""

    name: str
    content: list[Member] | NewObject
    warnings: tuple[str, ...] = ()


def with_notes(status: str, notes: list[str]) -> str:
    return " ".join([status, *(f"({note})" for note in notes)])


def models_first(names: Iterable[str], value_of: Callable[[str], object]) -> list[str]:
    """Shared memory counts for the entry that came first, which should be the model and not its optimizer."""
    return sorted(names, key=lambda name: not modules.is_module(value_of(name)))


class Results:
    def __init__(
        self, store: Store, backend: LazyBackend, session: Session, intake: Intake, recorder: Recorder
    ) -> None:
        self._store = store
        self._backend = backend
        self._session = session
        self._intake = intake
        self._recorder = recorder

    def place(
        self, placement: Placement, declaration: Declaration, names: list[str], values: list[object]
    ) -> list[Result]:
        """Empties `values`: memory can be taken over or moved only if nothing else refers to it."""
        sources, boxes = {}, {}
        for name in names:
            box = [values.pop(0)]
            if not declaration.as_object:
                conversion.refuse_slip(name, box[0])
            if not declaration.as_object and conversion.becomes_arrays(box[0]):
                sources[name] = conversion.sources_of(name, box.pop(), self._backend().xp)
            else:
                boxes[name] = box
        results = {name: Result(name, placed) for name, placed in placement.place(sources).items()}
        for name in models_first(boxes, lambda name: boxes[name][0]):
            results[name] = self._place_object(placement, declaration, name, boxes[name])
        return [results[name] for name in names]

    def _place_object(self, placement: Placement, declaration: Declaration, name: str, box: list[object]) -> Result:
        is_new = bool(declaration.text)
        housed = self._intake.take_in(name, box, placement.claim if is_new else None)
        return _object_result(name, box[0], housed, declaration.as_object)

    @gc_disabled()
    def place_as_it_is(self, name: str, value: object) -> Result:
        """What cannot move in place is copied. Building the value anew would part it from others that hold it."""
        parts = self._intake.take_apart(name, value)
        self._backend().drain(sorted({buffer.device for buffer in parts.buffers if buffer.device is not None}))
        self._intake.move_in(name, parts, is_new=False)
        return _object_result(name, value, self._intake.house(name, parts, (), {}), was_asked_for=False)

    def commit(
        self,
        declaration: Declaration,
        results: list[Result],
        origin: Origin,
        modified: Container[str],
        state: OutOfDate | None,
        status: str,
    ) -> list[Outcome]:
        """`modified` are the names whose contents no declaration would give."""
        store, outcomes = self._store, []
        origin = origin._replace(cell=self._session.cell)
        entries = [_entry_for(result, origin, result.name in modified) for result in results]
        with store.transaction():
            for entry, (name, content, warnings) in zip(entries, results, strict=True):
                out_of_date.note_replacement(store, store.entry(name))
                entry.kept, entry.out_of_date = declaration.keep, state
                store.add(entry, content.value if isinstance(content, NewObject) else None)
                outcomes.append(Outcome(entry, store.take(entry, declaration.namespace), status, warnings))
            self._recorder.note_taken([outcome.entry for outcome in outcomes], declaration.namespace)
            store.keeper.sync()
        return outcomes


def _object_result(name: str, value: object, housed: Housed, was_asked_for: bool) -> Result:
    new, left_out = NewObject(value, housed, Lineage(time.time(), was_asked_for=was_asked_for)), housed.parts.left_out
    return Result(name, new, (left_out_notice(left_out),) if left_out else ())


def _entry_for(result: Result, origin: Origin, is_modified: bool) -> Entry:
    name, new, _ = result
    if isinstance(new, NewObject):
        recording, footprint = recording_of(new.value, new.housed), footprint_of(new.housed)
        return Entry(name, new.housed.members, origin, recording, new.lineage, footprint=footprint)
    for member in new if is_modified else ():
        member.checksum = None
    return Entry(name, new, origin)
