"""Random draws that are made while a loop gets its items, in this process and in a DataLoader's workers."""

import contextlib
import multiprocessing
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .. import _origins as origins
from .._process import identity
from .._values.generators import kinds
from .._values.generators.stream import Stream

_MOST_MARKS = 20_000  # Each takes up to 5 KB, in every save.

Marks = dict[str, Any]


def streams_of(generators: Mapping[str, object]) -> dict[str, Stream]:
    """The global ones and these, as far as their state can be read at every iteration."""
    return {key: stream for key, stream in kinds.all_streams(generators).items() if stream.has_marks}


def _marks(streams: Mapping[str, Stream]) -> Marks:
    return {key: stream.mark() for key, stream in streams.items()}


class DrawLog:
    """Has an iterator draw the same numbers again, although the loop's body is not run between its steps.

    A generator's state is noted only if a step draws from it, and something else has done so since the step before.
    """

    def __init__(self, streams: dict[str, Stream], marks: dict[int, Marks]) -> None:
        self.marks = marks  # By step.
        self._streams = streams
        self._left: Marks = {}

    @property
    def is_full(self) -> bool:
        return len(self.marks) >= _MOST_MARKS

    def take(self, number: int, step: Callable[[], Any]) -> Any:
        if self.is_full:
            return step()
        before = _marks(self._streams)
        try:
            return step()
        finally:
            moved = {key: mark for key, mark in _marks(self._streams).items() if mark != before[key]}
            if noted := {key: before[key] for key in moved if before[key] != self._left.get(key)}:
                self.marks[number] = noted
            self._left |= moved

    def allow_start(self) -> None:
        """A replay may begin with the next step, so what the earlier ones left is of no use to it."""
        self._left = {}

    def take_again(self, number: int, step: Callable[[], Any]) -> Any:
        for key, mark in self.marks.get(number, {}).items():
            if key in self._streams:
                self._streams[key].go_to(mark)
        return step()


class WorkerWatch:
    """Stands in for a loader's `collate_fn` while its workers start, to learn whether they draw random numbers."""

    def __init__(self, loader: Any, generators: Mapping[str, object]) -> None:
        self._collate, self._start, self._generators = loader.collate_fn, loader.worker_init_fn, dict(generators)
        self._flag = multiprocessing.RawValue("b")

    @property
    def has_drawn(self) -> bool:
        return bool(self._flag.value)

    def start_worker(self, worker: int) -> None:
        self._attributes = _attributes_of_data_set()
        if self._start is not None:
            self._start(worker)
        streams = streams_of(self._generators)  # A forked worker must not touch CUDA.
        self._streams = {key: stream for key, stream in streams.items() if not key.startswith(kinds.TORCH_CUDA)}
        self._marks = _marks(self._streams)

    def __call__(self, samples: Any) -> Any:
        batch = self._collate(samples)
        if not self.has_drawn and (_marks(self._streams), _attributes_of_data_set()) != (self._marks, self._attributes):
            self._flag.value = 1
        return batch


def _attributes_of_data_set() -> list[int]:
    """One that is set in a worker may be a generator of its own. A Subset holds its data set as `dataset` too."""
    found, holder = list[int](), sys.modules["torch.utils.data"].get_worker_info()
    while (holder := getattr(holder, "dataset", None)) is not None:
        found += map(identity, getattr(holder, "__dict__", {}).values())
    return found


def is_loader(value: object) -> bool:
    return issubclass(type(value), origins.library_class("torch.utils.data", "DataLoader"))


@contextlib.contextmanager
def workers_watched(values: list[object], generators: Mapping[str, object]) -> Iterator[None]:
    """Workers that the loaders among `values` start meanwhile get a `WorkerWatch`."""
    with contextlib.ExitStack() as stack:
        for loader in filter(is_loader, values):
            if (fields := vars(loader)).get("num_workers") and not isinstance(fields["collate_fn"], WorkerWatch):
                stack.callback(fields.update, {name: fields[name] for name in ("collate_fn", "worker_init_fn")})
                watch = WorkerWatch(loader, generators)
                fields.update(collate_fn=watch, worker_init_fn=watch.start_worker)
        yield
