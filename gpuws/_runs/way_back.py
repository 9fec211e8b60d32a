"""Bringing the notebook back to a run's last save.

The cell's imports and definitions run first, since the variables may be of its classes. Then the variables are put
back. Each header on the way into the loop is then evaluated as it first was: what it read is put back to that earlier
moment, and so is the random state. At the loop, all of that is put back to the save once more, and the random state
comes last.
"""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from .._errors import Error
from .._values.adapters import figures
from .._values.generators import global_state
from . import obstacles, process_settings
from .attempts import Attempt, Save
from .bars import is_bar, move_bar, put_back_tasks
from .cell import Cell
from .draws import workers_watched
from .iterators import BadShortcut, Loop, OtherItems, Setting, State, without_shortcuts
from .originals import is_original
from .selection import FIGURES, TASKS
from .variables import Variables, take_place_of, was_saved

DEFINITIONS, HEADERS = "(definitions)", "(headers)"  # They are saved beside the variables.

_ABSENT = object()


@dataclass
class Header:
    """How the header of a loop or a `with` statement was evaluated, and how far the loop has come. It is stored."""

    names: list[str] = field(default_factory=list)  # The variables that it reaches.
    atoms: dict[str, Any] = field(default_factory=dict)  # Those of them that are numbers or text.
    copy: str | None = None  # The label of the checkpoint of the others.
    marks: dict[str, int] = field(default_factory=dict)
    random_state: dict[str, Any] = field(default_factory=dict)
    is_again: bool = False  # It has to be evaluated again, as what it gave cannot be stored.
    count: int = 0  # The items that the loop has taken.
    states: list[State] = field(default_factory=list)


