"""The mark on entries whose sources have changed since their lines ran."""

from collections.abc import Iterable

from .entry import Entry, OutOfDate
from .store import Store


def inherited(sources: Iterable[Entry]) -> OutOfDate | None:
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
            earlier, now = dependant.out_of_date, inherited(sources_of(dependant, store))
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
