"""Moving arrays off the device and back, behind addresses that do not change.

A move waits until the device is idle, copies the block, and swaps the pages. Until the keeper has
swapped its descriptor too, it holds the old pages, which are whole; so a crash at any step leaves
one whole copy. Nothing here can stop another thread from using the array meanwhile, so automatic
moves are made only when there is no such thread.
"""

import math
import threading

from .._data.transfers import Transfers
from .._errors import Error
from .._memory.backend import IDLE_GRACE_SECONDS, Block
from .._memory.ranges import Ranges
from .._memory.selection import LazyBackend
from .._process import renew_at_fork, uninterrupted
from .._units import format_list, format_size
from .entry import Entry, Namespace
from .housekeeping import Housekeeper
from .session import Session
from .settings import WorkspaceSettings
from .store import Store
from .user_threads import other_user_threads

_AUTOMATIC_WAIT_SECONDS = 30.0


class Parking:
    def __init__(
        self,
        settings: WorkspaceSettings,
        store: Store,
        backend: LazyBackend,
        session: Session,
        transfers: Transfers,
        housekeeper: Housekeeper,
    ) -> None:
        self._settings = settings
        self._store = store
        self._blocks = store.blocks
        self._backend = backend
        self._session = session
        self._wait_idle = transfers.wait_idle
        self._later = housekeeper.later
        self._moving = threading.RLock()
        renew_at_fork(self, "_moving")

    def obstacle_to_automatic(self) -> str | None:
        """Why nothing may be moved without being asked for, if so."""
        if not self._backend().shareable:
            return "only shareable memory can be parked"
        if threads := other_user_threads(self._session.namespace):
            return f"other threads may be using them ({format_list([thread.name for thread in threads], 3)})"
        return None

    def least_wanted(self, shortfall: int, device: int | None, spare: frozenset[Block]) -> list[Block]:
        """Blocks that cover `shortfall`: checkpoints first, then waiting ones, then those unnamed for longest."""
        cards = self._backend().cards if device is None else (self._backend().cards[device],)
        wanted_at: dict[Block, float] = {}
        # A reader would keep the pages taken, so parking what is attached makes no room.
        lent = {block["id"] for loan in self._store.keeper.lending.loans() for block in loan.blocks}
        spare |= {block for block in self._blocks.all() if block.id in lent}
        for entry in [*self._store.checkpoints(), *self._store.entries()]:
            moment = -1.0 if entry.checkpoint else 0.0 if entry.is_waiting else entry.last_use.moment
            for block in entry.blocks():
                if block.shareable and not block.parked and block.card in cards and block not in spare:
                    wanted_at[block] = max(wanted_at.get(block, moment), moment)
        chosen: list[Block] = []
        excess = -shortfall
        for block in sorted(wanted_at, key=wanted_at.__getitem__):
            if excess < 0:
                chosen.append(block)
                excess += block.size
        for block in reversed(chosen.copy()):  # A large block may have made small ones needless.
            if block.size <= excess:
                chosen.remove(block)
                excess -= block.size
        return chosen if excess >= 0 else []

    def park(self, blocks: list[Block], automatic: bool = False) -> list[Block]:
        """Park those of `blocks` that are on the device, and return them."""
        blocks = [block for block in dict.fromkeys(blocks) if block.is_on_device]
        if not self._backend().shareable or not all(block.shareable for block in blocks):
            raise Error("Only shareable memory can be parked, and this is not. %gpu doctor says why.")
        if reason := self._backend().why_no_parking():
            raise Error(f"Nothing can be parked, as {reason}. %gpu dump and %gpu free make room instead.")
        needed = sum(block.size for block in blocks)
        room, place = self._backend().parking_room(self._settings.park_dir)
        if needed > room:
            raise Error(
                f"Parking needs {format_size(needed)}, but {place} has only {format_size(room)} to spare. "
                "Park fewer arrays, or free some."
            )
        wait = _AUTOMATIC_WAIT_SECONDS if automatic else math.inf
        return [block for block in blocks if self._move(block, True, wait)]

    def unpark(self, blocks: list[Block]) -> list[Block]:
        return [block for block in dict.fromkeys(blocks) if block.parked and self._move(block, False, math.inf)]

    def about_to_use(self, names: set[str], namespace: Namespace) -> None:
        """Note that a cell names these variables, and bring back the parked arrays among them or their views."""
        entries = list(filter(None, map(self._store.entry, names)))
        if blocks := [block for block in self._blocks.all() if block.parked]:
            spans = ((m.span, entry) for entry in self._store.entries_on(blocks) for m in entry.live_members())
            parked = Ranges((span.address, span.nbytes, entry) for span, entry in spans if span.block.parked)
            entries += filter(None, (parked.match(namespace.get(name)) for name in names))
        if entries:
            self._store.note_use(entries)
            self.unpark_if_easy(entries)

    def unpark_if_easy(self, entries: list[Entry]) -> None:
        """Bring back what fits, if the device is idle. A parked array works either way, only slowly."""
        parked = [[block for block in entry.blocks() if block.parked] for entry in entries if not entry.is_waiting]
        if not any(parked) or self.obstacle_to_automatic():
            return
        for blocks in parked:
            try:
                if self._has_room([block for block in blocks if block.parked]):
                    for block in blocks:
                        self._move(block, False, IDLE_GRACE_SECONDS)
            except Error:  # The device is busy, or another process took the room.
                return

    def _has_room(self, blocks: list[Block]) -> bool:
        needed = sum(block.size for block in blocks)
        if not blocks or blocks[0].device is None or self._blocks.excess(needed):
            return False
        return needed < (self._backend().state(blocks[0].device).free_bytes or 0)

    def _move(self, block: Block, parked: bool, wait: float) -> bool:
        with self._moving:
            if not self._blocks.prepare_move(block, parked):
                return False
            assert block.device is not None
            if not self._wait_idle(block.device, wait):
                self._backend().require_no_fatal_error()
                raise Error("The device is busy, so nothing can be moved. Try again when its work is done.")
            with uninterrupted():
                if not self._blocks.borrow(block):  # The copy is made without the store's lock.
                    return False
                try:
                    self._swap(block, parked)
                finally:
                    self._blocks.give_back(block)
            return True

    def _swap(self, block: Block, parked: bool) -> None:
        release_old_pages = self._backend().move(block, parked, self._settings.park_dir)
        self._blocks.note_moved(block, parked)
        if parked:
            release_old_pages()
        else:  # Unlocking host pages takes longer than the copy, and nobody is waiting for them.
            self._later(release_old_pages)
