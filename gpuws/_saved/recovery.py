"""What becomes of entries whose process died while it was using them.

They go back to that cell's automatic checkpoint, if there is one. Failing that, those whose buffers have not changed
are whole. The others stay marked as torn, and are handed out only when the user has said so.
"""

import contextlib
import time
from collections.abc import Callable, Iterable, Sequence

from .._entries import torn
from .._entries.entry import Checkpoint, Entry, spans_of
from .._entries.recorder import Recorder
from .._entries.store import Store
from .._errors import Error, out_of_memory
from .._memory.selection import LazyBackend
from .._units import as_word, format_age, format_list
from .checkpoints import SET_ASIDE, Checkpoints
from .saved import with_sharers_among

AUTOMATIC = "~auto "  # Starts the label of a cell's automatic checkpoint.
AS_CRASHED = "mid-cell" + SET_ASIDE  # The label of the memory that such a checkpoint was put back over.


class Recovery:
    def __init__(
        self,
        store: Store,
        backend: LazyBackend,
        recorder: Recorder,
        checkpoints: Checkpoints,
        is_notebook: Callable[[], bool],
    ) -> None:
        self._is_notebook = is_notebook
        self._store = store
        self._backend = backend
        self._recorder = recorder
        self._checkpoints = checkpoints

    def settle(self, names: Iterable[object]) -> None:
        """Call before waiting entries are handed out or judged. Those that are still torn after it are half written."""
        for name in names:
            if (entry := self._store.entry(name) if isinstance(name, str) else None) is None or not _is_doubtful(entry):
                continue
            for checkpoint in self._automatic() if entry.torn else ():
                if entry in (entries := self._to_recover(checkpoint)):
                    self._recover(checkpoint, entries)
                    break
            else:
                self._examine(entry)

    def _automatic(self) -> list[Checkpoint]:
        copies = (entry.checkpoint for entry in reversed(self._store.checkpoints()))
        return [copy for copy in copies if copy and copy.label.startswith(AUTOMATIC)]

    def _present(self, saved: Entry) -> Entry | None:
        entry = self._store.entry(saved.name)
        return entry if entry is not None and entry.origin.evaluation == saved.origin.evaluation else None

    def _to_recover(self, checkpoint: Checkpoint) -> list[Entry]:
        """What the user has freed or accepted is left alone, and so is whatever shares with that."""
        present = {saved: self._present(saved) for saved in checkpoint.entries}
        settled = [saved for saved, entry in present.items() if not (entry and entry.is_waiting and entry.torn)]
        left_alone = with_sharers_among(settled, checkpoint.entries)
        return [entry for saved, entry in present.items() if entry and saved not in left_alone]

    def _recover(self, checkpoint: Checkpoint, entries: list[Entry]) -> None:
        names, died = [entry.name for entry in entries], entries[0].died
        # If an earlier attempt was cut short, the memory is no longer as the crash left it.
        if (aside := self._checkpoints.find(AS_CRASHED)) is None or aside.notes.get("of") != checkpoint.label:
            try:
                with contextlib.closing(self._checkpoints.saver("parked")) as saver:
                    saver.save(AS_CRASHED, entries, notes={"version": 1, "of": checkpoint.label})
            except MemoryError:
                raise out_of_memory(
                    f"{format_list(names)} can go back to an automatic checkpoint, but there is no room to set aside "
                    f"what the crash left. Free some RAM, or take that with %gpu restore --torn {as_word(names[0])}."
                ) from None
        self._checkpoints.put_back(checkpoint.label, names, keep_waiting=True, random_state=False)
        when = f"{format_age(time.time() - checkpoint.moment)} ago, before the crash"  # An older keeper notes no time.
        if died is not None:
            when = f"{format_age(died - checkpoint.moment)} before the crash"
        recovered = list(filter(None, map(self._store.entry, names)))
        for entry in recovered:
            self._store.set_crash_note(entry, f"as it was {when}")
        line = f"%gpu restore --torn {as_word(names[0])}"
        self._store.set_crash_note(recovered[0], f"as it was {when}; for what the crash left: {line}")
        torn.note_whole(self._store, self._backend(), recovered)
        self.tidy()

    def _examine(self, entry: Entry) -> None:
        """Entries that share memory are half written together."""
        store = self._store
        store.map(entry)
        group = list(filter(_is_doubtful, dict.fromkeys([entry, *store.entries_using(spans_of([entry]))])))
        for each in group:
            store.map(each)
        self._backend().drain(self._backend().active_devices())
        changed = torn.written_to(self._backend(), group)
        with store.transaction():
            for each in changed:
                store.mark_torn(each)
            for each in (each for each in group if each.torn and not changed):
                store.accept_torn(each)
                store.set_crash_note(each, _unchanged_note(each) if self._is_notebook() else None)
            store.keeper.sync()

    def needs_answer(self, entry: Entry) -> bool:
        """Nobody is there to answer a script. It gets a kept entry with a warning, and can then roll it back."""
        return entry.torn and not entry.attached and (self._is_notebook() or not entry.kept)

    def half_written(self, entry: Entry) -> list[Entry]:
        """The entry, and the others that need the same answer. The oldest comes first."""
        sharers = [other for other in self._store.entries_using(spans_of([entry])) if other.is_current and other.torn]
        return sorted(dict.fromkeys([entry, *sharers]), key=lambda each: each.born)

    def take_as_crashed(self, names: Sequence[object]) -> None:
        """Give entries, and whatever shares with them, the memory that the crash left."""
        if not names:
            raise Error("Name the entries that you want as the crash left them: %gpu restore --torn NAME")
        store, aside = self._store, self._checkpoints.find(AS_CRASHED)
        set_aside = {saved.name for saved in aside.entries if self._present(saved)} if aside else set()
        is_untouched = aside is None or not self._checkpoints.find(aside.notes["of"])
        entries = store.require(names)
        marked = [entry for entry in entries if entry.torn and (is_untouched or entry.name not in set_aside)]
        recovered = [entry.name for entry in entries if entry not in marked]
        if whole := [name for name in recovered if name not in set_aside]:
            raise Error(f"No crash has left a torn {format_list(whole)}. Leave out --torn.")
        returned = (
            self._checkpoints.put_back(AS_CRASHED, recovered, keep_waiting=True, random_state=False)
            if recovered
            else []
        )
        for entry in {each for first in (*marked, *(e for e, _ in returned)) for each in self.half_written(first)}:
            store.accept(entry)
            store.set_crash_note(entry, "as the crash left it")

    def notes_for(self, entry: Entry) -> tuple[str, ...]:
        """What is said when the entry is handed back."""
        notes = [entry.crash_note] if entry.crash_note else []
        notes += [torn.notice(self._store, entry)] if entry.torn and entry.is_waiting else []
        has_other_value = entry.kept and not entry.is_bound() and entry.altered_dict() is None
        aside = self._checkpoints.find(entry.name + SET_ASIDE) if has_other_value else None
        if aside is not None and any(map(self._present, aside.entries)):  # Otherwise it is from before a rebuild.
            line = f"%gpu rollback --label {as_word(aside.label)}"
            notes.append(f"a cell gave it another value, which is set aside: {line}")
        return tuple(notes)

    def note_training(self, entries: list[Entry]) -> None:
        """Whoever trains the recovered entries further has no more use for what the crash left of them."""
        aside = self._checkpoints.find(AS_CRASHED)
        if aside is not None and any(self._present(saved) in entries for saved in aside.entries):
            self._checkpoints.drop(AS_CRASHED)

    def tidy(self) -> None:
        """Drop what no entry could go back to any more. Call it before entries are marked as in use again."""
        for checkpoint in self._automatic():
            present = filter(None, map(self._present, checkpoint.entries))
            if not any(entry.torn or self._recorder.is_due(entry) for entry in present):
                self._checkpoints.drop(checkpoint.label)
        for entry in self._store.checkpoints():
            aside = entry.checkpoint
            if aside and aside.label == AS_CRASHED and not any(map(self._present, aside.entries)):
                self._checkpoints.drop(AS_CRASHED)


def _is_doubtful(entry: Entry) -> bool:
    """An object that was not in use may still have been changed between cells, as by a timer."""
    return entry.is_waiting and (entry.torn or (entry.is_object and not entry.in_use and bool(entry.whole_digest)))


def _unchanged_note(entry: Entry) -> str:
    note = "as it was when the cell that crashed began"
    has_parameters = any(member.buffer and member.buffer.role == "parameter" for member in entry.members)
    return f"{note}; %%gpu resume saves a loop's progress" if entry.is_object and not has_parameters else note
