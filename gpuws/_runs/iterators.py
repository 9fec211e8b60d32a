"""Saving where a `for` loop is in its iterable, and getting back there.

An iterator that can be stored, such as a list's, simply is. Any other is made again and advanced. `enumerate`, `zip`
and progress bars are looked through, so that this is decided for each iterator under them.

A `state_dict` is only a shortcut, since it may leave out a shuffle buffer or the like. It is taken just before an item
that is sampled, and trusted if loading it gives that item again.
"""

import collections
import copy
import functools
import inspect
import io
import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from .. import _origins as origins
from .._errors import Error
from .._library_internals import fits
from .._values.adapters import modules, tensors
from .._values.reducer import Reducer
from .bars import is_bar, move_bar
from .draws import DrawLog, WorkerWatch, is_loader, streams_of, workers_watched

_SEQUENCES = (range, list, tuple, str, bytes, dict, set, frozenset, collections.deque, np.ndarray)
_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_NEVER_DRAWING = (io.IOBase, itertools.count, itertools.product, itertools.permutations, itertools.combinations)
_OPENING = -1  # The number of the step that makes the iterator.
_TIME_PER_SAMPLING = 500

State = dict[str, Any]


class Setting(NamedTuple):
    title: str  # Of the loop, for messages.
    generators: Mapping[str, object]  # The random generators that its header reaches.
    digest: Callable[[object], str | None]
    done: int = 0  # How many items an earlier execution had taken.
    is_checked: bool = True  # Those must come again.


class OtherItems(Error):
    """An iterable that was made again does not give what it gave before."""


class BadShortcut(OtherItems):
    """It was advanced by its `state_dict`, and may yet give them if it starts from its beginning."""


def without_shortcuts(states: list[State]) -> list[State]:
    return [state | {"shortcut": None} for state in states]


def _bar_of(value: Any) -> Any:
    """The bar that this is, or is the unstarted iterator of, if it only passes on the items of its iterable."""
    if inspect.isgenerator(value) and inspect.getgeneratorstate(value) == inspect.GEN_CREATED:
        value = inspect.getgeneratorlocals(value).get("self") if value.__name__ == "__iter__" else None
    is_plain = is_bar(value) and type(value).__iter__.__module__.startswith("tqdm.")
    return value if is_plain and value.iterable is not None else None


def can_store(iterator: object) -> bool:
    """Python 3.14 no longer pickles the iterators of itertools."""
    return type(iterator).__module__ != "itertools" and Reducer().can_store(iterator)


def only_lists_parts(iterable: object) -> bool:
    """As `model.parameters()` does. Such a loop is short, and coming back into it would take a copy of the model."""
    frame = iterable.gi_frame if inspect.isgenerator(iterable) else None
    return frame is not None and frame.f_globals.get("__name__") == "torch.nn.modules.module"


class Loop:
    """One pass over an iterable. `earlier` is the `states()` of the pass that this one goes on with."""

    def __init__(self, iterable: Any, setting: Setting, earlier: list[State] | None = None) -> None:
        self._setting, self._earlier = setting, list(earlier or ())
        self._sources: list[Iterator[Any]] = []
        self._has_bar = False
        self.iterator = self._rebuilt(iterable, is_open=False)
        if not self.is_made_again and not setting.done and type(iterable) in (enumerate, zip):
            self.iterator = iterable  # A variable may hold it too.

    @property
    def is_replayed(self) -> bool:
        return any(isinstance(source, _Replayed) for source in self._sources)

    @property
    def is_made_again(self) -> bool:
        return self._has_bar or self.is_replayed

    @property
    def can_be_saved(self) -> bool:
        return not any(isinstance(source, _Replayed) and source.log.is_full for source in self._sources)

    def states(self) -> list[State]:
        if not self.is_made_again:
            return [{"whole": self.iterator}]
        return [source.state() if isinstance(source, _Replayed) else {"stored": source} for source in self._sources]

    def _rebuilt(self, value: Any, is_open: bool) -> Iterator[Any]:
        if (kind := type(value)) is enumerate:
            inner, start = value.__reduce__()[1]
            return enumerate(self._rebuilt(inner, True), start + self._setting.done)
        if kind is zip:
            _, inner, *strict = value.__reduce__()
            return zip(*[self._rebuilt(each, True) for each in inner], strict=bool(strict))
        if (bar := _bar_of(value)) is not None:
            self._has_bar = True
            return _shown_by(bar, self._rebuilt(bar.iterable, False), self._setting.done)
        self._sources.append(self._source(value, is_open, self._earlier.pop(0) if self._earlier else {}))
        return self._sources[-1]

    def _source(self, value: Any, is_open: bool, earlier: State) -> Any:
        if "stored" in earlier:
            return earlier["stored"]
        if not is_open and (type(value) in (*_SEQUENCES, *_VIEWS) or tensors.is_tensor(value)):
            value, is_open = iter(value), True
        # Calling iter() on an iterator of the user's own class may start it anew.
        is_open = is_open or (isinstance(value, Iterator) and origins.is_library_module(type(value).__module__))
        if is_open and not earlier and can_store(value):
            _pass_over(value, self._setting.done)
            return value
        return _Replayed(value, is_open, self._setting, earlier)


def _pass_over(iterator: Iterator[Any], count: int) -> int:
    """Returns how many items there were."""
    for number in range(count):
        if next(iterator, iterator) is iterator:
            return number
    return count


def _shown_by(bar: Any, items: Iterator[Any], done: int) -> Iterator[Any]:
    def hand_over() -> Iterator[Any]:
        bar.iterable = own  # By now the bar has read it.
        yield from items

    own, bar.iterable = bar.iterable, hand_over()
    move_bar(bar, bar.n + done)
    yield from bar


