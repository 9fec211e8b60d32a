"""Watching one evaluation for what its text cannot show: files, random draws, methods and library defaults."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Set
from typing import TypeVar

from .._process import identity
from .._values import generators
from . import file_reads
from .declaration import Declaration
from .inputs import library_defaults, method_calls, signature
from .inputs.declared_inputs import Survey
from .inputs.signature import Signature

T = TypeVar("T")


class Observation:
    """It takes what it needs from a survey made before the evaluation, and holds none of the user's arrays."""

    def __init__(self, declaration: Declaration, survey: Survey) -> None:
        self._declaration = declaration
        self._texts = survey.possible_paths()
        self._generators = dict(survey.generators)
        self._has_handles = survey.has_objects
        self._open_files = file_reads.files_behind(survey.uncomparable)
        self._watched = file_reads.watched_stamps(declaration.watch)
        self._defaults = library_defaults.present_defaults()
        self._states = {key: signature.state_of(each) for key, each in survey.readings.items() if not each.arrays}
        self._watch: file_reads.Watch | None = None
        self._draws: generators.Draws = {}
        self._methods = survey.unnamed_methods()
        self.called: set[str] = set()  # Those of them that ran.

    def run(self, evaluate: Callable[[], T]) -> T:
        if self._declaration.namespace is None:  # The Python API compares only `key` and `watch`.
            return evaluate()
        with contextlib.ExitStack() as stack:
            texts = self._with_open_files(self._texts)
            self._watch = stack.enter_context(file_reads.watching(sys._getframe(), texts, self._has_handles))
            self._draws = stack.enter_context(generators.watching(self._generators)).draws
            self.called = stack.enter_context(method_calls.watching(self._methods))
            return evaluate()

    def _with_open_files(self, texts: Iterable[str]) -> set[str]:
        return {*texts, *self._open_files}

    def _as_given(self, survey: Survey, taken_in: Set[int]) -> dict[str, str]:
        return {
            key: self._states[key]
            for key, reading in survey.readings.items()
            if key in self._states
            and not taken_in.isdisjoint(map(identity, [reading.value, *reading.objects]))
            and signature.state_of(reading) != self._states[key]
        }

    def record(self, survey: Survey, taken_in: Set[int]) -> Signature:
        """`survey` is one made after the evaluation. `taken_in` are the identities of the parts of its objects."""
        recorded = signature.record(self._declaration.text, survey.readings)._replace(watched=self._watched or None)
        if self._watch is None:
            return recorded
        return recorded._replace(
            files=file_reads.stamps_of(self._watch, self._with_open_files(survey.possible_paths())),
            draws=self._draws or None,
            called=sorted(self.called) or None,
            as_given=self._as_given(survey, taken_in) or None,
            defaults=self._defaults if library_defaults.may_matter(survey.libraries) else None,
        )
