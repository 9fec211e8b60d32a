"""Taking in variables that were made without gpuws."""

import threading
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import NamedTuple

from .._errors import Error
from .._holders.holder import new_search
from .._holders.reference_search import Root
from .._memory import foreign
from .._memory.selection import LazyBackend
from .._objects.intake import Intake
from .._store.entry import Entry, Namespace, Origin
from .._store.store import Store
from .._store.surroundings import Surroundings
from .._units import as_word
from .._values import conversion
from .declaration import Declaration, require_same_module
from .placement import Placer
from .results import Outcome, Results, models_first, with_notes
from .turns import Turns


class Selection(NamedTuple):
    """The variables that hold device memory."""

    arrays: list[str]
    objects: list[str]
    skipped: dict[str, str]  # With the reason for each.


def _require_replaceable(entry: Entry) -> None:
    require_same_module(entry, "__main__")
    if entry.is_waiting:
        raise Error(
            f"An earlier {entry.name} is waiting from before the restart, and keeping this variable would discard "
            f"it. %gpu restore {as_word(entry.name)} binds it in place of the variable, and "
            f"%gpu free {as_word(entry.name)} gives it up; "
            "or rename the variable."
        )


class Keeping:
    def __init__(
        self,
        store: Store,
        backend: LazyBackend,
        surroundings: Surroundings,
        placer: Placer,
        results: Results,
        intake: Intake,
        turns: Turns,
    ) -> None:
        self._store = store
        self._backend = backend
        self._surroundings = surroundings
        self._placer = placer
        self._results = results
        self._intake = intake
        self._turns = turns

    def keep(self, names: list[str], namespace: Namespace, as_object: bool) -> Iterator[Outcome]:
        """Each variable is taken as if it had been written into the entry of that name. One refusal refuses all."""
        for name in names:
            self._check(name, namespace, as_object)
        for name in models_first(names, namespace.__getitem__):
            with (turn := threading.Lock()):
                self._turns.take([name], turn)
                outcome = self._take_in(name, namespace, as_object)
            yield outcome

    def _check(self, name: str, namespace: Namespace, as_object: bool) -> None:
        self._backend().require_no_fatal_error()
        if not as_object:
            conversion.refuse_slip(name, namespace[name])
        if as_object or not conversion.becomes_arrays(namespace[name]):
            self._intake.take_apart(name, namespace[name])
        if (old := self._store.entry(name)) is not None:
            _require_replaceable(old)

    def _take_in(self, name: str, namespace: Namespace, as_object: bool) -> Outcome:
        backend, old = self._backend(), self._store.entry(name)
        allocation = foreign.allocation_of(namespace[name]) if backend.name == "cuda" else None
        device = backend.current_device() if allocation is None or allocation.device is None else allocation.device
        origin, state = (Origin(None, "__main__"), None) if old is None else (old.origin, old.out_of_date)
        replaces = old is not None and old.kept and not old.is_bound()
        aliases = [other for other, value in self._surroundings.variables().items() if value is namespace[name]]
        declaration = Declaration((name,), "", "__main__", keep=True, namespace=namespace, as_object=as_object)
        results = self._placer.run(device, lambda p: self._results.place(p, declaration, [name], [namespace[name]]))
        (outcome,) = self._results.commit(declaration, results, origin, [name], state, "copied in and kept")
        if outcome.entry.object:  # If it was built anew, its other names must not be left with the old one.
            namespace.update(dict.fromkeys(aliases, outcome.value))
            outcome = outcome._replace(status="taken in and kept")
            replaces = replaces and old is not None and old.nbytes() > 0
        notes = [f"it replaces the earlier kept {name}, and whatever was written to that"] if replaces else []
        return outcome._replace(status=with_notes(outcome.status, notes))

    def select_all(self, namespace: Namespace) -> Selection:
        """Leaves out those that are entries already."""
        backend, selection = self._backend(), Selection([], [], {})

        def on_device(array: object) -> foreign.Allocation | None:
            allocation = foreign.allocation_of(array)
            return allocation if allocation and (backend.name == "host" or allocation.device is not None) else None

        holdings = {}
        for name, value in self._surroundings.variables().items():
            entry = self._store.entry(name)
            if not isinstance(value, type | FunctionType | ModuleType) and name.isidentifier():
                chains = new_search(self._surroundings, on_device).run([Root(name, value)])
                holdings[name] = {chain.found.address for chain in chains}, entry and entry.is_exactly(value)
        for name, (addresses, is_entry) in holdings.items():
            if is_entry or not addresses:
                continue
            # A copy would cut an array off from its views, which holding it as an object does not.
            is_shared = any(other != name and not addresses.isdisjoint(held) for other, (held, _) in holdings.items())
            is_array = type(namespace[name]) is backend.xp.ndarray and not is_shared
            is_array = is_array and conversion.becomes_arrays(namespace[name])
            try:
                self._check(name, namespace, not is_array)
                (selection.arrays if is_array else selection.objects).append(name)
            except Error as error:
                selection.skipped[name] = str(error)
        return selection
