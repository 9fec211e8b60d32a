"""The globals of code that was written inside a declaration."""

from collections.abc import Iterable
from typing import Any


class Scope(dict[str, Any]):
    """Holds a declaration's own variables, and finds every other name in the notebook as it is now."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        super().__init__()
        self.notebook = namespace

    def __missing__(self, name: str) -> Any:
        return self.notebook[name]

    def __contains__(self, name: object) -> bool:
        """cloudpickle sends along only the globals that are `in` a function's, as when a lambda goes to Dask."""
        return self.has_own(name) or name in self.notebook

    def has_own(self, name: object) -> bool:
        return super().__contains__(name)


def notebook_behind(scope: dict[str, Any]) -> dict[str, Any]:
    """The namespace that a `Scope` falls back on. Any other globals stand for themselves."""
    return getattr(scope, "notebook", scope)


def own_variables(scope: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Those of `names` that code in a `Scope` finds there, and would not find the same in the notebook."""
    notebook = notebook_behind(scope)
    present = (name for name in names if dict.__contains__(scope, name))
    return {name: scope[name] for name in present if name not in notebook or scope[name] is not notebook[name]}
