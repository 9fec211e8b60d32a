"""Taking checkpoints, finding them by label, and dropping them.

A label has at most two: the newest, and the one before it as `LABEL~1`. A new copy is written over the older of these,
which has left the keeper by then, so that a crash at any moment leaves the newer one whole.
"""

import dataclasses
import threading
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .._entries.entry import Checkpoint, Entry, Member, spans_of
from .._entries.held_object import Lineage, Recording
from .._entries.intake import Memory
from .._entries.settings import WorkspaceSettings
from .._entries.store import Store
from .._entries.surroundings import Surroundings
from .._errors import Error, UnknownName, suggestion
from .._memory.heap import Span
from .._memory.selection import LazyBackend
from .._process import renew_at_fork
from .._units import as_word, format_list
from .._values.generators import global_state
from .capture import Capturer
from .non_finite import non_finite_in
from .put_back import PutBack, Returned
from .room import Room
from .saved import copy_spans, saved_copy, with_sharers_among

DEFAULT_LABEL = "latest"
EARLIER = "~1"

_SET_ASIDE = "~aside"  # It follows the name of the entry. No label of the user's has a tilde.
_LONGEST_LABEL = 100


class Taken(NamedTuple):
    entry: Entry  # The label's checkpoint now.
    refusal: str | None = None  # Why that is still the earlier one.


def checkpoint_in(entry: Entry) -> Checkpoint:
    assert entry.checkpoint is not None
    return entry.checkpoint


def checked_label(label: object) -> str:
    label = DEFAULT_LABEL if label is None else label
    if not isinstance(label, str) or not label.isprintable() or not 0 < len(label) <= _LONGEST_LABEL or "~" in label:
        raise Error(f"A label is text of 1 to {_LONGEST_LABEL} printable characters without ~, not {label!r:.60}.")
    return label


