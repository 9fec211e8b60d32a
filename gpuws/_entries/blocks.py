"""The workspace's memory, for those who place, move or count it. Each method takes the store's lock."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .._errors import Error, out_of_memory
from .._memory import system
from .._memory.backend import RAM_CARD, Array, Block, Owner, bytes_layout
from .._memory.heap import Span, padded
from .._memory.ranges import Ranges
from .._memory.selection import LazyBackend
from .._process import uninterrupted
from .._units import as_word
from .entry import Member
from .housekeeping import Housekeeper
from .keeper_link import KeeperLink
from .ledger import Ledger


class Totals(NamedTuple):
    device_bytes: int
    parked_bytes: int
    pending_bytes: int
    ram_bytes: int


class Blocks:
    def __init__(self, ledger: Ledger, link: KeeperLink, backend: LazyBackend, housekeeper: Housekeeper) -> None:
        self._lock = ledger.lock
        self._heap = ledger.heap
        self._ledger = ledger
        self._link = link
        self._backend = backend
        self._housekeeper = housekeeper

    def __bool__(self) -> bool:
        return bool(self._heap.blocks or self._heap.attached)

    def all(self) -> list[Block]:
        return list(self._heap.blocks.values())

    def attached(self) -> list[Block]:
        """Other workspaces' blocks. `all` leaves them out, so that no entry of this one comes to lie on them."""
        return list(self._heap.attached)

    def attached_at(self, address: int) -> Block | None:
        return next((block for block in self.attached() if 0 <= address - block.address < block.size), None)

    def is_read_only(self, address: int) -> bool:
        return self.attached_at(address) is not None

    @property
    def device_bytes(self) -> int:
        return self._heap.device_bytes

    @property
    def capacity(self) -> int | None:
        return self._heap.capacity()

    def totals(self) -> Totals:
        with self._lock.held():
            pending = (span for span in self._heap.pending if self._ledger.users_of(span) and span.block.is_on_device)
            parked = sum(block.size for block in self._heap.blocks.values() if block.parked)
            in_ram = sum(block.size for block in self._heap.blocks.values() if block.card == RAM_CARD)
            return Totals(self.device_bytes, parked, sum(span.nbytes for span in pending), in_ram)

    def on_card(self, card: str) -> tuple[int, int]:
        """The bytes that the workspace has on a card, and how many of them only waiting entries use."""
        with self._lock.held():
            blocks = [block for block in self._heap.blocks.values() if block.card == card and not block.parked]
            return sum(block.size for block in blocks), sum(block.size for block in blocks if self._only_waits(block))

    def _only_waits(self, block: Block) -> bool:
        spans = self._ledger.spans_on(block)
        users = (entry for span in spans for entry, _ in self._ledger.users_of(span))
        return len(spans) == block.users and all(entry.is_waiting for entry in users)

    def size_for(self, nbytes: int) -> int:
        """The size of the block that so many bytes would take by themselves."""
        return self._heap.block_size(nbytes)

    def excess(self, nbytes: int) -> int:
        """By how much `nbytes` more would pass the capacity."""
        return self._heap.excess(nbytes)

    def awaits_device(self) -> bool:
        """Whether more memory will go back as soon as queued device work ends."""
        with self._lock.held():
            held_back = self._link.held_back()
            return any(span.fence and span.block.id not in held_back for span in self._heap.pending)

    def allocate(self, nbytes: int, device: int) -> tuple[Span, Owner]:
        """The memory goes back with its owner, whether or not an entry ever gets it."""
        with self._lock.held():
            self._housekeeper.start()
            return self._heap.allocate(nbytes, self._backend().cards[device])

    def allocate_together(self, sizes: Sequence[int], card: str) -> list[tuple[Span, Owner]]:
        """Like `allocate`, but they share a block. A model's hundreds of tensors then cost few descriptors."""
        with self._lock.held():
            self._housekeeper.start()
            return self._heap.allocate_together(sizes, card)

    def allocate_apart(self, sizes: Sequence[int], create: Callable[[int], Block]) -> list[tuple[Span, Owner]]:
        """Spans in a block that nothing else will share, so that it can be parked alone. `create(size)` makes it."""
        with uninterrupted():  # Making a parked block takes seconds, so it is done without the lock.
            block = create(self.size_for(sum(map(padded, sizes))))
            with self._lock.held():
                self._housekeeper.start()
                self._heap.count(block)
                return self._heap.divide(block, sizes)

    def admit_attached(self, block: Block, places: Sequence[tuple[int, int]]) -> list[tuple[Span, Owner]]:
        """Spans, each at an offset and of a size, on a read-only block. It is unmapped with the last of them."""
        backend, memories = self._backend().serving(block.card), []
        with self._lock.held():
            self._housekeeper.start()
            self._heap.attached[block] = None
            for span in [self._heap.span(block, offset, nbytes) for offset, nbytes in places]:
                owner = backend.make_owner(span.address, span.nbytes)
                owner.flags.writeable = False  # NumPy then refuses to write through any array on it.
                memories.append((span, self._heap.own(span, owner)))
        return memories

    def view(self, span: Span) -> Array:
        """The bytes of a span that has an owner. The view keeps them alive."""
        owner, block = span.owner(), span.block
        assert owner is not None and block.device is not None
        return self._backend().serving(block.card).wrap(owner, span.address, block.device, bytes_layout(span.nbytes))

    def bytes_of(self, member: Member) -> Array:
        return member.part_of(self.view(member.span))

    def span_finder(self) -> Callable[[int], Span | None]:
        """A function that gives the span, of any entry, in which an address lies. It is for one short job."""
        blocks = Ranges((block.address, block.size, block) for block in self.all())

        @functools.cache
        def spans_on(block: Block) -> Ranges[Span]:
            return Ranges((span.address, span.nbytes, span) for span in self._ledger.spans_on(block))

        return lambda address: None if (block := blocks.at(address)) is None else spans_on(block).at(address)

    def take_over(self, block: Block, nbytes: int, owner: Owner | None = None) -> tuple[Span, Owner]:
        """Have a block that was made elsewhere go back with an owner. It is not counted until `count`."""
        with self._lock.held():
            self._housekeeper.start()
            span = self._heap.span(block, 0, nbytes)
            return span, self._heap.own(span, owner)

    def count(self, block: Block) -> None:
        with self._lock.held():
            self._heap.require_capacity(block.size)
            self._heap.count(block)

    def retire(self, block: Block, owner: Owner | None) -> None:
        """Release a block that was made elsewhere, after its owner, if it has one, and after a fence."""
        if owner is not None:
            self.take_over(block, block.size, owner)
            return
        with self._lock.held():
            self._housekeeper.start()
            self._heap.discard(self._heap.span(block, 0, block.size))

    def map(self, block: Block, name: str) -> None:
        """Map a block that waited with the keeper. `name` is an entry on it, for messages."""
        backend = self._backend().serving(block.card)
        remedy = f"or give it up with %gpu free {as_word(name)}"
        if block.card not in backend.cards:
            block.card = backend.earlier_cards.get(block.card, block.card)
        if block.card not in backend.cards or not backend.shareable:
            raise Error(
                f"{name} is waiting on {'the host backend' if block.card == 'host' else block.card}, which this "
                f"process does not use. Restart with the CUDA_VISIBLE_DEVICES and backend that it had, {remedy}."
            )
        with self._lock.held():
            if block.descriptor is None:
                self._link.fetch(block)
            if block.descriptor is None:
                reason = self._link.problem or "the descriptor limit is reached, or the keeper has lost it"
                raise Error(f"{name} cannot be reattached: {reason}. Run %gpu doctor and try again, {remedy}.")
            block.device = backend.cards.index(block.card)
            backend.attach(block)
            if not system.can_spare(block.descriptor):
                block.close_descriptor()

    def prepare_move(self, block: Block, parked: bool) -> bool:
        """Get a block ready to be parked or unparked. False if it is there already, is gone, or is in RAM for good."""
        with self._lock.held():
            if not block.users or block.parked == parked or block.card == RAM_CARD or block.is_read_only:
                return False
            self._backend().require_no_fatal_error()
            if not parked and self._heap.excess(block.size):
                raise out_of_memory("That would pass the capacity.")
            if not block.address:
                self.map(block, next((entry.name for entry in self._ledger.entries_on([block])), "An array"))
            self._heap.slabs.close(block)
            return True

    def borrow(self, block: Block) -> bool:
        """Keep a block from being released until `give_back`. False if it has been already."""
        with self._lock.held():
            block.users += bool(block.users)
            return bool(block.users)

    def give_back(self, block: Block) -> None:
        with self._lock.held():
            self._heap.let_go(block)

    def note_moved(self, block: Block, parked: bool) -> None:
        """Other pages now lie behind the block's address, so the keeper needs their descriptor."""
        with self._lock.held():
            self._heap.moved(block, parked)
            for entry in self._ledger.entries_on([block]):
                self._ledger.touch(entry)
            self._link.block_moved(block)
            self._link.sync()
