"""Fingerprinting one thing that a declaration reads: its plain data, the objects in that, and the code in either."""

import collections
import dataclasses
import functools
import inspect
import itertools
import marshal
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import BuiltinFunctionType, CodeType, FunctionType, MappingProxyType, ModuleType, SimpleNamespace
from typing import Any, Literal, NamedTuple

import xxhash

from ... import _origins as origins
from ..._entries import file_stamps
from ..._entries.signature import Fingerprint
from ..._memory import foreign
from ..._memory.backend import Backend
from ..._process import identity, once
from ..._values import code
from ..._values.adapters import modules
from ..._values.canonical import Comparer
from ..._values.code import notebook_behind, own_variables
from ..._values.digest import Digester, Summary, is_immutable, sum_of, type_name
from ..._values.generators.kinds import is_generator_type
from ..._values.pickling import own_attributes
from ..._values.reducer import SCALARS
from ..._values.regions import Elements
from ..file_reads import files_behind
from . import methods, syntax
from .resolver import Input, Lookup
from .syntax import Reads

# Where a change counts. Data that code holds, such as a default argument, is part of that code.
Part = Literal["value", "state", "code"]

_CONTAINERS = (list, tuple, set, frozenset, dict, collections.deque, collections.UserDict, MappingProxyType)
_PLAIN_TYPES = (
    int,
    float,
    str,
    bytes,
    bytearray,
    SimpleNamespace,
    functools.partial,
    BuiltinFunctionType,
    *_CONTAINERS,
)
_PLAIN_NAMES = {"argparse.Namespace", "os._Environ"}


@dataclasses.dataclass
class SharedState:
    """What the readings of one survey share."""

    backend: Backend
    namespace: Mapping[str, Any] | None
    live_classes: frozenset[tuple[str, str]]
    called: set[str] | None  # Methods that count although nothing names them. None for all.

    def __post_init__(self) -> None:
        self.named: set[str] = set()  # The attributes that any code which may run names.
        self.named_directly: frozenset[str] = frozenset()  # By the surveyed text itself.
        self.members: list[tuple[str, Any]] = []  # Of the user's classes that it reaches.
        self.libraries: set[str] = set()  # The top-level packages of the libraries' modules and objects that are read.
        self.comparer = Comparer()
        self._sums: dict[int, tuple[object, tuple[int, bool]]] = {}

    def sum_of(self, owner: object, elements: Elements) -> tuple[int, bool]:
        if identity(owner) not in self._sums:
            self._sums[identity(owner)] = (owner, sum_of(elements, self.backend.checksum))
        return self._sums[identity(owner)][1]

    def lookup(self, reads: Reads, scope: Mapping[str, Any]) -> Lookup:
        """For following some code's reads. It also notes the attributes and libraries that the code names."""
        self.named |= reads.attributes
        self.libraries.update(name.partition(".")[0] for name in reads.imports)
        self.notice_libraries(scope.get(root) for root in {read.root for read in reads.paths})
        return Lookup(scope, reads.rebound, self.backend.xp)

    def notice_libraries(self, values: Iterable[object]) -> None:
        self.libraries.update(*map(origins.packages_of, values))

    def clear(self) -> None:
        self._sums.clear()
        self.members.clear()
        self.comparer = Comparer()


class Call(NamedTuple):
    """A function of the notebook's that the declaration may call. Its globals are inputs in their own right."""

    reads: Reads
    scope: Mapping[str, Any]
    is_guess: bool  # It is a method that may well not run.


class _Task(NamedTuple):
    value: Any
    part: Part
    is_guess: bool = False


class _Member(NamedTuple):
    name: str
    value: Any
    is_of_live_class: bool
    is_of_called_class: bool


def _is_object(kind: type) -> bool:
    """Anything but plain data: numbers, text, arrays, and containers and records of these."""
    if issubclass(kind, _PLAIN_TYPES) or foreign.family_of(kind) or is_immutable(kind):
        return False
    is_record = type_name(kind) in _PLAIN_NAMES or dataclasses.is_dataclass(kind)
    return not is_record or modules.is_module_type(kind)


