"""Rebuilding the entries that are out of date, each from its recorded declaration."""

import builtins
import contextlib
import sys
import weakref
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from .._entries import file_stamps, out_of_date
from .._entries.contents import Contents
from .._entries.entry import Entry, Namespace, OutOfDate
from .._entries.store import Store
from .._errors import Error
from .._memory.backend import IDLE_GRACE_SECONDS
from .._memory.selection import LazyBackend
from .._units import as_word, format_list
from . import recipe
from .declaration import DISCARDED
from .declarer import Declarer
from .inputs import signatures
from .inputs.signatures import Change
from .inputs.survey import root_of
from .object_rules import lineages_of
from .recipe import Recipe
from .results import Outcome


class Refreshed(NamedTuple):
    entry: Entry
    status: str


class Refresher:
    def __init__(
        self,
        store: Store,
        backend: LazyBackend,
        declarer: Declarer,
        contents: Contents,
        attach_again: Callable[[Entry, Namespace | None], Outcome],
    ) -> None:
        self._attach_again = attach_again
        self._store = store
        self._backend = backend
        self._declarer = declarer
        self._contents = contents
        self._objects = declarer.objects
        self._definitions = weakref.WeakValueDictionary[str, object]()  # By variable, as they were at the last look.
        self._edit_marks: dict[str, OutOfDate] = {}  # By entry's id. Undoing the edit takes one away again.

    def notice_edits(self, namespace: Namespace) -> None:
        """Mark the entries whose functions, classes or modules have been edited, before they are listed."""
        definitions = _definitions_in(namespace)
        if not (renewed := {name for name, each in definitions.items() if self._definitions.get(name) is not each}):
            return
        affected = [entry for entry in self._store.current() if not entry.is_waiting and _calls_any(entry, renewed)]
        # Arrays that the code holds are read, and a listing must not wait for the device.
        if affected and (self._backend.fatal_error() or not self._backend().wait_all_idle(IDLE_GRACE_SECONDS)):
            return
        self._definitions.update(definitions)
        for entry in affected:
            with contextlib.suppress(Error):  # Its declaration will say what is wrong.
                self._look_for_edits(entry, namespace)

    def would_discard(self, name: str) -> list[str]:
        """The entries whose changes a refresh of this one would lose, since they are not kept."""
        entries = self._in_order(self._store.require([name]))
        rebuilt = (entry for entry in entries if entry.out_of_date and not (entry.kept or entry.attached))
        return [entry.name for entry in rebuilt if self._contents.is_modified(entry)]

    def refresh(self, names: Iterable[str], fresh: bool, namespace: Namespace | None) -> Iterator[Refreshed]:
        """With names, also the out-of-date entries that those were declared from."""
        store = self._store
        store.refresh()
        named = store.require(names)
        entries = self._in_order(named or [entry for entry in store.current() if not entry.has_lost_name()])
        for entry in entries if namespace is not None else ():
            self._look_for_edits(entry, namespace or {})
        done: set[str] = set()
        for entry in entries:
            if entry.name in done or not entry.is_current:  # It was declared together with an earlier one.
                continue
            if entry.out_of_date is None:
                yield from [Refreshed(entry, "up to date")] if entry in named else ()
            elif entry.attached:
                yield self._attached_again(entry, namespace)
            elif obstacle := self._obstacle(entry, fresh, namespace):
                yield Refreshed(entry, f"passed over, as {obstacle}")
            else:
                assert namespace is not None
                for step in self._run(entry, fresh, namespace):
                    done.add(step.entry.name)
                    yield step

    def _attached_again(self, entry: Entry, namespace: Namespace | None) -> Refreshed:
        if not entry.is_bound():
            return Refreshed(entry, "passed over, as only gpuws.attach can give its holder the new one")
        try:
            outcome = self._attach_again(entry, namespace)
        except Error as error:
            return Refreshed(entry, f"passed over: {str(error).rstrip('.')}")
        return Refreshed(outcome.entry, outcome.status)

    def _in_order(self, entries: list[Entry]) -> list[Entry]:
        """These and all that they were declared from, sources first, and otherwise as they were made."""
        ordered: dict[Entry, None] = {}
        visited: set[Entry] = set()
        stack = entries[::-1]
        while stack:
            if (entry := stack[-1]) in visited:
                ordered[stack.pop()] = None
            else:
                visited.add(entry)
                stack += [source for source in self._sources(entry)[::-1] if source not in visited]
        return list(ordered)

    def _sources(self, entry: Entry) -> list[Entry]:
        """By name, because that is what a new evaluation will read."""
        named = (self._store.entry(name) for name, _ in entry.origin.reads)
        return [source for source in named if source is not None and not source.has_lost_name()]

    def _defaults(self) -> dict[str, Any]:
        return {"xp": self._backend().xp, "gpuws": sys.modules[__name__.partition(".")[0]]}

    def _look_for_edits(self, entry: Entry, namespace: Namespace) -> None:
        """Code may have been edited since the declaration last ran.

        Changed data is not looked for: a notebook often gives `n` another value further down, for another purpose.
        """
        mark = entry.out_of_date
        was_edited = mark is not None and mark == self._edit_marks.get(entry.id)
        if (mark is not None and not (mark.is_inherited or was_edited)) or entry.origin.once:
            return
        if (source := _recipe_of(entry)) is None or (old := entry.origin.signature) is None:
            return
        declaration = source.declaration(namespace, self._defaults())
        with declaration.survey(self._backend(), lineages_of([entry]), old.called or ()) as survey:
            edited = signatures.edits(old, survey)
            edited += [Change(link.label, "data")] if (link := self._objects.broken_link(entry, survey)) else []
        with self._store.transaction():
            if edited and entry.is_current:
                self._edit_marks[entry.id] = OutOfDate(signatures.describe(edited))
                out_of_date.mark(self._store, entry, self._edit_marks[entry.id])
            elif was_edited and entry.is_current:
                sources = out_of_date.sources_of(entry, self._store)
                if [source.id for source in sources] == [id_ for _, id_ in entry.origin.reads]:
                    out_of_date.mark(self._store, entry, out_of_date.inherited(sources))

    def _obstacle(self, entry: Entry, fresh: bool, namespace: Namespace | None) -> str | None:
        if namespace is None or (source := _recipe_of(entry)) is None:
            return "only its declaration in the notebook can rebuild it"
        if source.reads.globals.intersection(source.names):
            return "it reads itself: run the cells that led to it again"
        scope = ChainMap(namespace, self._defaults(), vars(builtins))
        declared = {other.name for other in self._sources(entry) if other.is_held}
        if missing := sorted(source.reads.globals - scope.keys() - declared):
            return f"it needs {format_list(missing)}, which the notebook has not defined yet"
        for name in source.names:
            other = self._store.entry(name)
            if other is not None and other.origin.source != entry.origin.source:
                return f"{name}, which it would also bind, now has another declaration"
            if not fresh and (loss := self._loss(name, other, namespace)):
                return f"{loss}: %gpu refresh --fresh {as_word(entry.name)} discards that"
        return None

    def _loss(self, name: str, entry: Entry | None, namespace: Namespace) -> str | None:
        """What running the declaration would destroy."""
        if name != DISCARDED and name in namespace and not (entry and entry.is_value(namespace[name])):
            return f"the variable {name} now holds something else"
        is_guarded = entry is not None and (entry.kept or (entry.is_waiting and entry.rescued))
        if entry is not None and is_guarded and self._contents.is_modified(entry):
            return f"{name} is {'kept' if entry.kept else 'rescued'} and has been modified"
        return None

    def _run(self, entry: Entry, fresh: bool, namespace: Namespace) -> list[Refreshed]:
        source, old = _recipe_of(entry), entry.origin.signature
        assert source is not None and old is not None
        for other in self._sources(entry):
            if other.name not in namespace and other.is_held:  # As after a restart.
                self._contents.put_together(other)
                self._store.take(other, namespace)
        watch = tuple(file_stamps.paths_of(old.watched or {}))
        declaration = source.declaration(namespace, self._defaults())._replace(
            watch=watch,
            fresh=fresh,
            is_refresh=True,
            as_object=entry.lineage.was_asked_for,
            on_cluster=entry.spread is not None,
        )
        return [Refreshed(outcome.entry, outcome.status) for outcome in self._declarer.declare(declaration)]


def _definitions_in(namespace: Namespace) -> dict[str, object]:
    """For a module, its spec, which is what a reload replaces."""
    found = {name: value for name, value in list(namespace.items()) if issubclass(type(value), FunctionType | type)}
    modules = ((name, value) for name, value in list(namespace.items()) if type(value) is ModuleType)
    return found | {name: spec for name, module in modules if (spec := vars(module).get("__spec__"))}


def _calls_any(entry: Entry, names: set[str]) -> bool:
    inputs = entry.origin.signature.inputs if entry.origin.signature else {}
    return any(read.code and root_of(key) in names for key, read in inputs.items())


def _recipe_of(entry: Entry) -> Recipe | None:
    origin = entry.origin
    return recipe.from_source(origin.source, origin.signature.text) if origin.source and origin.signature else None
