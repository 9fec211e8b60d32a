"""Deciding whether an entry is still what its declaration would give."""

from typing import NamedTuple

from .._entries import file_stamps
from .._entries.cluster import CAME_OUT_DIFFERENTLY
from .._entries.contents import Contents
from .._entries.entry import Entry, Namespace, OutOfDate
from .._entries.signature import Signature
from .._entries.store import Store
from .._memory import foreign
from .._memory.backend import Array
from .._memory.ranges import Ranges
from .._process import identity
from .._values import conversion, generators
from . import object_rules
from .declaration import DISCARDED, Declaration
from .inputs import signatures
from .inputs.signatures import Change, listed
from .inputs.survey import Survey, root_of
from .object_rules import ObjectRules
from .recipe import is_same_text


class Standing(NamedTuple):
    """An entry that a declaration might reuse, and its arrays or object, held so that they cannot vanish meanwhile."""

    entry: Entry
    arrays: list[Array]


class Verdict(NamedTuple):
    reason: str | None = None  # Why it must be evaluated. None if nothing has changed; empty if there is no entry.
    doubt: str | None = None  # Why it may have changed, unseen.
    other_draw: str | None = None  # Why a clean run would draw other random numbers, although no seed was changed.
    notes: tuple[str, ...] = ()  # What the user should know if it is reused.
    reads_itself: frozenset[str] = frozenset()  # The names that it steps on from, which loses nothing.
    may_not_read_itself: bool = False  # Only a function mentions those names, perhaps in a branch that is not taken.
    unread: frozenset[str] = frozenset()  # The keys at which a function mentions such a name without reading it.
    changes: tuple[Change, ...] = ()
    broken_link: str | None = None  # The input that no longer has the parts that the entry shares with it.


def signature_for(entry: Entry, declaration: Declaration) -> Signature | None:
    """The entry's record of this declaration, if it is one that wrapped the entry, or else that of its first."""
    number = object_rules.wrapping_number(entry, declaration.text)
    return entry.origin.signature if number is None else entry.lineage.wrappings[number]


def _has_text(entry: Entry, declaration: Declaration) -> bool:
    recorded = signature_for(entry, declaration)
    return recorded is not None and is_same_text(recorded.text, declaration.text)


def with_watch(old: Signature, watch: tuple[str, ...]) -> Signature:
    """Without the paths that are no longer watched."""
    if old.watched is None:
        return old
    pairs = zip(old.watched.items(), file_stamps.paths_of(old.watched), strict=True)
    return old._replace(watched=dict(item for item, path in pairs if path in watch) or None)


