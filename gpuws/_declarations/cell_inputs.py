"""What a whole cell depends on, in the sense in which a declaration does."""

import ast
import contextlib
import dis
from collections.abc import Container, Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from .._entries.signature import Signature
from .._memory.backend import Backend
from .._origins import codes_in, is_library_file
from .._values import generators
from .inputs import signatures, syntax
from .inputs.signatures import Change
from .inputs.survey import Survey, root_of
from .observation import Observation
from .recipe import without_docstrings


class CellWatch(NamedTuple):
    observation: Observation
    as_found: Signature

    def signature(self) -> Signature:
        """The variables and code as the cell found them, and the files and generators that it has used so far."""
        return self.observation.added_to(self.as_found, is_cell=True)


class Code(NamedTuple):
    """What a cell may run."""

    definitions: list[object]  # Functions, classes and modules.
    codes: list[CodeType]  # Its own, and that of the user's functions.

    def names(self) -> set[str]:
        """The globals and attributes that any of it names."""
        return {name for code in self.codes for name in code.co_names}


class CellInputs:
    """`source` is plain Python. All methods of the user's classes count, as watching them would slow the cell."""

    def __init__(self, source: str, namespace: dict[str, Any], backend: Backend) -> None:
        tree = ast.parse(source)
        self._code = code = compile(tree, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        self.text = without_docstrings(source)
        self._reads, self._namespace, self._backend = syntax.of_statements(tree, code), namespace, backend
        self.reads = self._reads.globals  # The globals that it may read before it binds them.
        self.binds = frozenset(  # Those that it binds or deletes.
            step.argval
            for inner in codes_in(code)
            for step in dis.get_instructions(inner)
            if step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL")
            or (inner is code and step.opname in ("STORE_NAME", "DELETE_NAME"))
        )

    def _survey(self, unread: Container[str] = ()) -> Survey:
        survey = Survey(self._backend, self._namespace, called=None)
        # Each magic becomes a call of `get_ipython`, which leads to all that the kernel has.
        paths = tuple(read for read in self._reads.paths if read.root not in unread and read.root != "get_ipython")
        survey.add_code((), self._reads._replace(paths=paths), self._namespace)
        # A function may read the cell's own variables, as `step()` reads `batch`. What they held before is no input.
        survey.leave_out([key for key in survey.inputs if root_of(key) in self.binds - self.reads])
        return survey

    def variables(self) -> set[str]:
        """Those that it reaches now, through the notebook's functions too."""
        with self._survey() as survey:
            return set(map(root_of, survey.inputs)) & self._namespace.keys()

    def code(self) -> Code:
        with self._survey() as survey:
            definitions = [each for reading in survey.readings.values() for each in reading.definitions()]
        functions = {each.__code__ for each in definitions if type(each) is FunctionType}
        own = [self._code, *(code for code in functions if not is_library_file(code.co_filename))]
        return Code(definitions, [inner for code in own for inner in codes_in(code)])

    def generators(self) -> dict[str, object]:
        with self._survey() as survey:
            return survey.generators

    @contextlib.contextmanager
    def watching(self, earlier: Signature | None = None) -> Iterator[CellWatch]:
        """`earlier` is the signature of a run of the cell that this one goes on with."""
        with self._survey() as survey:
            watch = CellWatch(Observation(survey), earlier or signatures.record(self.text, survey))
        with watch.observation.watching():
            yield watch

    def as_it_is_now(self, old: Signature, takes_seeds: bool = False) -> Signature:
        with self._survey() as survey:
            return signatures.as_it_is_now(old, self.text, survey, takes_seeds)

    def changes(self, old: Signature, unread: Container[str] = ()) -> list[Change]:
        """The `unread` variables are known to be no inputs, and so is whatever only they lead to."""
        if old.text != self.text:
            return [Change("the cell", "text")]
        signatures.import_modules(old)
        with self._survey(unread) as survey:
            draws = generators.judge(old.draws or {}, survey.generators)
            return [
                *signatures.changes(old, survey),
                *(Change(f"the seed of {label}", "seed") for label in draws.reseeded),
                *(Change(f"the state of {label}", "draw") for label in (*draws.newly_seeded, *draws.out_of_step)),
                *(Change(label, "unchecked") for label in draws.unfollowed),
            ]