class WayBack:
    """`is_accepted` says that the cell, or what it reads, may have changed since the save."""

    def __init__(self, attempt: Attempt, last: Save, cell: Cell, variables: Variables, is_accepted: bool) -> None:
        self.definitions: dict[int, dict[str, Any]] = {}  # In the order in which they ran, with the atoms they read.
        self.defined: dict[str, object] = {}  # What they have bound.
        self.headers: dict[int, Header] = {}
        self._attempt, self._last, self._cell, self._variables = attempt, last, cell, variables
        self._is_accepted, self._changed = is_accepted, attempt.changed()
        self._earlier = cell if last.source == cell.source else Cell(last.source)
        self._numbers = cell.counterparts(self._earlier)
        self._old_numbers = {new: old for old, new in self._numbers.items()}
        self.loop = -1 if last.loop is None else self._find_loop(last.loop)
        self._to_make = self._renumbered(dict.fromkeys(last.remade))
        self._rewound: dict[str, Any] = {}  # The variables that have gone back further than the save.
        self._extras: dict[str, Any] = {}
        self._random_state = global_state.capture() | last.random_state

    def _renumbered(self, by_number: dict[int, Any]) -> dict[int, Any]:
        return {self._numbers[old]: value for old, value in by_number.items() if old in self._numbers}

    def _find_loop(self, old: int) -> int:
        loop, loops = self._numbers.get(old), list(map(self._numbers.get, self._earlier.loops_round(old)))
        if loop not in self._cell.loops or loops != self._cell.loops_round(loop):
            raise Error(
                f"The run {self._attempt.name} stopped at {self._last.where}, and the cell no longer has those loops. "
                f"Undo that edit, or discard the run with %gpu free {self._attempt.name}."
            )
        return loop

    def put_back(self, names: Iterable[str] | None = None) -> None:
        """Of the variables that the run had changed, these or all."""
        is_whole, label = names is None, self._attempt.label("last")
        names = self._changed if names is None else set(names)
        variables, saved = self._variables, self._attempt.saved("last")
        if is_whole:  # The cell may have bound one to the value that it had.
            names = names | (self._cell.binds & saved.keys()) - variables.namespace.keys()
        ran = self._renumbered(variables.put_back(label, (), [DEFINITIONS])[DEFINITIONS])
        added = self._cell.definitions_before(None if self._last.loop is None else self.loop)
        self.definitions = {number: {} for number in added if number not in ran} | ran
        settings = list(filter(process_settings.is_setting, names))
        variables.put_back(label, settings)  # An import may depend on them.
        for number in sorted(self.definitions, key=lambda number: not self._cell.is_import(number)):
            atoms = self._still_its_own(self.definitions[number])
            variables.put_back(label, names & self._cell.read_when_defined(number) - atoms.keys())
            with self._bound(atoms):
                exec(self._cell.compiled_alone(number), variables.namespace)
            self.defined |= variables.values(self._cell.bound_by(number))
        variables.put_back(label, settings if self.definitions else ())  # Now those of what has been imported.
        self._extras = variables.put_back(label, names, [HEADERS, FIGURES, TASKS] if is_whole else [HEADERS])
        stored = self._extras.pop(HEADERS, {})
        self.headers = self._renumbered({number: Header(**fields) for number, fields in stored.items()})
        self._to_make |= {
            n: None for n, first in self.headers.items() if first.is_again and self._cell.is_assignment(n)
        }
        variables.unbind(name for name in names - saved.keys() - self.defined.keys() if not is_original(name))

    def _still_its_own(self, atoms: dict[str, Any]) -> dict[str, Any]:
        """A constant that the user has changed, and then accepted the run, keeps its new value."""
        return {name: atom for name, atom in atoms.items() if name in self._changed or not self._is_accepted}

    @contextlib.contextmanager
    def _bound(self, atoms: dict[str, Any]) -> Iterator[None]:
        namespace = self._variables.namespace
        present = self._variables.values(atoms)
        namespace.update(atoms)
        try:
            yield
        finally:
            for name in (name for name in atoms if namespace.get(name) is atoms[name]):
                del namespace[name]
                namespace.update({name: present[name]} if name in present else {})

    def generators(self, number: int) -> dict[str, object]:
        return self._variables.inputs(self._cell.header_text(number)).generators()

    def _make_tools(self, before: int) -> None:
        for number in sorted(number for number in self._to_make if number < before):
            del self._to_make[number]
            first = self.rewind(number) if number in self.headers else None
            with self._watching_workers(number, first):
                exec(self._cell.compiled_alone(number), self._variables.namespace)

    def _watching_workers(self, number: int, first: Header | None) -> contextlib.AbstractContextManager[None]:
        values = list(self._variables.values(first.names).values()) if first else []
        return workers_watched(values, self.generators(number) if first else {})

    def rewind(self, number: int) -> Header | None:
        """Make ready for a header to be evaluated. None for one that the cell did not have."""
        self._make_tools(before=number)
        if (first := self.headers.get(number)) is not None and (first.is_again or self._is_edited(number)):
            variables, atoms = self._variables, self._still_its_own(first.atoms)
            # What a generator changes is put back to the save too, whether or not that differs from this moment.
            names = self._changed.intersection(first.names) | atoms.keys()
            names |= set() if first.copy is None or self._is_accepted else self._attempt.changed_since(first.copy)
            self._rewound = {name: variables.get(name, _ABSENT) for name in names} | self._rewound
            variables.bind(atoms)
            if first.copy is not None:
                variables.bind(self._objects_in(first.copy, names))
                variables.put_back(first.copy, names)
            self._move_tools(first.marks)
            global_state.restore(first.random_state, self.generators(number))
        return first

    def _objects_in(self, label: str, names: set[str]) -> dict[str, Any]:
        """The header must get the very objects that it had, since it may change them and others may see that."""
        known = [*self._variables.originals.of(self._attempt.name, names).items(), *self._rewound.items()]
        saved = self._attempt.saved(label.removeprefix(self._attempt.label("")))
        wanted = names & saved.keys()
        return {name: value for name, value in known if name in wanted and was_saved(value, saved[name])}

    def _is_edited(self, number: int) -> bool:
        if not self._is_accepted:
            return False
        atoms = self.headers[number].atoms
        constants = atoms.keys() - self._changed
        is_same = self._earlier.header_text(self._old_numbers[number]) == self._cell.header_text(number)
        return not is_same or any(self._variables.get(name) != atoms[name] for name in constants)

    def loop_again(self, number: int, setting: Setting) -> Loop:
        first, is_edited = self.headers[number], self._is_edited(number)
        states, first.states = first.states, []
        if not (first.is_again or is_edited):
            return Loop(states[0]["whole"], setting._replace(done=0))
        with self._watching_workers(number, first):
            iterable = eval(self._cell.compiled_alone(number), self._variables.namespace)
        states = [state if "marks" in state else {} for state in states] if is_edited else states
        try:
            return Loop(iterable, setting._replace(is_checked=not self._is_accepted), states)
        except BadShortcut:
            first.states = without_shortcuts(states)
            self.rewind(number)
            return self.loop_again(number, setting)
        except OtherItems:
            name = self._attempt.name
            raise Error(
                f"The iterable of {setting.title} does not give the items that it gave before, so the run {name} "
                "cannot go on exactly. It may draw from a generator with no seed, or depend on what the loop changes. "
                "Run one of these once, and then this again:\n"
                f"    %gpu free {name}  # Start over.\n"
                f"    %gpu restore {name}  # Pass over as many items, whatever they are."
            ) from None

    def arrive(self) -> None:
        variables, saved = self._variables, self._attempt.saved("last")
        variables.unbind(name for name, value in self._rewound.items() if value is _ABSENT)
        variables.bind({name: value for name, value in self._rewound.items() if value is not _ABSENT})
        entered = [n for n, first in self.headers.items() if first.is_again and not self._cell.is_assignment(n)]
        targets = {name for number in entered for name in self._cell.bound_again_by(number)} & saved.keys()
        held = [take_place_of(saved[name], variables.get(name), is_equal=False) for name in targets]
        originals = filter(is_original, saved) if self._rewound else ()
        variables.put_back(self._attempt.label("last"), {*self._rewound, *targets, *originals, *self._disturbed()})
        del held
        self._make_tools(before=len(self._cell.statements))
        variables.put_back(self._attempt.label("last"), [n for n in self._changed if "." in n and self._is_astray(n)])
        self._move_tools(self._last.marks)
        for name, progress in variables.values(tasks := self._extras.pop(TASKS, {})).items():
            put_back_tasks(progress, tasks[name])
        figures.reopen(self._extras.pop(FIGURES, {}))
        self._rewound = {}
        global_state.restore(self._random_state)

    def _disturbed(self) -> set[str]:
        """What the headers have just changed, although at the save it was as the run had found it."""
        read = {name for first in self.headers.values() if first.is_again and first.copy for name in first.names}
        unchanged = () if self._is_accepted else read - self._rewound.keys()
        return self._variables.differing_from(self._attempt.label("last"), unchanged) if unchanged else set()

    def _is_astray(self, part: str) -> bool:
        """Whether it is a part of a trainer that has only just been made."""
        return self._cell.assignment_of(part.partition(".")[0]) is not None

    def _move_tools(self, marks: dict[str, int]) -> None:
        for name, tool in self._variables.values(marks).items():
            if is_bar(tool):
                move_bar(tool, marks[name])
            elif obstacles.is_file(tool) and not tool.closed:
                tool.seek(marks[name])
