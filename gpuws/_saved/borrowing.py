"""A reader's connection to the keeper: finding what it asks for among another workspace's records, and following that.

A connection stands for one loan, which the owner lists for as long as it is open.
"""

import contextlib
import os
import time
from collections.abc import Iterator
from typing import NamedTuple

from .._entries import descriptions, foreign_entries, lending
from .._entries.entry import Attached, Entry, spans_of
from .._entries.ownership import find_workspace
from .._errors import Error, UnknownName, suggestion
from .._keeper.client import PATIENCE_SECONDS, Client, Disconnected, Exchange, HeldWorkspace, listed_workspaces
from .._keeper.protocol import Message, ProtocolError
from .._keeper.rendezvous import Unavailable
from .._memory import system
from .._units import format_list

_CHECKPOINT = "checkpoint"
_RECONNECT_SECONDS = 1.0
_MOST_EARLY_DESCRIPTORS = 128
_ATTACH_PATIENCE_SECONDS = 4 * PATIENCE_SECONDS  # Many workers may start at once, on a machine that is short of cores.


class Overtaken(Exception):
    """The owner changed the entry while it was being attached."""


class Wanted(NamedTuple):
    name: str
    workspace: str  # A name, or a notebook's path.
    checkpoint: str | None


def checked_request(name: object, workspace: object, checkpoint: object) -> Wanted:
    if not isinstance(name, str) or not name:
        raise Error(f"The name of an entry is text, not {name!r:.60}. Write gpuws.attach('x', 'WORKSPACE').")
    if not isinstance(workspace, str) or not workspace or "\0" in workspace:
        raise Error(f"A workspace is given by its name or its notebook's path, not {workspace!r:.60}.")
    if checkpoint is not None and (not isinstance(checkpoint, str) or not checkpoint):
        raise Error(f"A checkpoint is given by its label, such as 'latest', not {checkpoint!r:.60}.")
    return Wanted(name, workspace, checkpoint)


def _workspace_for(wanted: Wanted, workspaces: list[HeldWorkspace]) -> HeldWorkspace:
    try:
        return find_workspace(workspaces, wanted.workspace)
    except Error:
        names = [workspace.name for workspace in workspaces]
        by_file = {name.rpartition("/")[2]: name for name in names}
        nearest = suggestion(wanted.workspace, names) or suggestion(wanted.workspace, by_file)
        known = f"There are: {format_list(names, 10)}." if names else "None has any."
        raise UnknownName(
            f"No workspace called {wanted.workspace:.300} has any entries.{nearest} {known} "
            "A script's can be attached only if it has a name (GPUWS_WORKSPACE)."
        ) from None


def _label_of(record: Message) -> str | None:
    """None unless it is a checkpoint's record."""
    outline = descriptions.outline_of(record)
    return outline.name.removeprefix(f"{_CHECKPOINT} ") if outline.dtype == _CHECKPOINT else None


def _record_for(wanted: Wanted, workspace: HeldWorkspace) -> Message:
    labels = {label: record for record in workspace.arrays if (label := _label_of(record)) is not None}
    if wanted.checkpoint is not None:
        if wanted.checkpoint not in labels:
            known = f"It has: {format_list(list(labels), 10)}." if labels else "%gpu checkpoint takes one there."
            hint = suggestion(wanted.checkpoint, labels)
            raise UnknownName(f"{workspace.name} has no checkpoint {wanted.checkpoint:.100}.{hint} {known}")
        return labels[wanted.checkpoint]
    names = {descriptions.outline_of(record).name: record for record in workspace.arrays if _label_of(record) is None}
    if wanted.name not in names:
        raise _unknown(wanted.name, workspace.name, list(names))
    return names[wanted.name]


def _entry_for(wanted: Wanted, workspace: str, recorded: Entry) -> Entry:
    """`recorded` is what the record holds: the entry itself, or a checkpoint."""
    if recorded.spread:
        raise Error(
            f"The chunks of {wanted.name} lie on a cluster, so there is nothing here to attach. "
            "Dask's client.publish_dataset shares it with other clients."
        )
    if recorded.checkpoint is None:
        return recorded
    saved = {entry.name: entry for entry in recorded.checkpoint.entries}
    if wanted.name not in saved:
        raise _unknown(wanted.name, f"The checkpoint {wanted.checkpoint} of {workspace}", list(saved))
    return saved[wanted.name]


def _unknown(name: str, where: str, known: list[str]) -> UnknownName:
    has = format_list(known, 10) or "nothing"
    return UnknownName(f"{where} has no {name:.100}.{suggestion(name, known)} It has {has}.")


