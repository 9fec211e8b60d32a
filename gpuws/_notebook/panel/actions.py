"""What the panel's buttons do. These run on the main thread, between cells."""

from collections.abc import Callable

from ..._entries.entry import Entry
from ..._errors import Error
from ..._saved.checkpoints import DEFAULT_LABEL
from ..._units import as_word, format_list, format_size
from ..._workspace.reports import plain_text, readers, statistics
from ..._workspace.reports.snapshot import Explanation, describe_checkpoint
from ..._workspace.runtime import Runtime
from ..._workspace.workspace import GPUWorkspace
from ..notebook import Notebook
from . import encoding
from .encoding import VARIABLE_PREFIX, Json
from .row_contents import GONE, contents_of, entry_of


class DeviceBusy(Error):
    """The action would have to wait for device work. It has not begun, and may be tried again."""


_RUNS_USERS_CODE = ("refresh", "discard", "restore", "rollback", "free run")


class Actions:
    def __init__(self, ws: GPUWorkspace, runtime: Runtime, notebook: Notebook) -> None:
        self._notebook = notebook
        self._ws = ws
        self._runtime = runtime
        self._store = runtime.store
        self._changes: dict[str, Callable[[Entry], str]] = {
            "free": self._free,
            "keep": self._keep,
            "unkeep": self._unkeep,
            "park": self._park,
            "unpark": self._unpark,
            "restore": self._restore,
            "refresh": self._refresh,
            "discard": self._refresh,
        }

    def perform(self, action: str, row: str) -> Json:
        """Act on the entry whose id is `row`, and never on a later one of the same name."""
        if action == "holders":
            self._runtime.catch_up()
            return {"holders": self._holders(row), "cell": self._runtime.session.cell}
        if action == "statistics":
            self._runtime.catch_up()
            return {"statistics": self._statistics(row), "cell": self._runtime.session.cell}
        if action == "refresh" and (modified := self._lost_by_refreshing(row)):
            return {"question": f"Refreshing discards the changes to {format_list(modified, 3)}. Refresh anyway?"}
        with self._notebook.interlude(runs_users_code=action in _RUNS_USERS_CODE) as said:
            text = self._change(action, row)
        return {"text": "\n".join([text, *(f"gpuws: {line}" for line in said)])}

    def _change(self, action: str, row: str) -> str:
        if action == "trim":
            self._require_idle()
            return f"Gave back {format_size(self._ws.trim())}."
        if action == "checkpoint":
            return self._checkpoint()
        if action == "free run":
            return self._free_run(row)
        if action in ("rollback", "drop"):
            return (self._roll_back if action == "rollback" else self._drop)(self._label_of(row))
        if action not in self._changes:
            raise Error(f"The panel has no action called {action:.40}.")
        return self._changes[action](self._current(row))

    def _current(self, row: str) -> Entry:
        self._runtime.catch_up()
        entry = entry_of(self._store, row)
        if not entry.is_current or row != entry.id:
            raise Error(GONE)
        return entry

    def _lost_by_refreshing(self, row: str) -> list[str]:
        self._require_idle()
        return self._runtime.refresher.would_discard(self._current(row).name)

    def _require_idle(self) -> None:
        backend = self._runtime.backend()
        backend.require_no_fatal_error()
        if not all(map(backend.wait_idle, filter(backend.has_context, backend.active_devices()))):
            raise DeviceBusy("The device is busy. Try again when its work is done.")

    def _free(self, entry: Entry) -> str:
        size = format_size(self._runtime.overview.describe(entry).nbytes)
        self._store.free([entry.name], self._runtime.session.namespace)
        self._runtime.catch_up()
        if names := readers.names_of(readers.loans_of(self._store, entry)):
            return f"{entry.name} is out of the workspace, but {format_list(names, 3)} still holds it."
        explanation = self._of_leftover(entry.spread.id) if entry.spread else None
        if explanation is None:
            if not entry.nbytes():
                return f"Freed {entry.name} ({size})."
            if all(member.is_borrowed for member in entry.live_members()):
                return f"{entry.name} goes back when earlier device work ends."
            (explanation,) = self._runtime.why.of_entries([entry])
        paths = [holder.path for holder in explanation.holders]
        return f"{entry.name} is out of the workspace, but {format_list(paths, 3) or 'something'} still holds it."

    def _free_run(self, id_: str) -> str:
        self._require_idle()
        if (run := next((run for run in self._ws.snapshot().runs if encoding.run_id(run) == id_), None)) is None:
            raise Error("That run has gone on, or has been freed, since it was shown. Nothing was freed.")
        text = self._runtime.runs.free(run.name)
        return f"{text[0].upper()}{text[1:]}."

    def _keep(self, entry: Entry) -> str:
        self._ws.keep(entry.name)
        return f"Kept {entry.name}: it will outlive its variable and a restart."

    def _unkeep(self, entry: Entry) -> str:
        if not entry.is_waiting and not entry.is_bound():  # Only Free, which asks first, may destroy work.
            raise Error(
                f"{entry.name} has no variable, so it might be lost. Use Free, or %gpu unkeep {as_word(entry.name)}"
            )
        self._ws.unkeep(entry.name)
        return f"{entry.name} is no longer kept."

    def _park(self, entry: Entry) -> str:
        self._require_idle()
        return f"Parked {format_list(self._ws.park(entry.name)) or 'nothing'}."

    def _unpark(self, entry: Entry) -> str:
        self._require_idle()
        return f"Unparked {format_list(self._ws.unpark(entry.name)) or 'nothing'}."

    def _restore(self, entry: Entry) -> str:
        variables = self._runtime.plugins.variables()
        if entry.name in variables and not entry.is_value(variables[entry.name]):
            raise Error(f"The name {entry.name} is in use. %gpu restore {as_word(entry.name)} overwrites it.")
        is_doubtful = entry.torn or (entry.is_waiting and entry.rescued and not entry.is_object)
        self._ws.restore(entry.name)
        return f"Restored {entry.name}{', which may be half-written' if is_doubtful else ''}."

    def _refresh(self, entry: Entry) -> str:
        self._require_idle()
        outcomes = self._ws.refresh(entry.name)
        return "\n".join(f"{name}: {status}." for name, status in outcomes.items())

    def _checkpoint(self) -> str:
        self._require_idle()
        entry, refusal = self._runtime.checkpoints.take([], DEFAULT_LABEL)
        if refusal is not None:
            raise Error(f"No checkpoint was taken: {refusal}.")
        return f"Took {plain_text.checkpoint_text(describe_checkpoint(entry))}."

    def _label_of(self, id_: str) -> str:
        """That of the very checkpoint that was shown, which a newer one may have given another label since."""
        shown = (info for info in self._ws.snapshot().checkpoints if encoding.checkpoint_id(info) == id_)
        if (info := next(shown, None)) is None:
            raise Error(GONE)
        return info.label

    def _roll_back(self, label: str) -> str:
        self._require_idle()
        return f"Rolled {format_list(list(self._ws.rollback(label=label)))} back to checkpoint {label}."

    def _drop(self, label: str) -> str:
        self._ws.drop_checkpoint(label)
        return f"Dropped checkpoint {label}."

    def _holders(self, row: str) -> Json:
        if row.startswith(VARIABLE_PREFIX):
            return encoding.holders(self._runtime.why.of_name(row.removeprefix(VARIABLE_PREFIX)))
        return encoding.holders(self._of_leftover(row) or self._runtime.why.of_entries([entry_of(self._store, row)])[0])

    def _of_leftover(self, row: str) -> Explanation | None:
        """If the row, or the one above it, is an array that has left the workspace but is still on a cluster."""
        why = self._runtime.why
        found = (each for each in why.leftovers() if f"{row}/".startswith(f"{each.spread.id}/"))
        return next(map(why.of_leftover, found), None)

    def _statistics(self, row: str) -> Json:
        self._require_idle()
        arrays, part = contents_of(self._runtime, row)
        return encoding.statistics(statistics.summarise(arrays, self._runtime.backend().xp), part)
