"""The workspace's front end in IPython: the cell hooks, and what the workspace asks about the shell."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from .._entries.notices import log
from .._process import identity, once
from .._saved import on_disk
from .._units import format_list, format_moment, format_size, printable
from .._values import generators
from .._values.holders.search import Root
from .._workspace.plugins import Frontend
from .._workspace.reports import plain_text
from .._workspace.reports.runs import describe_runs, shown_titles
from .._workspace.reports.snapshot import describe_checkpoint
from .._workspace.runtime import Runtime
from . import history, jupyter_kernel
from .cell_text import all_names, names_in_reach, used_as_they_are
from .out_of_memory import explain_and_release
from .rebinding import RebindingNotices
from .sweeper import Sweeper

_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.02, 5.0
_WAYS_ON = "Run All or %gpu restore brings it back; %gpu free --all discards it."


class Notebook(Frontend):
    def __init__(self, shell: Any, runtime: Runtime) -> None:
        self._shell = shell
        self._runtime = runtime
        self._store = runtime.store
        self.session = runtime.session
        self._machinery = [*history.lasting_machinery(shell), self]
        self._hidden = history.HistoryReleaser(shell, runtime.plugins)
        notices = RebindingNotices(self._tell_of_rebinding)
        self._sweeper = Sweeper(
            runtime.settings, runtime.store, runtime.why, runtime.plugins, shell.user_ns, self._hidden, notices
        )
        self._shown = history.ShownVariables(shell)
        self._unsaid: deque[str] = deque()
        # How many cells are running: %%capture and the like run one within another, and a profile loads the extension
        # outside any cell.
        self._depth = int(shell.displayhook.exec_result is not None)
        self._cell_thread = threading.get_ident() if self._depth else None
        self._named: set[str] = set()
        self._for_the_cell = contextlib.ExitStack()
        self._retry: asyncio.TimerHandle | None = None

    @property
    def is_busy(self) -> bool:
        return self._depth > 0

    def open(self) -> None:
        self._runtime.plugins.frontend, self._runtime.notices.sink = self, self.say
        self.session.namespace = self._shell.user_ns
        self.session.cell = len(self._shell.history_manager.input_hist_raw) - 1
        self.session.machinery += self._machinery
        self._shell.events.register("pre_run_cell", self._before_cell)
        self._shell.events.register("post_run_cell", self._after_cell)
        self._runtime.settings.observe(self._history_setting_changed, "release_history")
        self._runtime.watch_cupy()
        self._tell_of_earlier_work()
        generators.note_earlier_cells(self._shell.history_manager.input_hist_raw)
        if self._depth:  # The cell that loads the extension may go on to seed, to declare and to train.
            self._for_the_cell.enter_context(generators.hearing_seeds())
            self.guarded(self._protect, self._shell.displayhook.exec_result.info)

    def close(self) -> None:
        self._shell.events.unregister("pre_run_cell", self._before_cell)
        self._shell.events.unregister("post_run_cell", self._after_cell)
        self._runtime.settings.unobserve(self._history_setting_changed, "release_history")
        self._runtime.allocator.set_enabled(False)
        self._runtime.training.close()
        self._sweeper.close()
        self._for_the_cell.close()
        self._cancel_retry()
        self._runtime.plugins.frontend, self._runtime.notices.sink = Frontend(), log
        self.session.namespace = self.session.cell = None
        own = set(map(identity, self._machinery))
        self.session.machinery = [part for part in self.session.machinery if identity(part) not in own]

    def _history_setting_changed(self, change: Any) -> None:
        self._sweeper.reconsider()

    def _tell_of_earlier_work(self) -> None:
        self._store.refresh()
        self._tell_of_waiting()
        self._tell_of_runs()
        self._tell_of_copies()

    def _tell_of_waiting(self) -> None:
        waiting = [entry for entry in self._store.current() if entry.is_waiting]
        if stored := list(filter(self._store.is_on_disk, waiting)):
            names, nbytes = format_list([entry.name for entry in stored]), sum(entry.nbytes() for entry in stored)
            self.say(f"{names}: {format_size(nbytes)} waiting on disk. {_WAYS_ON}")
        if not (waiting := [entry for entry in waiting if not self._store.is_on_disk(entry)]):
            return
        marks = [" (on a cluster)" if entry.spread else " (rescued)" if entry.rescued else "" for entry in waiting]
        names = format_list([entry.name + mark for entry, mark in zip(waiting, marks, strict=True)])
        size = format_size(sum(entry.nbytes() for entry in waiting))
        here = " here" if any(entry.spread for entry in waiting) else ""
        deadlines = [entry.expires for entry in waiting if entry.expires is not None]
        until = f" What is not kept is dropped at {format_moment(min(deadlines))}." if deadlines else ""
        self.say(f"{names}: {size}{here} waiting from before the restart. {_WAYS_ON}{until}")

    def _tell_of_runs(self) -> None:
        remedies = {"finished": "Its cell puts the results back", "cut short": "Its cell goes on from there"}
        for run in describe_runs(self._store.checkpoints(), None, self._store.is_on_disk):
            if run.waiting:
                place = " on disk" if run.on_disk else ""
                remedy = remedies.get(run.state, f"%gpu free {run.name} discards it")
                self.say(f"the run {run.name} is waiting{place}, {plain_text.progress_text(run)}. {remedy}.")

    def _tell_of_copies(self) -> None:
        if copies := [entry for entry in self._store.users_checkpoints() if entry.is_waiting]:
            self.say(f"{plain_text.checkpoint_text(describe_checkpoint(copies[-1]))}. %gpu rollback goes back to it.")
        for line in on_disk.offers(self._runtime.settings, self._store):
            self.say(printable(line))

    def _tell_of_rebinding(self, text: str) -> None:
        if not self._runtime.training.is_in_resume_cell:  # There the run holds the new value.
            self.say(text)

    def _before_cell(self, info: Any) -> None:
        self._cell_thread = threading.get_ident()
        if not self._depth:  # The execution count is raised at different moments in IPython 8 and 9.
            self.session.cell = len(self._shell.history_manager.input_hist_raw)
        self._depth += 1
        self._cancel_retry()
        self.guarded(self._prepare, info.raw_cell or "")
        self.guarded(self._protect, info)

    def _prepare(self, source: str) -> None:
        if jupyter_kernel.learn_notebook(self._runtime, self._shell.user_ns):
            self._tell_of_earlier_work()
        self._named = all_names(source)
        self._runtime.watch_cupy()
        if generators.note_seeds(source, self._shell.user_ns):
            self._for_the_cell.enter_context(generators.hearing_seeds())
        self._runtime.follow_owners()
        if self._store.blocks and self._named:
            self._runtime.parking.about_to_use(used_as_they_are(source), self._shell.user_ns)

    def _protect(self, info: Any) -> None:
        source, namespace = info.raw_cell or "", self._shell.user_ns
        if self._depth > 1:
            self._runtime.recorder.before_cell(names_in_reach(source), namespace, is_nested=True)
        else:
            cell_id = getattr(info, "cell_id", None)  # Colab's IPython has none.
            self._runtime.protection.before_cell(source, cell_id, names_in_reach(source), namespace)

    def _after_cell(self, result: Any) -> None:
        try:
            self.guarded(self._tidy, result)
        finally:
            self._depth = max(self._depth - 1, 0)
            if not self._depth:
                self._cell_thread = None
                self._for_the_cell.close()
                self._retry_recording(_FIRST_RETRY_SECONDS)

    def _retry_recording(self, seconds: float) -> None:
        """Training often ends with work still queued, and the next cell may be a night away."""

        def retry() -> None:
            self.guarded(self._runtime.protection.catch_up)
            self._retry_recording(min(2 * seconds, _LONGEST_RETRY_SECONDS))

        if self._runtime.protection.is_behind:
            with contextlib.suppress(RuntimeError):  # A terminal's shell has no event loop.
                self._retry = asyncio.get_running_loop().call_later(seconds, retry)

    def _cancel_retry(self) -> None:
        if self._retry is not None:
            self._retry.cancel()
            self._retry = None

    def _tidy(self, result: Any) -> None:
        self._cell_thread = threading.get_ident()
        if result is not None and isinstance(result.error_in_exec, KeyboardInterrupt):
            history.clear_own_frames(self._shell)
        while self._unsaid:
            self.say(self._unsaid.popleft())
        if error := self._runtime.backend.fatal_error():
            self._tell_of_fault(error)
        native = self._runtime.plugins.native
        native.show_output()
        native.tend()
        self._shown.note(result)
        if result is not None and result.success and self._store.checkpoints() and self._runtime.may_have_runs():
            self._runtime.runs.note_cell(self._shell.transform_cell(result.info.raw_cell))
        explain_and_release(result and result.error_in_exec, self._runtime)
        self._sweeper.sweep(self._named, history.left_by(result))
        self._record()

    def _record(self) -> None:
        if self._depth <= 1 and self._runtime.protection.after_cell():
            self._sweeper.sweep()  # An object may have let go of some buffers.
        self._runtime.settle()

    @contextlib.contextmanager
    def interlude(self, runs_users_code: bool) -> Iterator[list[str]]:
        """Do work that belongs to no cell, between two of them. Gives a list of what gpuws had to say meanwhile.

        The user's code could reach any object, so it is treated as a cell that does.
        """
        cell, earlier, said = self.session.cell, self._unsaid, list[str]()
        self.session.cell, self._unsaid, self._depth = None, deque(), self._depth + 1
        try:
            if runs_users_code:
                self._runtime.protection.before_cell("", None, None, self._shell.user_ns)
            yield said
        finally:
            try:
                if runs_users_code:
                    self.guarded(self._record)
            finally:
                said += self._unsaid
                self.session.cell, self._unsaid, self._depth = cell, earlier, self._depth - 1
                self._cancel_retry()
                self._retry_recording(_FIRST_RETRY_SECONDS)

    def _tell_of_fault(self, error: str) -> None:
        told: set[str] = once("fatal errors told", set)
        if error in told:
            return
        told.add(error)
        jupyter_kernel.expect_crash(self._runtime)
        names = shown_titles(self._store.keeper.safe_names())
        fate = f"{format_list(names)} will be waiting" if names else "nothing will be waiting"
        self.say(f"a fatal CUDA error ({error}) has made the GPU unusable in this kernel. Restart the kernel: {fate}.")
        if attached := [entry.name for entry in self._store.current() if entry.attached]:
            self.say(f"a write to what is attached and read-only ({format_list(attached)}) has that effect.")

    def guarded(self, hook: Callable[..., None], *arguments: object) -> None:
        try:
            hook(*arguments)
        except Exception as error:  # A hook must not fail the user's cell.
            self._runtime.notices.say_once(f"a cell hook failed ({type(error).__name__}: {error}). Please report this.")

    def say(self, text: str) -> None:
        # Output from another thread would land under whichever cell happens to be current.
        if threading.get_ident() == self._cell_thread:
            print(f"gpuws: {text}")
        else:
            self._unsaid.append(text)

    def variables(self, without: frozenset[str] = frozenset()) -> dict[str, Any]:
        return history.visible_variables(self._shell, without)

    def machinery(self) -> list[object]:
        return history.passing_machinery(self._shell)

    def hidden_roots(self) -> list[Root]:
        return [Root(each.label, each.value, release=each.line) for each in history.hidden_references(self._shell)]

    def shown_as(self, name: str) -> list[object]:
        return self._shown.outputs_of(name)

    def sweep(self) -> None:
        self._sweeper.sweep()

    def tick(self) -> None:
        if self.is_busy and self._store.blocks:
            self._sweeper.sweep_during_cell()

    def release_hidden(self, wanted: Callable[[Any], bool]) -> int:
        return self._hidden.release(wanted, shared_too=True)