class Judge:
    def __init__(self, store: Store, contents: Contents, objects: ObjectRules) -> None:
        self._store = store
        self._contents = contents
        self._objects = objects

    def stands_once(self, declaration: Declaration, standing: dict[str, Standing]) -> bool:
        """Whether `--once` settles it, with no look at the inputs."""
        is_same = declaration.once and all(_has_text(each.entry, declaration) for each in standing.values())
        return is_same and not declaration.fresh and self._unusable(declaration, standing) is None

    def verdict(self, declaration: Declaration, standing: dict[str, Standing], survey: Survey) -> Verdict:
        """It takes out of the survey the inputs that are known not to be read."""
        if not standing:
            return Verdict("")
        # A function may mention the name being declared without reading it, as in a branch that is not taken.
        # That is known to be so if this same declaration was once evaluated while the name had no value.
        recorded = filter(None, (each.entry.origin.signature for each in standing.values()))
        known = [old.inputs for old in recorded if is_same_text(old.text, declaration.text)]
        unread = frozenset(survey.own_in_functions.difference(*known) if known else ())
        survey.leave_out(unread)
        return self._verdict(declaration, standing, survey)._replace(unread=unread)

    def _verdict(self, declaration: Declaration, standing: dict[str, Standing], survey: Survey) -> Verdict:
        """First what rebuilds whatever the inputs are, then what has changed among the inputs."""
        if declaration.fresh and not declaration.is_refresh:
            return Verdict("--fresh")
        entries = [each.entry for each in standing.values()]
        if declaration.namespace is not None and (names := _reads_itself(standing, survey)):
            return self._of_own_input(declaration, entries, names, survey)
        if not all(_has_text(entry, declaration) for entry in entries):
            old = entries[0].origin.signature if entries[0].kept else None
            changes = signatures.input_changes(old, survey, with_contents=True) if old else ()
            return Verdict("expression changed", changes=tuple(changes))
        if reason := "in a loop" if declaration.in_loop else self._unusable(declaration, standing):
            return Verdict(reason)
        for entry in entries:
            if link := self._objects.broken_link(entry, survey):
                return Verdict(f"{link.label} changed", broken_link=None if link.has_same_parts else link.label)
        verdict = Verdict()
        for entry in {identity(entry.origin.signature): entry for entry in entries}.values():
            if (own := self._of_inputs(declaration, entry, survey)).reason is not None:
                return own
            verdict = verdict if verdict.doubt else own
        return verdict

    def _of_own_input(
        self, declaration: Declaration, entries: list[Entry], names: frozenset[str], survey: Survey
    ) -> Verdict:
        """It steps on from its entry, as `u = step(u)` does, or it wraps that, as `model = compile(model)` does."""
        if object_rules.wrapping_redone(entries[0], declaration) is None:
            is_known = declaration.in_loop or all(_has_text(entry, declaration) for entry in entries)
            is_sure = is_known or not survey.own_keys or survey.own_keys != survey.own_in_functions
            return Verdict("it reads itself", reads_itself=names, may_not_read_itself=not is_sure)
        survey.leave_out(survey.own_keys)  # By now they lead to what the wrapping made.
        if object_rules.wrapping_number(entries[0], declaration.text) is None:
            return Verdict("expression changed")
        return self._of_inputs(declaration, entries[0], survey)

    def _of_inputs(self, declaration: Declaration, entry: Entry, survey: Survey) -> Verdict:
        old = signature_for(entry, declaration)
        assert old is not None
        # Nothing is known of what happened to such a path before it was watched.
        if newly_watched := [path for path in declaration.watch if path not in file_stamps.paths_of(old.watched or {})]:
            return Verdict(f"now watching {listed(newly_watched)}")
        found = signatures.changes(with_watch(old, declaration.watch), survey, in_full=entry.kept)
        if changes := tuple(change for change in found if change.kind != "unchecked"):
            return Verdict(signatures.describe(changes), changes=changes)
        draws = generators.judge(old.draws or {}, survey.generators)
        if draws.reseeded:
            return Verdict(f"the seed of {listed(draws.reseeded)} changed")
        # The reason for a mark may still hold, unseen, where something that was read is not defined now.
        if entry.out_of_date is not None and not old.inputs.keys() <= survey.readings.keys():
            return Verdict(entry.out_of_date.reason)
        unchecked = listed(change.label for change in found) if found else None
        doubt = f"{unchecked} cannot be compared" if unchecked else self._written_by_the_gone(entry, old)
        astray = [*draws.out_of_step, *draws.unfollowed]
        other_draw = f"{listed(astray)} would draw other numbers" if astray else None
        other_draw = f"{listed(draws.newly_seeded)} now has a seed" if draws.newly_seeded else other_draw
        notes = ["keeps its earlier random numbers"] if other_draw or draws.elsewhere else []
        notes += [f"{unchecked} not checked"] if unchecked else []
        return Verdict(None, doubt, other_draw, tuple(notes))

    def _written_by_the_gone(self, entry: Entry, old: Signature) -> str | None:
        """A declaration whose entry is gone will be evaluated again, and must not find its own writes here."""
        undoable = {undo.by for lineage in object_rules.lineages_of([entry]) for undo in lineage.undos}
        gone = [name for name in old.written_by or () if name not in undoable and is_gone(self._store.entry(name))]
        return f"an earlier {listed(gone)} wrote to it" if gone else None

    def _unusable(self, declaration: Declaration, standing: dict[str, Standing]) -> str | None:
        for name in declaration.names:
            if name not in standing and name != DISCARDED:
                return f"{name} was dropped"
            if name in standing and (reason := self._why_unusable(declaration, standing[name])):
                return reason
        return None

    def _why_unusable(self, declaration: Declaration, standing: Standing) -> str | None:
        entry = standing.entry
        if declaration.on_cluster != (entry.spread is not None):
            return f"--cluster was {'added' if declaration.on_cluster else 'taken away'}"
        if entry.out_of_date == OutOfDate(CAME_OUT_DIFFERENTLY):
            return CAME_OUT_DIFFERENTLY
        if entry.is_object:
            was_taken_away = entry.lineage.was_asked_for and not declaration.as_object
            return "--object was taken away" if was_taken_away and self._needs_flag(declaration, entry) else None
        if declaration.as_object:
            return "--object was added"
        if entry.incomplete:
            return f"a member of {entry.name} was dropped"
        if declaration.namespace is not None and (other := self._other_name(standing, declaration.namespace)):
            return f"its array is now {other}"
        return None

    def _needs_flag(self, declaration: Declaration, entry: Entry) -> bool:
        """Whether the declaration gives this object only with `--object`, or for a file with `--torch`."""
        if declaration.namespace is not None and declaration.source is None:
            return True
        self._contents.put_together(entry)
        return conversion.becomes_arrays(entry.value())

    def _other_name(self, standing: Standing, namespace: Namespace) -> str | None:
        """Another declared name that is bound to this entry's array. Reusing it would alias the two."""
        entry = standing.entry
        names = [name for name in self._store.names() if name != entry.name]
        if entry.is_dict:
            return next((name for name in names if entry.is_value(namespace.get(name))), None)
        bound = list(map(identity, map(namespace.get, names)))
        return names[bound.index(identity(standing.arrays[0]))] if identity(standing.arrays[0]) in bound else None


def is_gone(entry: Entry | None) -> bool:
    return entry is None or entry.has_lost_name()


def _reads_itself(standing: dict[str, Standing], survey: Survey) -> frozenset[str]:
    """A container that happens to hold the array does not count: it is compared like any other input."""
    read = {root_of(key) for key in survey.own_keys if key in survey.inputs}
    names = {name for name, each in standing.items() if each.entry.is_bound() and name in read}
    if arrays := [each.value for each in survey.readings.values() if foreign.family_of(type(each.value))]:
        spans = (
            (m.span, name) for name, s in standing.items() if not s.entry.is_object for m in s.entry.live_members()
        )
        names.update(filter(None, map(Ranges((span.address, span.nbytes, name) for span, name in spans).match, arrays)))
    return frozenset(names)
