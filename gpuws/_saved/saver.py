"""Copying captured values into a checkpoint, and only what has changed.

A buffer whose checksum some checkpoint has already is shared with that one. The others go to spare room, which is what
a superseded copy had to itself, since making host memory takes seconds. No span is written while the keeper has it in
a checkpoint, so a crash at any moment leaves every one of them whole.
"""

import contextlib
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple

from .._entries.entry import Checkpoint, Entry, spans_of
from .._entries.intake import Memory
from .._entries.store import Store
from .._errors import Error
from .._memory.backend import Block, Owner
from .._memory.heap import Span
from .._memory.selection import LazyBackend
from .._process import gc_disabled, in_background
from .._units import MiB
from .._values.generators import global_state
from .capture import Captured, Capturer, Survey
from .room import Room, Where
from .saved import copy_spans, saved_copy

EARLIER = "~1"

_MOST_COMPARED = 16  # What never changes is in each of the newest checkpoints, so there is no need to look at all.
_MOST_BYTES_MADE_AT_ONCE = 64 * MiB  # More room than this is made in the background, if the caller will not wait.


class _Plan(NamedTuple):
    targets: dict[Span, Span]  # By source.
    copies: dict[Span, Span]  # Those of the targets that do not have the bytes yet.
    owners: list[Owner | None]


def checksums_of(checkpoint: Checkpoint) -> dict[Span, int]:
    """Empty for one from another backend or an earlier release."""
    return dict(zip(spans_of(checkpoint.entries), checkpoint.checksums, strict=False))


def _paired(sources: Mapping[Span, Hashable], candidates: Mapping[Span, Hashable]) -> dict[Span, Span]:
    """Give sources the candidates of the same card, size and tag, in order.

    A candidate serves only one, since two equal buffers must not come back as the same memory.
    """
    pools: dict[Hashable, deque[Span]] = defaultdict(deque)
    for span, tag in candidates.items():
        pools[span.block.card, span.nbytes, tag].append(span)
    return {span: pool.popleft() for span, tag in sources.items() if (pool := pools[span.block.card, span.nbytes, tag])}


def _sparse_blocks(spans: Iterable[Span]) -> set[Block]:
    """Those of which the spans fill less than half. A block goes back only whole, so using one would waste the rest."""
    filled = Counter[Block]()
    for span in spans:
        filled[span.block] += span.nbytes
    return {block for block, nbytes in filled.items() if 2 * nbytes < block.size}


