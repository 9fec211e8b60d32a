"""Remembering each generator's seed, and when it was last seeded.

Many draws hide a seed, and setting the same seed again leaves no trace. So the generators are looked at before each
cell, and the cell's code is searched for calls that seed. While such a cell runs, Python's and NumPy's seeds are heard.
"""

import contextlib
import functools
import operator
import os
import random
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import numpy as np

from ..._origins import codes_in, is_library_file
from ..._process import once
from ..call_hooks import listening
from . import global_state, kinds
from .host_streams import NumpyStream, PythonStream
from .stream import Stream, chosen

_NOT_PLAIN_CODE = re.compile(r"\A\s*%%gpu.*|^\s*%gpu[^\n]*|#[^\n]*", re.MULTILINE | re.DOTALL)


@dataclass
class Seeding:
    variable: object  # The core of a generator in a variable. Another one under the same name has nothing of this.
    seed: str | None = None  # The last that it was seen to have.
    token: str | None = None  # Stands for the last time that it was seeded. None if it never was.
    first_state: bytes = b""  # As it was first seen with this seed.
    last_state: bytes = b""

    def renew(self) -> None:
        self.token = os.urandom(4).hex()


def _seedings() -> dict[str, Seeding]:
    return once("seedings", dict)


def _heard() -> dict[str, object]:
    """The last seed that a generator was given since it was looked at."""
    return once("seeds heard", dict)


def look_at(key: str, stream: Stream) -> Seeding:
    variable = stream.core if key.startswith(kinds.VARIABLE) else None
    if key not in _seedings() or _seedings()[key].variable is not variable:
        _seedings()[key] = Seeding(variable)
        if variable is not None and stream.may_hide_seed():
            _seedings()[key].renew()
    known, shown = _seedings()[key], stream.seed()
    heard = _heard().pop(key, None)
    if shown is None:
        known.seed = name_of(key, heard) or known.seed
    state = b"" if shown is None else stream.state()
    has_gone_back = shown and state != known.last_state and (state == known.first_state or stream.is_at_seed())
    if shown is not None and (shown != known.seed or has_gone_back):
        known.seed, known.first_state = shown, state
        known.renew()
    known.last_state = state
    return known


def moment() -> dict[str, Any]:
    """The position of each global generator, with the token of its last seeding. It is plain data."""
    streams = kinds.global_streams()
    return {key: [at, look_at(key, streams[key]).token] for key, at in global_state.capture().items()}


def go_back(earlier: dict[str, Any], since: dict[str, Any]) -> None:
    """Undo what happened between two moments, to the generators that have been neither used nor seeded after them."""
    now = moment()
    earlier = {key: each for key, each in earlier.items() if key in now and now[key] == since.get(key)}
    global_state.restore({key: at for key, (at, _) in earlier.items()})
    for key, stream in kinds.global_streams().items():
        if key in earlier:
            look_at(key, stream).token = earlier[key][1]


def note_seeds(source: str, namespace: Mapping[str, Any]) -> bool:
    """Call before each cell. Returns whether its plain code may seed. Declarations and runs are watched instead."""
    seeded = _seeded_by(source, namespace)
    for known in seeded:
        if known.variable is None or known.token is not None:
            known.renew()
    return bool(seeded)


def note_earlier_seeds(source: str, namespace: Mapping[str, Any]) -> bool:
    """The same for all the cells so far, when the extension is loaded. After a reload they are no news."""
    seeded = _seeded_by(source, namespace)
    for known in seeded:
        if known.variable is None and known.token is None:
            known.renew()
    return bool(seeded)


def _seeded_by(source: str, namespace: Mapping[str, Any]) -> list[Seeding]:
    for key, stream in kinds.global_streams().items():
        look_at(key, stream)
    calls = [name for name in _names_called(_NOT_PLAIN_CODE.sub("", source), namespace) if "seed" in name.lower()]
    return [known for key, known in _seedings().items() if any(_may_seed(name, key) for name in calls)]


def name_of(key: str, seed: Any) -> str | None:
    """What Python's or NumPy's global generator shows when it has just been given this seed."""
    if key == kinds.PYTHON and isinstance(seed, int):
        return PythonStream(random.Random(seed)).seed()
    if key == kinds.NUMPY and isinstance(seed, int | np.integer) and chosen(int(seed)):
        return NumpyStream(np.random.RandomState(seed)).seed()
    return None


@contextlib.contextmanager
def hearing_seeds() -> Iterator[None]:
    """Surround a cell that may seed, as its own draws could hide the seed. It may do that in every iteration."""
    with contextlib.ExitStack() as stack:
        for key, module, restores in (kinds.PYTHON, random, "setstate"), (kinds.NUMPY, np.random, "set_state"):
            stack.enter_context(listening(module, "seed", functools.partial(operator.setitem, _heard(), key)))
            stack.enter_context(listening(module, restores, functools.partial(_heard().pop, key)))
        yield


def _names_called(source: str, namespace: Mapping[str, Any]) -> list[str]:
    """With all the names in the user's functions among them."""
    names = list(seen := set(re.findall(r"\b(\w+)\(", source)))
    for name in names:  # The list grows as the loop runs.
        function = namespace.get(name)
        if type(function) is FunctionType and not is_library_file(function.__code__.co_filename):
            inner = {each for code in codes_in(function.__code__) for each in code.co_names} - seen
            seen |= inner
            names += (each for each in inner if callable(namespace.get(each, print)))  # Not a variable, `seed = 0`.
    return names


def _may_seed(function: str, key: str) -> bool:
    """`manual_seed` is PyTorch's, `seed` is the others', and `set_seed` or `seed_everything` may seed any."""
    if key.startswith(kinds.VARIABLE) or not (function == "seed" or function.startswith("manual_seed")):
        return True
    return key.startswith(kinds.TORCH) != (function == "seed")
