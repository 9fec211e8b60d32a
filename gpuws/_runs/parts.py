"""The attributes and settings that one execution of a cell may change."""

from collections.abc import Container, Iterable, Iterator

from .._declarations.cell_inputs import CellInputs, Code
from .._process import identity
from . import attributes, obstacles, process_settings
from .iterators import can_store
from .variables import Variables


class Parts:
    """Made when the execution begins. The cell makes the variables in `own` anew."""

    def __init__(self, variables: Variables, code: Code, own: Container[str]) -> None:
        self._variables = variables
        self._attributes = variables.attributes_of(code)
        self._attributes.forget(own)
        self._holders = self._attributes.holders()
        self._storable: dict[str, tuple[int, bool]] = {}  # By attribute, for the value with this identity.
        self.settings = process_settings.made_by(code.codes)
        self.found = set(variables.values(self.settings | self._attributes.names()))

    def __contains__(self, name: str) -> bool:
        return name in self.found or name in self.settings or name in self._storable

    def to_save(self, definitions: Iterable[object]) -> set[str]:
        """With those of the cell's own `definitions`. A module's connection or lock is left out, to be made again."""
        self._attributes.add(definitions)
        values = self._variables.values(self._attributes.names())
        for name, value in values.items():
            if name not in self._storable or self._storable[name][0] != identity(value):
                # An iterator is refused rather than left out, and a file is flushed.
                is_taken = isinstance(value, Iterator) or obstacles.is_tool(value) or can_store(value)
                self._storable[name] = identity(value), is_taken
        return self.settings | {name for name in values if self._storable[name][1]}

    def added(self, names: Iterable[str]) -> set[str]:
        """Those that the cell has added to the process, or to a class, function or module that it found."""
        new = {name for name in names if name in self} - self.found
        holders = {name: attributes.holder_of(name, self._variables.namespace)[0] for name in new - self.settings}
        return {name for name in new if name in self.settings or identity(holders[name]) in self._holders}

    def reached_by(self, header: CellInputs, definitions: Iterable[object]) -> set[str]:
        """A header depends on the settings whether or not it names them."""
        if not (names := self.to_save(definitions)) - self.settings:
            return names
        return self.settings | (names & self._variables.attributes_of(header.code()).names())
