"""Which entries a declaration reads, and the mark on those whose sources have changed since their lines ran."""

from collections.abc import Iterable

from .._entries.entry import Entry, OutOfDate
from .._entries.store import Store
from .._memory.ranges import Ranges
from .inputs.declared_inputs import Survey, root_of


def entries_read(survey: Survey, store: Store) -> list[Entry]:
    """Those that it names, and those whose memory it reaches by a view or through a container."""
    if (namespace := survey.namespace) is None:
        return []
    found: dict[Entry, None] = {}
    arrays: list[object] = []
    for key in [*survey.readings, *survey.unopened]:
        name = root_of(key)
        if (entry := store.entry(name)) is not None and entry.is_value(namespace.get(name)):
            found[entry] = None
        elif key in survey.readings:
            arrays += survey.readings[key].arrays
    if arrays:
        blocks = Ranges((block.address, block.size, block) for block in (*store.blocks.all(), *store.blocks.attached()))
        near = store.entries_on(set(filter(None, map(blocks.match, arrays))))
        spans = Ranges((m.span.address, m.span.nbytes, e) for e in near if e.is_current for m in e.live_members())
        found |= dict.fromkeys(filter(None, map(spans.match, arrays)) if near else ())
    return list(found)


def _inherited(sources: Iterable[Entry]) -> OutOfDate | None:
    stale = next((entry for entry in sources if entry.out_of_date is not None), None)
    return None if stale is None else OutOfDate(f"declared from {stale.name}, which is out of date", is_inherited=True)


def sources_of(entry: Entry, store: Store) -> list[Entry]:
    """The entries that it was declared from, if they are still the ones under their names."""
    named = ((store.entry(name), entry_id) for name, entry_id in entry.origin.reads)
    return [source for source, entry_id in named if source is not None and source.id == entry_id]


def _dependants(store: Store) -> dict[str, list[Entry]]:
    """By the id of the entry that they were declared from."""
    dependants: dict[str, list[Entry]] = {}
    for entry in store.current():
        for _, source_id in () if entry.origin.once else entry.origin.reads:
            dependants.setdefault(source_id, []).append(entry)
    return dependants


def mark(store: Store, entry: Entry, state: OutOfDate | None) -> None:
    """Set or clear an entry's mark, and pass that on to all that was declared from it. Call in a transaction."""
    if entry.out_of_date == state:
        return
    store.set_out_of_date(entry, state)
    _pass_on(store, [entry], _dependants(store))


def _pass_on(store: Store, changed: list[Entry], dependants: dict[str, list[Entry]]) -> None:
    while changed:
        for dependant in dependants.get(changed.pop().id, ()):
            earlier, now = dependant.out_of_date, _inherited(sources_of(dependant, store))
            if (earlier is None or earlier.is_inherited) and earlier != now:
                store.set_out_of_date(dependant, now)
                changed.append(dependant)


def note_replacement(store: Store, old: Entry | None) -> None:
    """What was declared from an entry is out of date when that is rebuilt. Call in a transaction."""
    if old is not None:
        dependants = _dependants(store)
        unmarked = [
            each for each in dependants.get(old.id, ()) if not each.out_of_date or each.out_of_date.is_inherited
        ]
        for dependant in unmarked:
            store.set_out_of_date(dependant, OutOfDate(f"{old.name} was rebuilt"))
        _pass_on(store, unmarked, dependants)
