"""Taking in variables that were made without gpuws: those that are named, or the whole session."""

import collections
import threading
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

from .._entries.entry import Entry, Namespace, Origin
from .._entries.intake import Intake
from .._entries.store import Store
from .._errors import Error
from .._memory import foreign
from .._memory.selection import LazyBackend
from .._origins import is_inserted_name
from .._process import identity
from .._units import as_word
from .._values import conversion
from .._values.members import private_arrays
from .._values.reducer import SCALARS
from .._values.skeleton import Unstorable
from .declaration import Declaration, require_same_module
from .placement import Placer
from .results import Outcome, Result, Results, models_first
from .turns import Turns

_DEFINITIONS = (type, FunctionType, BuiltinFunctionType)
_IPYTHON_NAMES = ("_", "_exit_code")
_WIDEST_NUMBER = 16


class Session(NamedTuple):
    """What became of the variables that were not entries yet."""

    taken: list[Outcome]
    replaced: list[str]  # Those of them whose names had other data kept under them.
    skipped: dict[str, str]  # With the reason for each.
    definitions: list[str]  # The functions and classes, which are left to their cells, as modules are.


def _require_replaceable(entry: Entry) -> None:
    require_same_module(entry, "__main__")
    if entry.is_waiting:
        raise Error(
            f"An earlier {entry.name} is waiting from before the restart, and keeping this variable would discard "
            f"it. %gpu restore {as_word(entry.name)} binds it in place of the variable, and "
            f"%gpu free {as_word(entry.name)} discards it; "
            "or rename the variable."
        )


def _was_declared_with_flag(entry: Entry | None) -> bool:
    return entry is not None and entry.lineage.was_asked_for


def _is_superseded(entry: Entry | None) -> bool:
    """Whether this is a kept entry with memory of its own, whose variable now holds something else."""
    return entry is not None and entry.kept and not entry.is_bound() and entry.nbytes() > 0


def _is_users_name(name: str) -> bool:
    return name.isidentifier() and name not in _IPYTHON_NAMES and not is_inserted_name(name)


def _is_import(value: object) -> bool:
    """The workspace counts as one. It is told by name, since a reload replaces its class."""
    return issubclass(type(value), ModuleType) or type(value).__name__ == "GPUWorkspace"


def _is_definition(name: str, value: object) -> bool:
    """A ufunc, a kernel or a decorated function is of no function type, but bears the name of its variable."""
    kind = type(value)
    if issubclass(kind, _DEFINITIONS) or kind.__module__ in ("typing", "__future__"):
        return True
    try:
        return callable(value) and getattr(value, "__name__", None) == name
    except Exception:  # Its `__getattr__` may raise anything.
        return False


def _is_lone_array(namespace: Namespace, name: str, xp: Any) -> bool:
    """Whether this is an `xp` array that nothing would tell from a copy, as nothing else refers to its memory."""
    if type(namespace[name]) is not xp.ndarray or not conversion.becomes_arrays(namespace[name]):
        return False
    if not _is_laid_out_plainly(namespace[name]):
        return False
    return bool(private_arrays([namespace[name]], collections.Counter([identity(namespace[name])])))


def _is_laid_out_plainly(array: Any) -> bool:
    flags = array.flags
    return (flags.c_contiguous or flags.f_contiguous) and getattr(flags, "writeable", True) and array.dtype.isnative


