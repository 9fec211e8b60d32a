"""Gathering all that one declaration reads, through the notebook's functions too."""

import collections
import re
from collections.abc import Iterable, Mapping
from types import CodeType
from typing import Any

from ... import _origins as origins
from ..._memory.backend import Backend
from ..._process import identity, once
from . import class_members
from .fingerprints import Call, Reading, SharedState
from .resolver import Found, Lookup
from .syntax import Extent, Reads

_READS_ANYTHING = ("eval", "exec", "globals")
_ANYTHING = once("whatever eval reads", object)  # It has no contents, and so is never checked.
_MOST_TEXTS = 10_000
_ROOT_NAME = re.compile(r"\w*")


def root_of(key: str) -> str:
    """The variable with which an input's key starts, as `cfg` in `cfg.sizes[0]`."""
    root: str = _ROOT_NAME.findall(key)[0]
    return root


class Survey:
    """It reads no array until a fingerprint is asked for. Set its options before adding to it."""

    def __init__(self, backend: Backend, namespace: Mapping[str, Any] | None) -> None:
        self.backend = backend
        self.namespace = namespace
        # Options. The first holds the classes, by module and name, of which only what constructs an instance counts.
        self.live_classes: Iterable[tuple[str, str]] = ()
        self.called_methods: Iterable[str] = ()  # They count although no code names them.
        self.unopened_keys: Iterable[str] = ()  # Inputs that the caller compares in a way of its own.
        self.readings: dict[str, Reading] = {}
        self.unopened: dict[str, Found] = {}
        self.own_in_functions: set[str] = set()  # Keys at which a function mentions a name being declared.
        self._shared = SharedState(backend, namespace)
        self.libraries = self._shared.libraries
        self._own_names: frozenset[str] = frozenset()
        self._own_keys: dict[str, str] = {}
        self._distinct: dict[tuple[str, int, Extent], Reading] = {}
        self._unread: collections.deque[Reading] = collections.deque()
        self._spellings: list[tuple[Lookup, Reads]] = []

    def add_value(self, label: str, value: object) -> None:
        self._add_reading(label, Found(label, value))
        self._read_on()

    def add_declaration(self, names: Iterable[str], found: Reads, scope: Mapping[str, Any]) -> None:
        self._own_names, self._shared.named_attributes = frozenset(names), found.attributes
        self._shared.live_classes = frozenset(self.live_classes)
        self._shared.called_methods = frozenset(self.called_methods)
        self._add_reads(Call(found, scope, is_guess=False))
        self._read_on()
        self.own_in_functions = self._own_keys.keys() - {read.key for read in found.paths}

    def _read_on(self) -> None:
        """A function that is seen late may mention a method of a class that was seen early, so it goes in rounds."""
        guesses: collections.deque[Call] = collections.deque()  # They come last, as a sure call may reach the same.
        mentioned = len(self._shared.attributes)
        while self._unread or guesses:
            if not self._unread:
                self._add_reads(guesses.popleft())
            else:
                for call in self._unread.popleft().advance():
                    (guesses.append if call.is_guess else self._add_reads)(call)
            if not self._unread and len(self._shared.attributes) > mentioned:
                mentioned = len(self._shared.attributes)
                self._unread += (reading for reading in self._distinct.values() if reading.has_unreached_members)

    def _add_reads(self, call: Call) -> None:
        found, scope, xp = call.reads, call.scope, self.backend.xp
        self._spellings.append((Lookup(scope, found.rebound, xp), found))
        for read, extent, reached in self._shared.follow(found, scope):
            # In code that may not run, a mention of the array being declared is not taken for a read of it.
            is_own = read.root in self._own_names
            if read.key in self.readings or (is_own and call.is_guess):
                continue
            if is_own:
                self._own_keys[read.key] = read.root
            if read.key in self.unopened_keys:
                self.unopened[read.key] = reached
            else:
                self._add_reading(read.key, reached, scope[read.root], extent, call.is_guess)
        for name, module in origins.users_modules(found.imports):
            self._add_reading(f"import {name}", Found(name, module))
        for name in _READS_ANYTHING:
            if name in found.globals and name not in scope:
                self._add_reading(name, Found(f"what {name}() reads", _ANYTHING))

    def _add_reading(
        self, key: str, found: Found, variable: object = None, extent: Extent = "all", is_guess: bool = False
    ) -> None:
        """A value that is reached in several ways, as by `model.encode` and `model.decode`, is read once."""
        same = (found.label, identity(found.value), extent)
        if same not in self._distinct:
            self._distinct[same] = Reading(found, variable, extent, self._shared, is_guess)
            self._unread.append(self._distinct[same])
        self.readings[key] = self._distinct[same]

    @property
    def generators(self) -> dict[str, object]:
        """The random generators in the inputs, by label. Their states are in no fingerprint."""
        return {
            reading.label if generator is reading.value else f"generator {number} in {reading.label}": generator
            for reading in self.readings.values()
            for number, generator in enumerate(reading.generators, 1)
        }

    @property
    def uncomparable(self) -> list[object]:
        """The objects in the inputs that were not taken apart."""
        return [value for reading in self.readings.values() for value in reading.handles]

    def unnamed_methods(self) -> dict[CodeType, str]:
        """The user's methods that the declaration reaches and does not name. Only running it shows if they count."""
        shared = self._shared
        codes = ((class_members.unnamed_code(*member, shared.attributes), member[0]) for member in shared.members)
        return {code: name for code, name in codes if code is not None}

    @property
    def has_objects(self) -> bool:
        """Whether any input is more than plain data. Even an object that can be compared may hold an open file."""
        return any(reading.objects for reading in self.readings.values())

    @property
    def own_names_read(self) -> set[str]:
        """Like `own_roots`, whatever has been left out since."""
        return set(self._own_keys.values())

    def own_roots(self) -> set[str]:
        """The names being declared that are also read."""
        return {root for key, root in self._own_keys.items() if key in self.readings or key in self.unopened}

    def leave_out(self, keys: Iterable[str]) -> None:
        for key in keys:
            self.readings.pop(key, None)

    def possible_paths(self) -> set[str]:
        met = [text for reading in self._distinct.values() for text in reading.texts]
        spelled = (lookup.text(node) for lookup, found in self._spellings for node in found.texts)
        return {*met[:_MOST_TEXTS], *filter(None, spelled)}

    def close(self) -> None:
        """Let go of the user's values now, rather than at the next collection."""
        for reading in self._distinct.values():
            reading.clear()
        for held in (self.readings, self.unopened, self._distinct, self._unread, self._spellings, self._shared):
            held.clear()
