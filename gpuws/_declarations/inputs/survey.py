"""Gathering all that a declaration or a cell reads, through the notebook's functions too."""

import collections
import re
from collections.abc import Iterable, Mapping
from types import CodeType
from typing import Any, Self

from ... import _origins as origins
from ..._memory import foreign
from ..._memory.backend import Backend
from ..._process import identity, once
from ..._values.adapters import tensors
from . import checkouts, methods
from .readings import Call, Reading, SharedState
from .resolver import Input, Lookup
from .syntax import Extent, Read, Reads

_READS_ANYTHING = ("eval", "exec", "globals")
_ANYTHING = once("whatever eval reads", object)  # It has no contents, and so cannot be compared.
_MOST_TEXTS = 10_000
_ROOT_NAME = re.compile(r"\w*")


def root_of(key: str) -> str:
    """The variable with which an input's key starts, as `cfg` in `cfg.sizes[0]`."""
    root: str = _ROOT_NAME.findall(key)[0]
    return root


class Survey:
    """It holds the user's values until its `with` block ends. It reads no array until a fingerprint is asked for.

    Of `live_classes`, by module and name, only what constructs an instance counts. `called` are methods that count
    although no code names them, or None for all. The inputs with `unopened_keys` are the caller's to compare.
    """

    def __init__(
        self,
        backend: Backend,
        namespace: Mapping[str, Any] | None,
        live_classes: Iterable[tuple[str, str]] = (),
        called: Iterable[str] | None = (),
        unopened_keys: Iterable[str] = (),
    ) -> None:
        self.namespace = namespace
        self.inputs: dict[str, Input] = {}
        self.readings: dict[str, Reading] = {}  # Of those that are opened.
        self.own_keys: set[str] = set()  # Those at which a name that is being declared is read.
        self.own_in_functions: set[str] = set()  # Those of them that only a function mentions.
        self._shared = SharedState(backend, namespace, frozenset(live_classes), None if called is None else {*called})
        self.libraries = self._shared.libraries
        self._unopened_keys = frozenset(unopened_keys)
        self._own_names: frozenset[str] = frozenset()
        self._places: dict[str, tuple[Lookup, Read]] = {}
        self._distinct: dict[tuple[str, int, Extent], Reading] = {}
        self._unread: collections.deque[Reading] = collections.deque()
        self._spellings: list[tuple[Lookup, Reads]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Let go of the user's values now, rather than at the next collection."""
        for reading in self._distinct.values():
            reading.clear()
        for held in (self.inputs, self.readings, self._distinct, self._unread, self._shared):
            held.clear()

    def add_value(self, label: str, value: object) -> None:
        self._add_input(label, Input(label, value))
        self._read_on()

    def add_code(self, names: Iterable[str], reads: Reads, scope: Mapping[str, Any]) -> None:
        """`names` are those that it declares."""
        self._own_names, self._shared.named_directly = frozenset(names), reads.attributes
        self._add_reads(Call(reads, scope, is_guess=False))
        self._read_on()
        if "grad" in self._shared.named:
            self._add_gradients()
        for package, digest in checkouts.digests_of(self.libraries):
            self._add_input(f"from {package}", Input(package, digest))
        self._read_on()
        self.own_in_functions = self.own_keys - {read.key for read in reads.paths}

    def _add_gradients(self) -> None:
        """They are no part of a tensor's contents, and count only for code that asks for them."""
        for key, reading in list(self.readings.items()):
            if key not in self.own_keys and (found := list(filter(tensors.is_tensor, reading.arrays))):
                own = ([foreign.gradient_of(each), *tensors.hooks_of(each)] for each in found)
                state = _ANYTHING if any(map(foreign.has_graph, found)) else list(own)
                self._add_input(f"{key}'s gradients", Input(f"the gradients of {reading.label}", state))

    def _read_on(self) -> None:
        """A function that is seen late may name a method of a class that was seen early, so it goes in rounds."""
        guesses: collections.deque[Call] = collections.deque()  # They come last, as a sure call may reach the same.
        named = len(self._shared.named)
        while self._unread or guesses:
            if not self._unread:
                self._add_reads(guesses.popleft())
            else:
                for call in self._unread.popleft().advance():
                    (guesses.append if call.is_guess else self._add_reads)(call)
            if not self._unread and len(self._shared.named) > named:
                named = len(self._shared.named)
                self._unread += (reading for reading in self._distinct.values() if reading.unreached)

    def _add_reads(self, call: Call) -> None:
        reads, scope = call.reads, call.scope
        lookup = self._shared.lookup(reads, scope)
        self._spellings.append((lookup, reads))
        for read in reads.paths:
            # In code that may not run, a mention of the name being declared is not taken for a read of it.
            if (is_own := read.root in self._own_names) and (call.is_guess or read.is_guess):
                continue
            if not is_own:
                self._places.setdefault(read.key, (lookup, read))
            key = read.key
            if (found := lookup.follow(read)) is None:
                continue
            if key in self.inputs and self.inputs[key].label != found.label:  # In `a[i]`, the `i` may be a local.
                key = f"{key} ({found.label})"
            if key not in self.inputs:
                self.own_keys.update([key] if is_own else [])
                self._add_input(key, found, scope[read.root], call.is_guess)
        for name, module in origins.users_modules(reads.imports):
            self._add_input(f"import {name}", Input(name, module))
        for name in _READS_ANYTHING:
            if name in reads.globals and name not in scope:
                self._add_input(f"{name}()", Input(f"what {name}() reads", _ANYTHING))

    def _add_input(self, key: str, found: Input, variable: object = None, is_guess: bool = False) -> None:
        """A value that is reached in several ways, as by `model.encode` and `model.decode`, is read once."""
        self.inputs[key] = found
        if key not in self._unopened_keys:
            if (same := (found.label, identity(found.value), found.extent)) not in self._distinct:
                self._distinct[same] = Reading(found, variable, self._shared, is_guess)
                self._unread.append(self._distinct[same])
            self.readings[key] = self._distinct[same]

    def leave_out(self, keys: Iterable[str]) -> None:
        for key in keys:
            self.readings.pop(key, None)
            self.inputs.pop(key, None)

    def inputs_now(self) -> dict[str, Input]:
        """What the reads of other names lead to now. It opens nothing, and may be asked after the `with` block."""
        now = ((key, lookup.follow(read)) for key, (lookup, read) in self._places.items())
        return {key: found for key, found in now if found is not None}

    @property
    def generators(self) -> dict[str, object]:
        """The random generators in the inputs, by label. Their states are in no fingerprint."""
        return {
            reading.label if generator is reading.value else f"generator {number} in {reading.label}": generator
            for reading in self.readings.values()
            for number, generator in enumerate(reading.generators, 1)
        }

    def unnamed_methods(self) -> dict[CodeType, str]:
        """The user's methods that it reaches and does not name. Only running it shows if they count."""
        codes = ((methods.code_to_watch(*member, self._shared.named), member[0]) for member in self._shared.members)
        return {code: name for code, name in codes if code is not None}

    def possible_paths(self) -> set[str]:
        """The texts in the code and its inputs, and the files behind the handles among those."""
        met = [text for reading in self._distinct.values() for text in reading.texts]
        spelled = (lookup.text(node) for lookup, reads in self._spellings for node in reads.texts)
        behind = (path for reading in self.readings.values() for path in reading.files)
        return {*met[:_MOST_TEXTS], *filter(None, spelled), *behind}