def _is_users_function(value: object) -> bool:
    return type(value) is FunctionType and not origins.is_library_file(value.__code__.co_filename)


def _has_only_identity(value: object) -> bool:
    """An iterator is among these: it moves on with each evaluation, so its state would explain nothing."""
    kind = type(value)
    is_iterator = any("__next__" in vars(base) for base in kind.__mro__)
    return kind is object or is_iterator or kind.__module__.partition(".")[0] == "gpuws" or foreign.is_handle(value)


def _hides_its_files(kind: type) -> bool:
    """A plan that native code reads files for later, and whose paths no traversal finds."""
    return issubclass(kind, origins.library_class("polars", "LazyFrame"))


def _digest(facts: Any) -> str:
    return xxhash.xxh3_64_hexdigest(marshal.dumps(facts, 2)) if facts else ""


def _process_token() -> str:
    return once("process token", lambda: os.urandom(8).hex())


def is_of_this_process(variable_id: str) -> bool:
    return variable_id.startswith(_process_token())


def _id_of(value: object) -> str:
    """An address alone could pass to the object's successor, so it serves only where a weak reference cannot."""
    numbers: dict[int, tuple[object, int]] = once("object numbers", dict)
    if (key := identity(value)) not in numbers and type(value).__weakrefoffset__:
        watch = weakref.ref(value, functools.partial(numbers.pop, key))
        numbers[key] = (watch, next(once("object counter", itertools.count)))
    return f"{_process_token()} {numbers[key][1] if key in numbers else key}"


