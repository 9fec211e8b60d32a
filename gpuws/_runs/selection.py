"""Choosing what each save of a run takes, and refusing a run that a save would not bring back whole."""

import contextlib
import inspect
import os
import queue
import re
import weakref
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from .._declarations.cell_inputs import CellInputs
from .._errors import Error
from .._memory import foreign
from .._origins import is_inserted_name, library_class
from .._process import identity
from .._values.adapters import figures
from .._values.adapters.modules import calls_compiled_in_place, is_trainer, users_hooks
from .._values.header import header_of
from .._values.skeleton import Unstorable, take_apart
from . import obstacles, outputs, trainers
from .bars import is_bar, tasks_of
from .cell import Cell, overwriting_refusal
from .iterators import can_store
from .originals import is_original
from .parts import Parts
from .unsaved import UnsavedWatch
from .variables import Variables, is_code

# These are saved beside the variables.
FIGURES = "(figures)"  # Those that the cell has open in pyplot, by number.
TASKS = "(tasks)"  # Those of its progress bars, by variable.


class Place(NamedTuple):
    """Where in the cell a save is taken. The default is its end."""

    loop: int | None = None
    bound_again: frozenset[str] = frozenset()  # By the headers that are evaluated again on the way there.
    read_again: frozenset[str] = frozenset()  # By the same.


class Selected(NamedTuple):
    values: dict[str, Any]
    remade: list[int]  # The statements that make the cell's own tools.
    marks: dict[str, int]


def variable_in(path: str) -> str:
    return re.split(r"\W", path)[0]


def _keeps_its_parts(value: object) -> bool:
    """Saving a data set's samples once more under each of their names would be slow."""
    return any(issubclass(type(value), library_class("torch.utils.data", kind)) for kind in ("DataLoader", "Dataset"))


