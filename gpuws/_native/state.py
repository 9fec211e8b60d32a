"""What native code holds in this process, and the order in which it is let go at exit."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

from .._memory.foreign import AdoptedMemory
from .._memory.idle import IdleWork
from .._memory.selection import LazyBackend
from .._process import once, renew_at_fork
from .._values.holders.search import Root
from .._workspace.plugins import NativeCode
from .._workspace.workspace import the_runtime
from .launches import Launches

_STOP_SECONDS = 1.0
_IDLE_SECONDS = 5.0


class Native(NativeCode):
    def __init__(
        self,
        backend: LazyBackend,
        idle: IdleWork,
        adopted: AdoptedMemory,
        say: Callable[[str], None],
        start_housekeeping: Callable[[], None],
    ) -> None:
        self.backend = backend
        self.idle = idle
        self.adopted = adopted
        self.lock = threading.RLock()
        renew_at_fork(self, "lock")
        self.launches = Launches(backend, idle, say, start_housekeeping)
        self.handles: dict[int, Any] = {}  # Those whose ids are out, by id.
        self.libraries: dict[str, Any] = {}
        self._pid = os.getpid()
        self._say = say

    def tend(self) -> None:
        self.launches.reap()

    def show_output(self) -> None:
        self.launches.show_output()

    def roots(self) -> list[Root]:
        held = [
            Root(f"gpuws.handle({n})", h, release=f"gpuws.handle({n}).close()") for n, h in list(self.handles.items())
        ]
        running = ((launch._name, launch._kept) for launch in list(self.launches.running))
        return held + [Root(f"the running kernel {name}", kept, release="wait for it") for name, kept in running]

    @contextlib.contextmanager
    def reporting(self, what: str) -> Iterator[None]:
        """For the user's code, where there is no caller to raise to."""
        try:
            yield
        except Exception as error:
            self._say(f"{what} failed ({type(error).__name__}: {error}).")

    def stop(self) -> None:
        if self.launches.running and os.getpid() == self._pid:
            self.launches.stop_all(_STOP_SECONDS)

    def leave(self) -> None:
        """Free what is adopted, and then clean up after the libraries that it may belong to."""
        if os.getpid() != self._pid or not (self.adopted or self.libraries):
            return
        backend = self.backend()
        if backend.fatal_error() or backend.wait_all_idle(_IDLE_SECONDS):
            with self.idle.held_off():
                for adopted in reversed(list(self.adopted.values())):
                    adopted.give_back()
                for library in list(self.libraries.values()):
                    library._leave()


def _start() -> Native:
    runtime = the_runtime()
    state = Native(runtime.backend, runtime.idle, runtime.adopted, runtime.notices.say, runtime.housekeeper.start)
    runtime.plugins.native = state
    return state


def native() -> Native:
    return once("native", _start)