class Keeping:
    def __init__(
        self,
        store: Store,
        backend: LazyBackend,
        variables: Callable[[], Namespace],
        placer: Placer,
        results: Results,
        intake: Intake,
        turns: Turns,
    ) -> None:
        self._store = store
        self._backend = backend
        self._variables = variables
        self._placer = placer
        self._results = results
        self._intake = intake
        self._turns = turns

    def keep(self, names: list[str], namespace: Namespace, as_object: bool) -> Iterator[Outcome]:
        """Each variable is taken as if it had been written into the entry of that name. One refusal refuses all."""
        flags = {name: as_object or _was_declared_with_flag(self._store.entry(name)) for name in names}
        for name in names:
            self._check(name, namespace, flags[name])
        for name in models_first(names, namespace.__getitem__):
            with (turn := threading.Lock()):
                self._turns.take([name], turn)
                aliases = [other for other, value in self._variables().items() if value is namespace[name]]
                outcome = self._commit(self._placed(name, namespace, flags[name]), namespace)
                if outcome.entry.is_object:  # If it was built anew, its other names must not be left with the old one.
                    namespace.update(dict.fromkeys(aliases, outcome.value))
            yield outcome

    def _check(self, name: str, namespace: Namespace, as_object: bool) -> None:
        self._backend().require_no_fatal_error()
        if not as_object:
            conversion.refuse_slip(name, namespace[name])
        if as_object or not conversion.becomes_arrays(namespace[name]):
            self._intake.take_apart(name, namespace[name])
        if (old := self._store.entry(name)) is not None:
            _require_replaceable(old)

    def _placed(self, name: str, namespace: Namespace, as_object: bool) -> Result:
        backend = self._backend()
        allocation = foreign.allocation_of(namespace[name]) if backend.name == "cuda" else None
        device = backend.current_device() if allocation is None or allocation.device is None else allocation.device
        declaration = Declaration((name,), "", "__main__", as_object=as_object)
        return self._placer.run(device, lambda p: self._results.place(p, declaration, [name], [namespace[name]]))[0]

    def _commit(self, result: Result, namespace: Namespace) -> Outcome:
        """The entry goes on having the declaration that its name had, if any."""
        name, old = result.name, self._store.entry(result.name)
        origin, state = (Origin(None, "__main__"), None) if old is None else (old.origin, old.out_of_date)
        if isinstance(result.content, list):
            status = "copied in and kept"
        else:
            status = "taken in and kept"
            lineage = result.content.lineage._replace(was_asked_for=_was_declared_with_flag(old))
            result = result._replace(content=result.content._replace(lineage=lineage))
        if _is_superseded(old):
            status += f" (it replaces the earlier kept {name}, and whatever was written to that)"
        declaration = Declaration((name,), "", "__main__", keep=True, namespace=namespace)
        return self._results.commit(declaration, [result], origin, [name], state, status)[0]

    def keep_session(self, namespace: Namespace) -> Session:
        """Take in every variable that is not an entry yet, as it is. One that fails does not hold up the rest."""
        self._backend().require_no_fatal_error()
        session, names = Session([], [], {}, []), list[str]()
        for name in list(filter(_is_users_name, self._variables())):
            entry = self._store.entry(name)
            if not (_is_import(namespace[name]) or (entry and entry.is_exactly(namespace[name]))):
                (session.definitions if _is_definition(name, namespace[name]) else names).append(name)
        for name in models_first(names, namespace.__getitem__):
            with (turn := threading.Lock()):
                self._turns.take([name], turn)
                replaces = _is_superseded(self._store.entry(name))
                try:
                    session.taken.append(self._keep_as_it_is(name, namespace))
                    session.replaced.extend([name] if replaces else [])
                except MemoryError:
                    session.skipped[name] = "there is no room for it"
                except Unstorable as error:
                    session.skipped[name] = str(error).rpartition(". ")[0]  # Its last sentence is general advice.
                except Error as error:
                    session.skipped[name] = str(error)
        return session

    def _keep_as_it_is(self, name: str, namespace: Namespace) -> Outcome:
        old = self._store.entry(name)
        if old is not None:
            self._require_no_loss(old, namespace[name])
        if not _was_declared_with_flag(old) and _is_lone_array(namespace, name, self._backend().xp):
            return self._commit(self._placed(name, namespace, as_object=False), namespace)
        return self._commit(self._results.place_as_it_is(name, namespace[name]), namespace)

    def _require_no_loss(self, old: Entry, value: object) -> None:
        """The user named no variable, so has not asked for any entry to be given up."""
        require_same_module(old, "__main__")
        name = old.name
        if old.is_waiting and not self._is_recorded_as(old, value):
            raise Error(f"an earlier one is waiting. %gpu restore {name} binds that, and %gpu free {name} discards it")
        holds_data = any(member.layout.nbytes > _WIDEST_NUMBER for member in old.members)
        if old.kept and holds_data and type(value) in SCALARS:  # As after `model = None`, or a loop over `x`.
            raise Error(f"it would replace the data that is kept under this name. %gpu free {name} gives that up")

    def _is_recorded_as(self, entry: Entry, value: object) -> bool:
        """So it is with a setting whose cell has run again since the restart."""
        if entry.members:
            return False
        return self._intake.take_apart(entry.name, value).skeleton == entry.recording.skeleton