class Selection:
    """Made when an execution of the cell begins."""

    def __init__(self, run: str, cell: Cell, variables: Variables, inputs: CellInputs) -> None:
        self.definitions: dict[str, object] = {}  # What the cell's imports and definitions have bound.
        self.earlier: set[str] = set()  # What an execution that this one goes on with had changed.
        self._run, self._cell, self._variables = run, cell, variables
        code = inputs.code()
        self._named = code.names() | cell.binds
        self._identities = {name: identity(value) for name, value in self._candidates().items()}
        # If the cell binds one of these to the very object that it holds, only the rewritten code can tell.
        self.leftovers = (cell.binds - cell.reads) & self._identities.keys()
        self.bound: dict[str, bool] = {}
        self._unsaved: dict[str, Unstorable] = {}  # The cell may read these, but not change them.
        self._files: dict[str, Any] = {}  # Those within them, by path.
        self.mapped_files: set[str] = set()  # The cell can write to these without opening them.
        obstacles.refuse_numbas_draws(code.definitions)
        self.parts = Parts(variables, code, cell.own)
        read = variables.values((inputs.variables() - cell.own) | self.parts.found)
        self._within: set[int] = set()  # The identities of the parts of what the cell reads.
        reached = read | variables.values(variables.reached_entries(self._opening_trainers(read)))
        self.found = list(self._savable(reached))
        self.found += self._savable(self._parts_among_variables(self._opening_trainers(reached)))
        self._reached = {*read, *self.found}
        found = variables.values(self.found)
        self._hooks = {name: (identity(each), users_hooks(each)) for name, each in found.items()}
        self._compiled = {call for each in found.values() for call in calls_compiled_in_place(each)}
        self._watched = UnsavedWatch(variables, self._unsaved)
        self._figures_before = weakref.WeakSet(figures.managers())
        self._overwritten_before = outputs.being_overwritten() if cell.loops and cell.temporaries else set()

    def _candidates(self) -> dict[str, Any]:
        found = {**self._variables.visible(), **self._variables.values(self._cell.binds)}
        return {name: value for name, value in found.items() if name in self._named or not is_inserted_name(name)}

    def _opening_trainers(self, values: dict[str, Any]) -> dict[str, Any]:
        parts = {f"{name}.{key}": part for name in values for key, part in trainers.parts_of(values[name]).items()}
        return {name: value for name, value in values.items() if not is_trainer(value)} | parts

    def _parts_among_variables(self, reached: dict[str, Any]) -> dict[str, Any]:
        """The cell may change a part of what it reads and then let go of it, as by `train(models.pop())`.

        A variable that holds this part still shows the change. So does one on the memory of a view that is rebound.
        """
        rebound = (reached[name] for name in reached.keys() & (self._cell.binds | self._cell.deletes))
        memories, known = set(filter(None, map(foreign.allocation_of, rebound))), set(map(identity, reached.values()))
        return {
            name: value
            for name, value in self._candidates().items()
            if identity(value) not in known and name not in self._cell.own
            if identity(value) in self._within or (memories and foreign.allocation_of(value) in memories)
        }

    def _savable(self, values: dict[str, Any]) -> Iterator[str]:
        for name, value in self._opening_trainers(values).items():
            if inspect.ismodule(value) or obstacles.is_tool(value):
                continue
            try:
                if not self._variables.entry_of(name):
                    parts = take_apart(value, name)
                    self.mapped_files.update(header_of(parts.skeleton).writable_files)
                    self._within.update(() if _keeps_its_parts(value) else parts.identities)
                yield name
            except Unstorable as error:
                self._unsaved[name] = error.with_traceback(None)
                if self._cell.loops and isinstance(value, queue.Queue | queue.SimpleQueue):
                    raise Error(f"{name} is a queue, which cannot be saved. Use a collections.deque.") from None
                is_read = name in self._cell.reads or name not in self._cell.binds
                for path, part in obstacles.unsaved_parts(name, value).items() if is_read else ():
                    if obstacles.is_file(part):
                        self._files[path] = part
                    elif self._cell.loops and (inspect.isgenerator(part) or isinstance(value, Iterator)):
                        raise obstacles.iterator_refusal(name if isinstance(value, Iterator) else path) from None

    def rebound(self) -> set[str]:
        now = self._candidates()
        return {name for name in now if name in self.bound or identity(now[name]) != self._identities.get(name)}

    def no_inputs(self, is_first: bool, is_finished: bool) -> set[str]:
        """The variables whose earlier values the cell has not used. `is_first` says that the run began with this."""
        cell = self._cell
        undefined = cell.binds - self._identities.keys() if is_first else set()
        after_empty_loop = cell.may_read - self.rebound() - self.earlier if is_finished else set()
        replaced = set(filter(trainers.is_replaced, self.found)) - self.parts.found
        return undefined | replaced | (cell.binds - cell.reads - after_empty_loop)

    def select(self, place: Place) -> Selected:
        cell, rebound, parts = self._cell, self.rebound(), self.parts.to_save(self.definitions.values())
        needed = set() if place.loop is None else cell.needed_after(place.loop)
        held = self._variables.originals.still_held(self._run, rebound)
        originals = {name: value for name, value in held.items() if can_store(value)}  # JAX's may have been donated.
        known = {name for name in self._reached | self.earlier if not is_original(name) and name not in self.parts}
        every = self._variables.values(sorted(known | rebound | parts)) | originals
        values, tools = dict[str, Any](), dict[str, Any]()
        for name, value in every.items():
            is_new = name in rebound
            is_spent = name in cell.temporaries and (name in place.bound_again or name not in needed)
            if obstacles.is_tool(value) or is_trainer(value):
                tools |= {name: value} if is_new or name in self._reached else {}
            elif (
                self.definitions.get(name, every) is value
                or (is_code(value) and not is_new and name not in self.earlier)
                or (name in self._unsaved and not is_new)
            ):
                continue
            elif not (obstacles.is_closed(value) or (is_spent and not can_store(value))):
                values[name] = value
        remade = [self._remaking(name, tools[name], place, needed) for name in tools.keys() & rebound]
        values |= self._opening_trainers({name: tool for name, tool in tools.items() if is_trainer(tool)})
        self._settle_contexts(self._variables.values(place.bound_again), values.keys() | tools.keys())
        values |= self._beside_variables({} if place.loop is None else tools)
        return Selected(values, sorted(n for n in remade if n is not None), self._settled(tools, place))

    def _beside_variables(self, tools: dict[str, Any]) -> dict[str, Any]:
        opened = {each.num: each.canvas.figure for each in figures.managers() if each not in self._figures_before}
        tasks = {name: own for name, tool in tools.items() if (own := tasks_of(tool))}
        return {name: value for name, value in ((FIGURES, opened), (TASKS, tasks)) if value}

    def _remaking(self, name: str, tool: Any, place: Place, needed: set[str]) -> int | None:
        is_over = obstacles.is_closed(tool) or (place.loop is None and (is_bar(tool) or obstacles.is_file(tool)))
        if name in place.bound_again or (is_over and name not in needed):
            return None
        if (number := self._cell.assignment_of(name)) is None and name in needed:
            raise Error(
                f"{name} is a {type(tool).__name__}, which is not saved but made again when the run is resumed. For "
                f"that, the cell must bind it in one place only, as {name} = ..., or a cell above must."
            )
        if obstacles.is_file(tool) and obstacles.is_overwriting(tool):
            raise overwriting_refusal(name)
        sources = self._variables.values(() if number is None else self._cell.read_when_defined(number))
        if name not in needed and any(map(obstacles.is_closed, sources.values())):  # As a writer is with its file.
            return None
        return number

    def _settled(self, tools: dict[str, Any], place: Place) -> dict[str, int]:
        """Flush the files, and tell where they and the progress bars are."""
        files = {name: tool for name, tool in tools.items() if obstacles.is_file(tool)} | self._files
        marks = {name: mark for name, tool in tools.items() if (mark := obstacles.position_of(tool)) is not None}
        for value in self._variables.values(self._unsaved).values():
            obstacles.flush_hdf5(value)
        for name, file in files.items():
            if file.closed:
                continue
            if file.writable():
                file.flush()
            if place.loop is not None and obstacles.is_overwriting(file):
                raise overwriting_refusal(name)
            is_lost = name in tools and not file.writable() and name not in marks and name not in place.read_again
            if place.loop is not None and is_lost:
                raise obstacles.iterator_refusal(name)
        return marks

    def _settle_contexts(self, contexts: dict[str, Any], seen_to: Container[str]) -> None:
        """A `with` header makes these again. One that is not saved may be a writer of any library's."""
        for name, context in contexts.items():
            if isinstance(context, contextlib.ExitStack):
                raise Error(
                    f"{name} is an ExitStack, and a resumed run would not enter its contexts again. Name them in the "
                    "header of the with statement."
                )
        unsaved = [context for name, context in contexts.items() if name not in seen_to]
        for context in unsaved:
            obstacles.flush_hdf5(context)
        if unsaved and (paths := outputs.being_overwritten() - self._overwritten_before):
            raise overwriting_refusal(os.path.basename(min(paths)))

    def changed_but_unsaved(self) -> list[Unstorable]:
        changed = self._watched.changed() - self.rebound() if self._unsaved else set()
        return [error for name, error in self._unsaved.items() if name in changed]

    def with_other_hooks(self, values: dict[str, Any]) -> list[str]:
        """The variables through which the cell has added or removed hooks. Putting a model back does not redo that."""
        found = {name: self._hooks[name] for name in values.keys() & self._hooks.keys()}
        changed = (
            n for n, (key, hooks) in found.items() if identity(values[n]) == key and users_hooks(values[n]) != hooks
        )
        return sorted(changed) or [n for n in self.rebound() & values.keys() if obstacles.has_live_handle(values[n])]

    def compiled_in_place(self, values: dict[str, Any]) -> list[str]:
        return [name for name, value in values.items() if calls_compiled_in_place(value) - self._compiled]

    def refusal(self, error: Unstorable) -> Error:
        name = variable_in(error.path)
        if isinstance(self._variables.get(name), Iterator):
            return obstacles.iterator_refusal(name)
        if name not in self._variables.namespace or is_code(self._variables.get(name)):
            return Error(f"{error} A run saves all that its cell changes, on your classes and modules too.")
        return Error(
            f"{error} A run saves all that its cell makes or changes, between the iterations of its loops. If it is "
            f"needed only for a moment, use it inside a function, or `del {name}` afterwards."
        )
