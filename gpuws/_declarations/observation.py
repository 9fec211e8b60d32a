"""Watching an evaluation or a cell for what its text cannot show: files, random draws, methods and library defaults."""

import contextlib
from collections.abc import Iterable, Iterator, Set

from .._entries.signature import Signature
from .._process import identity
from .._values import generators
from . import file_reads
from .inputs import library_defaults, methods, signatures
from .inputs.survey import Survey


class Observation:
    """It takes what it needs from a survey made beforehand, and holds none of the user's arrays."""

    def __init__(self, survey: Survey, watch: Iterable[str] = ()) -> None:
        self.called: set[str] = set()  # The methods that ran although no code names them.
        self._is_of_notebook = survey.namespace is not None  # The Python API compares only `key` and `watch`.
        self._texts = survey.possible_paths()
        self._generators = survey.generators
        self._methods = survey.unnamed_methods()
        self._has_objects = any(reading.objects for reading in survey.readings.values())
        self._as_given = {key: each.data_digest() for key, each in survey.readings.items() if not each.arrays}
        self._watched = file_reads.watched_stamps(watch) or None
        self._defaults = library_defaults.present_defaults()
        self._libraries = survey.libraries
        self._watches: tuple[file_reads.FileWatch, generators.DrawWatch] | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._is_of_notebook:
                files = stack.enter_context(file_reads.watching(self._texts, self._has_objects))
                self._watches = files, stack.enter_context(generators.watching(self._generators))
                self.called = stack.enter_context(methods.watching(self._methods))
            yield

    def added_to(self, signature: Signature, is_cell: bool) -> Signature:
        """With what has been seen so far. Of a cell, only the files that it does not write count."""
        if self._watches is None:
            return signature._replace(watched=self._watched)
        files, draws = self._watches
        return signature._replace(
            files=file_reads.stamps_of(files, self._texts, without_written=is_cell) | signature.files,
            draws=draws.drawn() | (signature.draws or {}) or None,
            defaults=self._defaults if library_defaults.may_matter(self._libraries) else None,
            watched=self._watched,
            called=sorted(self.called) or None,
        )

    def seeded_generators(self) -> set[str]:
        draws = self._watches[1].drawn() if self._watches else {}
        return {key for key, draw in draws.items() if draw["before"] is None}

    def written_files(self) -> contextlib.AbstractContextManager[set[str]]:
        return file_reads.written_paths(self._watches[0]) if self._watches else contextlib.nullcontext(set())

    def record(self, text: str, after: Survey, taken_in: Set[int]) -> Signature:
        """Of an evaluation. `taken_in` are the identities of the parts of the objects that it gave."""
        signature = signatures.record(text, after)
        self._texts |= after.possible_paths()
        self._libraries |= after.libraries
        for key, given in self._as_given.items() if taken_in else ():
            reading = after.readings.get(key)
            is_taken_in = reading and not taken_in.isdisjoint(map(identity, [reading.value, *reading.objects]))
            if reading and is_taken_in and reading.data_digest() != given:
                changed = {key: signature.inputs[key]._replace(as_given=given)}
                signature = signature._replace(inputs=signature.inputs | changed)
        return self.added_to(signature, is_cell=False)
