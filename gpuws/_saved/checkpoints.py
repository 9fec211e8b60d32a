"""Taking checkpoints, finding them by label, putting them back, and dropping them.

A label of the user's has at most two: the newest, and the one before it as `LABEL~1`. A new copy is written over the
older of these, which has left the keeper by then, so that a crash at any moment leaves the newer one whole.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .._entries.entry import Checkpoint, Entry, Member, Namespace
from .._entries.notices import Notices
from .._entries.recording import Lineage, Recording
from .._entries.session import Session
from .._entries.store import Store
from .._errors import Error, UnknownName, suggestion
from .._memory.selection import LazyBackend
from .._process import gc_disabled, renew_at_fork
from .._units import as_word, format_list
from .._values.generators import global_state
from .._values.header import header_of
from .capture import GRADIENTS, Capturer, Survey
from .put_back import PutBack, Returned
from .room import Room, Where
from .saved import saved_copy, with_sharers_among
from .saver import EARLIER, Saver, checksums_of, label_of

DEFAULT_LABEL = "latest"

SET_ASIDE = "~aside"  # It follows the name of the entry. No label of the user's has a tilde.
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


def choose_saved(entries: list[Entry], names: Sequence[object], where: str, alone: bool = False) -> list[Entry]:
    """The named ones, or else all, with those that share with them, and their gradients."""
    values = [entry for entry in entries if not entry.name.startswith(GRADIENTS)]
    known = [entry.name for entry in values]
    for name in names:
        if not isinstance(name, str) or name not in known:
            hint = suggestion(str(name), known)
            raise UnknownName(f"{where} has no {name!s:.100}.{hint} It has {format_list(known, 10) or 'nothing'}.")
    named = [entry for entry in values if not names or entry.name in names]
    chosen = with_sharers_among(named, [] if alone else values)
    gradients = {GRADIENTS + entry.name for entry in chosen}
    return chosen + [entry for entry in entries if entry.name in gradients]


def _refuse_torn(entries: list[Entry]) -> None:
    if torn := [entry.name for entry in entries if entry.torn]:
        raise Error(
            f"{format_list(torn)} may be torn, as the kernel died in a cell that used it, so no checkpoint "
            f"was taken. %gpu rollback goes back to the last one; "
            f"%gpu restore {' '.join(map(as_word, torn[:5]))} accepts it as it is."
        )


def _refuse_writable_files(entries: list[Entry]) -> None:
    for entry in entries:
        if files := header_of(entry.recording.skeleton).writable_files:
            raise Error(
                f"{entry.name} maps {files[0]} for writing, and a rollback could not undo changes to that file, so no "
                'checkpoint was taken. Open it with mode="r", hold np.array(...) of it, or name only other entries.'
            )


class Checkpoints:
    def __init__(
        self,
        store: Store,
        backend: LazyBackend,
        session: Session,
        notices: Notices,
        room: Room,
        capturer: Capturer,
        put_back: PutBack,
    ) -> None:
        self.room = room
        self._store = store
        self._backend = backend
        self._session = session
        self._notices = notices
        self._capturer = capturer
        self._put_back = put_back
        self._turn = threading.RLock()
        renew_at_fork(self, "_turn")

    def tend(self) -> None:
        """Call it where the user's finalizers may run."""
        self._capturer.forget_replaced(self._session.namespace or {})
        self.room.forget_errors_if_empty()

    # Finding them.

    def all(self) -> list[Checkpoint]:
        """Oldest first, with the automatic ones, and those that are waiting on disk."""
        self._store.refresh()
        return list(map(checkpoint_in, self._store.checkpoints()))

    def find(self, label: str) -> Checkpoint | None:
        return next((checkpoint for checkpoint in self.all() if checkpoint.label == label), None)

    def _entries(self, *labels: object) -> list[Entry]:
        return [entry for entry in self._store.checkpoints() if label_of(entry) in labels]

    def require(self, label: object) -> Checkpoint:
        """One of the user's."""
        known = {checkpoint.label: checkpoint for checkpoint in self.all() if not checkpoint.is_automatic}
        if not isinstance(label, str) or label not in known:
            remedy = f"There are: {format_list(list(known), 10)}." if known else "%gpu checkpoint takes one."
            raise UnknownName(f"No checkpoint is called {label!s:.100}.{suggestion(str(label), known)} {remedy}")
        return known[label]

    def _mapped(self, label: str) -> tuple[Checkpoint, object]:
        """The checkpoint in memory, and what keeps that alive in case another thread drops it."""
        self._store.load(self._entries(label))
        with self._store.transaction():
            for entry in self._entries(label):
                self._store.map(entry)
                return checkpoint_in(entry), [member.held for member in entry.members]
        raise UnknownName(f"The checkpoint {label} has been dropped.")

    # Taking them.

    def saver(self, where: Where = "RAM") -> Saver:
        """For a series of automatic checkpoints."""
        cell = lambda: self._session.cell  # noqa: E731
        return Saver(self._store, self._backend, self._capturer, self.room, self._turn, cell, where)

    def with_sharers(self, entries: Iterable[Entry]) -> list[Entry]:
        return self._capturer.with_sharers(entries)

    def require_room(self, nbytes: int) -> None:
        """Raise `OutOfMemory` unless automatic checkpoints may take so much more."""
        self.room.require_ram(nbytes)

    @gc_disabled()
    def survey(self, entries: list[Entry], variables: Mapping[str, object] = {}) -> Survey:
        """What an automatic checkpoint of these would hold. Nothing is copied."""
        return self._capturer.survey(self._capturer.capture(entries, variables, is_automatic=True))

    def digests_in(self, label: str) -> dict[str, str]:
        """Like those of a survey. Empty for a checkpoint from another backend."""
        checkpoint, _ = self._mapped(label)
        is_known = len(checksums := checksums_of(checkpoint)) == len(self._entries(label)[0].members)
        return Survey(checkpoint.entries, checksums, {}).digests if is_known else {}

    @gc_disabled()
    def take(self, names: Sequence[object], label: str) -> Taken:
        with self._turn, contextlib.closing(self.saver("anywhere")) as saver:
            if not (entries := self._capturer.choose(names, only_kept=True)):
                raise Error("Nothing is kept, so there is nothing to copy. Name the entries, or %gpu keep them first.")
            _refuse_torn(entries)
            captured = self._capturer.capture(entries)
            _refuse_writable_files(captured.entries)
            survey = self._capturer.survey(captured, numbers_too=True)
            self.room.notice_caught_errors()
            for newest in self._entries(label):  # With that one freed, the older is the last good copy.
                known = checkpoint_in(newest).non_finite
                if spoilt := [title for title, worst in survey.non_finite.items() if worst > known.get(title, 0)]:
                    return Taken(
                        newest,
                        f"{format_list(spoilt, 3)} now has NaN or infinite values, so the checkpoint {label} stays as "
                        "it was. %gpu rollback goes back to it; another label would take this copy",
                    )
                saver.take_over(self._entries(label + EARLIER))
            saver.copy(label, captured, survey)
            return Taken(self._entries(label)[0])

    def can_wait(self) -> bool:
        """False within a graph capture, and after a fatal CUDA error."""
        return self._capturer.can_wait()

    def load(self, label: str) -> None:
        """Bring a checkpoint back from disk, so that its entries can be looked into."""
        self._mapped(label)

    def set_aside_all(self, name: str, entries: list[Entry], variables: Mapping[str, object]) -> str:
        """Like `set_aside`, for several values at one moment."""
        with contextlib.closing(self.saver("parked")) as saver:
            saver.save(label := name + SET_ASIDE, entries, variables)
            return label

    def set_aside(self, entry: Entry) -> str:
        """Save an entry off the card, in place of the last one of its name, and return the label."""
        with self._turn, contextlib.closing(self.saver("parked")) as saver:
            captured = self._capturer.capture([entry])
            saver.copy(label := entry.name + SET_ASIDE, captured, self._capturer.survey(captured))
            return label

    def add(self, checkpoint: Checkpoint, *replaced: str) -> None:
        """One step, for the keeper too. Its spans have owners, and it takes the place of any that has its label."""
        with self._turn, self._store.transaction():
            earlier = self._entries(checkpoint.label, *replaced)
            self._store.add_checkpoint(checkpoint)
            for entry in earlier:
                self._store.retire(entry, "replaced")
            self._store.keeper.sync()

    def amend(self, label: str, new_label: str | None = None, notes: Mapping[str, Any] | None = None) -> None:
        with self._turn:
            old, _holder = self._mapped(label)
            self.add(old._replace(label=new_label or label, notes=old.notes if notes is None else dict(notes)), label)

    def drop(self, *labels: str) -> None:
        with self._turn, self._store.transaction():
            for entry in self._entries(*labels):
                self._store.retire(entry)
            self._store.keeper.sync()

    # Putting them back.

    @gc_disabled()
    def put_back(
        self,
        label: str,
        names: Sequence[object] | None = None,
        *,
        namespace: Namespace | None = None,
        keep_waiting: bool = False,
        random_state: bool = True,
        alone: bool = False,
    ) -> list[Returned]:
        """Put back all that a checkpoint has, or else the named values and whatever shares with them.

        With `keep_waiting`, a waiting entry only takes the contents, and ordinary variables are passed over. With
        `alone`, only the named values are put back, and into their entries' present arrays.
        """
        with self._turn:
            checkpoint, _holder = self._mapped(label)
            is_none = names is not None and not names
            chosen = [] if is_none else choose_saved(checkpoint.entries, names or (), f"The checkpoint {label}", alone)
            if alone:
                self._put_back.pair_arrays(chosen)
            returned = self._put_back.put_back(
                chosen, variables=checkpoint.variables, namespace=namespace, keep_waiting=keep_waiting
            )
            if random_state and (astray := global_state.restore(checkpoint.random_state)):
                self._notices.say(
                    f"the generator of {format_list(astray)} was not put back, as it had drawn too often, or before "
                    "gpuws was in use. Seed it just before a checkpoint to have later draws repeat."
                )
            return returned

    def put_back_as(self, entry: Entry, recording: Recording, lineage: Lineage, members: list[Member]) -> None:
        """Give an object the skeleton that it had earlier, over those of its buffers that it had then."""
        earlier = dataclasses.replace(entry, members=members, recording=recording, lineage=lineage)
        self._put_back.put_back([saved_copy(earlier)], may_take_memory=True)

    def roll_back(self, names: Sequence[object], label: object) -> tuple[Checkpoint, list[Returned]]:
        with self._turn:
            checkpoint = self._newest_with(names) if label is None else self.require(label)
            if label is None:
                self._require_same_evaluations(self._mapped(checkpoint.label)[0], names)
            returned = self.put_back(checkpoint.label, names or None)
            for entry, _ in returned:
                self._store.allow_training(entry)
            return checkpoint, returned

    def _require_same_evaluations(self, checkpoint: Checkpoint, names: Sequence[object]) -> None:
        """A line that rolls back whatever is there would pass an earlier experiment off as the present one."""
        saved = choose_saved(checkpoint.entries, names, f"The checkpoint {checkpoint.label}")
        pairs = ((each, self._store.entry(each.name)) for each in saved)
        if rebuilt := [old.name for old, now in pairs if now and now.origin.evaluation != old.origin.evaluation]:
            line = " ".join(["%gpu rollback --label", *(as_word(str(word)) for word in (checkpoint.label, *names))])
            raise Error(
                f"The checkpoint {checkpoint.label} is from before {format_list(rebuilt)} was rebuilt, so nothing was "
                f"rolled back. If you want it all the same:\n    {line}"
            )

    def _newest_with(self, names: Sequence[object]) -> Checkpoint:
        """What gpuws has set aside is brought back only by its label."""
        every = [checkpoint for checkpoint in self.all() if not checkpoint.is_automatic]
        own = [checkpoint for checkpoint in every if not checkpoint.label.endswith(SET_ASIDE)]
        if not own:
            remedy = f"--label {as_word(every[-1].label)} gives what was set aside. " if every else ""
            raise Error(f"There is no checkpoint to go back to. {remedy}%gpu checkpoint takes one.")
        having = [each for each in own if all(any(saved.name == name for saved in each.entries) for name in names)]
        return (having or own)[-1]