class _Steps(Iterator[Any]):
    """Passes an iterator's items on, and notes its draws and, now and then, an item by which to check a replay.

    The iterator has been put just before the sample if `earlier` has a shortcut. `iterable` may give new shortcuts.
    """

    def __init__(
        self, iterator: Iterator[Any], log: DrawLog, setting: Setting, earlier: State, iterable: object = None
    ) -> None:
        self.sample: tuple[int, str] | None = earlier.get("sample")  # The number and the digest of an item.
        self.shortcut = earlier.get("shortcut")
        self.taken = self.sample[0] if self.sample and self.shortcut is not None else 0
        self._next, self._log, self._setting = functools.partial(next, iterator), log, setting
        self._iterable, self._may_draw = iterable, not isinstance(iterator, _NEVER_DRAWING)
        self._next_sampling = 0.0

    def __next__(self) -> Any:
        number, self.taken = self.taken, self.taken + 1
        if number < self._setting.done:
            return self._take_again(number)
        if time.monotonic() >= self._next_sampling:
            return self._take_sample(number)
        return self._log.take(number, self._next) if self._may_draw else self._next()

    def _take_again(self, number: int) -> Any:
        step = functools.partial(self._log.take_again, number, self._next)
        if not self.sample or self.sample[0] != number:
            return step()
        try:
            item = step()
        except StopIteration:
            if self.shortcut is None:
                raise
            raise BadShortcut(self._setting.title) from None
        if (self.shortcut is not None or self._setting.is_checked) and self.sample[1] != self._setting.digest(item):
            raise (OtherItems if self.shortcut is None else BadShortcut)(self._setting.title)
        return item

    def _take_sample(self, number: int) -> Any:
        start = time.monotonic()
        if (shortcut := _own_state(self._iterable)) is not None:
            self._log.allow_start()
        spent = time.monotonic() - start
        item = self._log.take(number, self._next) if self._may_draw else self._next()
        start = time.monotonic()
        if (digest := self._setting.digest(item)) is not None:
            self.sample, self.shortcut = (number, digest), shortcut
        self._next_sampling = start + _TIME_PER_SAMPLING * (spent + time.monotonic() - start)
        return item


class _Replayed(Iterator[Any]):
    """An iterator that cannot be stored. It is made when its first item is asked for, as a progress bar would do."""

    def __init__(self, value: Any, is_open: bool, setting: Setting, earlier: State) -> None:
        self.log = DrawLog(streams_of(setting.generators), earlier.get("marks", {}))
        self._value, self._is_open, self._setting, self._earlier = value, is_open, setting, earlier
        self._iterator: Any = None
        self._steps: _Steps | None = None
        self._watch: WorkerWatch | None = None
        if setting.done:
            self._open()

    def __next__(self) -> Any:
        if self._iterator is None:
            self._open()
        return next(self._iterator)

    def state(self) -> State:
        return {
            "marks": self.log.marks,
            "sample": self._steps and self._steps.sample,
            "shortcut": self._steps and self._steps.shortcut,
            "workers draw": self._earlier.get("workers draw") or self._watch is None or self._watch.has_drawn,
        }

    def _open(self) -> None:
        setting, iterator = self._setting, self._value
        if (shortcut := self._earlier.get("shortcut")) is not None:
            iterator.load_state_dict(copy.deepcopy(shortcut))
        if not self._is_open:
            with workers_watched([iterator], setting.generators):
                take = self.log.take_again if setting.done else self.log.take
                iterator = take(_OPENING, functools.partial(iter, iterator))
        is_torchs = type(iterator).__module__ == "torch.utils.data.dataloader" and fits("DataLoader's iterator")
        if is_torchs:
            _require_repeatable(iterator, setting.title)
        if is_torchs and not isinstance(
            iterator._dataset, origins.library_class("torch.utils.data", "IterableDataset")
        ):
            # Only the sampler is followed, so that batches can be passed over without being loaded.
            self._steps = _Steps(iterator._sampler_iter, self.log, setting, self._earlier)
            self._iterator, iterator._sampler_iter = iterator, self._steps
            self._watch = iterator._collate_fn if isinstance(iterator._collate_fn, WorkerWatch) else None
            passed = _pass_over(self._steps, self._unneeded_batches(iterator, setting.done))
        else:
            self._iterator = self._steps = _Steps(iterator, self.log, setting, self._earlier, self._value)
            passed = self._steps.taken
        if passed + _pass_over(self._iterator, setting.done - passed) < setting.done and setting.is_checked:
            raise OtherItems(setting.title)

    def _unneeded_batches(self, iterator: Any, done: int) -> int:
        """Workers have been given their first batches already, and each must get the same later ones as before."""
        if not (workers := iterator._num_workers):
            return done
        spare = max(done - workers * iterator._prefetch_factor, 0)
        return 0 if self._earlier.get("workers draw", True) else int(spare - spare % workers)


def _own_state(value: Any) -> Any:
    """What `state_dict` says of an iterable's position. A module's is of its weights, and a plain loader has none."""
    if modules.is_module(value) or not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
        return None
    is_accelerates = is_loader(value) and not getattr(value, "use_stateful_dataloader", True)
    return None if is_accelerates else copy.deepcopy(value.state_dict())


def _require_repeatable(iterator: Any, title: str) -> None:
    if iterator._num_workers and iterator._persistent_workers:
        raise Error(
            f"The DataLoader of {title} has persistent workers, whose random state lasts from one epoch to the next "
            "and cannot be saved. Make it with persistent_workers=False."
        )
    if iterator._num_workers and not getattr(iterator, "_in_order", True):
        raise Error(f"The DataLoader of {title} gives its batches in any order. Make it with in_order=True.")
