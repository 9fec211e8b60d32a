"""The notebook's variables, as a run saves them and puts them back."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from .._declarations.cell_inputs import CellInputs, Code
from .._entries.entry import Entry, Namespace
from .._entries.reach import reach_from
from .._entries.recorder import Recorder
from .._entries.session import Session
from .._entries.store import Store
from .._memory.selection import LazyBackend
from .._saved.checkpoints import Checkpoints
from .._units import is_name
from .._values import object_ids
from .._values.digest import fingerprint
from .._values.header import header_of
from .._values.reducer import SCALARS
from .._values.skeleton import Unstorable, take_apart
from . import attributes, process_settings, trainers
from .cell import Cell
from .originals import Originals, is_original

_ABSENT: Any = object()


class Chosen(NamedTuple):
    """What goes into one save."""

    entries: list[Entry]
    values: dict[str, Any]


class Variables:
    """A name with a dot stands for a part of something that is itself never saved.

    That is a trainer, as in `trainer.model`; a class, a function or a module; or the process, for its settings.
    """

    def __init__(
        self,
        session: Session,
        visible: Callable[[], Namespace],
        store: Store,
        backend: LazyBackend,
        recorder: Recorder,
        checkpoints: Checkpoints,
    ) -> None:
        self.originals = Originals()
        self._session = session
        self.visible = visible  # Gives the variables without IPython's own.
        self._store = store
        self._backend = backend
        self._recorder = recorder
        self._checkpoints = checkpoints

    @property
    def namespace(self) -> Namespace:
        return self._session.namespace or {}

    @property
    def session_start(self) -> float:
        return self._session.started

    def inputs(self, source: str, namespace: Namespace | None = None) -> CellInputs:
        return CellInputs(source, namespace or self.namespace, self._backend())

    def inputs_of_cell(self, cell: Cell) -> CellInputs:
        """A variable that the cell may leave as it is counts as read, since later cells get that value."""
        hidden = (cell.binds - cell.surely_own) | cell.words_in_magics()
        return self.inputs("\n".join([*sorted(filter(is_name, hidden)), cell.plain_text()]))

    def get(self, name: str, default: Any = None) -> Any:
        if is_original(name):
            return self.originals.get(name, default)
        if "." not in name:
            return self.namespace.get(name, default)
        if process_settings.is_setting(name):
            return process_settings.read(name, default)
        holder, part = attributes.holder_of(name, self.namespace)
        return (trainers.parts_of(holder) or attributes.fields_of(holder)).get(part, default)

    def bind(self, values: Mapping[str, Any]) -> None:
        """A part whose holder is not there is passed over."""
        for name, value in values.items():
            if "." not in name:
                self.namespace[name] = value
            elif process_settings.is_setting(name):
                process_settings.write(name, value)
            elif self.get(name, _ABSENT) is not value:
                holder, part = attributes.holder_of(name, self.namespace)
                if attributes.is_holder(holder) or trainers.parts_of(holder):
                    setattr(holder, part, value)

    def unbind(self, names: Iterable[str]) -> None:
        for name in self.values(names):
            if "." not in name:
                del self.namespace[name]
            elif process_settings.is_setting(name):
                process_settings.unset(name)
            elif attributes.is_holder((place := attributes.holder_of(name, self.namespace))[0]):
                delattr(*place)

    def attributes_of(self, code: Code) -> attributes.Attributes:
        return attributes.Attributes(code.definitions, code.names(), self.namespace)

    def values(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: value for name in names if (value := self.get(name, _ABSENT)) is not _ABSENT}

    def digest(self, value: object) -> str | None:
        """Equal for equal contents, in any process. None if they cannot be read."""
        try:
            return fingerprint(value, self._backend().checksum)
        except Unstorable:
            return None

    def fingerprints(self, names: Iterable[str]) -> dict[str, str]:
        return {name: self.digest(value) or "" for name, value in self.values(names).items()}

    def require_storable(self, names: Iterable[str]) -> None:
        for name, value in self.values(names).items():
            take_apart(value, name)

    def entry_of(self, name: str) -> Entry | None:
        """The entry that the variable holds."""
        entry = self._store.entry(name)
        return entry if entry and entry.state == "live" and entry.is_exactly(self.get(name)) else None

    def reached_entries(self, values: Mapping[str, Any]) -> list[str]:
        """The variables of the entries that these values lead to, as an optimizer leads to its model."""
        return [entry.name for entry in self._reached(values) if self.entry_of(entry.name)]

    def hidden_entries(self, names: Iterable[str], ordinary: Container[str]) -> list[Entry]:
        """Those that these variables lead to, and whose own names hold other values or are saved as `ordinary`."""
        live = (entry for entry in self._store.current() if entry.state == "live")
        hidden = {entry for entry in live if entry.name in ordinary or not self.entry_of(entry.name)}
        return [entry for entry in self._reached(self.values(names)) if entry in hidden] if hidden else []

    def _reached(self, values: Mapping[str, Any]) -> list[Entry]:
        entries = self._recorder.entries_in(reach_from(list(values.values()))) if self._store.current() else []
        return self._checkpoints.with_sharers(e for e in entries if e.state == "live" and not e.checkpoint)

    def choose(self, values: Mapping[str, Any]) -> Chosen:
        """What is attached or lies on a cluster cannot change here."""
        entries = {name: entry for name in values if (entry := self.entry_of(name))}
        own = [entry for entry in entries.values() if not entry.attached and not entry.spread]
        return Chosen(own, {name: value for name, value in values.items() if name not in entries})

    def differing_from(self, label: str, names: Iterable[str]) -> set[str]:
        """Those of the variables that a checkpoint has otherwise."""
        saved = self._checkpoints.digests_in(label)
        if not (values := self.values(saved.keys() & names)):
            return set()
        now = self._checkpoints.survey(*self.choose(values)).digests
        return {name for name in now if now[name] != saved[name]}

    def put_back(self, label: str, names: Iterable[str], extras: Iterable[str] = ()) -> dict[str, Any]:
        """Returns the `extras`, which are saved values that are no variables."""
        copy = self._checkpoints.find(label)
        saved = {entry.name for entry in copy.entries} if copy else set()
        names, extras = sorted(saved.intersection(names)), sorted(saved.intersection(extras))
        if not names and not extras:
            return {}
        parts = [name for name in names if "." in name]
        self.namespace.update(self.values(parts))
        try:
            with _outside_inference_mode():
                self._checkpoints.put_back(label, names + extras, random_state=False, alone=True)
        finally:
            others = {name: self.namespace.pop(name) for name in parts + extras if name in self.namespace}
        self.bind({name: others[name] for name in parts if not is_original(name)})
        return others


@contextlib.contextmanager
def _outside_inference_mode() -> Iterator[None]:
    """A tensor that is made in that mode could never be trained."""
    torch = sys.modules.get("torch")
    with torch.inference_mode(False) if torch and torch.is_inference_mode_enabled() else contextlib.nullcontext():
        yield


def is_code(value: object) -> bool:
    """A closure may hold data."""
    return inspect.ismodule(value) or inspect.isclass(value) or (inspect.isfunction(value) and not value.__closure__)


def take_place_of(saved: Entry, value: object, *, is_equal: bool) -> object:
    """Give a value the ids of a saved one, so that later saves of that one are put back into it.

    Run All makes an optimizer or a list anew, and other variables may hold the new one, or its parts. If the two are
    equal, their parts correspond in the order of their pickles. Otherwise only the values themselves are paired.
    The result holds the ids of lists and dicts, for as long as it is held.
    """
    old = header_of(saved.recording.skeleton)
    if not saved.is_object or type(value).__name__ != saved.recording.kind:
        return None
    old_containers = list(old.containers().values())
    if is_equal:
        parts = take_apart(value, saved.name)
        new = header_of(parts.skeleton)
        nodes = [list(filter(None, header.nodes)) + [node for _, node in header.storages] for header in (old, new)]
        if len(nodes[0]) == len(nodes[1]) and len(old_containers) == len(parts.containers.by_id):
            for old_node, live in [(each, object_ids.find(node)) for each, node in zip(*nodes, strict=True)]:
                if live is not None and object_ids.find(old_node) is not live:
                    object_ids.register(old_node, live)
            containers = dict(zip(old_containers, parts.containers.by_id.values(), strict=True))
            return object_ids.rename_containers(containers)
    if old.root_node is not None:
        object_ids.register(old.root_node, value)
    elif object_ids.is_built_in(value) and old_containers:
        return object_ids.rename_containers({old_containers[0]: value})
    return None


def was_saved(value: object, saved: Entry) -> bool:
    """Whether this is the very object that was saved, or has taken its place."""
    header = header_of(saved.recording.skeleton)
    if object_ids.is_built_in(value):
        root = list(header.containers().values())[:1]
        return any(each is value for each in object_ids.find_containers(root).values())
    return header.root_node is not None and header.root_node == object_ids.known_id(value)


def is_atom(value: object) -> bool:
    """It cannot change, so a reference to it is as good as a copy."""
    return all(map(is_atom, value)) if type(value) is tuple else type(value) in SCALARS
