"""Noticing which variables were deleted or rebound, without holding any of their values."""

from itertools import compress
from operator import ne

from .._entries.entry import Namespace
from .._process import identity
from .history import is_history_name


class NamespaceWatch:
    """Runs after every cell, so the unchanged case is a few C loops over the names."""

    def __init__(self, namespace: Namespace) -> None:
        self._namespace = namespace
        self._keys: list[str] = []
        self._names: list[str] = []  # The keys that are not IPython's history.
        self._identities: list[int] = []
        self._types: list[type] = []

    def changes(self) -> dict[str, type]:
        """Each name that changed since the last call, with the type that it had. A new name had None."""
        keys, get = list(self._namespace), self._namespace.get
        identities = list(map(identity, map(get, self._names)))
        changed = {}
        if identities != self._identities:
            for index in compress(range(len(identities)), map(ne, identities, self._identities)):
                changed[self._names[index]] = self._types[index]
                self._types[index] = type(get(self._names[index]))
            self._identities = identities
        only_grew = keys[: len(self._keys)] == self._keys
        new = keys[len(self._keys) :] if only_grew else self._forget_deleted(keys)
        self._keys = keys
        for name in new:
            if isinstance(name, str) and not is_history_name(name):
                changed.setdefault(name, type(None))
                self._names.append(name)
                self._identities.append(identity(get(name)))
                self._types.append(type(get(name)))
        return changed

    def _forget_deleted(self, keys: list[str]) -> list[str]:
        present, known = set(keys), set(self._keys)
        stays = list(map(present.__contains__, self._names))
        self._names = list(compress(self._names, stays))
        self._identities = list(compress(self._identities, stays))
        self._types = list(compress(self._types, stays))
        return [key for key in keys if key not in known]
