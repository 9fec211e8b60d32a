"""The workspace: the Python API, on which the magics are a thin layer."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from traitlets import observe, validate

from .._data.loading import path_text
from .._declarations.declaration import Declaration, paths_to_watch
from .._declarations.inputs.survey import Survey
from .._entries.entry import Entry, refuse_on_cluster, require_own
from .._entries.settings import BadSetting, WorkspaceSettings
from .._entries.torn import notice as torn_notice
from .._errors import Error, public
from .._process import lasting_state, once
from .._saved.checkpoints import checked_label
from .._units import format_list
from .reports.snapshot import CheckpointInfo, Explanation, Snapshot, describe_checkpoint
from .runtime import Runtime

_LONGEST_NAME = 256
_KEEP_WAIT_SECONDS = 5.0  # For the device to become idle, so that an object can be recorded.


class GPUWorkspace(WorkspaceSettings):
    """Named arrays and objects that survive re-runs, reloads and crashes. Get it from `gpuws.workspace()`.

    Every method may be called from any thread.
    """

    def __init__(self, _key: object = None) -> None:
        if _key is not lasting_state():
            raise Error("A process has one workspace. Get it from gpuws.workspace().")
        super().__init__()
        self.trait_values(config=True)  # A bad environment variable is an error now, not in some later hook.
        self._runtime = Runtime(self)
        self._store = self._runtime.store

    @validate("backend", "shareable")
    def _only_before_use(self, proposal: Any) -> Any:
        if not hasattr(self, "_runtime"):
            return proposal["value"]
        name, value, started = proposal["trait"].name, proposal["value"], self._runtime.backend.started
        if started is not None and value not in ((started.name, "auto") if name == "backend" else (started.shareable,)):
            raise BadSetting(
                f"GPUWorkspace.{name} cannot change once the backend is in use. Restart, and set it first."
            )
        return value

    @observe("dump_dir", "dump_days")
    def _dump_settings_changed(self, change: Any) -> None:
        self._store.keeper.sync()

    @observe("name", "runtime_dir", "linger")
    def _keeper_settings_changed(self, change: Any) -> None:
        if change["name"] == "linger" and change["old"] and change["new"]:
            self._store.keeper.sync()
        else:
            self._store.keeper.reopen()

    @observe("reclaim")
    def _reclaim_changed(self, change: Any) -> None:
        self._runtime.watch_cupy()

    @public
    def declare(
        self,
        name: str,
        make: Callable[[], Any],
        key: object = None,
        keep: bool = False,
        fresh: bool = False,
        device: int | None = None,
        watch: Iterable[str | os.PathLike[str]] | str | os.PathLike[str] = (),
        as_object: bool = False,
        cluster: bool = False,
        once: bool = False,
    ) -> Any:
        """Return the entry called `name`. `make()` runs only if there is none, or if `key` differs.

        The caller owns the result: unless it is kept, it is freed with its last reference or view.
        `key` is plain data, such as numbers, strings, paths, dtypes, arrays and containers of these.
        `make()` also runs again when anything has changed in the files and directories of `watch`.
        Arrays are put on the device, and any other value stays what it is. With `as_object`, an array does too.
        With `once`, the entry is kept, and only `fresh` has it made again.
        With `cluster`, `make()` gives a Dask array, whose chunks the current Dask client's workers then hold.
        """
        if not isinstance(name, str) or not 0 < len(name) <= _LONGEST_NAME:
            raise Error(f"An entry's name must be text of 1 to {_LONGEST_NAME} characters, not {name!r:.60}.")
        if not callable(make):
            raise Error(f"make must be a function, not {type(make).__name__}. Write ws.declare({name!r}, lambda: ...).")
        self._refuse_in_run(name)

        def survey_key(survey: Survey) -> None:
            survey.add_value("key", key)
            if survey.readings["key"].fingerprint(False).is_partial:
                raise Error(
                    f"The key of {name} holds an object that cannot be compared. Use plain data, such as its settings."
                )

        module = str(sys._getframe(2).f_globals.get("__name__"))
        text = f"ws.declare({name!r}, ...)"
        declaration = Declaration(
            (name,), text, module, survey_key, lambda: [make()], bool(keep or once), bool(fresh), device
        )
        declaration = declaration._replace(
            watch=paths_to_watch(watch), as_object=bool(as_object), on_cluster=bool(cluster), once=bool(once)
        )
        if key is not None:
            with Survey(self._runtime.backend(), None) as survey:
                survey_key(survey)  # Refuse before `make` runs.
        self._runtime.hand_back([name])
        (outcome,) = self._runtime.declarer.declare(declaration)
        self._runtime.training.follow()
        for warning in outcome.warnings:
            self._runtime.notices.say(f"{name}: {warning}.")
        return outcome.value

    @public
    def __getitem__(self, name: str) -> Any:
        self._refuse_in_run(name)
        self._store.refresh()
        self._runtime.recovery.settle([name])
        (entry,) = self._store.require([name])
        if entry.kept:
            self._runtime.declarer.work.require_whole([entry], None)
        notes = self._runtime.recovery.notes_for(entry) if entry.is_waiting else ()
        self._store.load([entry])
        self._runtime.contents.put_together(entry)
        with self._store.transaction():
            if entry.is_waiting:
                self._store.accept(entry)
            value = self._store.take(self._store.require([name])[0], None)
            self._runtime.recorder.note_taken([entry], None)
        self._runtime.training.follow()
        for note in notes:
            self._runtime.notices.say(f"{name}: {note}.")
        return value

    def _refuse_in_run(self, name: str) -> None:
        if self._runtime.is_in_run():
            raise Error(
                f"A run saves and depends on only what its cell reaches through variables, so it cannot ask the "
                f"workspace for {name}. Do that in a cell above, and use the variable here."
            )

    def __contains__(self, name: object) -> bool:
        self._store.refresh()
        entry = self._store.entry(name) if isinstance(name, str) else None
        return entry is not None and not entry.has_lost_name()

    def __iter__(self) -> Iterator[str]:
        self._store.refresh()
        return iter([entry.name for entry in self._store.current() if not entry.has_lost_name()])

    def __repr__(self) -> str:
        return f"<GPUWorkspace: {format_list(self._store.names()) or 'empty'}>"

    @public
    def free(self, *names: str) -> None:
        """Take entries out of the workspace. Their memory goes back once no variable or view refers to it."""
        self._store.refresh()
        self._store.free(names)
        self._runtime.catch_up()

    @public
    def keep(self, *names: str) -> None:
        """Let entries outlive their variables, and a restart."""
        self._mark(names, True)

    @public
    def unkeep(self, *names: str) -> None:
        """Tie entries to their variables again. One that has no variable is freed."""
        self._mark(names, False)

    def _mark(self, names: tuple[str, ...], kept: bool) -> None:
        self._store.refresh()
        with self._store.transaction():
            require_own(self._store.require(names if kept else ()), "kept")
            for entry in self._store.require(names):
                self._store.set_kept(entry, kept)
        for entry in self._store.live_objects() if kept else ():
            if entry.name in names:
                self._runtime.recorder.record(entry, _KEEP_WAIT_SECONDS)
        self._runtime.training.follow()
        self._runtime.settle()

    @public
    def restore(
        self, *names: str, source: str | os.PathLike[str] | None = None, trust: bool = False, torn: bool = False
    ) -> dict[str, Any]:
        """Reattach entries that are waiting from before a restart (by default all), and return them by name.

        In a notebook this binds their variables, and puts back the changes of their runs; without names it
        overwrites no variable. In a script the workspace holds each until `ws[name]` or its declaration takes it.
        Naming an entry whose declaration has failed for the work in it accepts that work, so the declaration passes.
        In a notebook, one that a crash may have left half written is restored only by name. With `torn`, the named
        ones come as the crash left them, and not as an automatic checkpoint has them.

        With `source` they come from the dump in that folder. Its objects are pickles, which are loaded only if
        the dump is signed with this user's key, or with `trust`.
        """
        if source is not None:
            return self._restore_dump(path_text(source), names, bool(trust))
        self._store.refresh()
        if torn or self._runtime.session.namespace is None or not self._runtime.may_have_runs():
            return self._bind(names, bool(torn))
        restoring, named = self._runtime.runs.restoring, [entry.name for entry in self._store.require(names)]
        restored = self._bind((*named, *restoring.prepare(named)), False)
        for line in restoring.put_back(named):
            self._runtime.notices.say(f"{line}.")
        return restored

    def _bind(self, names: tuple[str, ...], as_crashed: bool) -> dict[str, Any]:
        store, namespace = self._store, self._runtime.session.namespace
        entries = self._to_restore(names, as_crashed)
        store.load(entries)
        with store.transaction():
            for entry in entries:  # One that is out of reach refuses them all.
                store.map(entry)
        for entry in list(entries):
            try:
                self._runtime.contents.put_together(entry)
            except Error as error:
                if names:
                    raise
                self._runtime.notices.say(str(error))  # A class that is not defined yet need not hold up the rest.
                entries.remove(entry)
        restored = {}
        with store.transaction():
            for entry in (entry for entry in entries if entry.is_current):
                binds = namespace is not None and entry.name.isidentifier()
                restored[entry.name] = store.take(entry, namespace if binds else None, hold=not binds)
                store.accept(entry)
                if names and entry.origin.question == "asked":
                    store.set_origin(entry, entry.origin._replace(question="accepted"))
            self._runtime.recorder.note_taken(entries, namespace)
            if names:  # An answer must outlast a crash in this very cell.
                store.keeper.sync()
        self._runtime.training.follow()
        return restored

    def _to_restore(self, names: tuple[str, ...], as_crashed: bool) -> list[Entry]:
        store, recovery = self._store, self._runtime.recovery
        namespace = self._runtime.session.namespace
        if as_crashed:
            recovery.take_as_crashed(names)
        wanted = [e.name for e in store.require(names)]
        wanted = wanted or [e.name for e in store.current() if e.is_waiting and e.name not in (namespace or ())]
        recovery.settle(wanted)
        entries = store.require(wanted)
        return entries if names or namespace is None else [entry for entry in entries if not entry.torn]

    def _restore_dump(self, directory: str, names: tuple[str, ...], trust: bool) -> dict[str, Any]:
        restored = self._runtime.restore_dump(directory, names, trust)
        for entry in (entry for entry, _ in restored.entries if entry.torn):
            self._runtime.notices.say(f"{entry.name}: {torn_notice(self._store, entry)}.")
        return {entry.name: value for entry, value in restored.entries}

    @public
    def checkpoint(self, *names: str, label: str | None = None) -> CheckpointInfo:
        """Copy entries (by default the kept ones), whatever shares memory with them, and the random state.

        It is quick enough for a training loop, and a crash at any moment leaves one whole copy. Returns what the
        label now stands for: that is still the earlier copy if the entries have newly gained a NaN or an infinity.
        """
        entry, refusal = self._runtime.checkpoints.take(names, checked_label(label))
        if refusal is not None:
            self._runtime.notices.say_once(f"no checkpoint was taken: {refusal}.", about=entry.id)
        return describe_checkpoint(entry)

    @public
    def rollback(self, *names: str, label: str | None = None) -> dict[str, Any]:
        """Put entries and the random state back as a checkpoint (by default the newest) has them.

        Returns them by name. It works in place wherever it can, and binds their variables in a notebook.
        """
        _, returned = self._runtime.checkpoints.roll_back(names, label)
        self._runtime.training.follow()
        self._runtime.catch_up()
        return {entry.name: value for entry, value in returned}

    @public
    def drop_checkpoint(self, label: str) -> None:
        self._runtime.checkpoints.drop(self._runtime.checkpoints.require(label).label)
        self._runtime.settle()

    @public
    def dump(self, directory: str | os.PathLike[str], *names: str) -> None:
        """Write entries (by default all) and their declarations to a folder. An older dump there stays until then."""
        self._runtime.dumps.dump(path_text(directory), names)

    @public
    def refresh(self, *names: str, fresh: bool = False) -> dict[str, str]:
        """Rebuild out-of-date entries (by default all), each after those that it was declared from.

        Returns what happened to each, by name. A kept entry that was modified is passed over unless `fresh`.
        """
        self._runtime.follow_owners()
        steps = self._runtime.refresher.refresh(names, bool(fresh), self._runtime.session.namespace)
        return {step.entry.name: step.status for step in steps}

    @public
    def park(self, *names: str) -> list[str]:
        """Move entries off the device. Addresses, views and exports stay valid, but slow.

        Waits for the device to be idle. No other thread may use them meanwhile. Returns the
        names that moved: small arrays share a slab, and move together.
        """
        self._runtime.catch_up()
        entries = self._store.require(names, nameless_too=True)
        require_own(entries, "parked")
        if not (blocks := [block for entry in entries for block in entry.blocks()]):
            refuse_on_cluster(entries, "parked")
        return [entry.name for entry in self._store.entries_on(self._runtime.parking.park(blocks))]

    @public
    def unpark(self, *names: str) -> list[str]:
        """Bring parked entries back, making room if need be, and return the names that moved."""
        self._runtime.catch_up()
        entries = self._store.require(names, nameless_too=True)
        require_own(entries, "unparked")
        moved = self._runtime.ladder.unpark(entries)
        return [entry.name for entry in self._store.entries_on(moved)]

    @public
    def why(self, name: str | None = None, deep: bool = False) -> Explanation:
        """Say what holds an entry's memory and how to let it go; with no name, account for the whole device.

        Once a holder is found, very large variables are searched only if `deep`.
        """
        self._runtime.catch_up()
        return self._runtime.overview.whole_card() if name is None else self._runtime.why.of_name(name, bool(deep))

    @public
    def trim(self) -> int:
        """Collect garbage, empty caches, and release models that only old outputs hold. Returns the bytes freed."""
        return self._runtime.trim()

    @public
    def snapshot(self) -> Snapshot:
        """The workspace now, as immutable data that keeps no entry alive."""
        self._runtime.catch_up()
        self._runtime.refresher.notice_edits(self._runtime.session.namespace or {})
        self._runtime.overview.find_holders()
        return self._runtime.overview.snapshot()


def the_workspace() -> GPUWorkspace:
    return once("workspace", lambda: GPUWorkspace(lasting_state()))


def the_runtime() -> Runtime:
    return the_workspace()._runtime
