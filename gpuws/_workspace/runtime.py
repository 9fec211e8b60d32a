"""The parts of a process's workspace, wired together, and the order in which they stop."""

import atexit
import functools
import os
import sys
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from .._data.pinned import PinnedMemory
from .._data.transfers import Transfers
from .._declarations.declarer import Declarer
from .._declarations.keeping import Keeping
from .._declarations.placement import Placer
from .._declarations.refresh import Refresher
from .._declarations.results import Results
from .._declarations.turns import Turns
from .._entries.contents import Contents
from .._entries.housekeeping import Housekeeper
from .._entries.intake import Intake
from .._entries.ladder import Ladder
from .._entries.notices import Notices
from .._entries.parking import Parking
from .._entries.recorder import Recorder
from .._entries.session import Session
from .._entries.settings import WorkspaceSettings
from .._entries.store import Store
from .._memory.cupy_allocator import AllocatorHook
from .._memory.foreign import AdoptedMemory
from .._memory.idle import IdleWork
from .._memory.selection import LazyBackend, open_backend
from .._process import once
from .._runs.protection import Protection
from .._runs.rebinding import Rebinding
from .._runs.training import Training
from .._saved.capture import Capturer
from .._saved.checkpoints import Checkpoints
from .._saved.dump_reader import Loader
from .._saved.dumps import Dumps, Restored, passed_over_notice
from .._saved.put_back import PutBack
from .._saved.recovery import Recovery
from .._saved.room import Room
from .._values import generators
from .old_outputs import OldOutputs
from .plugins import Plugins
from .reports.accounting import Accountant
from .reports.overview import Overview
from .reports.runs import shown_titles
from .reports.why import Why

if TYPE_CHECKING:
    from .._runs.runs import Runs
    from .._saved.attacher import Attacher

_EXIT_SECONDS = 2.0
_LAST_RECORDING_SECONDS = 0.5  # For the device to become idle. Jupyter soon kills a kernel that is slow to exit.