class Saver:
    """It owns the spare room for a series of copies, until `close`. Whoever copies or drops a checkpoint has `turn`."""

    def __init__(
        self,
        store: Store,
        backend: LazyBackend,
        capturer: Capturer,
        room: Room,
        turn: threading.RLock,
        cell: Callable[[], int | None],
        where: Where,
    ) -> None:
        self._store = store
        self._backend = backend
        self._capturer = capturer
        self._room = room
        self._turn = turn
        self._cell = cell
        self._where = where
        self._spare: dict[Span, Owner] = {}
        self._contents: dict[Span, int] = {}  # The checksums of what spare spans hold, where that is known.
        self._making: Future[list[Memory]] | None = None

    def can_save(self) -> bool:
        """False while room is being made, within a graph capture, and after a fatal CUDA error."""
        return (self._making is None or self._making.done()) and self._capturer.can_wait()

    @gc_disabled()
    def save(
        self,
        label: str,
        entries: list[Entry],
        variables: Mapping[str, object] = {},
        *,
        notes: Mapping[str, Any] = {},
        gradients: bool = False,
        wait: bool = True,
    ) -> Checkpoint | None:
        """Take an automatic checkpoint in place of the label's last. Unless it may `wait`, None while room is made."""
        with self._turn:
            captured = self._capturer.capture(entries, variables, is_automatic=True, gradients=gradients)
            return self.copy(label, captured, self._capturer.survey(captured), notes, wait)

    def copy(
        self, label: str, captured: Captured, survey: Survey, notes: Mapping[str, Any] = {}, wait: bool = True
    ) -> Checkpoint | None:
        """The device has been idle since the survey. A user's label keeps its last copy, as `LABEL~1`."""
        if (plan := self._plan(survey.checksums, wait)) is None:
            return None
        copy_spans(self._backend(), plan.copies)
        self._backend().require_no_fatal_error()
        checkpoint = Checkpoint(
            label,
            time.time(),
            self._cell(),
            [saved_copy(entry, plan.targets) for entry in captured.entries],
            global_state.capture(),
            survey.non_finite,
            tuple(survey.checksums.values()),
            captured.variables,
            dict(notes),
        )
        with self._store.transaction():
            for span in plan.targets.values():
                self._spare.pop(span, None)
                self._contents.pop(span, None)
            self._making = None
            self._store.add_checkpoint(checkpoint)
            earlier = [e for e in self._store.checkpoints() if e.checkpoint is not checkpoint and label_of(e) == label]
            if earlier and "~" not in label:
                self._store.relabel(earlier.pop(), label + EARLIER)
            self.take_over(earlier)
        return checkpoint

    def take_over(self, superseded: list[Entry]) -> None:
        """Drop checkpoints, and bring the keeper up to date. What they alone had becomes spare room."""
        store, owners, contents = self._store, dict[Span, Owner | None](), dict[Span, int]()
        with store.transaction():
            for entry in superseded:
                if entry.checkpoint and self._map(entry):
                    owners |= {member.span: member.span.owner() for member in entry.members}
                    contents |= checksums_of(entry.checkpoint)
                store.retire(entry, "replaced")
            store.keeper.sync()
            if not owners or not store.keeper.is_up_to_date():  # A stopped keeper would still offer them after a crash.
                return
            shared = set(spans_of(entry for entry in store.entries_using(owners) if entry.is_current))
            lent = {block for block in {span.block for span in owners} if store.keeper.lending.were_ever_lent([block])}
            for span, owner in owners.items():
                if owner is not None and span not in shared and span.block not in lent and self._may_use(span):
                    self._spare[span] = owner
            self._contents |= {span: checksum for span, checksum in contents.items() if span in self._spare}

    def _map(self, entry: Entry) -> bool:
        if not self._store.is_on_disk(entry):
            with contextlib.suppress(Error):  # It waits on a card that this process does not use.
                self._store.map(entry)
                return True
        return False

    def _may_use(self, span: Span) -> bool:
        return self._where == "anywhere" or not span.block.is_on_device

    def _plan(self, checksums: dict[Span, int], wait: bool) -> _Plan | None:
        """Find a target for each source. None if the room for some of them is being made in the background."""
        if self._making is not None:
            if not wait and not self._making.done():
                return None
            self._take_made_room(self._making)
            wait = True  # Otherwise a value that keeps growing would never be saved.
        equal = self._equal_in_checkpoints(checksums)
        sparse = _sparse_blocks(equal.values())
        shared = {source: span for source, span in equal.items() if span.block not in sparse}
        for entry in self._store.entries_using(span for span in shared.values() if span.owner() is None):
            self._map(entry)
        owners = [span.owner() for span in shared.values()]
        targets = {source: shared[source] for source, owner in zip(shared, owners, strict=True) if owner is not None}
        # Unchanged buffers that cannot be shared yet come first, and get blocks of their own, so that they can be.
        rest = sorted((source for source in checksums if source not in targets), key=lambda source: source not in equal)
        whole, copies = self._from_spare({source: checksums[source] for source in rest}, targets.values())
        if missing := [source for source in rest if source not in whole and source not in copies]:
            groups = [[s for s in missing if s in equal], [s for s in missing if s not in equal]]
            if (made := self._make_room(groups, {*whole.values(), *copies.values()}, wait)) is None:
                return None
            copies.update(zip(missing, made, strict=True))
        for span in copies.values():
            self._contents.pop(span, None)
        return _Plan(targets | whole | copies, copies, [*owners, *self._spare.values()])

    def _equal_in_checkpoints(self, checksums: dict[Span, int]) -> dict[Span, Span]:
        candidates: dict[Span, int] = {}
        for entry in reversed(self._store.checkpoints()[-_MOST_COMPARED:]):
            if entry.checkpoint and not self._store.is_on_disk(entry):
                candidates |= checksums_of(entry.checkpoint)
        return _paired(checksums, {span: checksum for span, checksum in candidates.items() if self._may_use(span)})

    def _from_spare(
        self, checksums: dict[Span, int], shared: Iterable[Span]
    ) -> tuple[dict[Span, Span], dict[Span, Span]]:
        """By source, the spare spans that have its bytes already, and those that are only of the right size."""
        whole = _paired(checksums, self._contents)
        taken = set(whole.values())
        free = dict.fromkeys(span for span in self._spare if span not in taken)
        copies = _paired(dict.fromkeys(source for source in checksums if source not in whole), free)
        sparse = _sparse_blocks([*shared, *taken, *copies.values()])
        if len(whole) + len(copies) == len(checksums):  # Any new block would be as large as the smallest ones.
            sparse = {block for block in sparse if block.size > self._backend().granularity}
        return (
            {source: span for source, span in whole.items() if span.block not in sparse},
            {source: span for source, span in copies.items() if span.block not in sparse},
        )

    def _make_room(self, groups: list[list[Span]], of_use: set[Span], wait: bool) -> list[Span] | None:
        """Spare room for each group of sources, in place of that which is not `of_use`."""
        if len(of_use) < len(self._spare):
            self._spare = {span: owner for span, owner in self._spare.items() if span in of_use}
            self._contents = {span: checksum for span, checksum in self._contents.items() if span in of_use}
            self._store.settle()
        wanted = [[(span.nbytes, span.block.card) for span in group] for group in groups]
        nbytes = sum(span.nbytes for group in groups for span in group)
        if self._where == "RAM":
            self._room.require_ram(nbytes, (span.block for span in self._spare))

        def allocate() -> list[Memory]:
            return [memory for sizes in wanted for memory in self._room.allocate(sizes, self._where)]

        def allocate_aside() -> list[Memory]:
            self._backend().enter_background_thread()
            return allocate()

        if not wait and nbytes > _MOST_BYTES_MADE_AT_ONCE:
            self._making = in_background(allocate_aside)
            return None
        self._spare.update(memories := allocate())
        return [span for span, _ in memories]

    def _take_made_room(self, making: Future[list[Memory]]) -> None:
        if making.exception() is not None:
            self._making = None  # It is raised once.
        self._spare.update(memories := making.result())
        memories.clear()

    def close(self) -> None:
        """Give the spare room back. The checkpoints stay."""
        self._spare, self._contents, self._making = {}, {}, None


def label_of(entry: Entry) -> str:
    assert entry.checkpoint is not None
    return entry.checkpoint.label
