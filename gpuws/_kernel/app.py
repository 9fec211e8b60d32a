"""The process that is a kernel, or first a spare.

A spare is a whole kernel but for its ports, which the running one holds. So a library that looks for IPython as it is
imported, or keeps `sys.stderr`, finds what it would in a notebook.
"""

import contextlib
import functools
import importlib.util
import os
import select
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import zmq
from ipykernel.kernelapp import IPKernelApp
from tornado.ioloop import IOLoop

from . import link
from .gate import Gate
from .import_log import Environment, ImportLog, Step
from .installed import package_of
from .preloader import Preloader

_REPORT_SECONDS = 0.25


class Spare:
    """A kernel's view of its spare. gpuws finds this on the application, and sets `obstacle`."""

    def __init__(self, connection: socket.socket) -> None:
        self.obstacle: Callable[[], str | None] = lambda: "the workspace is not in use"
        self.state = "none yet"
        self.pid: int | None = None
        self._link = connection

    def report_for_ever(self, steps: list[Step], log: ImportLog) -> None:
        """On a thread, because a notebook's first long cell may be the one that crashes."""
        reported: str | None = ""
        waiting = select.poll()
        waiting.register(self._link, select.POLLIN)
        while True:
            for step in steps:
                link.send(self._link, "imported", *step)
            if (obstacle := self.obstacle()) != reported:
                link.send(self._link, "obstacle", reported := obstacle)
            if waiting.poll(1000 * _REPORT_SECONDS):
                kind, *arguments = link.receive(self._link)
                if kind != "spare":
                    return
                self.state, self.pid = arguments
            steps = log.take_new_steps()


@contextlib.contextmanager
def _low_priority() -> Iterator[None]:
    """Niceness would be lower still, but only root could take it back when the spare becomes the kernel."""
    policy, oom_score = os.sched_getscheduler(0), Path("/proc/self/oom_score_adj")
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            undo.callback(_schedule_all_threads, policy)
        with contextlib.suppress(OSError):
            score = oom_score.read_text()
            oom_score.write_text("1000")  # If memory runs out, Linux ends this process first.
            undo.callback(oom_score.write_text, score)
        yield


def _schedule_all_threads(policy: int) -> None:
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setscheduler(int(thread), policy, os.sched_param(0))


_IPKernelApp: Any = IPKernelApp  # Its methods have no annotations.


class KernelApp(_IPKernelApp):  # type: ignore[misc]
    poller: Any

    def __init__(self, connection: socket.socket, is_spare: bool) -> None:
        super().__init__()
        self.gpuws_spare = Spare(connection)
        self._link, self._is_spare = connection, is_spare
        self._put_off: list[Callable[[], object]] = []

    def _once_running(self, action: Callable[[], object]) -> None:
        if self._is_spare:
            self._put_off.append(action)
        else:
            action()

    def _bind_socket(self, s: Any, port: int) -> Any:
        if not self._is_spare:
            return super()._bind_socket(s, port)
        self._put_off.append(functools.partial(super()._bind_socket, s, port))
        return port

    def init_heartbeat(self) -> None:
        self._once_running(super().init_heartbeat)

    def write_connection_file(self, **options: Any) -> None:
        self._once_running(functools.partial(super().write_connection_file, **options))

    def init_extensions(self) -> None:
        """ipykernel calls this when the shell is complete, and none of the user's start-up code has run."""
        environment = Environment()
        kernels_own = {*map(package_of, list(sys.modules)), *sys.stdlib_module_names}
        steps: list[Step] = []
        if self._is_spare:
            gate = Gate(environment, self.shell, functools.partial(link.send, self._link, "refused"))
            steps = gate.steps
            try:
                self._serve_as_spare(environment, gate, kernels_own)
            except BaseException as error:
                self._give_up(f"it met {error!r}")
        log = ImportLog(environment, kernels_own)
        sys.meta_path.insert(0, log)
        report = self.gpuws_spare.report_for_ever
        threading.Thread(target=report, args=(steps, log), name="gpuws-spare", daemon=True).start()
        super().init_extensions()

    def _serve_as_spare(self, environment: Environment, gate: Gate, kernels_own: set[str]) -> None:
        preloader = Preloader(self, environment, gate, self._give_up)
        if self.poller is not None:  # It ends this process with the server, even if an import hangs.
            self.poller.start()
            self.poller = None
        with _low_priority():
            link.send(self._link, "ready")
            while (message := link.receive(self._link))[0] == "import":
                # As in a cell, the event loop is running.
                IOLoop.current().run_sync(lambda: preloader.preload(Step(*message[1]), message[2], kernels_own))
                link.send(self._link, "ready")
        if message[0] != "take over" or not preloader.is_current():
            self._give_up("a package or a file has changed")
        self._is_spare = False
        for action in self._put_off:  # The sockets' threads are idle, since nobody could connect.
            action()
        self.debug_shell_socket.connect(self.shell_socket.getsockopt(zmq.LAST_ENDPOINT))
        link.send(self._link, "running")

    def _give_up(self, reason: str) -> NoReturn:
        link.send(self._link, "gave up", reason)
        os._exit(1)  # A library must not catch this, and its exit handlers have no business to run.


def main() -> None:
    role, descriptor = os.environ.pop(link.VARIABLE).split()
    connection = socket.socket(fileno=int(descriptor))
    connection.set_inheritable(False)
    os.register_at_fork(after_in_child=connection.close)
    if (launcher := importlib.util.find_spec("ipykernel_launcher")) and launcher.origin:
        sys.argv[0] = launcher.origin  # Some libraries know a notebook by this.
    app = KernelApp.instance(connection, is_spare=role == "spare")
    app.initialize()
    app.start()
