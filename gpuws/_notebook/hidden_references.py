"""Letting go of those hidden references that lead to certain arrays."""

import weakref
from collections.abc import Callable
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from .._memory import foreign
from .._memory.backend import Array
from .._process import identity
from .._values.holders.links import is_one_of
from .._values.holders.search import Root, Search, SearchScope
from . import history

_PLAIN = (type(None), bool, int, float, complex, str, bytes)
_MOST_INERT = 10_000


def _is_inert(value: object) -> bool:
    """Whether dropping a value is sure to run no code of the user's: it is only arrays and built-in containers."""
    parts: list[Any] = [value]
    for part in parts:  # The list grows as the loop runs.
        kind: Any = type(part)
        if family := foreign.family_of(kind):
            has_callback = any(reference.__callback__ for reference in weakref.getweakrefs(part))
            if kind is not family.base or has_callback or foreign.allocation_of(part) is None:
                return False
        elif is_one_of(kind, (list, tuple, dict)) and len(parts) < _MOST_INERT:
            parts += [*kind.__iter__(part), *(kind.values(part) if kind is dict else ())]
        elif not is_one_of(kind, _PLAIN):
            return False
    return True


class HiddenReferences:
    def __init__(self, shell: InteractiveShell, scope: SearchScope) -> None:
        self._shell = shell
        self._scope = scope

    def release(self, wanted: Callable[[Array], bool], shared_too: bool = False, only_inert: bool = False) -> int:
        """Return how many wanted arrays were reached. `shared_too` includes the variables of a traceback's closures."""
        slots = [
            (slot.value, slot.release)
            for slot in history.slots(self._shell)
            if slot.release and (shared_too or not slot.shared) and (not only_inert or _is_inert(slot.value))
        ]
        roots = [Root(str(index), value) for index, (value, _) in enumerate(slots)]
        arrays: set[int] = set()
        # A search follows only the shortest ways to an object, so a longer one shows in the next round.
        while chains := Search(self._scope).chains(roots, lambda array: wanted(array) or None):
            arrays.update(identity(chain.array) for chain in chains)
            found = {chain.root.label for chain in chains}
            for label in found:
                slots[int(label)][1]()
            roots = [root for root in roots if root.label not in found]
        return len(arrays)
