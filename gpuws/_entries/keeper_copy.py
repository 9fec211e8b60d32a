"""What the keeper holds of this workspace, and the changes that would bring it up to date.

Changes are kept as state, not history: this remembers which names have changed, and describes what they
are now. A new keeper, or one that was stopped for a while, therefore catches up by the same path.
"""

import itertools
from collections.abc import Container, Mapping
from typing import NamedTuple

from .._keeper.client import HeldWorkspace
from .._keeper.protocol import MESSAGE_LIMIT, Message
from .._memory.backend import Block
from . import descriptions
from .descriptions import Attachment
from .entry import Entry
from .ledger import Ledger

BATCH_NAMES = 256
_BATCH_BYTES = MESSAGE_LIMIT // 8  # Escaping may double a text, and a batch may hold one more.
_NOT_SENT = -1


class Batch(NamedTuple):
    """One commit's worth of changes."""

    put: list[Message]
    drop: list[str]
    blocks: dict[str, Block]
    attachments: list[Attachment]
    entries: dict[str, Entry]  # Those in `put`, by key.
    unsendable: list[Entry]


def can_send(entry: Entry) -> bool:
    return not entry.attached and all(block.shareable for block in entry.blocks())


class KeeperCopy:
    """Lasts for one connection.

    The keeper stores each entry under a key, which is its name unless that is taken by what this release cannot read.
    """

    def __init__(self, ledger: Ledger) -> None:
        self.moved: set[Block] = set()
        self.sent: dict[str, int] = {}  # For each block or attachment that the keeper may hold, which move of it.
        self.keys: dict[str, str] = {}  # By name.
        self._names: dict[str, str | None] = {}  # By key. None for an entry that must be left whole.
        self._given_up: list[str] = []  # Keys that no entry has, and that the next batch drops.
        self._dirty: dict[str, None] = {}  # Names. The ledger adds to it once the workspace is open.
        self._ledger = ledger
        ledger.unsent = None

    def is_behind(self) -> bool:
        return bool(self._dirty or self.moved or self._given_up)

    def give_up(self, keys: set[str]) -> list[str]:
        """The user wants these freed. Returns the names of those that the ledger has; the next batch drops the rest."""
        for key in keys:
            if self._names.get(key, key) is None:
                del self._names[key]
                self._given_up.append(key)
        return list(filter(None, map(self._names.get, keys)))

    def admit(self, held: HeldWorkspace, attachments: Mapping[str, bytes], left: Container[str]) -> list[str]:
        """Enter in the ledger what was waiting when the workspace was opened, and return what the user should hear.

        `left` are the ids of entries that this process left waiting there earlier.
        """
        ledger, heap, notices = self._ledger, self._ledger.heap, []
        ledger.unsent = self._dirty = dict.fromkeys(ledger.by_name)
        self.sent = dict.fromkeys(held.blocks, _NOT_SENT)
        blocks = {id_: heap.blocks.get(id_) or descriptions.block_from(facts) for id_, facts in held.blocks.items()}
        known = {entry.id: entry for entry in ledger.entries(checkpoints_too=True)}
        spans = descriptions.SpanTable(blocks)
        for record in held.arrays:
            key = record["name"]
            self._names[key] = None
            try:
                entry = descriptions.from_record(record, spans, attachments)
            except descriptions.Unreadable:
                notices.append(f"{key} was left by a later gpuws. Upgrade to reattach it.")
                continue
            if (own := known.get(entry.id)) is None:
                notices += self._admit(entry, key)
            elif own.is_current:  # It is this process's own, from a connection that broke.
                self._set_key(own.name, key)
            elif entry.id not in left:  # Otherwise this process is still letting go of it, and it goes on waiting.
                self.give_up({key})
        return notices

    def _admit(self, entry: Entry, key: str) -> list[str]:
        name, heap = entry.name, self._ledger.heap
        while entry.name in self._ledger.by_name:  # It was declared anew while the keeper was out of reach.
            entry.name += "_earlier"
        for block in entry.blocks():
            if block.id not in heap.blocks:
                heap.count(block)
                self.sent[block.id] = block.moves
        self._ledger.admit(entry)
        self._set_key(entry.name, key)
        if entry.name != name:
            return [f"an earlier {name} was waiting. It is now called {entry.name}."]
        del self._dirty[name]
        return []

    def _set_key(self, name: str, key: str) -> None:
        self.keys[name], self._names[key] = key, name

    def next_batch(self) -> Batch:
        blocks = {block.id: block for block in self.moved if block.users and block.id in self.sent}
        batch, size = Batch([], self._given_up, blocks, [], {}, []), 0
        self.moved, self._given_up = set(), []
        for name in list(itertools.islice(self._dirty, BATCH_NAMES)):
            del self._dirty[name]
            entry = self._ledger.entry(name)
            if entry is not None and not entry.attached and not self._ledger.is_on_disk(entry):
                if can_send(entry):
                    size += self._put(entry, batch)
                    if size > _BATCH_BYTES:
                        break
                    continue
                batch.unsendable.append(entry)
            if (key := self.keys.pop(name, None)) is not None:
                del self._names[key]
                batch.drop.append(key)
        return batch

    def _put(self, entry: Entry, batch: Batch) -> int:
        """Returns about how much it adds to the message."""
        if (key := self.keys.get(entry.name)) is None:
            key = entry.name
            while key in self._names:
                key += "+"
            self._set_key(entry.name, key)
        if entry.attachment_id in self.sent:
            text = descriptions.outline_text(entry, entry.attachment_id)
        else:
            text, attachment = descriptions.describe(entry)
            entry.attachment_id = attachment.id if attachment else None
            if attachment is not None and attachment.id not in self.sent:
                batch.attachments.append(attachment)
        batch.put.append(descriptions.to_record(entry, key, text))
        batch.entries[key] = entry
        batch.blocks.update((block.id, block) for block in entry.blocks() if self.sent.get(block.id) != block.moves)
        return len(text) + 20 * len(batch.put[-1]["blocks"])

    def note_offered(self, block_id: str) -> None:
        self.sent.setdefault(block_id, _NOT_SENT)
