"""What the keeper holds of this workspace, and the changes that would bring it up to date.

Changes are kept as state, not history: this remembers which names have changed, and describes what they
are now. A new keeper, or one that was stopped for a while, therefore catches up by the same path.
"""

import itertools
from collections.abc import Callable, Container, Mapping
from typing import NamedTuple

from .._keeper.client import HeldWorkspace
from .._keeper.protocol import Message
from .._memory.backend import Block
from .._memory.heap import Heap
from . import descriptions
from .descriptions import Attachment
from .entry import Entry
from .ledger import Ledger

BATCH_NAMES = 256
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

    The keeper stores each entry under a key. That is the entry's name, except in format 2: the first
    release overwrites whatever it finds under a name that it declares, so those go by other keys.
    """

    def __init__(self, ledger: Ledger) -> None:
        self.dirty: dict[str, None] = {}  # Names.
        self.moved: set[Block] = set()
        self.sent: dict[str, int] = {}  # For each block or attachment that the keeper may hold, which move of it.
        self._unreadable: set[str] = set()  # The keys of a later release's entries, which must be left whole.
        self._given_up: list[str] = []  # Such keys that the user has asked to free.
        self._ledger = ledger
        self._keys: dict[str, str] = {}  # By name, where the two differ.
        self._names: dict[str, str] = {}  # The other way round.
        self._attached: dict[str, str] = {}  # By name, the id of the attachment that still describes an entry.

    def mark(self, name: str, only_outline: bool) -> None:
        """Describing a model takes milliseconds, which a change to its outline alone need not cost."""
        self.dirty[name] = None
        if not only_outline:
            self._attached.pop(name, None)

    def is_behind(self) -> bool:
        return bool(self.dirty or self.moved or self._given_up)

    def key_of(self, name: str) -> str | None:
        return self._keys.get(name, name if self._is_free(name, name) else None)

    def give_up(self, keys: set[str]) -> list[str]:
        """The user wants these freed. Returns the names of those that the ledger has; the next batch drops the rest."""
        names = [self._names.get(key, key) for key in keys - self._unreadable]
        self._given_up += keys & self._unreadable
        self._unreadable -= keys
        return names

    def _is_free(self, key: str, name: str) -> bool:
        is_anothers_name = key != name and key in self._ledger.current
        return key not in self._unreadable and self._names.get(key, name) == name and not is_anothers_name

    def _set_key(self, name: str, key: str | None) -> None:
        self._names.pop(self._keys.pop(name, ""), None)
        if key is not None and key != name:
            self._keys[name], self._names[key] = key, name

    def admit(
        self,
        held: HeldWorkspace,
        attachments: Mapping[str, bytes],
        heap: Heap,
        left: Container[str],
        say: Callable[[str], None],
    ) -> None:
        """Enter in the ledger what was waiting when the workspace was opened."""
        ledger = self._ledger
        self.dirty = dict.fromkeys(ledger.current)
        self.sent = dict.fromkeys(held.blocks, _NOT_SENT)
        blocks = {id_: heap.blocks.get(id_) or descriptions.block_from(facts) for id_, facts in held.blocks.items()}
        known, keys = {entry.id for entry in ledger.entries()}, {record["name"] for record in held.arrays}
        found, spans = [], descriptions.SpanTable(blocks)
        for record in held.arrays:
            try:
                found.append((record["name"], descriptions.from_record(record, spans, attachments)))
            except descriptions.Unreadable:
                self._unreadable.add(record["name"])
                say(f"{record['name']} was left by a later gpuws. Upgrade to reattach it.")
        keys -= self._unreadable
        for key, entry in found:
            name = entry.name
            if entry.id in known and entry.id in left:  # This process is still letting go of it, so it goes on waiting.
                self._unreadable.add(key)
                continue
            if entry.id in known:  # It is this process's own, from a connection that broke.
                self._set_key(name, key)
                self.dirty[name] = None
                continue
            # The name may have been declared anew while the keeper was out of reach, or by the first release.
            while entry.name in ledger.current or (entry.name != key and entry.name in keys):
                entry.name += "_earlier"
            for member in entry.members:
                block = member.span.block
                if block.id not in heap.blocks:
                    heap.count(block)
                    self.sent[block.id] = block.moves
            for span in {member.span for member in entry.members if not ledger.users_of(member.span)}:
                span.block.users += 1
            ledger.add(entry)
            self._set_key(entry.name, None if key == name else key)
            if entry.name == name:
                self.dirty.pop(name, None)
            else:
                self.dirty[entry.name] = None
                say(f"an earlier {name} was waiting. It is now called {entry.name}.")

    def next_batch(self) -> Batch:
        blocks = {block.id: block for block in self.moved if block.users and block.id in self.sent}
        batch, size = Batch([], self._given_up, blocks, [], {}, []), 0
        self.moved, self._given_up = set(), []
        for name in list(itertools.islice(self.dirty, BATCH_NAMES)):
            del self.dirty[name]
            entry, old_key, key = self._ledger.current.get(name), self.key_of(name), None
            if entry in self._ledger.on_disk:
                pass  # The keeper has nothing to hold.
            elif entry is not None and can_send(entry):
                key = self._put(entry, batch)
                size += len(batch.put[-1]["description"])
            elif entry is not None and not entry.attached:
                batch.unsendable.append(entry)
            self._set_key(name, key)
            if old_key is not None and old_key != key:
                batch.drop.append(old_key)
            if size > descriptions.TEXT_LIMIT // 2:
                break
        return batch

    def _put(self, entry: Entry, batch: Batch) -> str:
        key = entry.name
        if entry.object and (attached := self._attached.get(entry.name, "")) in self.sent:
            description = descriptions.with_attachment(entry, Attachment(attached, b""))
        else:
            description = descriptions.describe(entry, has_own_name=self._is_free(key, key))
        if description.attachment is not None:
            self._attached[entry.name] = description.attachment.id
            if description.attachment.id not in self.sent:
                batch.attachments.append(description.attachment)
            candidates = (f"{entry.name} (format 2{'+' * extra})" for extra in itertools.count())
            key = next(candidate for candidate in candidates if self._is_free(candidate, entry.name))
        batch.put.append(descriptions.to_record(entry, key, description))
        batch.entries[key] = entry
        batch.blocks.update((block.id, block) for block in entry.blocks() if self.sent.get(block.id) != block.moves)
        return key

    def note_offered(self, block_id: str) -> None:
        self.sent.setdefault(block_id, _NOT_SENT)