def _fixed_part(entry: Entry) -> object:
    """All that a reader took from an entry, but for the contents of its memory."""
    places = [(m.key, m.span.block.id, m.span.offset, m.start, m.layout.nbytes) for m in entry.members]
    return places, entry.recording.skeleton


class Borrowing:
    """Making it finds the entry, and `begin` has the keeper tell its owner. From then on it follows the entry."""

    def __init__(self, runtime_dir: str, wanted: Wanted) -> None:
        self._runtime_dir = runtime_dir
        self._wanted = wanted
        self._client = Client()
        self._request: Message = {}
        self._exchange: Exchange[None] | None = None  # One that a stopped keeper has left unfinished.
        self._descriptors: dict[str, int] = {}  # By block, until it is mapped.
        self._is_stalled = False
        self._reconnect_at = 0.0
        self.change: str | None = None  # The first thing that parted the reader's entry from the owner's.
        with self._talking():
            self._held, self._record, self._recorded = self._client.drive(self._find(), _ATTACH_PATIENCE_SECONDS)
            self.entry = _entry_for(wanted, self._held.name, self._recorded)
        self._fixed_part = _fixed_part(self.entry)
        self.facts = Attached(self._held.name, wanted.name, wanted.checkpoint, self._held.pid)
        self.is_torn = self.entry.torn and (self._record["waiting"] or wanted.checkpoint is not None)
        self.owners_mark = self.entry.out_of_date

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            try:
                yield
            except BaseException:
                self.end()
                raise
        except Disconnected:
            raise Overtaken from None
        except TimeoutError:
            raise Error(
                "Nothing was attached, as the keeper does not answer. %gpu doctor says how to mend it."
            ) from None
        except (Unavailable, ProtocolError, OSError) as error:
            raise Error(f"Nothing was attached: {error}. %gpu doctor checks the set-up.") from None

    def _find(self) -> Exchange[tuple[HeldWorkspace, Message, Entry]]:
        client, workspaces = self._client, []
        if (yield from client.connect(self._runtime_dir, start=False)):
            if "borrow" not in client.features:
                raise Error(
                    "The running keeper is from an earlier gpuws, which cannot share memory. Nothing is lost: use "
                    "%gpu dump there and %gpu restore here. A new keeper starts once the old one holds nothing."
                )
            workspaces = listed_workspaces((yield from client.request({"op": "list"})))
        held = _workspace_for(self._wanted, workspaces)
        record = _record_for(self._wanted, held)
        if (recorded := (yield from self._read(held, record))) is None:
            raise Error(f"{self._wanted.name} was stored by a later gpuws. Upgrade gpuws here to attach it.")
        return held, record, recorded

    def _read(self, held: HeldWorkspace, record: Message) -> Exchange[Entry | None]:
        attachments = {}
        for block_id in foreign_entries.attachment_ids([record], held.blocks):
            attachments[block_id] = system.read_and_close((yield from self._descriptor(held.name, block_id)))
        return next(iter(foreign_entries.read_entries([record], held.blocks, attachments).entries), None)

    def _descriptor(self, workspace: str, block_id: str) -> Exchange[int]:
        reply = yield from self._client.request({"op": "lend", "workspace": workspace, "id": block_id})
        if reply.descriptor is not None:
            return reply.descriptor
        if "block" in reply.done:
            raise Error("Nothing was attached, as the descriptor limit is reached. Raise `ulimit -n`.")
        raise Overtaken

    def begin(self, reader: str | None, name_here: str) -> None:
        """Once this returns, the owner will put nothing else in the entry's memory."""
        spans = spans_of([self.entry])
        blocks = list(dict.fromkeys(span.block for span in spans))
        loan = {
            "version": lending.LOAN_VERSION,
            "reader": reader,
            "entry": self._recorded.id,
            "name": self._wanted.name,
            "checkpoint": self._wanted.checkpoint,
            "as": name_here,
            "nbytes": sum(span.nbytes for span in spans),
            "blocks": list(map(descriptions.block_facts, blocks)),
        }
        self._request = {"op": "borrow", "workspace": self._held.name, "name": self._record["name"], "loan": loan}
        with self._talking():
            self._client.drive(self._look(), _ATTACH_PATIENCE_SECONDS)
            # A checkpoint whose label has moved on is whole, and a loop may take the next at any moment.
            if self.change is not None and not (self._wanted.checkpoint and self.facts.is_still_owned):
                raise Overtaken
        # Mapping takes far longer than fetching, and a training loop drops a checkpoint two steps later.
        for block in blocks[:_MOST_EARLY_DESCRIPTORS]:
            self._descriptors[block.id] = descriptor = self.descriptor(block.id)
            if not system.can_spare(descriptor):
                break

    def is_loan_of(self, other: "Borrowing") -> bool:
        """Whether both are of the same entry, on the same memory."""
        return self.facts.title == other.facts.title and self._fixed_part == other._fixed_part

    def descriptor(self, block_id: str) -> int:
        """The caller closes it."""
        if block_id in self._descriptors:
            return self._descriptors.pop(block_id)
        with self._talking():
            return self._client.drive(self._descriptor(self.facts.workspace, block_id), _ATTACH_PATIENCE_SECONDS)

    def _look(self) -> Exchange[None]:
        self._client.events.clear()
        reply = yield from self._client.request(self._request)
        if "workspace" not in reply.done:  # This keeper is new, and the owner has not come to it.
            raise Disconnected
        held, done = HeldWorkspace(reply.done["workspace"], reply.done["pid"]), reply.done
        for item in reply.items:
            held.add(item)
        others = (facts for facts in done["readers"] if facts["name"] == self._wanted.name)
        readers = tuple(dict.fromkeys(lending.reader_of(facts) for facts in others if facts["pid"] != os.getpid()))
        self.facts = self.facts._replace(workspace=held.name, owner_pid=held.pid, other_readers=readers)
        lent = (facts["id"] for facts in self._request["loan"]["blocks"])
        is_owned = any(map(held.blocks.__contains__, lent)) and not self._has_moved(held, done)
        self.facts = self.facts._replace(is_still_owned=is_owned or (bool(held.arrays) and not self.entry.members))
        if self.change is None:
            self.change = yield from self._change_in(held, done)

    def _has_moved(self, held: HeldWorkspace, done: Message) -> bool:
        lent = self._request["loan"]["blocks"]
        return done["moved"] or any(held.blocks.get(facts["id"], facts)["parked"] != facts["parked"] for facts in lent)

    def _change_in(self, held: HeldWorkspace, done: Message) -> Exchange[str | None]:
        owner, label = held.name, self._wanted.checkpoint
        if done["left"]:
            return f"the process that had {owner} open has ended"
        if not held.arrays:
            return f"{owner} no longer has {'it' if label is None else f'that checkpoint {label}'}"
        (record,) = held.arrays
        if label is not None and _label_of(record) != label:
            return f"{owner} has taken the checkpoint {label} again"
        # The id of an attachment is a digest of it, so a model that is merely in use is not read again.
        field = "blocks" if held.attachment_ids() else "description"
        if label is None and record[field] != self._record[field]:
            now = yield from self._read(held, record)
            self._record = record
            if now is None or now.id != self._recorded.id:
                return f"{owner} has rebuilt it"
            if _fixed_part(now) != self._fixed_part:
                return f"{owner} has changed more of it than its numbers"
            self.owners_mark = now.out_of_date
        return f"{owner} has parked or unparked it" if self._has_moved(held, done) else None

    def _reconnect(self) -> Exchange[None]:
        """Have a new keeper list this reader too."""
        if not (yield from self._client.connect(self._runtime_dir, start=False)):
            raise Disconnected
        if "borrow" not in self._client.features:
            raise Disconnected
        self._request["workspace"] = self.facts.workspace
        yield from self._look()

    def follow(self, may_wait: bool) -> None:
        """Hear what the owner has done. A stopped keeper is waited for only once, and only if `may_wait`."""
        try:
            is_new = self._exchange is None
            if is_new and self._client.channel is None:
                self._exchange = self._reconnect() if time.monotonic() > self._reconnect_at else None
                may_wait = False
            elif is_new:
                self._client.listen()
                self._exchange = self._look() if self._client.events else None
            if self._exchange is not None:
                self._client.drive(self._exchange, PATIENCE_SECONDS if may_wait and not self._is_stalled else 0)
                self._exchange, self._is_stalled = None, False
        except TimeoutError:
            self._is_stalled |= may_wait
        except Overtaken:  # The keeper has told of that change too, so the next look finds it.
            self._exchange = None
        except (Disconnected, Unavailable, ProtocolError, OSError, Error):
            self.change = self.change or f"the keeper has ended, so what {self.facts.workspace} does is not known"
            self._reconnect_at = time.monotonic() + _RECONNECT_SECONDS
            self.end()

    def end(self) -> None:
        self._exchange = None
        self._client.close()
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])
