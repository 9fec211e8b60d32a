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
from collections.abc import Iterable, Iterator, Mapping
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
_PYTHONS_SEED_CALL = re.compile(r"^[^#\n]*(?<![\w.])random\.seed\([^)]", re.MULTILINE)


@dataclass
class Seeding:
    variable: object  # The core of a generator in a variable. Another one under the same name has nothing of this.
    seed: str | None = None  # The last that it was seen to have.
    token: str | None = None  # Stands for the last time that it was seeded. None if it never was.
    first_state: bytes = b""  # As it was first seen with this seed.
    last_state: bytes = b""
    unseeded_state: bytes | None = None  # Before a cell that may seed it for the first time. That would move it.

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
        if key != kinds.PYTHON and stream.may_hide_seed():
            _seedings()[key].renew()
    known, shown, heard = _seedings()[key], stream.seed(), _heard().pop(key, None)
    if heard is not None or (known.unseeded_state is not None and known.unseeded_state != stream.state()):
        known.unseeded_state = None
        known.renew()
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
    calls = [name for name in _names_called(_NOT_PLAIN_CODE.sub("", source), namespace) if "seed" in name.lower()]
    for key, stream in kinds.global_streams().items():
        known = look_at(key, stream)
        is_suspect = known.token is None and any(_may_seed(name, key, namespace) for name in calls)
        known.unseeded_state = stream.state() if is_suspect else None
    for key, known in _seedings().items():
        if known.token is not None and any(_may_seed(name, key, namespace) for name in calls):
            known.renew()
    return bool(calls)


def note_earlier_cells(cells: Iterable[str]) -> None:
    """Call when the extension is loaded. Unlike NumPy's, Python's generator does not show that it was ever seeded."""
    stream = kinds.global_streams().get(kinds.PYTHON)
    known = stream and look_at(kinds.PYTHON, stream)
    if known and known.token is None and any(map(_PYTHONS_SEED_CALL.search, cells)):
        known.renew()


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


def _may_seed(function: str, key: str, namespace: Mapping[str, Any]) -> bool:
    """Whether this call could seed that generator unheard. `set_seed` or `seed_everything` may seed any."""
    if key.startswith(kinds.VARIABLE):
        return True
    if function.startswith("manual_seed"):
        return key.startswith(kinds.TORCH)
    if function == "seed":  # Only a function that was imported by that name gets past `hearing_seeds`.
        return key.startswith(kinds.CUPY) or (callable(namespace.get("seed")) and not key.startswith(kinds.TORCH))
    return True
