"""Noticing a change to what a cell reads and a save cannot take, as far as that can be looked into."""

from collections.abc import Collection

from .._declarations.cell_inputs import CellInputs
from .._entries.signature import Signature
from .variables import Variables


class UnsavedWatch:
    """It holds none of the values."""

    def __init__(self, variables: Variables, names: Collection[str]) -> None:
        self._variables = variables
        self._plain = [name for name in names if "." not in name]
        self._parts = {f"part{number}": name for number, name in enumerate(names) if "." in name}
        self._as_found = [_signature(inputs) for inputs in self._inputs()]

    def _inputs(self) -> list[CellInputs]:
        """No expression need lead to a module's object, so the parts get a namespace of their own."""
        variables, inputs = self._variables, []
        if self._plain:
            inputs.append(variables.inputs("\n".join(self._plain)))
        if self._parts:
            namespace = {alias: variables.get(name) for alias, name in self._parts.items()}
            inputs.append(variables.inputs("\n".join(self._parts), namespace))
        return inputs

    def changed(self) -> set[str]:
        pairs = zip(self._inputs(), self._as_found, strict=True)
        roots = {change.variable for inputs, old in pairs for change in inputs.changes(old) if change.kind == "data"}
        return {self._parts.get(root, root) for root in roots}


def _signature(inputs: CellInputs) -> Signature:
    with inputs.watching() as watch:
        return watch.as_found