class Runtime:
    """Only the public functions and the front ends see this. Every part below is handed just what it uses."""

    def __init__(self, settings: WorkspaceSettings) -> None:
        self.settings = settings
        self.has_joined_kernel = False
        self.session = session = Session()
        self.notices = notices = Notices()
        self.plugins = plugins = Plugins(session)
        self.backend = backend = LazyBackend(lambda: open_backend(settings.backend, settings.shareable), self._started)
        self.housekeeper = Housekeeper(backend, notices.say_once)
        self.store = store = Store(settings, backend, session, notices, self.housekeeper)
        self.idle = IdleWork(backend)
        self.transfers = Transfers(backend, PinnedMemory(backend, lambda: settings.pinned_limit, self.idle))
        self.adopted: AdoptedMemory = {}
        self.allocator = AllocatorHook(lambda attempt, nbytes: self.ladder.make_room_for_cupy(attempt, nbytes))
        self.accountant = Accountant(store, backend, plugins, self.adopted, self.allocator)
        self.why = why = Why(settings, store, plugins)
        self.overview = Overview(settings, store, backend, plugins, self.accountant, self.transfers.pinned, why)
        self.parking = Parking(settings, store, backend, session, self.transfers, self.housekeeper)
        self.old_outputs = OldOutputs(plugins, self.accountant)
        self.ladder: Ladder = Ladder(
            settings,
            store,
            backend,
            notices,
            self.allocator,
            self.parking,
            lambda: plugins.frontend.sweep(),
            self._give_back,
            self.old_outputs.release_large,
            self.overview.no_room,
        )
        self.placer = Placer(store.blocks, backend, self.transfers, self.ladder)
        self.intake = Intake(store, backend, self.ladder)
        self.contents = contents = Contents(store, backend)
        self.recorder = recorder = Recorder(store, backend, session, notices, self.transfers, self.intake)
        results, turns = Results(store, backend, session, self.intake, recorder), Turns()
        capturer = Capturer(store, backend, self.transfers, self.intake)
        put_back = PutBack(store, backend, session, capturer, self.intake, contents, recorder)
        self.checkpoints = Checkpoints(
            store, backend, session, notices, Room(store, backend, self.parking), capturer, put_back
        )
        self.recovery = recovery = Recovery(
            store, backend, recorder, self.checkpoints, lambda: session.namespace is not None
        )
        self.declarer = Declarer(
            store,
            backend,
            self.placer,
            self.parking,
            results,
            contents,
            recorder,
            self.intake,
            self.checkpoints,
            recovery,
            turns,
            self.watch_cupy,
            plugins.require_cluster,
        )
        rebinding = Rebinding(store, backend, recorder, self.checkpoints, notices.say_once)
        self.training = Training(
            settings,
            store,
            backend,
            recorder,
            self.checkpoints,
            recovery,
            rebinding,
            self.declarer.work,
            notices.say_once,
        )
        self.protection = Protection(recorder, recovery, rebinding, self.training)
        self.keeping = Keeping(store, backend, plugins.variables, self.placer, results, self.intake, turns)
        self._attacher: Attacher | None = None
        self.refresher = Refresher(
            store, backend, self.declarer, contents, lambda *what: self.attacher().attach_again(*what)
        )
        loader = Loader(backend, self.transfers, self.intake, self.checkpoints.room)
        self.dumps = Dumps(
            store, backend, session, notices, self.transfers, loader, contents, capturer, put_back, self.checkpoints
        )
        self.housekeeper.routine += [
            lambda: plugins.native.tend(),
            self._run_idle_work_between_cells,
            lambda: plugins.frontend.tick(),
            store.keeper.tick,
            store.tidy,
            lambda: self.follow_owners(may_wait=False),
            self._tend_cluster,
        ]
        session.machinery += [self, store, self.housekeeper]
        atexit.register(self._exit)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=store.before_fork,
                after_in_parent=store.after_fork_in_parent,
                after_in_child=self._after_fork_in_child,
            )

    def _started(self) -> None:
        # Exit handlers run in reverse order, and CuPy's would wait for running kernels and repeat a fatal error.
        atexit.unregister(self._exit)
        atexit.register(self._exit)
        generators.follow_cupy()
        if reason := self.backend.fallback_reason:
            self.notices.say_once(f"using host memory and NumPy, as {reason}.")

    @functools.cached_property
    def runs(self) -> "Runs":
        from .._runs.runs import Runs  # Most processes have none, and loading should stay quick.

        return Runs(
            self.settings,
            self.store,
            self.backend,
            self.session,
            self.notices,
            self.plugins.variables,
            self.recorder,
            self.checkpoints,
        )

    def hand_back(self, names: Sequence[str]) -> dict[str, str]:
        """Take the changes of runs out of entries that are about to be declared. Returns notes for their status."""
        return self.runs.hand_back(names) if self.may_have_runs() else {}

    def is_in_run(self) -> bool:
        """Whether this thread is executing a resume cell. Asking must not load the code of runs."""
        running = self.runs.runner.running if "runs" in vars(self) else None
        return running is not None and running[1].thread is threading.current_thread()

    def may_have_runs(self) -> bool:
        return any(copy.is_automatic for copy in self.checkpoints.all())

    def attacher(self) -> "Attacher":
        if self._attacher is None:
            from .._saved.attacher import Attacher  # Most processes attach nothing, and loading should stay quick.

            parts = (self.settings, self.store, self.backend, self.session, self.notices)
            self._attacher = once("attacher", lambda: Attacher(*parts))
        return self._attacher

    def follow_owners(self, may_wait: bool = True) -> None:
        """Learn what has become of the entries that are attached here."""
        if self._attacher is not None:
            self._attacher.follow(may_wait)

    def watch_cupy(self) -> None:
        """Have CuPy's failed allocations make room, or stop that, as the settings say."""
        self.allocator.set_enabled(self.settings.reclaim and self.settings.backend != "host")
        self._follow_captures()

    def _follow_captures(self) -> None:
        if self.backend.started is not None:
            self.backend.started.follow_captures()

    def catch_up(self) -> None:
        """Notice all that the user has dropped, and give it back."""
        self.store.refresh()
        self.store.keeper.hear_of_loans()
        self.plugins.frontend.sweep()
        self.settle()
        if self.plugins.cluster is not None:
            self.plugins.cluster.catch_up()

    def settle(self) -> None:
        """Give back what can be given back now. Does not wait for device work."""
        self._follow_captures()
        self.plugins.native.tend()
        self.idle.run()
        self.placer.close_abandoned()
        self.checkpoints.tend()
        self.store.settle()
        self.follow_owners()
        self._tend_cluster(is_users_thread=True)

    def _tend_cluster(self, is_users_thread: bool = False) -> None:
        plugins = self.plugins
        # After a restart, arrays may be waiting on a cluster that the user has only just connected to.
        may_start = is_users_thread and plugins.cluster is None and "distributed" in sys.modules
        if may_start and any(entry.spread for entry in self.store.object_entries()):
            plugins.require_cluster()
        if plugins.cluster is not None:
            plugins.cluster.tend(is_users_thread)

    def _give_back(self) -> None:
        self.placer.retire_spares()
        self.housekeeper.finish_queued()
        self.settle()

    def trim(self) -> int:
        def release_models() -> None:
            if self.settings.release_history and (released := self.old_outputs.release_models()):
                self.notices.say(f"{released}.")

        self.transfers.pinned.make_room()
        return self.ladder.trim(release_models)

    def restore_dump(self, directory: str, names: Sequence[str], trust: bool) -> Restored:
        restored = self.dumps.restore(directory, names, trust)
        self.catch_up()
        if restored.passed_over:
            self.notices.say(passed_over_notice(shown_titles(restored.passed_over)))
        return restored

    def _run_idle_work_between_cells(self) -> None:
        if not self.plugins.frontend.is_busy:  # Otherwise the user's code may be capturing a graph.
            self.idle.run()

    def record_before_exit(self) -> None:
        """None of the user's code is running."""
        self.protection.before_exit(_LAST_RECORDING_SECONDS)

    def leave(self, is_last_chance: bool = False) -> None:
        """The process is ending on purpose."""
        try:
            if self.plugins.cluster is not None:
                self.plugins.cluster.leave()
            if is_last_chance or not self.plugins.frontend.is_busy:
                self.record_before_exit()
        finally:
            self.store.keeper.say_goodbye()
        self.plugins.native.stop()
        self.transfers.close()
        if is_last_chance or not self.plugins.frontend.is_busy:
            self.plugins.native.leave()

    def _exit(self) -> None:
        self.leave(is_last_chance=True)
        self.store.heap.closed = True  # From here on nothing is unmapped: the system takes it all back.
        self.housekeeper.stop(_EXIT_SECONDS)

    def _after_fork_in_child(self) -> None:
        self.housekeeper.forget_thread()
        if self._attacher is not None:
            self._attacher.leave_to_parent()
        self.adopted.clear()  # The parent frees it.
        self.store.after_fork_in_child()
