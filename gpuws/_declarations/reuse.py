"""Handing a declaration's entries back without evaluating it."""

from collections.abc import Callable, Iterable

from .._entries import out_of_date
from .._entries.cluster import CAME_OUT_DIFFERENTLY, Cluster
from .._entries.contents import Contents
from .._entries.entry import Entry, Origin, OutOfDate
from .._entries.parking import Parking
from .._entries.recorder import Recorder
from .._entries.store import Store
from .._errors import Error
from .._memory.selection import LazyBackend
from .._saved.recovery import Recovery
from .._values import generators
from . import file_reads, object_rules, verdicts
from .declaration import Declaration, ids_of
from .input_changes import InputChanges
from .inputs import signatures
from .inputs.survey import Survey
from .object_rules import ObjectRules
from .placement import Placer
from .results import Outcome, Results, with_notes


class Reuser:
    """Its methods return None if an entry has changed or gone meanwhile, so that the decision must be made anew."""

    def __init__(
        self,
        store: Store,
        backend: LazyBackend,
        contents: Contents,
        recorder: Recorder,
        recovery: Recovery,
        parking: Parking,
        placer: Placer,
        results: Results,
        objects: ObjectRules,
        input_changes: InputChanges,
        cluster: Callable[[], Cluster],
    ) -> None:
        self._store = store
        self._backend = backend
        self._contents = contents
        self._recorder = recorder
        self._recovery = recovery
        self._parking = parking
        self._placer = placer
        self._results = results
        self._objects = objects
        self._input_changes = input_changes
        self._cluster = cluster

    def reuse_once(self, declaration: Declaration, entries: list[Entry]) -> list[Outcome] | None:
        outcomes = self._hand_back(declaration, {entry: entry.origin for entry in entries}, ())
        if outcomes and (recorded := verdicts.signature_for(entries[0], declaration)) and recorded.draws:
            with declaration.survey(self._backend(), object_rules.lineages_of(entries), ()) as survey:
                generators.advance(recorded.draws, survey.generators, entries[0].id)
        return outcomes

    def reuse(
        self, declaration: Declaration, entries: list[Entry], notes: Iterable[str], survey: Survey, sources: list[Entry]
    ) -> list[Outcome] | None:
        origins = {entry: _renewed(entry, declaration, survey, sources) for entry in entries}
        outcomes = self._hand_back(declaration, origins, notes)
        if outcomes and (recorded := verdicts.signature_for(entries[0], declaration)) and recorded.draws:
            generators.advance(recorded.draws, survey.generators, entries[0].id)
        return outcomes

    def accept(
        self, declaration: Declaration, entries: list[Entry], before: Survey, sources: list[Entry]
    ) -> list[Outcome] | None:
        """Have the entries stand for the declaration as it is now, so that it passes from here on."""
        first = entries[0]
        wrapping = object_rules.wrapping_redone(first, declaration) if before.own_keys else None
        for entry in entries:
            self._contents.put_together(entry)
        for entry in entries:
            if entry.is_object and wrapping is None:
                self._objects.link_anew(entry, before.inputs_now())
            self._contents.take_as_modified(entry)
        lineages = object_rules.lineages_of(entries)
        old = first.origin.signature if wrapping is None else lineages[0].wrappings[wrapping]
        with declaration.survey(self._backend(), lineages, (old and old.called) or ()) as survey:
            survey.leave_out(survey.own_keys)
            new = signatures.as_it_is_now(old, declaration.text, survey, takes_seeds=True)
            new = new._replace(watched=file_reads.watched_stamps(declaration.watch) or None)
            for entry in entries:
                signature = new if wrapping is None else entry.origin.signature
                self._store.set_origin(entry, entry.origin._replace(signature=signature, question=None))
                if wrapping is not None:
                    self._objects.replace_wrapping(entry, wrapping, new)
            return self.reuse(declaration, entries, ["accepted as it is"], survey, sources)

    def _hand_back(
        self, declaration: Declaration, origins: dict[Entry, Origin], notes: Iterable[str]
    ) -> list[Outcome] | None:
        for entry in origins:  # If one cannot be loaded, all go on waiting.
            self._contents.put_together(entry)
        reused = [self._hand_back_one(declaration, entry, origin, list(notes)) for entry, origin in origins.items()]
        if None in reused:
            return None
        for entry in origins:
            self._input_changes.note_reuse(entry)
        return list(filter(None, reused))

    def _hand_back_one(
        self, declaration: Declaration, entry: Entry, origin: Origin, notes: list[str]
    ) -> Outcome | None:
        store, status = self._store, "reattached" if entry.is_waiting else "reused"
        moves = declaration.device is not None and entry.device() not in (None, declaration.device)
        if moves and entry.is_object:
            raise Error(f"{entry.name} is an object, which --device cannot move. Use its own means, such as .to().")
        if declaration.namespace is not None:  # Only now is it known that this array is not being replaced.
            self._parking.unpark_if_easy([entry])
        # The API prints no status, and a rescued array that gets this far has been checked.
        was_checked = entry.is_waiting and entry.rescued and not entry.kept and not entry.is_object
        may_be_modified = moves or (declaration.namespace is not None and not was_checked)
        modified = may_be_modified and self._contents.is_modified(entry)
        notes = ["modified since it was declared", *notes] if modified else notes
        if entry.spread:
            notes += self._cluster().mend(entry.name, entry.spread)
            if entry.out_of_date == OutOfDate(CAME_OUT_DIFFERENTLY):
                return None
        notes += self._objects.pass_declaration(entry, declaration.text)
        warnings = self._recovery.notes_for(entry)
        is_first = object_rules.wrapping_number(entry, declaration.text) is None
        question = entry.origin.question if entry.wrappings_ahead else None  # It may be theirs.
        origin = origin._replace(once=declaration.once if is_first else origin.once, question=question)
        if moves:
            status = with_notes(f"{status} (moved to device {declaration.device})", notes)
            return self._move(declaration, entry, origin, modified, status)
        with store.transaction():
            if not entry.is_current:
                return None
            version = store.version
            store.set_origin(entry, origin)
            out_of_date.mark(store, entry, None)
            store.note_handed_back(entry)
            value = store.take(entry, declaration.namespace)
            if declaration.keep and not entry.kept:
                store.set_kept(entry, True)
            self._recorder.note_taken([entry], declaration.namespace)
            if store.version != version:
                store.keeper.sync()
            return Outcome(entry, value, with_notes(status, notes), warnings)

    def _move(self, declaration: Declaration, entry: Entry, origin: Origin, modified: bool, status: str) -> Outcome:
        assert declaration.device is not None
        names, values = [entry.name], [self._store.value_of(entry)]
        results = self._placer.run(declaration.device, lambda p: self._results.place(p, declaration, names, values))
        return self._results.commit(declaration, results, origin, names if modified else [], None, status)[0]


def _renewed(entry: Entry, declaration: Declaration, survey: Survey, sources: list[Entry]) -> Origin:
    """How a reused entry counts as made from now on."""
    origin = entry.origin
    if origin.signature is None or object_rules.wrapping_number(entry, declaration.text) is not None:
        return origin
    return origin._replace(
        signature=verdicts.with_watch(signatures.renewed(origin.signature, survey), declaration.watch),
        module=declaration.module,
        source=declaration.source,
        reads=tuple((dict(origin.reads) | ids_of(sources, declaration)).items()),
    )
