"""Remembering each generator's seed, and when it was last seeded.

Many draws hide a seed, and setting the same seed again leaves no trace. So the generators are looked at before each
cell, and the cell's code is searched for calls that seed.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from ..._origins import codes_in, is_library_file
from ..._process import once
from . import global_state, kinds
from .stream import Stream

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


def look_at(key: str, stream: Stream) -> Seeding:
    variable = stream.core if key.startswith(kinds.VARIABLE) else None
    if key not in _seedings() or _seedings()[key].variable is not variable:
        _seedings()[key] = Seeding(variable)
    known, shown = _seedings()[key], stream.seed()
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


def note_seeds(source: str, namespace: Mapping[str, Any]) -> None:
    """Call before each cell. What a declaration or a resume cell does to a generator is watched instead."""
    for key, stream in kinds.global_streams().items():
        look_at(key, stream)
    for name in _names_called(_NOT_PLAIN_CODE.sub("", source), namespace):
        for key, known in _seedings().items() if "seed" in name.lower() else ():
            if _may_seed(name, key) and (known.variable is None or known.seed is not None):
                known.renew()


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