class Reading:
    """One input, taken apart. It holds what it found, so it must not outlive its survey."""

    def __init__(self, found: Input, variable: object, shared: SharedState, is_guess: bool) -> None:
        self.label, self.value = found.label, found.value
        is_data = not (type(variable) in SCALARS or isinstance(variable, ModuleType | FunctionType))
        self.variable_id = _id_of(variable) if is_data else ""
        self.is_librarys = isinstance(variable, ModuleType) and origins.is_library_module(variable.__name__)
        self.arrays: list[object] = []  # Of any library, and wherever they are in the input.
        self.objects: list[object] = []  # The outermost ones, comparable or not.
        self.generators: list[object] = []
        self.texts: list[str] = []
        self.files: set[str] = set()  # Behind its open handles.
        self.unreached: list[_Member] = []  # Nothing has named them yet.
        self._from_library, self._shared, self._is_guess = found.is_from_library, shared, is_guess
        self._facts: dict[Part, list[object]] = {"value": [], "state": [], "code": []}
        self._unsummed: dict[Part, list[tuple[object, Elements]]] = {"value": [], "state": [], "code": []}
        self._is_partial = False
        self._digesters: dict[tuple[Part, bool], Digester] = {}
        self._tasks: collections.deque[_Task] = collections.deque()
        self._calls: list[Call] = []
        self._seen_code: dict[int, object] = {}
        if type(self.value) in (bool, int, float):  # The commonest input needs no traversal.
            self._facts["value"].append(self.value)
        else:
            self._tasks.append(_Task(found.part_read(), "value"))

    def fingerprint(self, with_contents: bool = True) -> Fingerprint:
        """Ask only when the survey is complete. Without contents, only arrays that are part of code are read."""
        if not with_contents or not (self._unsummed["value"] or self._facts["state"]):
            return self._outline
        contents = _digest(self._sums("value")) + _digest(self._facts["state"] + self._sums("state"))
        return self._outline._replace(contents=contents)

    def data_digest(self) -> str:
        now = self.fingerprint()
        return f"{now.outline} {now.contents}"

    def code_as_released(self) -> str:
        """As in what ff8cd85 stored, where docstrings and layout counted."""
        return self._code_digest(origins.code_digest)

    @functools.cached_property
    def _outline(self) -> Fingerprint:
        outline, logic = _digest(self._facts["value"]), self._code_digest(origins.logic_digest)
        return Fingerprint(self.label, outline, "", logic, self._is_partial, variable_id=self.variable_id)

    def _code_digest(self, digest: Callable[[CodeType], str]) -> str:
        facts = [digest(fact) if isinstance(fact, CodeType) else fact for fact in self._facts["code"]]
        return _digest(facts + self._sums("code"))

    def _sums(self, part: Part) -> list[object]:
        return [self._shared.sum_of(*array) for array in self._unsummed[part]]

    def advance(self) -> Iterator[Call]:
        """Read all that has been reached so far. Call it again whenever more attributes have been named."""
        while self._tasks or self._reach_members():
            self._add(self._tasks.popleft())
            while self._calls:
                yield self._calls.pop(0)

    def _add(self, task: _Task) -> None:
        plain = self._summarise([task.value], task, is_plain=True)
        # A library's own objects, such as its global generator, are not the user's inputs.
        if plain is None or not plain.set_aside or self._from_library:
            return
        batches = collections.defaultdict(list)
        for value in plain.set_aside:
            batches[type(value)].append(value)
        inner = task._replace(part="code" if task.part == "code" else "state")
        for batch in batches.values():
            if is_generator_type(type(batch[0])):
                self._add_generators(batch, task)
            elif isinstance(batch[0], origins.library_class("h5py", "HLObject")):  # The file behind it is stamped.
                self._facts[inner.part].append([(os.fspath(item.file.filename), item.name) for item in batch if item])
                self.files |= files_behind(batch)
                self.objects += batch
            elif _has_only_identity(batch[0]):
                self._give_up(batch, task)
            elif summary := self._summarise(batch, inner, is_plain=False):
                self.objects += [] if task.part == "code" else batch
                self._add_generators(summary.set_aside, task)

    def _add_generators(self, generators: list[object], task: _Task) -> None:
        if self._shared.namespace is None:  # Nothing watches the draws of a function that is given to the API.
            self._give_up(generators, task)
        else:
            self.generators += generators

    def _give_up(self, values: list[object], task: _Task) -> None:
        if task.part != "code" and not self._from_library:
            self._is_partial = True
            self.objects += values
            for kind in dict.fromkeys(map(type, values)):
                self._add_class(kind)
            # One lock or open file must not hide the other attributes of the user's own object.
            own = [value for value in values if not origins.is_library_module(type(value).__module__)]
            for attributes in filter(None, map(own_attributes, filter(self._is_new, own))):
                self._tasks += [_Task([name, item], "state", task.is_guess) for name, item in attributes.items()]

    def _summarise(self, roots: list[object], task: _Task, is_plain: bool) -> Summary | None:
        if (task.part, is_plain) not in self._digesters:
            sets_aside = _is_object if is_plain else is_generator_type
            self._digesters[task.part, is_plain] = Digester(sets_aside, self._shared.comparer)
        try:
            summary = self._digesters[task.part, is_plain].summarise(roots)
        except MemoryError:
            raise
        except Exception:
            self._give_up(roots, task)
            return None
        stamps = list(map(file_stamps.file_stamp, summary.mapped_files))
        self._facts[task.part] += [summary.structure.digest(), summary.values.digest(), stamps]
        if summary.definitions:  # In an object, which function it holds is state, as an activation is a model's.
            self._facts["state" if task.part == "state" else "code"].append(summary.names.digest())
        self._unsummed[task.part] += summary.arrays
        self._is_partial |= (summary.is_partial or any(map(_hides_its_files, summary.kinds))) and task.part != "code"
        self.arrays += [*(array for array, _ in summary.arrays), *summary.small_arrays]
        self.texts += summary.texts
        self._shared.notice_libraries([*summary.kinds, *summary.definitions, *set(map(type, summary.set_aside))])
        for kind in summary.kinds:
            self._add_class(kind)
        for definition in summary.definitions:
            self._add_definition(definition, task)
        return summary

    def definitions(self) -> Iterable[object]:
        """The functions, classes and modules that it has come across, and perhaps some other objects."""
        return self._seen_code.values()

    def _is_new(self, definition: object) -> bool:
        is_new = identity(definition) not in self._seen_code
        self._seen_code[identity(definition)] = definition
        return is_new

    def _add_definition(self, definition: Any, task: _Task) -> None:
        kind = type(definition)
        if issubclass(kind, type):
            self._add_class(definition, is_called=True)
        elif not self._is_new(definition):
            return
        elif issubclass(kind, ModuleType):
            if not origins.is_library_module(definition.__name__):
                contents = {name: item for name, item in vars(definition).items() if not name.startswith("__")}
                self._tasks.append(_Task(contents, "code", task.is_guess))
        elif _is_users_function(definition):
            self._add_function(definition, task)
        elif (wrapped := code.wrapped_by(definition)) is not None:
            registry = inspect.getattr_static(definition, "registry", None)  # Of a singledispatch function.
            overloads = list(registry.values()) if isinstance(registry, MappingProxyType) else []
            if kind is not FunctionType:  # A custom derivative of JAX's has its rules as attributes.
                attributes = (own_attributes(definition) or {}).values()
                overloads += (each for each in attributes if each is not wrapped and _is_users_function(each))
            if code.is_function(wrapped) and not overloads:
                self._add_definition(wrapped, task)
            else:
                self._tasks.append(task._replace(value=[wrapped, *overloads]))
        elif kind is FunctionType and not self._from_library and code.current_version(definition) is None:
            # A library made it to order, as optax does with a learning rate.
            self._tasks.append(task._replace(value=code.captured_by(definition)))

    def _add_function(self, function: FunctionType, task: _Task) -> None:
        self._facts["code"].append(function.__code__)
        scope, captured = function.__globals__, code.captured_by(function)
        in_notebook = notebook_behind(scope) is self._shared.namespace
        # A module's file may no longer be the source of the code that was loaded from it.
        found = syntax.of_function(function.__code__, function.__code__.co_filename if in_notebook else None)
        self._shared.named |= found.attributes
        held: list[object] = [value for value in (function.__defaults__, function.__kwdefaults__) if value]
        if in_notebook:
            if own := own_variables(scope, sorted(found.globals)):  # They are to it what a closure's are.
                captured += own.values()
                paths = tuple(read for read in found.paths if read.root not in own)
                found = found._replace(paths=paths, rebound=found.rebound.union(own))
            self._calls.append(Call(found, notebook_behind(scope), task.is_guess or self._is_guess))
        else:
            lookup = self._shared.lookup(found, scope)
            self.texts += filter(None, map(lookup.text, found.texts))
            for reached in filter(None, map(lookup.follow, found.paths)):
                if not reached.is_from_library or not _is_object(type(reached.value)):
                    held.append(reached.value)
            relative = (f"{scope.get('__package__')}.{name}" for name in found.imports)
            held += [module for _, module in origins.users_modules(found.imports.union(relative))]
        if held:
            self._tasks.append(_Task(held, "code", task.is_guess))
        if captured:
            self._tasks.append(_Task(captured, task.part if in_notebook else "code", task.is_guess))

    def _add_class(self, kind: type, is_called: bool = False) -> None:
        if kind.__module__ == "builtins" or not self._is_new(kind):
            return
        is_live = (kind.__module__, kind.__qualname__) in self._shared.live_classes
        self._shared.members += (members := methods.members_of(kind))
        self.unreached += [_Member(name, value, is_live, is_called) for name, value in members]

    def _reach_members(self) -> bool:
        """Take on the members of classes that some code has now named. True if there are any."""
        shared, waiting, self.unreached = self._shared, self.unreached, []
        for member in waiting:
            name, value, is_live, is_called = member
            if (
                shared.called is None
                or name in shared.called
                or methods.may_be_used(name, value, shared.named, is_live)
            ):
                surely_runs = name in shared.named_directly or (is_called and name == "__init__")
                self._tasks.append(_Task([name, value], "code", not surely_runs))
            else:
                self.unreached.append(member)
        return bool(self._tasks)

    def clear(self) -> None:
        self.value = None
        for held in (self.arrays, self.objects, self.generators, self.unreached, self._tasks, self._calls):
            held.clear()
        for table in (self._unsummed, self._digesters, self._seen_code):
            table.clear()
