"""One execution of a resume cell: what its rewritten code calls, to tell where it is and to get back there."""

import contextlib
import dataclasses
import functools
import math
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._errors import Error
from .._values.generators import global_state
from . import obstacles, trainers
from .attempts import Attempt
from .cell import HANDLE, Cell
from .draws import workers_watched
from .iterators import Loop, Setting, can_store, only_lists_parts
from .saves import TRAINER, Saves
from .selection import Place
from .variables import Variables, is_atom
from .way_back import DEFINITIONS, HEADERS, Header, WayBack

_HEADERS_SHARE = 1 / 8  # Of the budget, for noting how one header is evaluated.
_HEADERS_IN_A_BURST = 4
_TIME_PER_VAIN_TRY = 100


class _Stop(BaseException):
    """Carries a refusal past the cell's own `except Exception`."""


@dataclass
class _Open:
    """A header that has been evaluated, and whose loop or block has not ended."""

    number: int
    first: Header
    generators: dict[str, object]
    cost: float = 0.0
    loop: Loop | None = None
    watching: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)


class _Trainers(NamedTuple):
    followed: contextlib.ExitStack
    calls: list[int]  # Since the last save between iterations.


class Execution:
    """A loop is a place for saves only if it is known how its header, and those round it, were evaluated.

    Finding that out takes a moment, so it is left undone for a header that comes round very often.
    """

    clock = staticmethod(time.monotonic)

    def __init__(self, attempt: Attempt, cell: Cell, variables: Variables, saves: Saves, way: WayBack | None) -> None:
        self.seeking = way is not None  # It is on the way to the saved position.
        self.dues = [0.0 if saves.budget or way else math.inf] * len(cell.statements)  # When a loop is next to call.
        self.bound = saves.selection.bound
        self.thread = threading.current_thread()
        self.item: object = None
        self.result: object = None
        self._attempt, self._cell, self._variables, self._saves, self._way = attempt, cell, variables, saves, way
        self._headers = {loop: cell.headers_of(loop) for loop in cell.loops}
        self._open: dict[int, _Open | None] = {}
        self._next_noting = [0.0 if saves.budget else math.inf] * len(cell.statements)
        self._checks_left = dict.fromkeys(cell.loops, 2)  # One as a loop begins, and one after its first iteration.
        self._definitions = way.definitions if way else {}
        self._read_when_defined = functools.cache(cell.read_when_defined)
        self._bound_by = functools.cache(cell.bound_by)
        self._bound_again_by = functools.cache(cell.bound_again_by)
        self._trainer_calls = 0
        self._refusal: Error | None = None
        self._said: set[str] = set()
        self._cleanup = contextlib.ExitStack()

    def run(self) -> object:
        """Returns the value of the cell's last expression."""
        namespace, console = self._variables.namespace, self._saves.console
        code = self._cell.compiled(self._way.loop if self._way else None, self._saves.selection.leftovers)
        self._saves.selection.definitions |= self._way.defined if self._way else {}
        namespace[HANDLE] = self
        try:
            with self._cleanup, console.recording(), contextlib.suppress(_Stop):
                exec(code, namespace)
                console.finish(self.result)
        finally:
            namespace.pop(HANDLE, None)
            for each in filter(None, self._open.values()):
                each.watching.close()
            self._open.clear()
        if self._refusal is not None:
            raise self._refusal
        for problem in self._saves.finish({DEFINITIONS: self._definitions}):
            console.tell(f"this will not come back with the run: {problem}")
        return self.result

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self._refusal = error
            raise _Stop from None

    # What the cell calls as it runs.

    def defined(self, number: int) -> None:
        read = self._variables.values(self._read_when_defined(number))
        self._definitions.pop(number, None)
        self._definitions[number] = {name: value for name, value in read.items() if is_atom(value)}
        self._saves.selection.definitions |= self._variables.values(self._bound_by(number))

    def before(self, number: int) -> _Open | None:
        """A header is about to be evaluated."""
        if (earlier := self._open.get(number)) is not None:
            earlier.watching.close()  # Its evaluation may have failed.
        self._open[number] = None
        if (now := time.monotonic()) < self._next_noting[number] or not self._saves.can_save():
            return None
        with self._refusing():
            inputs = self._variables.inputs(self._cell.header_text(number))
            parts = self._saves.selection.parts.reached_by(inputs, self._saves.selection.definitions.values())
            values, generators = self._variables.values(inputs.variables() | parts), inputs.generators()
            positions = {name: obstacles.position_of(value) for name, value in values.items()}
            first = Header(
                names=sorted(values),
                atoms={name: value for name, value in values.items() if is_atom(value)},
                marks={name: mark for name, mark in positions.items() if mark is not None},
                random_state=global_state.capture(generators),
            )
            opened = self._open[number] = _Open(number, first, generators)
            opened.cost = time.monotonic() - now
            if self._cell.is_with(number):
                self._noted(opened, is_again=True, needs_copy=True)
            else:
                opened.watching.enter_context(workers_watched(list(values.values()), generators))
        return opened

    def _noted(self, opened: _Open, is_again: bool, needs_copy: bool) -> None:
        now, first = time.monotonic(), opened.first
        first.is_again = is_again
        if needs_copy and (names := set(first.names) - first.atoms.keys()):
            first.copy = self._saves.save_header(names)
            self._saves.drop_headers(in_use=self._copies(self._open.values()))
        pause = (opened.cost + time.monotonic() - now) / (_HEADERS_SHARE * self._saves.budget or math.inf)
        self._next_noting[opened.number] = (
            max(self._next_noting[opened.number], now - _HEADERS_IN_A_BURST * pause) + pause
        )

    @staticmethod
    def _copies(headers: Iterable[_Open | None]) -> list[str]:
        return [each.first.copy for each in headers if each and each.first.copy]

    def assigned(self, opened: _Open | None, value: object) -> object:
        """An assignment has made what a loop will go over."""
        if opened is not None:
            opened.watching.close()
            with self._refusing():
                is_again = obstacles.is_tool(value) or not can_store(value)
                self._noted(opened, is_again, needs_copy=is_again and isinstance(value, Iterable))
        return value

    def loop(self, opened: _Open | None, iterable: Any) -> Any:
        if opened is None:
            return iterable
        opened.watching.close()
        with self._refusing():
            if only_lists_parts(iterable):
                self._noted(opened, is_again=False, needs_copy=False)
                self._open[opened.number] = None
                return iterable
            opened.loop = Loop(iterable, self._setting(opened))
            self._noted(opened, opened.loop.is_made_again, opened.loop.is_replayed)
        return self._items(opened, opened.loop.iterator)

    def _setting(self, opened: _Open) -> Setting:
        title = f"the loop on line {self._cell.statements[opened.number].lineno}"
        return Setting(title, opened.generators, self._digest, opened.first.count)

    def _digest(self, item: object) -> str | None:
        return self._variables.digest(item) if self._saves.can_save() else None

    def _items(self, opened: _Open, iterator: Iterator[Any], is_under_way: bool = False) -> Iterator[Any]:
        """It holds no item, so that the cell's own variables decide how long one lives."""
        number, first, dues, clock = opened.number, opened.first, self.dues, time.monotonic
        try:
            if is_under_way:
                yield None
            while True:
                if clock() >= dues[number]:
                    self.boundary(number)
                first.count += 1
                yield next(iterator)
        except StopIteration:
            return
        except Error as error:
            self._refusal = error
            raise _Stop from None
        finally:
            if self._open.get(number) is opened:
                self._open[number] = None

    def boundary(self, loop: int) -> None:
        """The loop is between two iterations, and its time in `dues` has passed."""
        with self._refusing():
            if self.seeking:
                if self._way is not None and loop == self._way.loop:
                    self._arrive(self._way)
                return
            now, saves = time.monotonic(), self._saves
            headers = [each for number in self._headers[loop] if (each := self._open.get(number))]
            is_known = len(headers) == len(self._headers[loop])
            if is_known and saves.budget and self._checks_left[loop]:
                self._checks_left[loop] -= 1
                saves.check(self._place(loop, headers), is_thorough=not self._checks_left[loop])
                now = time.monotonic()
            if is_known and (now >= saves.due or self._trainer_calls) and self._is_place_to_save(loop, headers):
                if self._trainer_calls:  # From here on, their saves are not needed.
                    self._save(loop, headers, wait=True)
                else:
                    saves.attempt(lambda: self._save(loop, headers, wait=False))
                now = time.monotonic()
            retry = now + _TIME_PER_VAIN_TRY * (time.monotonic() - now)
            self.dues[loop] = 0.0 if is_known and saves.budget and self._checks_left[loop] else max(saves.due, retry)

    def _place(self, loop: int, headers: list[_Open]) -> Place:
        again = [each for each in headers if each.first.is_again]
        bound = frozenset(name for each in again for name in self._bound_again_by(each.number))
        return Place(loop, bound, frozenset(name for each in again for name in each.first.names))

    def _is_place_to_save(self, loop: int, headers: list[_Open]) -> bool:
        if any(each.loop and not each.first.count for each in headers):
            return False
        obstacle = None
        if any(each.loop and not each.loop.can_be_saved for each in headers):
            obstacle = "its iterable has drawn too often from a generator that its body draws from too"
            obstacle += ". Give the iterable a generator of its own"
        for name, value in self._variables.values(self._cell.needed_after(loop)).items():
            if obstacles.holds_graph(value):
                obstacle = (
                    f"{name} has a graph that a save would cut off. Unless it is needed, use .detach() or no_grad"
                )
            elif obstacles.is_uncommitted(value):
                obstacle = f"{name} has changes that a crash would roll back. Commit them in each iteration"
        # An inner loop may well build one graph, as long as the loop round it can be saved.
        if obstacle and len(self._cell.loops_round(loop)) == 1 and obstacle not in self._said:
            self._said.add(obstacle)
            self._saves.console.tell(f"line {self._cell.statements[loop].lineno} is not saved while {obstacle}.")
        return obstacle is None

    def _save(self, loop: int, headers: list[_Open], wait: bool) -> bool:
        stored = {
            each.number: vars(dataclasses.replace(each.first, states=each.loop.states() if each.loop else []))
            for each in headers
        }
        counts = {each.number: each.first.count + (each.number == loop) for each in headers}
        lines = {number: f"line {self._cell.statements[number].lineno}" for number in self._cell.loops_round(loop)}
        where = ", ".join(f"iteration {counts[n]:,} of {line}" if n in counts else line for n, line in lines.items())
        extras = {HEADERS: stored, DEFINITIONS: self._definitions}
        if is_saved := self._saves.save(self._place(loop, headers), where, extras, self._copies(headers), wait):
            self._saves.drop_headers(in_use=self._copies(self._open.values()))
            self._trainer_calls = 0
        return is_saved

    # What it calls on the way to the saved position.

    def rewind(self, number: int) -> None:
        """A `with` header is about to be evaluated again."""
        assert self._way is not None
        with self._refusing():
            if (first := self._way.rewind(number)) is None:
                self.before(number)
            else:
                self._open[number] = _Open(number, first, {})

    def resumed_loop(self, number: int) -> Iterator[Any]:
        way = self._way
        assert way is not None
        with self._refusing():
            first = way.rewind(number)
            assert first is not None
            opened = self._open[number] = _Open(number, first, way.generators(number))
            opened.loop = way.loop_again(number, self._setting(opened))
            if number == way.loop:
                self._arrive(way)
        return self._items(opened, opened.loop.iterator, is_under_way=self.seeking)

    def _arrive(self, way: WayBack) -> None:
        way.arrive()
        for number in self._headers[way.loop]:  # The assignments among them have not called.
            if number not in self._open and number in way.headers:
                self._open[number] = _Open(number, way.headers[number], {})
        self.seeking, self._way = False, None

    # What `gpuws.resume` calls.

    def follow_trainer(self, trainer: Any, was_used: bool) -> str | None:
        """Returns the checkpoint that it is to resume from."""
        number, self._trainer_calls = self._trainer_calls, self._trainer_calls + 1
        self.dues[:] = [0.0] * len(self.dues)
        label, path = self._attempt.label(f"trainer {number}"), None
        if state := self._variables.put_back(label, (), [TRAINER]).get(TRAINER):
            hidden = tempfile.TemporaryDirectory(prefix=".gpuws")  # So that it is no result of the run's.
            path = trainers.write_checkpoint(trainer, state, self._cleanup.enter_context(hidden))
        elif was_used:
            raise Error(
                "The run starts over, but this trainer has trained in it already, and its optimizer and counters "
                "cannot be put back. Run the cell that makes the trainer again, and then this one."
            )

        def offer(step: int, state: Callable[[], trainers.State]) -> None:
            if time.monotonic() >= self._saves.due:
                self._saves.attempt(lambda: self._saves.save_trainer(number, step, state))

        self._cleanup.callback(trainers.follow(trainer, offer))
        return path
