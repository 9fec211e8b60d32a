"""What belongs to the process rather than to a module: lasting state, forks, Ctrl-C and the collector."""

import gc
import math
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")

THREAD_PREFIX = "gpuws-"
_RECHECK_SECONDS = 0.05
_FROZEN_AT_START = 1000  # Some versions of Python freeze a few hundred objects of their own.

# Like id(), but raises no audit event, which costs a Python call once a hook is installed.
identity: Callable[[object], int] = object.__hash__


def lasting_state() -> dict[str, Any]:
    """The dict of all that must survive a reload of gpuws. It lives on `sys`."""
    if "_gpuws" not in vars(sys):
        new: dict[str, Any] = {"lock": threading.RLock()}
        if vars(sys).setdefault("_gpuws", new) is new:
            in_forked_child(lambda: new.update(lock=threading.RLock()))
    store: dict[str, Any] = vars(sys)["_gpuws"]
    return store


def in_forked_child(action: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


def once(key: str, make: Callable[[], T]) -> T:
    """Return the process's one value for `key`."""
    store = lasting_state()
    if key not in store:
        with store["lock"]:
            if key not in store:
                store[key] = make()
    value: T = store[key]
    return value


def renew_at_fork(owner: object, name: str, make: Callable[[], object] = threading.RLock) -> None:
    """Give a forked child a new lock in that attribute, as the old one may belong to a thread that is gone."""
    reference = weakref.ref(owner)

    def renew() -> None:
        if (survivor := reference()) is not None:
            setattr(survivor, name, make())

    in_forked_child(renew)


class Flag:
    """Like `threading.Event`, whose lock Ctrl-C can leave held. It is set once."""

    def __init__(self) -> None:
        self.is_set = False
        self._gate = threading.Lock()
        self._gate.acquire()

    def set(self) -> None:
        self.is_set = True
        self._gate.release()

    def wait(self, timeout: float | None = None) -> bool:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while not self.is_set and (left := deadline - time.monotonic()) > 0:
            self._gate.acquire(timeout=min(left, _RECHECK_SECONDS))
        return self.is_set


def in_background(work: Callable[[], T]) -> Future[T]:
    """An executor's thread would hold up the kernel's exit, so this is a daemon."""
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=f"{THREAD_PREFIX}background", daemon=True).start()
    return future


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold back Ctrl-C until a short piece of bookkeeping is whole."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.getsignal(signal.SIGINT)
    if not callable(previous):
        yield
        return
    arrived: list[int] = []
    try:
        signal.signal(signal.SIGINT, lambda number, frame: arrived.append(number))
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if arrived:
            previous(signal.SIGINT, None)


class _CollectionPauses:
    """Pauses by the collector's threshold, so that the user's own `gc.disable` and `gc.enable` are never undone."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._threads: list[int] = []
        self._threshold = 0
        in_forked_child(self._end_those_of_other_threads)

    def begin(self) -> None:
        with self._lock:
            if not self._threads:
                self._threshold = gc.get_threshold()[0]
                gc.set_threshold(0)
            self._threads.append(threading.get_ident())

    def end(self, thread: int) -> None:
        with self._lock:
            self._threads.remove(thread)
            if not self._threads and not gc.get_threshold()[0]:  # Otherwise the user has set another meanwhile.
                gc.set_threshold(self._threshold)

    def _end_those_of_other_threads(self) -> None:
        self._lock = threading.RLock()
        for thread in [thread for thread in self._threads if thread != threading.get_ident()]:
            self.end(thread)


# Made at import, because a forked child runs its handlers in order, and those of later objects pause collections.
_PAUSES = once("collection pauses", _CollectionPauses)


@contextmanager
def collection_paused() -> Iterator[None]:
    """Keep automatic garbage collections from starting. On the main thread, use it within `uninterrupted`."""
    _PAUSES.begin()
    try:
        yield
    finally:
        _PAUSES.end(threading.get_ident())


@contextmanager
def gc_disabled() -> Iterator[None]:
    """A traversal makes many short-lived objects, which would set off collections that take longer than it does.

    Unlike `collection_paused`, this may be interrupted, as a long traversal must be.
    """
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def importing() -> Iterator[None]:
    """Modules make no garbage, but enough objects to set off collections, which are slow in a kernel."""
    with collection_paused():
        yield
        if gc.get_freeze_count() < _FROZEN_AT_START:  # What the user has frozen must stay so.
            # This moves every object to the oldest generation, without looking at any.
            gc.freeze()
            gc.unfreeze()
