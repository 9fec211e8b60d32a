"""The objects that a run's variables held when it began.

A cell may change a list and then bind its name to another, while a second variable still holds the first. So an
original is saved too, under a name of its own, for as long as anything else holds it. Nothing is kept alive for that.
"""

import sys
import weakref
from collections.abc import Container, Iterable, Mapping
from typing import Any

from .._process import identity
from .._values import object_ids
from .._values.object_ids import Containers

_MARK = ".(before "


def is_original(name: str) -> bool:
    return _MARK in name


def _name_for(run: str, variable: str) -> str:
    return f"{variable}{_MARK}{run})"


class Originals:
    def __init__(self) -> None:
        # By run and variable. A list or a dict has to be held, which also keeps its id the same in all saves.
        self._known: dict[str, dict[str, weakref.ref[Any] | Containers]] = {}

    def remember(self, run: str, values: Mapping[str, Any]) -> None:
        known: dict[str, weakref.ref[Any] | Containers] = {}
        for name, value in values.items():
            if object_ids.is_built_in(value):
                known[name] = object_ids.name_containers(name, [value])
            elif type(value).__weakrefoffset__ and "." not in name:
                known[name] = weakref.ref(value)
        self._known[run] = known  # Only now, or a list that was known already would lose its id.

    def of(self, run: str, variables: Iterable[str]) -> dict[str, Any]:
        """By variable, those that are alive."""
        links = {name: link for name in variables if (link := self._known.get(run, {}).get(name))}
        found = {n: link() if callable(link) else next(iter(link.by_id.values()), None) for n, link in links.items()}
        return {name: value for name, value in found.items() if value is not None}

    def get(self, name: str, default: Any) -> Any:
        variable, _, run = name.removesuffix(")").partition(_MARK)
        return self.of(run, [variable]).get(variable, default)

    def still_held(self, run: str, rebound: Container[str]) -> dict[str, Any]:
        """Those of the rebound variables, by the names under which they are saved. The others are let go."""
        known = self._known.get(run, {})
        for name, link in list(known.items()):
            if name in rebound and not callable(link) and not _has_other_holders(link):
                known[name] = Containers(name, {})
        return {_name_for(run, name): value for name, value in self.of(run, known).items() if name in rebound}

    def settle(self, run: str, values: Mapping[str, Any]) -> list[str]:
        """The run has left these values. Returns the variables that it has rebound, and forgets the rest."""
        known = self._known.get(run, {})
        same = {name for name, value in self.of(run, known).items() if values.get(name) is value}
        self._known[run] = {name: link for name, link in known.items() if name not in same}
        self.still_held(run, known)
        return [name for name in known if name not in same]

    def forget(self, run: str) -> None:
        self._known.pop(run, None)


def _has_other_holders(table: Containers) -> bool:
    by_id = table.by_id
    return any(sys.getrefcount(by_id[key]) - 1 > object_ids.times_held(identity(by_id[key])) for key in by_id)
