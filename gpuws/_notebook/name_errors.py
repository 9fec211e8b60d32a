"""Giving the line that mends a NameError, where gpuws knows it."""

from typing import Any

from .._entries.store import Store
from .._units import as_word

_ONLY_IN_DECLARATIONS = {"xp": "from gpuws import xp", "gpuws": "import gpuws"}


def explain_after_cell(store: Store, result: Any) -> None:
    """The exception is the user's own, so the remedy is printed under its traceback."""
    error = getattr(result, "error_in_exec", None)
    if type(error) is not NameError or not (name := error.name):
        return
    store.refresh()
    entry = store.entry(name)
    if entry is not None and (entry.is_waiting or entry.kept):
        state = "is waiting from before a restart" if entry.is_waiting else "is kept, but has no variable"
        print(f"gpuws: {name} {state}. To bind it, run: %gpu restore {as_word(name)}")
    elif name in _ONLY_IN_DECLARATIONS:
        print(f"gpuws: only declarations have {name} without an import. Run: {_ONLY_IN_DECLARATIONS[name]}")