class Checkpoints:
    def __init__(
        self,
        settings: WorkspaceSettings,
        store: Store,
        backend: LazyBackend,
        surroundings: Surroundings,
        capturer: Capturer,
        put_back: PutBack,
    ) -> None:
        self.room = Room(settings, store.blocks, backend)
        self._store = store
        self._backend = backend
        self._surroundings = surroundings
        self._capturer = capturer
        self._put_back = put_back
        self._turn = threading.RLock()
        renew_at_fork(self, "_turn")

    def find(self, label: str) -> Entry | None:
        return next((entry for entry in self._store.checkpoints() if checkpoint_in(entry).label == label), None)

    def require(self, label: object) -> Entry:
        self._store.refresh()
        if (entry := self.find(label) if isinstance(label, str) else None) is None:
            labels = [checkpoint_in(entry).label for entry in self._store.checkpoints()]
            known = f"There are: {format_list(labels, 10)}." if labels else "%gpu checkpoint takes one."
            raise UnknownName(f"No checkpoint is called {label!s:.100}.{suggestion(str(label), labels)} {known}")
        return entry

    def take(self, names: Sequence[object], label: str) -> Taken:
        with self._turn:
            entries = self._capturer.choose(names, only_kept=True)
            if not entries:
                raise Error("Nothing is kept, so there is nothing to copy. Name the entries, or %gpu keep them first.")
            if torn := [entry.name for entry in entries if entry.torn]:
                raise Error(
                    f"{format_list(torn)} may be torn, as the kernel died in a cell that used it, so no checkpoint "
                    f"was taken. %gpu rollback goes back to the last one; "
                    f"%gpu restore {' '.join(map(as_word, torn[:5]))} accepts it as it is."
                )
            captured = self._capturer.capture(entries)
            non_finite, newest = non_finite_in(captured.entries, self._backend()), self.find(label)
            known = {} if newest is None else checkpoint_in(newest).non_finite
            if newest and (spoilt := [title for title, worst in non_finite.items() if worst > known.get(title, 0)]):
                return Taken(
                    newest,
                    f"{format_list(spoilt, 3)} now has NaN or infinite values, so the checkpoint {label} stays as it "
                    "was. %gpu rollback goes back to it; another label would take this copy",
                )
            sources = spans_of(captured.entries)
            memories, earlier = self._reused_memory(label, sources)
            memories = memories or self.room.allocate([(span.nbytes, span.block.card) for span in sources])
            saved, cell = self._copied(captured.entries, memories), self._surroundings.frontend.cell
            checkpoint = Checkpoint(label, time.time(), cell, saved, global_state.capture(), non_finite)
            return Taken(self.add(checkpoint, memories, earlier))

    def _copied(self, entries: list[Entry], memories: list[Memory]) -> list[Entry]:
        targets = {source: span for source, (span, _) in zip(spans_of(entries), memories, strict=True)}
        copy_spans(self._backend(), ((target, source) for source, target in targets.items()))
        self._backend().require_no_fatal_error()
        return [saved_copy(entry, targets) for entry in entries]

    def set_aside(self, entry: Entry) -> str:
        """Save an entry off the card, in place of the last one of its name, and return the label."""
        with self._turn:
            label, captured = entry.name + _SET_ASIDE, self._capturer.capture([entry])
            wanted = [(span.nbytes, span.block.card) for span in spans_of(captured.entries)]
            memories = self.room.allocate(wanted, off_card=True)
            saved, cell = self._copied(captured.entries, memories), self._surroundings.frontend.cell
            with self._store.transaction():
                self.drop(filter(None, [self.find(label)]))
                self.add(Checkpoint(label, time.time(), cell, saved, {}, {}), memories)
            return label

    def put_back_as(self, entry: Entry, recording: Recording, lineage: Lineage, members: list[Member]) -> None:
        """Give an object the skeleton that it had earlier, over those of its buffers that it had then."""
        earlier = dataclasses.replace(entry, members=members, recording=recording, lineage=lineage)
        self._put_back.put_back([saved_copy(earlier)], may_take_memory=True)

    def add(self, checkpoint: Checkpoint, memories: list[Memory], earlier: Entry | None = None) -> Entry:
        with self._store.transaction():
            if (displaced := self.find(checkpoint.label)) is not None:
                self._store.relabel(displaced, checkpoint.label + EARLIER)
            entry = self._store.add_checkpoint(checkpoint)
            self._store.keeper.sync()
        return entry

    def _reused_memory(self, label: str, sources: list[Span]) -> tuple[list[Memory], Entry | None]:
        """Drop the label's older copy, and return its memory if that fits. Making host memory takes seconds."""
        store = self._store
        older = self.find(label + EARLIER)
        if older is None or self.find(label) is None:  # With the newer one freed, the older is the last good copy.
            return [], None
        spans = [member.span for member in older.members]
        fits = [(s.nbytes, s.block.card) for s in spans] == [(s.nbytes, s.block.card) for s in sources]
        with store.transaction():
            if fits:
                store.values.map(older)
            memories = [(span, owner) for span in spans if fits and (owner := span.owner()) is not None]
            store.retire(older, "replaced")
            store.keeper.sync()
        if memories and store.keeper.is_up_to_date() and not store.keeper.were_ever_lent(s.block for s in spans):
            return memories, older
        memories.clear()
        store.settle()
        return [], None

    def roll_back(self, names: Sequence[object], label: object) -> tuple[Checkpoint, list[Returned]]:
        with self._turn:
            entry = self._newest_with(names) if label is None else self.require(label)
            self._store.values.load([entry])
            checkpoint = checkpoint_in(entry)
            chosen = choose_saved(checkpoint.entries, names, f"The checkpoint {checkpoint.label}")
            if label is None:
                self._require_same_evaluations(checkpoint.label, chosen, names)
            with self._store.transaction():
                self._store.values.map(entry)
                holders = [member.held for member in entry.members]  # In case another thread drops it.
            returned = self._put_back.put_back(chosen, may_take_memory=False)
            if astray := global_state.restore(checkpoint.random_state):
                self._surroundings.say(
                    f"the generator of {format_list(astray)} was not put back, as it had drawn too often, or before "
                    "gpuws was in use. Seed it just before a checkpoint to have later draws repeat."
                )
            del holders
            return checkpoint, returned

    def _require_same_evaluations(self, label: str, saved: list[Entry], names: Sequence[object]) -> None:
        """A line that rolls back whatever is there would pass an earlier experiment off as the present one."""
        pairs = ((each, self._store.entry(each.name)) for each in saved)
        if rebuilt := [old.name for old, now in pairs if now and now.origin.evaluation != old.origin.evaluation]:
            line = " ".join(["%gpu rollback --label", *(as_word(str(word)) for word in (label, *names))])
            raise Error(
                f"The checkpoint {label} is from before {format_list(rebuilt)} was rebuilt, so nothing was rolled "
                f"back. If you want it all the same:\n    {line}"
            )

    def _newest_with(self, names: Sequence[object]) -> Entry:
        """What gpuws has set aside is brought back only by its label."""
        self._store.refresh()
        every = self._store.checkpoints()
        if not (entries := [entry for entry in every if not checkpoint_in(entry).label.endswith(_SET_ASIDE)]):
            remedy = f"--label {as_word(checkpoint_in(every[-1]).label)} gives what was set aside. " if every else ""
            raise Error(f"There is no checkpoint to go back to. {remedy}%gpu checkpoint takes one.")
        for entry in reversed(entries):
            saved_names = [saved.name for saved in checkpoint_in(entry).entries]
            if all(name in saved_names for name in names):
                return entry
        return entries[-1]

    def drop(self, entries: Iterable[Entry]) -> None:
        with self._turn, self._store.transaction():
            for entry in entries:
                if entry.is_current:
                    self._store.retire(entry)


def choose_saved(entries: list[Entry], names: Sequence[object], where: str) -> list[Entry]:
    """The named ones, or else all, with those that share memory with them."""
    known = [entry.name for entry in entries]
    for name in names:
        if not isinstance(name, str) or name not in known:
            hint = suggestion(str(name), known)
            raise UnknownName(f"{where} has no {name!s:.100}.{hint} It has {format_list(known, 10) or 'nothing'}.")
    return with_sharers_among((entry for entry in entries if not names or entry.name in names), entries)
